"""Read an object's attributes and a running function's local variables, with no effect on either."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from typing import Any

from gradsleuth.capture.core.frames import Author, authors

_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_of_class = type.__getattribute__


class AttributeLayout:
    """Where the instances of a class keep their attributes. It uses Python's own descriptors, never a proxy's."""

    def __init__(self, kind: Any) -> None:
        namespaces = [_of_class(owner, "__dict__") for owner in _of_class(kind, "__mro__")[:-1]]
        name = namespaces[0].get("__module__") if namespaces else None
        module = sys.modules.get(name) if type(name) is str else None
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        own = list(namespaces[0].values()) if namespaces else []
        methods = (each for each in own if type(each) is types.FunctionType)
        self.file = user_file(file or next((method.__code__.co_filename for method in methods), None))
        """The file that defines the class, if it is one of the user's."""
        if kind is not types.SimpleNamespace and (type(name) is not str or name.startswith("gradsleuth")):
            namespaces = []
        self._dict = next((s["__dict__"] for s in namespaces if type(s.get("__dict__")) in _DESCRIPTORS), None)
        slots = (pair for namespace in namespaces if "__slots__" in namespace for pair in list(namespace.items()))
        self._slots = [(name, slot) for name, slot in slots if type(slot) is types.MemberDescriptorType]

    def members(self, thing: object) -> dict[Any, Any]:
        """Return the instance's attributes by name, including its slots."""
        namespace = None if self._dict is None else self._dict.__get__(thing)
        found = dict.copy(namespace) if type(namespace) is dict else {}
        for name, slot in self._slots:
            with contextlib.suppress(AttributeError):  # The slot is not set.
                found[name] = slot.__get__(thing)
        return found


def class_tree(root: type) -> list[Any]:
    """Return `root` and all classes that derive from it, breadth first."""
    classes: list[Any] = [root]
    for cls in classes:
        classes += type.__subclasses__(cls)
    return classes


def user_file(file: object) -> str | None:
    """Return `file` if it is the path of one of the user's files, or else None."""
    return file if type(file) is str and authors[file] is Author.USER else None


def local_variables(frame: types.FrameType) -> dict[str, Any]:
    """Return a frame's local variables. Before Python 3.13, empty the copy that this leaves, which keeps them alive."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or _asks_for_its_locals(code):
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    if sys.version_info < (3, 13) and not (sys.gettrace() or sys.getprofile()):
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


@functools.lru_cache(maxsize=256)
def _asks_for_its_locals(code: types.CodeType) -> bool:
    """Return whether the code uses `locals()` or `vars()`. It may then hold the frame's copy, and see it change."""
    pairs = itertools.pairwise(dis.get_instructions(code) if "vars" in code.co_names else ())
    return "locals" in code.co_names or any(first.argval == "vars" and "CALL" in then.opname for first, then in pairs)
