"""Wrap PyTorch's functions so that they behave as before, our errors never reach the user, and all can be undone."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Container, Iterator
from types import CellType, CodeType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from gradsleuth.capture.core import internals, recursion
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
        if is_compiling():
            return original(*args, **kwargs)
        leave, result, room = None, FAILED, recursion.allowance()
        try:
            try:
                arguments = list(args)
                if not ("self" in kwargs or (bypassing and threading.get_ident() in bypassing)):
                    leave = boundary.run(enter, arguments, kwargs)
                if room is not None:
                    room.for_program()
                result = original(*arguments, **kwargs)
                return result
            finally:
                if room is not None:
                    room.for_observer()
                if leave is not None:
                    boundary.run(leave, result)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            if room is not None:
                room.end()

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
        room = recursion.allowance()
        try:
            boundary.run(function, *args)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            if room is not None:
                room.end()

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


def unobserved_function(function: Any) -> Any:
    """Return the function or bound method that one of our wrappers stands for. Anything else is returned as it is."""
    if type(function) is MethodType:
        original = unobserved_function(function.__func__)
        return function if original is function.__func__ else original.__get__(function.__self__)
    if (_is_wrapper(function) or type(function) is _Function) and "__wrapped__" in vars(function):
        return unobserved_function(function.__wrapped__)
    return function


def _is_wrapper(function: object) -> bool:
    return inspect.isfunction(function) and function.__code__.co_filename == WRAPPER_FILE


class _Function(functools.partial[Any]):
    """A stand-in for a function, which is pickled as the original. A partial adds no frame to a traceback."""

    __wrapped__: Any
    __slots__ = ("pickled",)  # `functools.wraps` does not copy a slot to the program's own wrappers.
    pickled: Any

    @classmethod
    def of(cls, wrapper: Any, pickled: Any) -> _Function:
        function = cls(wrapper)
        functools.update_wrapper(function, wrapper.__wrapped__)
        function.pickled = pickled
        return function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = inspect.isfunction(self.__wrapped__) or inspect.ismethoddescriptor(self.__wrapped__)
        return MethodType(self, instance) if binds and instance is not None else self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __reduce__(self) -> Any:
        return self.pickled


class _Method:
    """A stand-in for a method in its class, which cloudpickle and dill copy as the original."""

    def __init__(self, original: Any, function: _Function, static: bool) -> None:
        self._original, self._function, self._static = original, function, static

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._original if is_compiling() and not self._static else self._function
        return function if self._static or instance is None else MethodType(function, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._original], 0)


class _MethodOfSome:
    """Gives the chosen instances a wrapper, and all others the original, with no frame of ours around their calls."""

    def __init__(self, original: Any, wrapper: Any, chosen: Container[int]) -> None:
        self._original, self._wrapper, self._chosen = original, wrapper, chosen

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._wrapper
        return MethodType(self._wrapper if id(instance) in self._chosen else self._original, instance)


class Patches:
    """A set of changes to PyTorch that are undone together."""

    def __init__(self, boundary: ErrorBoundary) -> None:
        self.boundary = boundary
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def observe(self, owner: Any, name: str, enter: Enter) -> None:
        original = getattr(owner, name)
        if isinstance(owner, type) and not inspect.isfunction(original):  # pickle cannot find it by its name.
            self.observe_method(owner, name, enter)
        else:
            self.replace(owner, name, observed(original, enter, self.boundary))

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
        self.replace(owner, name, _MethodOfSome(original, observed(original, enter, self.boundary), chosen))

    def observe_method(self, owner: type, name: str, enter: Enter) -> None:
        """Observe a method of a class that may be the user's, without cloudpickle or dill copying our wrapper."""
        original, entry = getattr(owner, name), inspect.getattr_static(owner, name)
        function = _Function.of(observed(original, enter, self.boundary), (getattr, (owner, name)))
        self.replace(owner, name, _Method(entry, function, name == "__new__" or isinstance(entry, staticmethod)))

    def observe_function(self, module: Any, name: str, enter: Enter) -> None:
        """Observe a function that a module exports, and keep it picklable."""
        original = getattr(module, name)
        # If the original is defined under this very name, pickle's lookup finds the stand-in, so pickle it by name.
        by_name = getattr(original, "__module__", "") == module.__name__ and not inspect.ismethod(original)
        pickled = original.__name__ if by_name else (operator.getitem, ([original], 0))
        self.replace(module, name, _Function.of(observed(original, enter, self.boundary), pickled))

    def add_hook(self, hooks: Any, hook: Callable[..., None]) -> None:
        """Add a hook to one of PyTorch's global `OrderedDict`s of hooks, and leave it out of any pickle of that.

        cloudpickle and dill copy the globals of an optimizer's `step`. PyTorch's own functions for registering are not
        used, because they would change the numbers of the program's hooks.
        """

        def reduce(_: int) -> tuple[Any, ...]:
            return type(hooks), (), None, None, iter([pair for pair in hooks.items() if not _is_wrapper(pair[1])])

        if "__reduce_ex__" not in vars(hooks):
            self.replace(hooks, "__reduce_ex__", reduce)
        self.on_undo(functools.partial(hooks.pop, -id(hook), None))
        hooks[-id(hook)] = hook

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
