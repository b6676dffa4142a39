"""Read an object's attributes and a running function's locals, unnoticed by either."""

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
    """Where the instances of a class keep their attributes. Python's own descriptors are used, and no proxy's."""

    def __init__(self, kind: Any) -> None:
        spaces = [_of_class(owner, "__dict__") for owner in _of_class(kind, "__mro__")[:-1]]
        name = spaces[0].get("__module__") if spaces else None
        module = sys.modules.get(name) if type(name) is str else None
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        methods = (each for space in spaces[:1] for each in list(space.values()) if type(each) is types.FunctionType)
        self.file = users(file or next((method.__code__.co_filename for method in methods), None))
        """The user's file that defines the class."""
        if kind is not types.SimpleNamespace and (type(name) is not str or name.startswith("gradsleuth")):
            spaces = []
        self._dict = next((s["__dict__"] for s in spaces if type(s.get("__dict__")) in _DESCRIPTORS), None)
        slots = (pair for space in spaces if "__slots__" in space for pair in list(space.items()))
        self._slots = [(name, slot) for name, slot in slots if type(slot) is types.MemberDescriptorType]

    def members(self, thing: object) -> dict[Any, Any]:
        space = None if self._dict is None else self._dict.__get__(thing)
        found = dict.copy(space) if type(space) is dict else {}
        for name, slot in self._slots:
            with contextlib.suppress(AttributeError):  # Not set.
                found[name] = slot.__get__(thing)
        return found


def users(file: object) -> str | None:
    return file if type(file) is str and authors[file] is Author.USER else None


def local_variables(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading them leaves a copy on the frame, which would keep them alive. It is emptied."""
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
    """It may still hold the frame's copy, and would see it change."""
    if "vars" not in code.co_names:
        return "locals" in code.co_names
    pairs = itertools.pairwise(dis.get_instructions(code))
    return "locals" in code.co_names or any(first.argval == "vars" and "CALL" in then.opname for first, then in pairs)
