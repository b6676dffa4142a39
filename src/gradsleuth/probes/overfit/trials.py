"""Train on the one batch, each time from the user's own state."""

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

RISE = 0.1  # Of the first loss, in one step. On a fixed batch only an overshoot does that.
FALLING = 0.01  # Of the loss, over the last fifth of the steps: it has not levelled off.
LOOK_AGAIN = 0.5  # After a look that found no fit, the loss must fall to this share of what it was.


class TrialWatcher(Protocol):
    """The methods of a watcher that a trial calls, so that the rules can look for the cause of a failure."""

    def start(self) -> object: ...
    def paused(self) -> contextlib.AbstractContextManager[object]: ...
    def finish(self, ending: Ending, error: BaseException | None, /) -> object: ...


@dataclass(frozen=True)
class FitTrial:
    rate: float
    """The highest of the groups'."""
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
    def __init__(self, box: Sandbox, optimizer: torch.optim.Optimizer, steps: int) -> None:
        self._box, self._optimizer, self._steps = box, optimizer, steps
        self._needs_closure = bool(required_arguments(type(optimizer).step)[1:])
        self._streams = StateSnapshot(*(item for item in box.referred if isinstance(item, torch.Generator)))
        self._sign = -1 if all(group.get("maximize") for group in optimizer.param_groups) else 1
        self._refusal: RuntimeError | None = None
        self._reset(1.0)
        self._judge = FitJudge(box, self._to_minimise)

    def run(self, factor: float, watcher: TrialWatcher | None = None) -> FitTrial:
        """With every learning rate times `factor`, until the loss has vanished or the steps are used up."""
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
                        fit = self._judge.quickly(losses[0])
                    if fit.fitted:
                        return FitTrial(rate, losses, fit)
                    target = LOOK_AGAIN * value if value else -1.0
            ending = Ending.COMPLETED if trainable else Ending.CRASHED
        finally:
            if watcher is not None:
                watcher.finish(ending, self._refusal)
            self._refusal = None
        return FitTrial(rate, losses, self._judge.thoroughly(losses[0]))

    def update_ratios(self) -> dict[str, float]:
        """For each trainable layer, the norm of the first update over that of the weights."""
        self._reset(1.0)
        named = [
            (n, p, p.detach().to("cpu", copy=True)) for n, p in self._box.model.named_parameters() if p.requires_grad
        ]
        self._step()
        norms: dict[str, tuple[float, float]] = {}
        for name, parameter, before in named:
            layer = name.rpartition(".")[0] or name
            update, weight = norms.get(layer, (0.0, 0.0))
            change = parameter.detach().cpu() - before
            norms[layer] = (
                math.hypot(update, change.abs().double().norm()),
                math.hypot(weight, before.abs().double().norm()),
            )
        return {layer: update / weight for layer, (update, weight) in norms.items() if weight}

    def _reset(self, factor: float) -> float:
        self._box.snapshot.restore()
        self._box.clear_gradients()
        for module in self._box.modules.values():
            if isinstance(module, internals.DROPOUTS):
                module.p = 0.0  # With one fixed mask for each sample, a model could fit without its inputs.
        for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            vars(self._optimizer).get(name, {}).clear()  # They may update an average or a scheduler, out of our reach.
        for group in self._optimizer.param_groups:
            if group.get("lr") is not None:  # A scheduler's warm-up starts near zero, and leaves its peak here.
                group["lr"] = max(group["lr"], group.get("max_lr", group.get("initial_lr", 0.0))) * factor
        return max(float(group.get("lr") or 0.0) for group in self._optimizer.param_groups)

    def _evaluate(self) -> Tensor:
        self._streams.restore()  # The noise that a loss draws is a part of the batch.
        return self._box.evaluate()

    def _to_minimise(self) -> Tensor:
        return self._sign * self._evaluate()

    def _step(self) -> tuple[float, bool]:
        """The loss before the step, and whether it had a gradient."""
        seen: list[tuple[float, bool]] = []

        def closure() -> Tensor:
            self._optimizer.zero_grad()
            for module in (self._box.model, *self._box.other_modules):
                module.zero_grad()
            result = self._evaluate()
            if result.requires_grad:
                result.backward(retain_graph=self._box.shares_graph)
            else:
                try:
                    result.backward()
                except RuntimeError as error:  # The watcher finds the cut in the pass that is refused.
                    self._refusal = error
            seen.append((self._sign * result.item(), result.requires_grad))
            return result

        if self._needs_closure:
            self._optimizer.step(closure)  # type: ignore[arg-type]
        else:
            closure()
            self._optimizer.step()
        return seen[0]
