"""Train with the program's own step, and repeat the beginning of its run with the program's own optimizers."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.step import CannotRun, RepeatableStep, as_cannot_run
from gradsleuth.interventions.subject import Subject
from gradsleuth.interventions.trials import held_out
from gradsleuth.interventions.trials.updates import MAX_OPTIMIZERS, UpdateLog, is_plain
from gradsleuth.probes.overfit.fit import FitJudge
from gradsleuth.probes.sandbox.sandbox import required_arguments

WEIGHT_SAMPLE = 4096  # The size of an update is measured on about this many numbers of each weight.


def descend(
    step: RepeatableStep, batches: Iterable[StepBatch], update: Callable[[], object], *, same_draws: bool = False
) -> Iterator[float]:
    """Yield the loss of each batch and then update the weights, until a loss is not finite."""
    for batch in batches:
        if same_draws:
            step.reset()
        try:
            loss = step.differentiate(batch)
        except CannotRun:  # A loss may refuse predictions that are no longer finite.
            if all(each.isfinite().all() for each in step.parameters.values()):
                raise
            return
        if not math.isfinite(loss):
            return
        yield loss
        with as_cannot_run():
            update()


@dataclass(frozen=True)
class HeldOutLoss:
    """The mean loss of the held-out batches."""

    loss: float
    constant: float = math.inf
    """The loss if every sample of a batch gets the model's mean prediction."""


@dataclass(frozen=True)
class Trial:
    losses: list[float]
    score: HeldOutLoss


@dataclass(frozen=True)
class Variation:
    """How a trial differs from the program."""

    rate_factor: float = 1.0
    clips: bool = True
    applied: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """This makes any other change once the first weights are back, and undoes what restoring them would not."""


class Trials:
    """Each trial has the same first weights, optimizer state, learning rates, batches and random numbers."""

    def __init__(self, subject: Subject, log: UpdateLog) -> None:
        subject.require_loss()
        self.subject, self.step, self.clip = subject, subject.step, log.clip
        trained = set(map(id, self.step.parameters.values()))
        self.optimizers = [
            seen
            for seen in log.optimizers.values()
            if any(id(each) in trained for group in seen.optimizer.param_groups for each in group["params"])
        ]
        self.weights = [each for group in self.groups for each in group["params"] if each.requires_grad]
        if not self.weights or not all(map(is_plain, self.weights)):
            raise CannotRun("no optimizer was seen to step the model's weights whole, as none does under FSDP")
        if len(set(map(id, self.weights))) < len(self.weights) or len(self.optimizers) == MAX_OPTIMIZERS:
            raise CannotRun("the weights have several optimizers each, or an optimizer each")
        if any(required_arguments(type(seen.optimizer).step)[1:] for seen in self.optimizers):
            raise CannotRun("the optimizer evaluates the loss itself, as LBFGS does")
        self.batches = held_out.split(subject)
        self.restore()
        with as_cannot_run():
            self.last_layer = self._judge(self.batches.held_out[0]).last_layer

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for seen in self.optimizers for group in seen.optimizer.param_groups]

    def restore(self) -> None:
        self.step.reset()
        for seen in self.optimizers:
            seen.state.restore()
            seen.weights.restore()
        self.step.reset()  # An optimizer's snapshot has put back the random streams of its own time.

    def run(self, variation: Variation, steps: int) -> Trial:
        self.restore()
        with as_cannot_run(), variation.applied():
            numbers, batches = itertools.count(), itertools.islice(itertools.cycle(self.batches.training), steps)
            losses = list(descend(self.step, batches, lambda: self._update(next(numbers), variation)))
            return Trial(losses, self._score() if len(losses) == steps else HeldOutLoss(math.inf))

    def update_ratio(self) -> float:
        """Return the size of a first update at the highest rate, relative to the weights, for the median matrix."""
        self.restore()
        matrices = [each for each in self.weights if each.ndim > 1] or self.weights

        def samples() -> list[torch.Tensor]:
            return [each.detach().flatten()[:: each.numel() // WEIGHT_SAMPLE + 1].abs().double() for each in matrices]

        before, rates = samples(), list(map(max, self.optimizers[0].rates))
        self.step.differentiate(self.batches.training[0])
        with as_cannot_run():
            self._update(rates.index(max(rates)), Variation())
        pairs = zip(before, samples(), strict=True)
        ratios = [float((new - old).norm() / old.norm()) for old, new in pairs if old.any() and not old.equal(new)]
        return statistics.median([each for each in ratios if math.isfinite(each)] or [0.0])

    def _update(self, number: int, variation: Variation) -> None:
        """One batch stands for a whole window of accumulation, so that the trial's steps are all updates."""
        weights = [each for each in self.weights if each.grad is not None]
        if (window := self.subject.loop.window) > 1:
            for each in weights:
                each.grad *= window
        if self.clip is not None and variation.clips and weights:
            self.clip.function(weights, self.clip.limit)
        for seen in self.optimizers:
            for group, rate in zip(seen.optimizer.param_groups, seen.rates[: number + 1][-1], strict=False):
                if group.get("lr") is not None:
                    group["lr"] = rate * variation.rate_factor
            seen.optimizer.step()
            seen.optimizer.zero_grad()

    def _judge(self, batch: StepBatch) -> FitJudge:
        def loss() -> torch.Tensor:
            self.step.random_streams.restore()
            try:
                return self.step.loss(batch).detach()
            except CannotRun as error:  # The judge expects a loss to refuse some of the predictions that it tries.
                raise RuntimeError(str(error)) from error

        return FitJudge(self.step.model, loss)

    def _score(self) -> HeldOutLoss:
        fits = [self._judge(batch).judge_quickly(math.inf) for batch in self.batches.held_out]
        constants = [math.inf if fit.constant is None or fit.spread is None else fit.constant for fit in fits]
        loss = statistics.fmean(fit.loss for fit in fits)
        return HeldOutLoss(loss, statistics.fmean(constants)) if math.isfinite(loss) else HeldOutLoss(math.inf)
