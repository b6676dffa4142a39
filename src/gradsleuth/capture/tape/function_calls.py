"""Observe the arguments and results of a custom `autograd.Function`, and call it again without its real context."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.capture.core.object_inspection import class_tree
from gradsleuth.capture.core.patches import Leave, Patches
from gradsleuth.capture.tape import saved_tensors


@dataclass(frozen=True)
class FunctionInvocation:
    """One call of a custom Function's forward or backward."""

    name: str
    """The class and the method, such as "Pool.backward"."""
    method: Callable[..., Any]
    arguments: dict[str, Any]
    """The arguments by name, followed by the attributes of the context."""
    rerun: Callable[..., Any]
    """A function that calls the method again. It takes the values of `arguments` in order."""


def install(patches: Patches, observer: Callable[[FunctionInvocation], Leave | None]) -> None:
    def enter(function: type, name: str, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        call = None if kwargs else _describe(f"{function.__name__}.{name}", getattr(function, name).__wrapped__, args)
        return None if call is None else observer(call)

    for function in class_tree(torch.autograd.Function):
        for name in ("forward", "backward"):
            method = vars(function).get(name)
            if isinstance(method, staticmethod) and _is_an_extension(method.__func__):
                patches.observe_method(function, name, functools.partial(enter, function, name))


def _is_an_extension(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and authors[code.co_filename] in (Author.USER, Author.PACKAGE)


def _describe(name: str, method: Callable[..., Any], args: list[Any]) -> FunctionInvocation | None:
    code = inspect.unwrap(method).__code__
    names = [*code.co_varnames[: code.co_argcount], *(f"argument {n + 1}" for n in range(code.co_argcount, len(args)))]
    arguments = dict(zip(names, args, strict=False))
    context: Any = args[0] if args else None
    if not isinstance(context, FunctionCtx):
        return FunctionInvocation(name, method, arguments, method)
    del arguments[names[0]]
    count = len(arguments)
    state = {**vars(context), "needs_input_grad": context.needs_input_grad}  # type: ignore[attr-defined]
    if name.endswith("backward"):
        saved = saved_tensors.saved_by_function(context)
        if saved is None:
            return None
        state["saved_tensors"] = saved
    arguments |= {f"ctx.{key}": value for key, value in state.items()}
    keys = list(state)

    def again(*given: Any) -> Any:
        stand_in = FunctionCtx()
        vars(stand_in).update(zip(keys, given[count:], strict=True))
        return method(stand_in, *(each.detach() if isinstance(each, Tensor) else each for each in given[:count]))

    return FunctionInvocation(name, method, arguments, again)
