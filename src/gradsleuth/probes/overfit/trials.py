"""Train on one batch at several learning rates, each time starting from the user's own state."""

from __future__ import annotations

import contextlib
import itertools
import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from gradsleuth.capture.core import internals
from gradsleuth.facts.loop import Ending
from gradsleuth.probes.overfit.fit import VANISHED, Fit, FitJudge
from gradsleuth.probes.sandbox.sandbox import Sandbox, required_arguments
from gradsleuth.probes.sandbox.snapshot import StateSnapshot

RISE = 0.1  # On a fixed batch, only an overshoot raises the loss by this fraction of its first value in one step.
FALLING = 0.01  # A loss that falls by this fraction over the last fifth of the steps has not levelled off.
RETEST_AT = 0.5  # After a test that found no fit, the next waits until the loss has fallen to this fraction.


class TrialWatcher(Protocol):
    """The methods of a watcher that a trial calls, so that the rules can look for the cause of a failure."""

    def start(self) -> object: ...
    def paused(self) -> contextlib.AbstractContextManager[object]: ...
    def finish(self, ending: Ending, error: BaseException | None, /) -> object: ...


@dataclass(frozen=True)
class FitTrial:
    rate: float
    """The highest learning rate among the parameter groups."""
    losses: list[float]
    fit: Fit

    @property
    def diverged(self) -> bool:
        return not self.fit.loss <= self.losses[0] + RISE * abs(self.losses[0])

    @property
    def overshot(self) -> bool:
        rises = (after - before for before, after in itertools.pairwise(self.losses))
        return self.diverged or any(rise > RISE * abs(self.losses[0]) for rise in rises)

    @property
    def still_falling(self) -> bool:
        earlier = min(self.losses[: len(self.losses) * 4 // 5 + 1])
        return earlier - self.fit.loss > FALLING * abs(earlier)


class FitTrials:
    def __init__(self, sandbox: Sandbox, optimizer: torch.optim.Optimizer, steps: int) -> None:
        self._sandbox, self._optimizer, self._steps = sandbox, optimizer, steps
        self._needs_closure = bool(required_arguments(type(optimizer).step)[1:])
        self._generators = StateSnapshot(*(item for item in sandbox.referred if isinstance(item, torch.Generator)))
        self._sign = -1 if all(group.get("maximize") for group in optimizer.param_groups) else 1
        self._backward_error: RuntimeError | None = None
        self._reset(1.0)
        self._judge = FitJudge(sandbox.model, lambda: self._sign * self._evaluate())

    def run(self, factor: float, watcher: TrialWatcher | None = None) -> FitTrial:
        """Train with every learning rate times `factor`, until the loss has vanished or the steps are used up."""
        rate = self._reset(factor)
        losses: list[float] = []
        target, ending, trainable = math.inf, Ending.CRASHED, True
        if watcher is not None:
            watcher.start()
        try:
            while len(losses) < self._steps:
                value, trainable = self._step()
                losses.append(value)
                if not (trainable and math.isfinite(value)):
                    break
                if 0 <= value <= min(target, VANISHED * losses[0]):
                    with watcher.paused() if watcher is not None else contextlib.nullcontext():
                        fit = self._judge.judge_quickly(losses[0])
                    if fit.fitted:
                        return FitTrial(rate, losses, fit)
                    target = RETEST_AT * value if value else -1.0
            ending = Ending.COMPLETED if trainable else Ending.CRASHED
        finally:
            if watcher is not None:
                watcher.finish(ending, self._backward_error)
            self._backward_error = None
        return FitTrial(rate, losses, self._judge.judge_thoroughly(losses[0]))

    def update_ratios(self) -> dict[str, float]:
        """Return, for each trainable layer, the norm of the first update divided by the norm of the weights."""
        self._reset(1.0)
        trainable = {name: tensor for name, tensor in self._sandbox.model.named_parameters() if tensor.requires_grad}
        before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in trainable.items()}
        self._step()
        norms: dict[str, list[float]] = {}
        for name, old in before.items():
            layer, change = name.rpartition(".")[0] or name, trainable[name].detach().cpu() - old
            totals = zip(norms.get(layer, (0.0, 0.0)), (change, old), strict=True)
            norms[layer] = [math.hypot(total, tensor.abs().double().norm()) for total, tensor in totals]
        return {layer: update / weight for layer, (update, weight) in norms.items() if weight}

    def _reset(self, factor: float) -> float:
        """Restore the user's state, multiply the learning rates by `factor`, and return the highest of them."""
        self._sandbox.snapshot.restore()
        self._sandbox.clear_gradients()
        for module in self._sandbox.modules.values():
            if isinstance(module, internals.DROPOUTS):
                module.p = 0.0  # With one fixed mask for each sample, a model could fit without its inputs.
        for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            vars(self._optimizer).get(name, {}).clear()  # A hook may change state that the sandbox cannot restore.
        for group in self._optimizer.param_groups:
            if group.get("lr") is not None:  # A scheduler's warm-up starts near zero, and leaves its peak here.
                group["lr"] = max(group["lr"], group.get("max_lr", group.get("initial_lr", 0.0))) * factor
        return max(float(group.get("lr") or 0.0) for group in self._optimizer.param_groups)

    def _evaluate(self) -> Tensor:
        self._generators.restore()  # The noise that a loss draws is a part of the batch.
        return self._sandbox.evaluate()

    def _step(self) -> tuple[float, bool]:
        """Take one optimizer step, and return the loss before it and whether that loss required a gradient."""
        seen: list[tuple[float, bool]] = []

        def closure() -> Tensor:
            self._optimizer.zero_grad()
            for module in (self._sandbox.model, *self._sandbox.other_modules):
                module.zero_grad()
            result = self._evaluate()
            if result.requires_grad:
                result.backward(retain_graph=self._sandbox.shares_graph)
            else:
                try:
                    result.backward()
                except RuntimeError as error:  # The watcher uses the failed backward pass to find the cut.
                    self._backward_error = error
            seen.append((self._sign * result.item(), result.requires_grad))
            return result

        if self._needs_closure:
            self._optimizer.step(closure)  # type: ignore[arg-type]
        else:
            closure()
            self._optimizer.step()
        return seen[0]
