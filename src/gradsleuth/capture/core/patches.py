"""Wrap PyTorch's functions so that they behave as before, our errors never reach the user, and all can be undone."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Container, Iterator
from types import CellType, CodeType, ModuleType
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import WRAPPER_FILE, hide_our_frames
from gradsleuth.capture.core.imports import ImportHook

T = TypeVar("T")
Leave = Callable[[Any], None]
Enter = Callable[[list[Any], dict[str, Any]], Leave | None]
"""An observer, which gets a call's arguments. Any function that it returns gets the call's result, or FAILED."""

FAILED: Any = object()
_ABSENT: Any = object()
bypassing: list[int] = []
"""The threads on which every wrapper passes its calls on unobserved."""


def observed(original: Callable[..., T], enter: Enter, boundary: ErrorBoundary) -> Callable[..., T]:
    """Return a wrapper of `original` that passes each call to the observer `enter`, behind an error boundary."""

    def wrapper(*args: Any, **kwargs: Any) -> T:
        if is_compiling() or "self" in kwargs or (bypassing and threading.get_ident() in bypassing):
            return original(*args, **kwargs)
        leave, result = None, FAILED
        try:
            try:
                arguments = list(args)
                leave = boundary.run(enter, arguments, kwargs)
                result = original(*arguments, **kwargs)
                return result
            finally:
                if leave is not None:
                    boundary.run(leave, result)
        except BaseException as error:
            hide_our_frames(error)
            raise

    disguise(wrapper)
    functools.update_wrapper(wrapper, original)
    if inspect.isfunction(original):  # `getfullargspec` does not follow `__wrapped__`.
        vars(wrapper)["__signature__"] = _signature(original)
    return wrapper


def as_hook(function: Callable[..., None], boundary: ErrorBoundary) -> Callable[..., None]:
    """Return `function` as a hook that is safe to register with PyTorch, in the same way as `observed` is."""

    def hook(*args: Any) -> None:
        if is_compiling() or (bypassing and threading.get_ident() in bypassing):
            return
        try:
            boundary.run(function, *args)
        except BaseException as error:
            hide_our_frames(error)
            raise

    disguise(hook)
    return hook


_signature = functools.lru_cache(maxsize=256)(inspect.signature)


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Make every wrapper pass its calls on unobserved, on this thread only."""
    bypassing.append(threading.get_ident())
    try:
        yield
    finally:
        bypassing.remove(threading.get_ident())


def disguise(function: Callable[..., Any]) -> None:
    """Make the frames of a wrapper invisible to `warnings` and to `torch.compile`."""
    function.__code__ = _disguised(function.__code__)


@functools.cache
def _disguised(code: CodeType) -> CodeType:
    renamed = code.replace(co_filename=WRAPPER_FILE)
    never_compile(renamed, nor_its_callees=False)
    return renamed


def never_compile(code: CodeType, *, nor_its_callees: bool) -> None:
    """Keep Dynamo from compiling this code. After a graph break, it would compile every new frame, including ours."""
    if internals.missing_api("frames"):
        return  # Without this API, capture ends as soon as the program compiles.
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    callees = action.SKIP if nor_its_callees else action.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, callees))


def argument(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Any:
    """Return an argument of a call, whether it was passed by position or by name, or None if it was not passed."""
    return args[position] if len(args) > position else kwargs.get(name)


class _Method:
    """A stand-in for a method, which acts as the wrapper and is pickled as the original."""

    def __init__(self, original: Any, wrapper: Any, static: bool) -> None:
        self._original, self._wrapper, self._static = original, wrapper, static

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._wrapper if self._static else self._wrapper.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._original], 0)


class _Function(functools.partial[Any]):
    """A stand-in for a function, which is pickled as the original. A partial adds no frame to a traceback."""

    __wrapped__: Any
    by_name = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__name__ if self.by_name else (operator.getitem, ([self.__wrapped__], 0))


class Patches:
    """A set of changes to PyTorch that are undone together."""

    def __init__(self, boundary: ErrorBoundary) -> None:
        self.boundary = boundary
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def observe(self, owner: Any, name: str, enter: Enter) -> None:
        self.replace(owner, name, observed(getattr(owner, name), enter, self.boundary))

    def observe_return(self, owner: Any, name: str, then: Callable[[list[Any], dict[str, Any]], None]) -> None:
        """Pass a call's arguments to `then` after the call, unless it has raised."""
        self.observe(owner, name, lambda args, kwargs: lambda result: None if result is FAILED else then(args, kwargs))

    def observe_cell(self, cell: CellType, enter: Enter) -> None:
        """Observe the function that a decorator's closure holds, and leave the decorated function itself as it is."""
        self.on_undo(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))
        cell.cell_contents = observed(cell.cell_contents, enter, self.boundary)

    def observe_some(self, owner: type, name: str, enter: Enter, chosen: Container[int]) -> None:
        """Observe only the calls on instances whose `id` is in `chosen`, at the least cost to other instances."""
        original = getattr(owner, name)
        general = observed(original, enter, self.boundary)

        def wrapper(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return (general if id(instance) in chosen else original)(instance, *args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise

        disguise(wrapper)
        self.replace(owner, name, functools.update_wrapper(wrapper, general))

    def observe_method(self, owner: type, name: str, enter: Enter) -> None:
        """Observe a method of a class that may be the user's, without cloudpickle or dill copying our wrapper."""
        original = getattr(owner, name)
        self.replace(owner, name, _Method(original, observed(original, enter, self.boundary), name == "__new__"))

    def observe_function(self, module: Any, name: str, enter: Enter) -> None:
        """Observe a function that a module exports, and keep it picklable."""
        original = getattr(module, name)
        function = _Function(observed(original, enter, self.boundary))
        functools.update_wrapper(function, original)
        # If the original is defined under this very name, pickle's lookup finds the stand-in, so pickle it by name.
        function.by_name = getattr(original, "__module__", "") == module.__name__ and not inspect.ismethod(original)
        self.replace(module, name, function)

    def once_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Patch a module now if it is imported, or else when the program imports it."""
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            hook = ImportHook(name, lambda imported: self.boundary.run(patch, sys.modules[name]) if imported else None)
            self.on_undo(hook.remove)

    def replace(self, owner: Any, name: str, value: Any) -> None:
        previous = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return  # Another patch lies on top of ours. It stays, and our wrapper only passes calls on.
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        self.on_undo(undo)  # The undo is registered first, since Ctrl-C may come between the two lines.
        setattr(owner, name, value)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
