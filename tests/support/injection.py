"""List the points, which are the functions that error boundaries run, and make one of them fail."""

import contextlib
import functools
import inspect
import json
import re

import pytest
import torch.distributed as dist
from ranks import run_in_group

from gradsleuth.capture.control.bus import Subscribers
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.tape import exactness
from gradsleuth.rules import catalogue

_OF_RANKS = re.compile("distributed|fsdp|rank", re.IGNORECASE)


def name_of(function):
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(getattr(function, "__self__", None), ErrorBoundary):
        return None  # This function only passes the call on to another error boundary.
    if "observe_return" in function.__qualname__:  # Each observer that uses this wrapper is a point of its own.
        then = inspect.getclosurevars(function).nonlocals["then"]
        return f"{function.__qualname__} of {name_of(then)}"
    return f"{function.__module__}.{function.__qualname__}".removeprefix("gradsleuth.")


@contextlib.contextmanager
def instead(replacement):
    """Run `replacement(part, point, call)` inside every error boundary, in place of the call."""
    run = ErrorBoundary.run

    def diverted(boundary, function, *args):
        return run(boundary, replacement, boundary._part, name_of(function), functools.partial(function, *args))

    def deliver(subscribers, facts):
        """The event bus inlines `ErrorBoundary.run`, so its handlers would otherwise not be reached."""
        for fact in facts:
            for boundary, handler in subscribers._handlers.get(type(fact), ()):
                facts += boundary.run(handler, fact) or ()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ErrorBoundary, "run", diverted)
        patch.setattr(Subscribers, "deliver", deliver)
        yield


def failing(target, error, *, afterwards):
    """Make `target` fail once: in place of its work or, with `afterwards`, after it, so that its result is lost."""
    raised = []

    def replacement(part, point, call):
        if (part, point) != target or raised:
            return call()
        raised.append(point)
        if afterwards:
            call()
        raise error("injected")

    return raised, instead(replacement)


@contextlib.contextmanager
def listing():
    """Yield a set that collects each point that runs, with the name of its error boundary."""
    found = set()
    with instead(lambda part, point, call: found.add((part, point)) or call()):
        yield found


def capture_points(found):
    # The hooks that pause the interceptor are what keeps results bit-identical, so a failure in one must change them.
    return sorted((part, point) for part, point in found if point and part not in (*catalogue.rules(), exactness.PART))


def on_one_rank(rank, world, codes):
    """Make points of capture fail on one rank, each in the first program that reaches it. `ranks.launch` runs this.

    Other ranks see only which part was switched off, so of the points that a lone process has too, one is tried for
    each part. `test_injected_errors.py` tries the rest. The first program must not be sharded.

    For each point, return its name, whether it failed on this rank, and the outcomes unwatched and with the failure.
    """
    trials, tried = [], set()
    for code in codes:
        unwatched = run_in_group(code, rank, world, None)
        with listing() as found:
            run_in_group(code, rank, world, {})
        # The ranks must agree on the list, and a point may be reached on one of them alone.
        store = dist.FileStore(f"points-{codes.index(code)}", world)
        store.set(str(rank), json.dumps(capture_points(found)))
        reached = {tuple(target): each for each in range(world) for target in json.loads(store.get(str(each)))}
        chosen = sorted(reached.keys() - tried)
        tried.update(chosen)
        if code == codes[0]:
            one_of_each_part = dict(chosen).items()
            chosen = [target for target in chosen if target in one_of_each_part or _OF_RANKS.search(" ".join(target))]
        for number, target in enumerate(chosen):
            raised, injection = failing(target, ZeroDivisionError, afterwards=number % 2)
            with injection if rank == reached[target] else contextlib.nullcontext():
                outcome = run_in_group(code, rank, world, {})
            trials.append((target, bool(raised), unwatched, outcome))
    return trials
