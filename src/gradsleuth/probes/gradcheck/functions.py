"""Find the autograd Function whose backward is not the derivative of its forward.

When the parameters move a little, the change of a Function's outputs, times the gradients that it is given,
equals the change of its inputs, times the gradients that it returns. One backward pass and two forward passes
test that for every call at once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import definition, user_site
from gradsleuth.capture.core.values import in_backward
from gradsleuth.facts.subjects import Site
from gradsleuth.probes.gradcheck.differences import NOISES, SHORTER, STEADY, WRONG, Direction
from gradsleuth.probes.gradcheck.replica import Move, ParameterCopy, RepeatableLoss, real
from gradsleuth.probes.gradcheck.stops import running_module

Tensors = Sequence[Tensor | None]


@dataclass(eq=False)
class FunctionApplication:
    function: Any
    site: Site | None
    backward_at: Site | None
    module: nn.Module | None
    technique: str = ""
    """The known technique that it has the form of."""
    incoming: Tensors = ()
    returned: Tensors = ()
    products: list[tuple[float, float]] = field(default_factory=list)
    """For each later pass, the outputs times `incoming` and the inputs times `returned`."""


@dataclass(frozen=True)
class Imbalance:
    call: FunctionApplication
    true: float
    claimed: float


class FunctionAudit:
    def __init__(self, replica: RepeatableLoss, functions: Sequence[Any]) -> None:
        self._replica, self._functions = replica, functions
        self._calls: list[FunctionApplication] = []
        self._by_node: dict[int, FunctionApplication] = {}
        self._replay: Iterator[FunctionApplication] | None = None
        with self._wrapped():
            replica.gradients()

    def imbalances(self, direction: Direction, group: Sequence[ParameterCopy]) -> list[Imbalance]:
        """Nearest the loss first."""
        usual, short = (self._measure(direction.move(group, f), direction.move(group, -f)) for f in (1.0, SHORTER))
        found = []
        for call in reversed(self._calls):
            if call in usual and call in short:
                (true, claimed), (short_true, short_claimed) = usual[call], short[call]
                gap = claimed - true
                steady = abs((short_claimed - short_true) / SHORTER - gap) <= STEADY * abs(gap)
                if steady and abs(gap) > WRONG * max(abs(true), abs(claimed)) + NOISES * direction.noise:
                    call.technique = call.technique or ("" if true else "a surrogate gradient for a step function")
                    found.append(Imbalance(call, true, claimed))
        return found

    def _measure(self, *moves: Move) -> dict[FunctionApplication, tuple[float, float]]:
        for call in self._calls:
            call.products.clear()
        with self._wrapped():
            for move in moves:
                self._replay = iter(self._calls)
                self._replica.loss(move)
        pairs = {call: call.products for call in self._calls if len(call.products) == len(moves)}
        return {call: ((a[0] - b[0]) / 2, (a[1] - b[1]) / 2) for call, (a, b) in pairs.items()}

    @contextlib.contextmanager
    def _wrapped(self) -> Iterator[None]:
        """Autograd looks both methods up at each call, even through an `apply` that was bound long ago."""
        with contextlib.ExitStack() as stack:
            for function in self._functions:
                for name, wrapper in (("forward", self._forward), ("backward", self._backward)):
                    original = getattr(function, name)
                    if name in vars(function):
                        stack.callback(setattr, function, name, vars(function)[name])
                    else:
                        stack.callback(delattr, function, name)
                    wrapped = functools.wraps(original)(functools.partial(wrapper, function, original))
                    setattr(function, name, staticmethod(wrapped))
            yield

    def _forward(self, function: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if in_backward():
            return original(*args, **kwargs)
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        inputs, staircases = _copies(args[has_context:]), self._replica.stops.staircases
        if self._replay is None:
            self._calls.append(
                FunctionApplication(function, user_site(), definition(function.backward), running_module())
            )
            self._by_node[values.nodes_made() - 1] = self._calls[-1]
        call = self._calls[-1] if self._replay is None else next(self._replay, None)
        result = original(*args, **kwargs)
        outputs = _copies(result)
        if self._replay is None and call is not None:
            if self._replica.stops.staircases > staircases:
                call.technique = "a straight-through estimator"
            elif _any_equal(inputs, outputs):
                call.technique = "a layer that reverses, scales or clips gradients"
        elif call is not None and call.function is function and call.incoming:
            call.products.append((_product(outputs, call.incoming), _product(inputs, call.returned)))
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
