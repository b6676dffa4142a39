"""A scheduler follows its metric the wrong way, or reads a metric as an epoch number.

`ReduceLROnPlateau` assumes that lower is better unless it has `mode="max"`, so it reads a rising accuracy as a plateau
and cuts the learning rate while the model improves. Every other scheduler reads the argument of `step()` as the
epoch. A validation loss that rises through overfitting is not reported.

Bad:

    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    for x, y in batches:
        train_on(x, y)
        accuracy = (model(inputs).argmax(1) == labels).float().mean()
        scheduler.step(accuracy)

Good:

    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=2)
    for x, y in batches:
        train_on(x, y)
        accuracy = (model(inputs).argmax(1) == labels).float().mean()
        scheduler.step(accuracy)
"""

import re
from dataclasses import dataclass

from gradsleuth.analysis.code import source
from gradsleuth.facts.loop import SchedulerStep
from gradsleuth.facts.subjects import Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, PlotKind, Rule, Severity, on

_LOWER_IS_BETTER = re.compile(r"loss|err|mse|mae|nll|ppl|perplex|cost|[wc]er\b|fid\b|dist|-", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(r"acc(?!um)|f1|auc|iou|dice|bleu|psnr|reward|recall|precision|r2", re.IGNORECASE)
# Only PyTorch's schedulers are known to read their argument as an epoch. A user's own may well take a metric.
_EPOCH_SCHEDULERS = {
    f"{stem}LR"
    for stem in ("Step", "MultiStep", "Exponential", "CosineAnnealing", "Lambda", "Linear", "Polynomial", "OneCycle")
} | {"CosineAnnealingWarmRestarts"}

STEADY = 0.8  # A metric whose name says nothing has a trend if this fraction of its changes go the same way.
LOSS_FALL = 0.9  # The model has improved if the training loss is below this fraction of its first value.
STEPS = 4  # After this many scheduler steps, an argument that goes up and down is taken to be a metric.


@dataclass
class _Metric:
    first: float | None = None
    last: float = 0.0
    rises: int = 0
    falls: int = 0
    fractional: bool = True
    reductions: int = 0


class SchedulerMetric(Rule):
    name = "loop/scheduler-metric"
    plots = (PlotKind.LEARNING_RATE,)
    framework_settings = (FrameworkSetting.MONITORED_METRIC,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding", "loop/scheduler-rhythm")

    def start(self) -> None:
        self._metrics: BoundedDict[Scheduler, _Metric] = BoundedDict(_Metric)

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        if fact.argument is None or self.has_reported(fact.site):
            return
        metric, schedule = self._metrics[fact.scheduler], self.run.schedules[fact.scheduler]
        if metric.first is None:
            metric.first = fact.argument
        else:
            metric.rises += fact.argument > metric.last
            metric.falls += fact.argument < metric.last
        metric.last = fact.argument
        metric.fractional &= not fact.argument.is_integer()
        if fact.scheduler.mode is None:
            if fact.scheduler.kind in _EPOCH_SCHEDULERS and schedule.steps == STEPS:
                self._judge_epoch(fact, metric)
        elif schedule.rate < schedule.previous_rate:
            metric.reductions += 1
            self._judge_direction(fact, metric, metric.first, schedule.peak)

    def _judge_epoch(self, fact: SchedulerStep, metric: _Metric) -> None:
        if metric.fractional and metric.falls >= 2:
            self.report(
                Severity.ERROR,
                f"{fact.scheduler.kind} is passed a metric, and reads it as the epoch number",
                at=fact.site,
                fix="call step() with no argument; only ReduceLROnPlateau takes a metric",
                related=[(fact.scheduler.built_at, "the scheduler is built here")],
                details=[f"its epoch went from {wording.figure(metric.first)} to {wording.figure(metric.last)}"],
                evidence={"first_argument": metric.first, "last_argument": metric.last},
            )

    def _judge_direction(self, fact: SchedulerStep, metric: _Metric, first: float, peak: float) -> None:
        minimises, span = fact.scheduler.mode == "min", self.run.loss_span()
        text = source.arguments(fact.site, "step")
        lower, higher = _LOWER_IS_BETTER.search(text), _HIGHER_IS_BETTER.search(text)
        if "-" in text and not minimises:
            return
        agrees, disagrees = (lower, higher) if minimises else (higher, lower)
        against = metric.rises if minimises else metric.falls
        worse = metric.last > first if minimises else metric.last < first
        steady = against >= max(STEADY * (metric.rises + metric.falls), 3)
        improved = span is not None and span[1] < span[0] - (1 - LOSS_FALL) * abs(span[0])
        # A validation loss can rise steadily too, but unlike an accuracy it is not a count divided by a total.
        looks_reversed = steady and improved and (not minimises or _are_simple_fractions(first, metric.last))
        if agrees or not worse or not (disagrees or looks_reversed):
            return
        rate = max(fact.rates, default=0.0)
        self.report(
            Severity.WARNING,
            f'ReduceLROnPlateau has mode="{fact.scheduler.mode}", and cuts the learning rate because a metric '
            f"{'rose' if minimises else 'fell'} as the model improved",
            at=fact.site,
            fix=f'pass mode="{"max" if minimises else "min"}" to ReduceLROnPlateau',
            related=[(fact.scheduler.built_at, "the mode is set here")],
            details=[
                f"the metric went from {wording.figure(first)} to {wording.figure(metric.last)}, "
                f"and the learning rate from {wording.figure(peak)} to {wording.figure(rate)}"
            ],
            evidence={"first_metric": first, "last_metric": metric.last, "rate": rate, "cuts": metric.reductions},
        )


def _are_simple_fractions(*numbers: float) -> bool:
    """Return whether each number is a count divided by the same small total, as an accuracy is and a loss is not."""
    return any(all(abs(n * total - round(n * total)) < 1e-4 for n in numbers) for total in range(1, 2001))
