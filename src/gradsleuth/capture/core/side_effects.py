"""Watch one call of the user's own code for side effects, to learn whether it is safe to run again."""

from __future__ import annotations

import collections
import dis
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from gradsleuth.capture.core import generators, values
from gradsleuth.capture.core.frames import Author, authors, code_site
from gradsleuth.facts.subjects import Site

MAX_OBJECTS = 2_000  # If the code can reach more objects than this, a change to one could go unseen.
MAX_ARRAY_BYTES = 8 << 20  # A NumPy array of up to this many bytes is hashed.

_IO_MODULES = {"_io", "io", "posix", "nt", "_socket", "_ssl", "select", "_thread", "_posixsubprocess", "mmap"}
_EFFECTFUL_BUILTINS = frozenset({"print", "input", "next", "exec", "setattr", "run_backward", "warn"})
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)


class SideEffects:
    """Detects the side effects of the code between `begin` and `end`, by acting as Python's profile function."""

    def __init__(self, given: Iterable[object], devices: Iterable[torch.device]) -> None:
        self.definition: Site | None = None
        """The `def` line of the first of the user's functions that was called."""
        self._reason = ""
        self._codes: set[types.CodeType] = set()
        self._devices = {torch.device("cpu"), *devices}
        self._states: list[tuple[Callable[[], object], Hashable]] = []
        roots = list(given)
        self._watch(lambda: roots)
        self._generator_states = self._read_generators()

    def begin(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._on_profile_event)
        else:
            self._reason = "a profiler is running"

    def end(self) -> str:
        """Return the reason why the code must not run again, or "" if it had no side effects."""
        if sys.getprofile() == self._on_profile_event:
            sys.setprofile(None)
        if not self._reason and self._read_generators() != self._generator_states:
            return "it draws random numbers"
        if not self._reason and any(_fingerprint(read()) != before for read, before in self._states):
            return "it changes state outside itself"
        return self._reason

    def _on_profile_event(self, frame: types.FrameType, event: str, target: Any) -> None:
        if self._reason:
            return
        if event == "call":
            self._on_call(frame)
        elif event == "c_call":
            owner = getattr(target, "__module__", None) or type(getattr(target, "__self__", None)).__module__
            name = getattr(target, "__name__", "")
            author = authors[frame.f_code.co_filename]
            has_effect = name in _EFFECTFUL_BUILTINS and (author is Author.USER or name == "run_backward")
            if (owner in _IO_MODULES or has_effect) and not _is_called_by_gradsleuth(frame):
                self._reason = f"it calls {name}()"

    def _on_call(self, frame: types.FrameType) -> None:
        code = frame.f_code
        if code in self._codes:
            return
        self._codes.add(code)
        author = authors[code.co_filename]
        if code.co_name == "_call_impl" and author is Author.PLATFORM:
            self._reason = "it calls a module"
        if author is Author.USER or (author is Author.PACKAGE and not self._states[1:]):
            self.definition = self.definition or code_site(code)
            scope, enclosed = frame.f_globals, [frame.f_locals.get(name) for name in code.co_freevars]
            self._watch(lambda: [*map(scope.get, code.co_names), *(enclosed if "<" not in code.co_name else ())])
            if _rebinds(code):
                self._reason = "it changes state outside itself"

    def _watch(self, read: Callable[[], object]) -> None:
        fingerprint = _fingerprint(read())
        if fingerprint is None:
            self._reason = "it uses too many objects to be checked for side effects"
        self._states.append((read, fingerprint))

    def _read_generators(self) -> list[int | None]:
        with values.unobserved():
            states = [generators.state_for(device, None) for device in self._devices]
            digests = [None if state is None else hash(bytes(state.tolist())) for state in states]
        return digests + [generators.digest(each) for each in generators.global_generators().values()]


def _is_called_by_gradsleuth(frame: types.FrameType | None) -> bool:
    while frame is not None and authors[frame.f_code.co_filename] is Author.PLATFORM:
        frame = frame.f_back
    return frame is None or authors[frame.f_code.co_filename] is Author.GRADSLEUTH


@functools.lru_cache(maxsize=256)
def _rebinds(code: types.CodeType) -> bool:
    """Return whether the code assigns to a global or a nonlocal variable."""
    stores = (each for each in dis.get_instructions(code) if each.opname in ("STORE_GLOBAL", "STORE_DEREF"))
    return any(store.opname == "STORE_GLOBAL" or store.argval in code.co_freevars for store in stores)


def _fingerprint(root: object) -> Hashable:
    """Return a value that changes when anything reachable from `root` does, or None if too much is reachable."""
    pending, seen = [root], set()
    found: list[Hashable] = []
    for item in pending:
        if len(pending) > MAX_OBJECTS:
            return None
        if type(item) in (int, float, bool, str, bytes):
            found.append(repr(item))
        elif id(item) not in seen:
            seen.add(id(item))
            children = _children(item)
            found.append((item is root or id(item), len(children), _contents(item)))
            pending += children
    return tuple(found)


def _children(item: Any) -> list[object]:
    kind = type(item)
    if issubclass(kind, dict):
        return list(dict.values(item))
    if issubclass(kind, _CONTAINERS):
        return list(item)
    home = item if kind is types.ModuleType else sys.modules.get((item if issubclass(kind, type) else kind).__module__)
    file = vars(home).get("__file__") if home is not None else None
    is_users = home is None or (authors[file] is Author.USER if file else home.__name__ == "__main__")
    if is_users or issubclass(kind, torch.nn.Module | types.SimpleNamespace | types.FunctionType):
        return [value for name, value in getattr(item, "__dict__", {}).items() if not str(name).startswith("__")]
    return []


def _contents(item: Any) -> Hashable:
    if issubclass(type(item), torch.Tensor):
        with values.unobserved():
            part = values.sample(item)
            return (item.is_inference() or item._version, values.checksum(item), part is None or repr(part.tolist()))
    if type(item).__name__ == "ndarray":
        return item.nbytes > MAX_ARRAY_BYTES or hash(item.tobytes())
    return generators.digest(item)
