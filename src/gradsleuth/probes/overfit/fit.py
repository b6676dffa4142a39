"""Judge whether a batch is fitted, even if the floor of the loss (its lowest possible value) is not zero.

The loss is evaluated at the current weights with two substitutes for the model's predictions: the same prediction for
every sample, and the best predictions that a search can find. A batch is fitted when the real loss has come most of
the way from the first value to the second. Offsets and regularisers are equal in all three, so they cancel.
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
from gradsleuth.probes.sandbox.sandbox import eager

VANISHED = 0.05  # Below this fraction of both the first loss and a constant prediction's, any loss counts as fitted.
MIN_PROGRESS = 0.75  # Usual regularisers allow this fraction of the way. A softmax before cross entropy stops near 0.5.
MIN_NATS = 1.0  # A likelihood has no floor, and is fitted when it beats a constant prediction by this much.
COLLAPSED = 1e-3  # Predictions have collapsed if they vary over the batch by less than this fraction of their size.
SEARCH_STEPS = 40  # The search's step doubles until it first overshoots, so this covers any usual scale of target.
GROWTH = 1.2  # After an overshoot the step grows by this factor, which is Rprop's own and lets the search converge.
UNBOUNDED = 1e6  # Only a search whose step doubled throughout gets this many times the loss below zero.
SEARCH_TOLERANCE = 1e-4  # The search cannot distinguish losses whose relative difference is below this.


@dataclasses.dataclass(frozen=True)
class Fit:
    """A loss, and how it compares with the losses that other predictions would give."""

    loss: float
    constant: float | None = None
    """The loss if every sample gets the mean prediction."""
    floor: float | None = None
    spread: float | None = None
    """The variation of the predictions over the batch, relative to their size."""
    fitted: bool = False
    near_zero: bool = False
    constant_is_best: bool = False
    """Whether the floor is not zero, and one prediction for all samples reaches it."""

    @property
    def collapsed(self) -> bool:
        return self.spread is not None and self.spread < COLLAPSED

    @property
    def unbounded(self) -> bool:
        return self.floor is not None and self.floor < -UNBOUNDED * (1 + abs(self.loss))


class FitJudge:
    def __init__(self, model: nn.Module, evaluate: Callable[[], Tensor]) -> None:
        self._evaluate = evaluate
        returned: dict[nn.Module, list[Tensor]] = {}

        def on_forward(module: nn.Module, _: object, output: object) -> None:
            returned.pop(module, None)
            returned[module] = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]

        with eager(), contextlib.ExitStack() as stack:
            for module in model.modules():
                if not isinstance(module, internals.SCRIPTED):  # A scripted module accepts no hooks.
                    stack.enter_context(module.register_forward_hook(on_forward))
            evaluate()
        # A module that returns a scalar has computed the loss itself.
        predictors = [m for m, outputs in returned.items() if outputs and all(t.ndim for t in outputs)]
        layers = [m for m in predictors if next(m.parameters(recurse=False), None) is not None]
        self.last_layer = layers[-1] if layers else None
        whole = model in predictors and not any(map(_may_be_asserted_on, returned[model]))
        self._heads = list(dict.fromkeys([model] * whole + layers[-1:]))
        """The modules whose outputs are the predictions: the model or, if the loss constrains those, its last layer."""

    def judge_quickly(self, first: float) -> Fit:
        """Judge the fit in two forward passes, which recognises only a loss that has almost vanished."""
        if not self._heads:
            loss = self._evaluate().item()
            return Fit(loss, fitted=0 <= loss <= VANISHED * first, near_zero=0 <= loss <= VANISHED * first)
        loss, predictions = self._observe(self._heads[0])
        constant = self._constant(self._heads[0], predictions)
        spreads = [float((p - _mean(p)).norm() / p.norm()) if p.any() else 0.0 for p in predictions if _has_rows(p)]
        vanished = 0 <= loss <= VANISHED * min(first, constant if spreads and constant is not None else first)
        return Fit(loss, constant, None, max(spreads, default=None), vanished, vanished)

    def judge_thoroughly(self, first: float) -> Fit:
        """Judge the fit against the floor of the loss, which this searches for."""
        quick = self.judge_quickly(first)
        loss, bounds = quick.loss, None
        if quick.fitted or not math.isfinite(loss):
            return quick
        for head in self._heads:
            bounds = self._bounds(head) or bounds
            if bounds is not None and bounds[1] >= 0:  # Unconstrained log-probabilities, say, have no floor.
                break
        if bounds is None:
            return dataclasses.replace(quick, fitted=first - loss >= MIN_PROGRESS * abs(first) > 0)
        constant, floor = bounds
        fit, slack = Fit(loss, constant, floor, quick.spread), SEARCH_TOLERANCE * abs(floor)
        negligible = slack + max(min(SEARCH_TOLERANCE * (first - floor), VANISHED * (loss - floor)), 0)
        if quick.spread is not None and constant - floor > negligible:
            closed = constant - loss >= MIN_PROGRESS * (constant - floor)
            likely = floor < 0 and constant - loss >= MIN_NATS and loss < first
            return dataclasses.replace(fit, fitted=closed or likely)
        # There is one sample, or the targets are equal, or the loss compares each prediction with all of them.
        if quick.spread is not None and floor > SEARCH_TOLERANCE * first and constant - floor <= slack:
            return dataclasses.replace(fit, constant_is_best=True)
        return dataclasses.replace(fit, fitted=loss - floor <= (1 - MIN_PROGRESS) * (first - floor) + slack)

    def _bounds(self, head: nn.Module) -> tuple[float, float] | None:
        """Return the loss of a good constant prediction, and the lowest loss of any predictions."""
        predictions = self._observe(head)[1]
        floor, best = self._search(head, predictions)
        constants = [value for each in (predictions, best) if (value := self._constant(head, each)) is not None]
        return (min(constants), min(floor, *constants)) if constants and math.isfinite(floor) else None

    def _observe(self, head: nn.Module) -> tuple[float, list[Tensor]]:
        predictions: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            predictions.append(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True))
            return tensor

        return self._evaluate_replacing(head, keep).item(), predictions

    def _constant(self, head: nn.Module, predictions: list[Tensor]) -> float | None:
        # A step that returns its loss, as Lightning's does, is told by that loss's graph.
        result = self._loss_with(head, [_mean(p).requires_grad_().expand_as(p) for p in predictions])
        return result.item() if result is not None else None

    def _search(self, head: nn.Module, predictions: list[Tensor]) -> tuple[float, list[Tensor]]:
        """Return the lowest loss that Rprop finds (infinity if the loss rejects free values), and its predictions."""
        free = [prediction.clone().requires_grad_() for prediction in predictions]
        steps = [torch.full_like(p, 0.1 * float(p.abs().mean()) or 0.1) for p in predictions]
        signs, best = [torch.zeros_like(p) for p in predictions], math.inf
        growths = [torch.full_like(p, 2.0) for p in predictions]
        for _ in range(SEARCH_STEPS):
            result = self._loss_with(head, free)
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

    def _loss_with(self, head: nn.Module, predictions: list[Tensor]) -> Tensor | None:
        remaining = iter(predictions)
        try:
            result = self._evaluate_replacing(head, lambda tensor: next(remaining, tensor).to(tensor.dtype).clone())
        except (RuntimeError, ValueError):  # A loss may check that its inputs are probabilities.
            self._evaluate()  # If the loss also fails on the model's own predictions, the user should see that error.
            return None
        return result if math.isfinite(result.item()) else None

    def _evaluate_replacing(self, head: nn.Module, replace: Callable[[Tensor], Tensor]) -> Tensor:
        def hook(module: nn.Module, _: object, output: object) -> Any:
            return tree_map_only(Tensor, lambda t: replace(t) if t.requires_grad and not t.is_complex() else t, output)

        with eager(), head.register_forward_hook(hook):
            return self._evaluate()


def _may_be_asserted_on(output: Tensor) -> bool:
    """Detect probabilities on a GPU, where binary cross entropy of a value outside [0, 1] corrupts the context."""
    return not output.is_cpu and not output.is_complex() and bool(((output >= 0) & (output <= 1)).all())


def _has_rows(prediction: Tensor) -> bool:
    return prediction.shape[0] > 1 or math.prod(prediction.shape[:-1]) > 1


def _mean(prediction: Tensor) -> Tensor:
    """Return the mean over the batch or, in a batch of one sequence or image, over its positions."""
    dimensions = (0,) if prediction.shape[0] > 1 or prediction.ndim == 1 else tuple(range(prediction.ndim - 1))
    return prediction.mean(dimensions, keepdim=True)
