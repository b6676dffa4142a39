"""Judge whether a batch is fitted, for losses whose floor is not zero too.

With the weights as they are, the loss is evaluated with other predictions in place of the model's: the same one
for every sample, and the best that a search can find. A batch is fitted when the loss has come most of the way
from the first to the second. Offsets and regularisers are the same in all three, and drop out.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsleuth.capture.core import internals
from gradsleuth.probes.sandbox.sandbox import Sandbox, eager

VANISHED = 0.05  # Of the first loss and of a constant prediction's: fitted, whatever the floor is.
MAX_OF_THE_WAY = 0.75  # Usual regularisers allow this. A softmax before cross entropy stops near 0.5.
NATS = 1.0  # Better than a constant prediction by this much fits a likelihood, which has no floor.
COLLAPSED = 1e-3  # The spread of the predictions over the batch, relative to their size.
SEARCH_STEPS = 40  # A step doubles until it first overshoots, so this covers any usual scale of target.
GROWTH = 1.2  # Of a step after that: Rprop's own, with which it settles.
BOTTOMLESS = 1e6  # Times the loss. Only a search whose step doubled throughout gets this far below zero.
SAME = 1e-4  # Relative. Losses this near differ by no more than the search is unsure of.


@dataclasses.dataclass(frozen=True)
class Fit:
    loss: float
    constant: float | None = None
    """The loss if every sample gets the mean prediction."""
    floor: float | None = None
    spread: float | None = None
    fitted: bool = False
    near_zero: bool = False
    constant_is_best: bool = False
    """The floor is not zero, and one prediction for all samples reaches it."""

    @property
    def collapsed(self) -> bool:
        return self.spread is not None and self.spread < COLLAPSED

    @property
    def bottomless(self) -> bool:
        return self.floor is not None and self.floor < -BOTTOMLESS * (1 + abs(self.loss))


class FitJudge:
    def __init__(self, box: Sandbox, evaluate: Callable[[], Tensor]) -> None:
        self._evaluate = evaluate
        returned: dict[nn.Module, list[Tensor]] = {}

        def note(module: nn.Module, _: object, output: object) -> None:
            returned.pop(module, None)
            returned[module] = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]

        with eager(), contextlib.ExitStack() as stack:
            for module in box.model.modules():
                if not isinstance(module, internals.SCRIPTED):  # Which takes no hooks.
                    stack.enter_context(module.register_forward_hook(note))
            evaluate()
        # A module that returns a scalar has computed the loss itself.
        predictors = [m for m, outputs in returned.items() if outputs and all(t.ndim for t in outputs)]
        layers = [m for m in predictors if next(m.parameters(recurse=False), None) is not None]
        whole = box.model in predictors and not any(map(_may_be_asserted_on, returned[box.model]))
        self._outlets = list(dict.fromkeys([box.model] * whole + layers[-1:]))
        """Whose outputs count as the predictions: the model's or, where the loss constrains those, its last layer's."""

    def quickly(self, first: float) -> Fit:
        """In two forward passes. It recognises only a loss that has all but vanished."""
        if not self._outlets:
            loss = self._evaluate().item()
            return Fit(loss, fitted=0 <= loss <= VANISHED * first, near_zero=0 <= loss <= VANISHED * first)
        loss, predictions = self._observe(self._outlets[0])
        constant = self._constant(self._outlets[0], predictions)
        spreads = [float((p - _mean(p)).norm() / p.norm()) if p.any() else 0.0 for p in predictions if _has_rows(p)]
        vanished = 0 <= loss <= VANISHED * min(first, constant if spreads and constant is not None else first)
        return Fit(loss, constant, None, max(spreads, default=None), vanished, vanished)

    def thoroughly(self, first: float) -> Fit:
        quick = self.quickly(first)
        loss, bounds = quick.loss, None
        if quick.fitted or not math.isfinite(loss):
            return quick
        for outlet in self._outlets:
            bounds = self._bounds(outlet) or bounds
            if bounds is not None and bounds[1] >= 0:  # Free log-probabilities, say, go below zero without end.
                break
        if bounds is None:
            return dataclasses.replace(quick, fitted=first - loss >= MAX_OF_THE_WAY * abs(first) > 0)
        constant, floor = bounds
        fit, slack = Fit(loss, constant, floor, quick.spread), SAME * abs(floor)
        negligible = slack + max(min(SAME * (first - floor), VANISHED * (loss - floor)), 0)
        if quick.spread is not None and constant - floor > negligible:
            closed = constant - loss >= MAX_OF_THE_WAY * (constant - floor)
            return dataclasses.replace(fit, fitted=closed or (floor < 0 and constant - loss >= NATS and loss < first))
        # There is one sample, or the targets are equal, or the loss compares each prediction with all of them.
        if quick.spread is not None and floor > SAME * first and constant - floor <= slack:
            return dataclasses.replace(fit, constant_is_best=True)
        return dataclasses.replace(fit, fitted=loss - floor <= (1 - MAX_OF_THE_WAY) * (first - floor) + slack)

    def _bounds(self, outlet: nn.Module) -> tuple[float, float] | None:
        """The loss of a good constant prediction, and the least of any."""
        predictions = self._observe(outlet)[1]
        floor, best = self._search(outlet, predictions)
        constants = [value for each in (predictions, best) if (value := self._constant(outlet, each)) is not None]
        return (min(constants), min(floor, *constants)) if constants and math.isfinite(floor) else None

    def _observe(self, outlet: nn.Module) -> tuple[float, list[Tensor]]:
        predictions: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            predictions.append(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True))
            return tensor

        return self._through(outlet, keep).item(), predictions

    def _constant(self, outlet: nn.Module, predictions: list[Tensor]) -> float | None:
        result = self._with(outlet, [_mean(p).expand_as(p) for p in predictions])
        return result.item() if result is not None else None

    def _search(self, outlet: nn.Module, predictions: list[Tensor]) -> tuple[float, list[Tensor]]:
        """The least loss, by Rprop, and where the search ended. Infinite if the loss refuses arbitrary values."""
        free = [prediction.clone().requires_grad_() for prediction in predictions]
        steps = [torch.full_like(p, 0.1 * float(p.abs().mean()) or 0.1) for p in predictions]
        signs, best = [torch.zeros_like(p) for p in predictions], math.inf
        growths = [torch.full_like(p, 2.0) for p in predictions]
        for _ in range(SEARCH_STEPS):
            result = self._with(outlet, free)
            if result is None or not result.requires_grad:
                return best if best < 0 else math.inf, predictions
            best = min(best, result.item())
            try:
                gradients = torch.autograd.grad(result, free, retain_graph=True, materialize_grads=True)
            except RuntimeError:  # Reentrant checkpointing refuses this. Training has run the plain backward pass.
                return math.inf, predictions
            for tensor, gradient, step, sign, growth in zip(free, gradients, steps, signs, growths, strict=True):
                agreement = gradient.sign() * sign
                growth.masked_fill_(agreement < 0, GROWTH)
                step *= torch.where(agreement < 0, 0.5, growth**agreement)
                sign.copy_(gradient.sign().masked_fill(agreement < 0, 0))
                tensor.data.sub_(step * sign)
        return best, [tensor.detach() for tensor in free]

    def _with(self, outlet: nn.Module, predictions: list[Tensor]) -> Tensor | None:
        remaining = iter(predictions)
        try:
            result = self._through(outlet, lambda tensor: next(remaining, tensor).to(tensor.dtype).clone())
        except (RuntimeError, ValueError):  # As from a loss that checks for probabilities.
            self._evaluate()  # If it fails on the model's own predictions too, the error is the user's to see.
            return None
        return result if math.isfinite(result.item()) else None

    def _through(self, outlet: nn.Module, replace: Callable[[Tensor], Tensor]) -> Tensor:
        def hook(module: nn.Module, _: object, output: object) -> Any:
            return tree_map_only(Tensor, lambda t: replace(t) if t.requires_grad and not t.is_complex() else t, output)

        with eager(), outlet.register_forward_hook(hook):
            return self._evaluate()


def _may_be_asserted_on(output: Tensor) -> bool:
    """Binary cross entropy of a value outside [0, 1] is an exception on the CPU, and ruins a GPU's context."""
    return not output.is_cpu and not output.is_complex() and bool(((output >= 0) & (output <= 1)).all())


def _has_rows(prediction: Tensor) -> bool:
    return prediction.shape[0] > 1 or math.prod(prediction.shape[:-1]) > 1


def _mean(prediction: Tensor) -> Tensor:
    """Over the batch or, in a batch of one sequence or image, over its positions."""
    dimensions = (0,) if prediction.shape[0] > 1 or prediction.ndim == 1 else tuple(range(prediction.ndim - 1))
    return prediction.mean(dimensions, keepdim=True)
