"""A scheduler follows its metric the wrong way, or reads a metric as an epoch number.

`ReduceLROnPlateau` assumes that lower is better unless it has `mode="max"`, so it reads a rising accuracy as a plateau
and cuts the learning rate while the model improves. Every other scheduler reads the argument of `step()` as the
epoch.

A cut is reported if the metric has nearly always been worse, by the scheduler's mode, than its first value. That is a
warning if the training loss has not risen meanwhile, and the metric either rises and is a count divided by a total, as
an accuracy is, or falls steadily, as a loss does. Otherwise it may be a validation loss that rises through overfitting,
and the finding is a note. The name of the argument, such as `val_loss` or `auc`, moves it between the two.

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

import itertools
import math
import re
from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.analysis.loop.schedules import Schedule
from gradsleuth.facts.loop import End, Ending, SchedulerStep
from gradsleuth.facts.subjects import Scheduler
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, PlotKind, Severity, on
from gradsleuth.rules.loop.scope import SchedulerRule

_LOWER_IS_BETTER = re.compile(r"loss|err|mse|mae|nll|ppl|perplex|cost|[wc]er\b|fid\b|dist", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(
    r"acc(?!um|el|ess)|f1|auc|iou(?!s)|dice(?!s)|bleu|psnr|reward|recall|precision|r2", re.IGNORECASE
)
# Only PyTorch's schedulers are known to read their argument as an epoch. A user's own may well take a metric.
_EPOCH_SCHEDULERS = {
    f"{stem}LR"
    for stem in ("Step", "MultiStep", "Exponential", "CosineAnnealing", "Lambda", "Linear", "Polynomial", "OneCycle")
} | {"CosineAnnealingWarmRestarts"}

STEADY = 0.8  # A metric has a trend if this fraction of its changes, or of its values, go the same way.
MIN_CHANGES = 3  # Fewer changes of a metric make no trend.
LOSS_FALL = 0.9  # A loss has improved if it is below this fraction of its first value.
NEAR_LOSS = 0.2  # A validation loss that is still falling is within about this fraction of the training loss.
STEPS = 4  # After this many scheduler steps, an argument that goes up and down is taken to be a metric.
MAX_VALUES = 5  # Distinct values of a metric that are kept. Chance does not give this many the same denominator.
FLOAT32_ERROR = 1.2e-7  # The rounding error of a fraction in float32.
# For each number of distinct values, the largest denominator that chance fits in fewer than 1 run of 1,000.
MAX_TOTALS = {2: 3_000, 3: 20_000, 4: 60_000, 5: 100_000}


@dataclass
class _Metric:
    values: list[float] = field(default_factory=list)
    """The first distinct values."""
    last: float = 0.0
    later: int = 0
    """How many values came after the first. The next four fields count among them."""
    rises: int = 0
    falls: int = 0
    above_first: int = 0
    below_first: int = 0
    fractional: bool = True
    cuts: int = 0
    severity: Severity | None = None

    def add(self, value: float) -> None:
        if self.values:
            self.later += 1
            self.rises, self.falls = self.rises + (value > self.last), self.falls + (value < self.last)
            self.above_first += value > self.values[0]
            self.below_first += value < self.values[0]
        if len(self.values) < MAX_VALUES and value not in self.values:
            self.values.append(value)
        self.last = value
        self.fractional &= not value.is_integer()


class SchedulerMetric(SchedulerRule):
    name = "loop/scheduler-metric"
    counts_epochs = True
    examines = "argument of a scheduler's step()"
    if_absent = "none of PyTorch's schedulers is passed a metric or an epoch"
    plots = (PlotKind.LEARNING_RATE,)
    framework_settings = (FrameworkSetting.MONITORED_METRIC,)
    explains = ("loop/zero-learning-rate", "update/lost-to-rounding", "loop/scheduler-rhythm")

    def start(self) -> None:
        self._metrics: BoundedDict[Scheduler, _Metric] = BoundedDict(_Metric)

    @on(SchedulerStep)
    def on_scheduler_step(self, fact: SchedulerStep) -> None:
        scheduler = fact.scheduler
        if fact.argument is None and scheduler.mode is not None:
            self.decline("the metric that ReduceLROnPlateau is passed could not be read; pass a float", fact.site)
        if fact.argument is None or (scheduler.mode is None and scheduler.kind not in _EPOCH_SCHEDULERS):
            return
        self.examined(fact.site)
        metric, schedule = self._metrics[scheduler], self.run.schedules[scheduler]
        metric.add(fact.argument)
        if scheduler.mode is not None:
            self._judge_direction(schedule, metric)
        elif schedule.steps >= STEPS and metric.fractional and metric.falls >= max(2, metric.rises / 2):
            self._report_epoch(schedule, metric, Severity.ERROR)

    @on(End)
    def on_end(self, fact: End) -> None:
        """Find a metric that only rises. An epoch number would have passed 1, and would advance in equal steps."""
        for scheduler, metric in self._metrics.items() if fact.ending is Ending.COMPLETED else ():
            gaps = [after - before for before, after in itertools.pairwise(metric.values)]
            uneven = len(gaps) >= MIN_CHANGES and max(gaps) > 2 * min(gaps)
            if scheduler.mode is None and uneven and metric.last <= 1 and (scheduler.horizon or 2) > 1:
                severity = Severity.WARNING if _are_fractions(metric.values) else Severity.NOTE
                self._report_epoch(self.run.schedules[scheduler], metric, severity)

    def _report_epoch(self, schedule: Schedule, metric: _Metric, severity: Severity) -> None:
        scheduler, first = schedule.scheduler, metric.values[0]
        if not self.has_reported(schedule.site):
            self.report(
                severity,
                f"{scheduler.kind} is passed a metric, and reads it as the epoch number",
                at=schedule.site,
                fix="call step() with no argument; only ReduceLROnPlateau takes a metric",
                related=[(scheduler.built_at, "the scheduler is built here")],
                parameters=schedule.optimizer.parameters,
                details=[f"its epoch went from {wording.figure(first)} to {wording.figure(metric.last)}"],
                evidence={"first_argument": first, "last_argument": metric.last},
            )

    def _judge_direction(self, schedule: Schedule, metric: _Metric) -> None:
        scheduler, first = schedule.scheduler, metric.values[0]
        minimises = scheduler.mode == "min"
        worse, better = (metric.above_first, metric.below_first)[:: 1 if minimises else -1]
        if metric.severity is not None and better > worse:
            metric.severity = None
            self.withdraw(schedule.site)
        if schedule.rate >= schedule.previous_rate:
            return
        metric.cuts += 1
        if worse < max(STEADY * metric.later, 1) or metric.severity is Severity.WARNING:
            return
        named = _higher_is_better(source.arguments(schedule.site, "step"))
        is_reversed = self._measures_reversed(metric, minimises) if named is None else named == minimises
        metric.severity = Severity.WARNING if is_reversed else Severity.NOTE
        other, kind = ("max", "higher") if minimises else ("min", "lower")
        fix = f'pass mode="{other}" to ReduceLROnPlateau'
        self.report(
            metric.severity,
            f'ReduceLROnPlateau has mode="{scheduler.mode}", and cuts the learning rate because its metric has '
            f"{'risen' if minimises else 'fallen'} since the start",
            at=schedule.site,
            fix=fix if is_reversed else f"if {kind} is better, {fix}; if not, the model was at its best at the start",
            related=[(scheduler.built_at, "the mode is set here")],
            parameters=schedule.optimizer.parameters,
            details=[
                f"the metric went from {wording.figure(first)} to {wording.figure(metric.last)}, "
                f"and the learning rate from {wording.figure(schedule.peak)} to {wording.figure(schedule.rate)}"
            ],
            evidence={"first_metric": first, "last_metric": metric.last, "rate": schedule.rate, "cuts": metric.cuts},
        )

    def _measures_reversed(self, metric: _Metric, minimises: bool) -> bool:
        """Return whether the figures alone show that the model improves, while the scheduler sees it get worse."""
        span = self.run.loss_span()
        # The cuts themselves may have stopped the training loss from falling, so it only must not have risen.
        if span is None or _has_improved(span[1], span[0]) or metric.later < MIN_CHANGES:
            return False
        steady = (metric.rises if minimises else metric.falls) >= STEADY * (metric.rises + metric.falls)
        if not minimises:
            is_near_loss = math.isclose(metric.last, span[1], rel_tol=NEAR_LOSS)
            return steady and (is_near_loss or _has_improved(metric.values[0], metric.last))
        # A validation loss can rise too, but it is not a count divided by a total. An error rate is seldom above half.
        shares = [value / (100 if max(metric.values) > 10 else 1) for value in metric.values]
        return (steady or (max(shares) > 0.5 and _has_improved(*span))) and _are_fractions(shares)


def _has_improved(first: float, last: float) -> bool:
    return last < first - (1 - LOSS_FALL) * abs(first)


def _higher_is_better(text: str) -> bool | None:
    """Return what the text of the argument says of the metric, or None if it says nothing or both."""
    higher, lower = bool(_HIGHER_IS_BETTER.search(text)), bool(_LOWER_IS_BETTER.search(text))
    negated = bool(re.match(r"[\d.]* ?-", text))
    return None if higher == lower else higher != negated


def _are_fractions(numbers: list[float]) -> bool:
    """Return whether each number is a count divided by the same total, as an accuracy is and a loss is not."""
    inner = [number for number in numbers if number not in (0, 1)]
    totals = range(1, MAX_TOTALS.get(len(inner), 0) + 1) if all(0 < number < 1 for number in inner) else ()
    return any(all(abs(n * total - round(n * total)) < FLOAT32_ERROR * total for n in inner) for total in totals)
