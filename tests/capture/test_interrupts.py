"""Python drops a Ctrl-C that lands in a weak reference's callback, so none of ours runs Python code."""

import gc
import inspect
import weakref

from programs import LOOP, execute, python, script

import gradsleuth
from gradsleuth._weak import WeakKeyDictionary, WeakSet, when_freed


class Thing:
    pass


def python_callbacks():
    """Return the references whose callback is a Python function, or a partial or bound method of one."""
    references = [each for each in gc.get_objects() if issubclass(type(each), weakref.ref)]
    called = [getattr(each.__callback__, "func", each.__callback__) for each in references]
    pairs = zip(references, called, strict=True)
    return [(ref, each) for ref, each in pairs if inspect.isfunction(each) or inspect.ismethod(each)]


def test_no_callback_of_ours_runs_python_code():
    found = set()

    def look():
        for reference, callback in python_callbacks():
            owners = (callback.__module__, type(reference()).__module__)
            found.update([(callback.__qualname__, *owners)] if "gradsleuth" in str(owners) else [])

    code = f"hidden = model[0](inputs).relu()\nresult = model(inputs)\nlook()\n{LOOP}look()"
    with gradsleuth.watch(quiet=True) as run:
        execute("train_on(*batches[0])\n" + code, look=look)
    assert not run.internal_errors
    assert not found


def test_the_weak_containers_forget_what_is_freed():
    first, second, calls = Thing(), Thing(), []
    mapping, members = WeakKeyDictionary(), WeakSet()
    mapping[first], mapping[second], mapping[first] = 1, 2, 3
    members.update([first, second])
    links = {0: None}
    links[0] = when_freed(first, map(calls.append, "ab"), map(links.pop, [0]))
    assert (dict(mapping), set(members), calls) == ({first: 3, second: 2}, {first, second}, [])
    del first
    assert (dict(mapping), set(members), calls, links) == ({second: 2}, {second}, ["a", "b"], {})
    del mapping[second]
    assert not mapping and mapping.get(second) is None and second not in mapping


def test_a_check_leaves_nothing_that_fails_at_exit(tmp_path):
    code = (
        "import gradsleuth\ngradsleuth.check_overfit(model, lambda: model(inputs).square().mean(), optimizer, steps=3)"
    )
    result = python(tmp_path, script(tmp_path, code))
    assert (result.returncode, result.stderr) == (0, "")
