"""Find the autograd Function whose backward is not the derivative of its forward.

When the parameters move a little, the change of a Function's outputs times the gradients that it receives must equal
the change of its inputs times the gradients that it returns. One backward pass, and two forward passes for each step
size, test that for every call at once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.facts.subjects import Site
from gradsleuth.probes.gradcheck.differences import SHORT_STEP, FiniteDifference, function_differs
from gradsleuth.probes.gradcheck.directions import Direction
from gradsleuth.probes.gradcheck.repeatable_loss import ParameterCopy, RepeatableLoss, real
from gradsleuth.probes.gradcheck.stops import running_module

Tensors = Sequence[Tensor | None]


@dataclass(eq=False)
class FunctionApplication:
    """One call of a custom Function in the forward pass, with the gradients that went through its backward."""

    function: Any
    site: Site | None
    module: nn.Module | None
    technique: str = ""
    """The known technique that the call resembles, such as a straight-through estimator."""
    incoming: Tensors = ()
    returned: Tensors = ()
    products: list[tuple[float, float]] = field(default_factory=list)
    """For each later forward pass, the outputs times `incoming` and the inputs times `returned`."""


FunctionMismatch = tuple[FunctionApplication, FiniteDifference]


class FunctionAudit:
    def __init__(self, loss: RepeatableLoss, functions: Sequence[Any]) -> None:
        self._loss, self._functions = loss, functions
        self._calls: list[FunctionApplication] = []
        self._by_node: dict[int, FunctionApplication] = {}
        self._remaining: Iterator[FunctionApplication] | None = None  # This is None in the first forward pass.
        with self._wrapped():
            loss.gradients()

    def mismatches(self, direction: Direction, group: Sequence[ParameterCopy]) -> list[FunctionMismatch]:
        """Return the calls whose backward is wrong when `group` moves, starting with the call nearest the loss."""
        usual, short = (self._measure(direction, group, factor) for factor in (1.0, SHORT_STEP))
        found = []
        for call in reversed(self._calls):
            if call in usual and call in short and function_differs(usual[call], short[call], direction.rounding.noise):
                if not (call.technique or usual[call].measured):
                    call.technique = "a surrogate gradient for a step function"
                found.append((call, usual[call]))
        return found

    def _measure(
        self, direction: Direction, group: Sequence[ParameterCopy], factor: float
    ) -> dict[FunctionApplication, FiniteDifference]:
        for call in self._calls:
            call.products.clear()
        with self._wrapped():
            for sign in (1, -1):
                self._remaining = iter(self._calls)
                self._loss.evaluate(direction.move(group, sign * factor))
        found = {}
        for call in self._calls:
            if len(call.products) == 2:
                true, claimed = ((ahead - behind) / (2 * factor) for ahead, behind in zip(*call.products, strict=True))
                found[call] = FiniteDifference(claimed, true)
        return found

    @contextlib.contextmanager
    def _wrapped(self) -> Iterator[None]:
        """Wrap each Function's two methods. Autograd looks them up at each call, even through a bound `apply`."""
        with contextlib.ExitStack() as stack:
            for function in self._functions:
                for name, wrapper in (("forward", self._forward), ("backward", self._backward)):
                    original = getattr(function, name)
                    wrapped = functools.wraps(original)(functools.partial(wrapper, function, original))
                    stack.enter_context(mock.patch.object(function, name, staticmethod(wrapped)))
            yield

    def _forward(self, function: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if values.in_backward():
            return original(*args, **kwargs)
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        inputs, step_functions = _copies(args[has_context:]), self._loss.stops.step_functions
        if self._remaining is not None:
            call, result = next(self._remaining, None), original(*args, **kwargs)
            if call is not None and call.function is function and call.incoming:
                call.products.append((_product(_copies(result), call.incoming), _product(inputs, call.returned)))
            return result
        call = FunctionApplication(function, user_site(), running_module())
        self._calls.append(call)
        self._by_node[values.next_sequence_number() - 1] = call
        result = original(*args, **kwargs)
        if self._loss.stops.step_functions > step_functions:
            call.technique = "a straight-through estimator"
        elif _any_equal(inputs, _copies(result)):
            call.technique = "a layer that reverses, scales or clips gradients"
        return result

    def _backward(self, function: Any, original: Callable[..., Any], context: Any, *gradients: Any) -> Any:
        incoming = _copies(gradients)
        result = original(context, *gradients)
        if (call := self._by_node.get(context._sequence_nr())) is not None:
            call.incoming, call.returned = incoming, _copies(result)
            if not call.technique and sum(t is not None for t in call.returned) == 1:
                call.technique = "a straight-through estimator" if _any_equal(incoming, call.returned) else ""
        return result


def _copies(items: object) -> Tensors:
    with values.unobserved():
        each = items if isinstance(items, tuple) else (items,)
        return [item.detach().to_dense().clone() if isinstance(item, Tensor) else None for item in each]


def _any_equal(these: Tensors, those: Tensors) -> bool:
    with values.unobserved():
        pairs = ((a, b) for a in these for b in those if a is not None and b is not None)
        return any(a.dtype == b.dtype and a.device == b.device and torch.equal(a, b) for a, b in pairs)


def _product(tensors: Tensors, gradients: Tensors) -> float:
    with values.unobserved():
        pairs = [(t, g) for t, g in zip(tensors, gradients, strict=False) if t is not None and g is not None]
        # A gradient may have more dimensions than its input, which autograd then sums over.
        return sum(float((real(t) * real(g)).nansum()) for t, g in pairs if t.shape == g.shape[g.ndim - t.ndim :])
