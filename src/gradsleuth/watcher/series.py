"""Write the series that the HTML report plots, from facts that are captured anyway, and thin them as the run grows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.memory import memory_timeline
from gradsleuth.analysis.run import Run
from gradsleuth.capture.control.sampling import GUARANTEED_TAPES
from gradsleuth.capture.core import values
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.base import on
from gradsleuth.facts.loop import End, Update
from gradsleuth.facts.measurements import Change, MeasuredBackward, MeasuredUpdate, SamplingGap
from gradsleuth.facts.series import ABSENT, FROZEN, LayerReadings, MemoryLevel, MemoryTimeline, Rate
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Phase, Tape
from gradsleuth.record.trace_writer import TraceWriter

MAX_ROWS = 4096  # At most this many parameter tensors are plotted. One step of them takes at most 44 kB.
FREE_STEPS, STEPS_PER_ROOT = 128, 2  # This keeps 1,022 measured steps by step 200,000, twice what is scheduled.
SPIKE = 10.0  # A spike's largest norm is this many times the last kept step's. Spikes have their own allowance.
MAX_OPTIMIZERS = 6  # Learning rates are kept for this many lines that build an optimizer.
RATE_SPACING = 256  # A changed learning rate is kept once the run has grown by 1/256 since the last kept one.
STEADY_SPACING = 16  # An unchanged rate is kept once the run has grown by 1/16, to show that its optimizer steps.
LEVEL_SPACING = 64  # A memory level is kept once the run has grown by 1/64.
JUMP = 1.2  # A learning rate or memory level that changes by this factor is kept at once, within an allowance.


class _Allowance:
    """A quota of entries that grows with the square root of the steps, so that any run's record stays small."""

    def __init__(self) -> None:
        self._used = 0

    def take(self, step: int) -> bool:
        granted = self._used < FREE_STEPS + STEPS_PER_ROOT * math.isqrt(step)
        self._used += granted
        return granted


@dataclass(slots=True)
class _RateSeries:
    """The learning rates of the optimizers that one line builds."""

    name: str
    kept: tuple[float, ...] = ()
    kept_step: int = 0
    latest: tuple[float, ...] = ()
    latest_step: int = 0


class SeriesRecorder:
    def __init__(self, registry: ParameterRegistry, run: Run, file: Callable[[], TraceWriter]) -> None:
        self._registry, self._run, self._file = registry, run, file
        self._rows: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._names: list[str] = []
        self._renamed: dict[int, str] = {}
        self._open: LayerReadings | None = None
        self._frozen: set[int] = set()
        self._largest = 0.0
        self._steps, self._spikes, self._rate_jumps, self._level_jumps = (_Allowance() for _ in range(4))
        self._rates: dict[tuple[str, Site | None], _RateSeries] = {}
        self._level: MemoryLevel | None = None

    @on(MemoryTimeline)
    def on_memory_timeline(self, timeline: MemoryTimeline) -> None:
        self._file().memory_timeline(timeline)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        kind, site = key = fact.optimizer.kind, fact.optimizer.built_at
        series = self._rates.get(key)
        if series is None and len(self._rates) < MAX_OPTIMIZERS:
            series = self._rates[key] = _RateSeries(kind if site is None else f"{kind} of line {site.line}")
        if series is None or not fact.rates:
            return
        series.latest, series.latest_step = rates, step = fact.rates, self._current_step()
        changed = rates != series.kept
        spacing = RATE_SPACING if changed else STEADY_SPACING
        due = not series.kept or step > series.kept_step + series.kept_step // spacing
        if due or (changed and _jumps(max(series.kept), max(rates)) and self._rate_jumps.take(step)):
            self._keep_rates(series)

    def _keep_rates(self, series: _RateSeries) -> None:
        series.kept, series.kept_step = series.latest, series.latest_step
        self._file().rate(series.name, Rate(series.kept_step, min(series.kept), max(series.kept)))

    @on(End)
    def on_end(self, _: End) -> None:
        self._write_layers()
        for each in self._rates.values():
            if each.latest_step > each.kept_step:
                self._keep_rates(each)

    @on(MemoryLevel)
    def on_memory_level(self, level: MemoryLevel) -> None:
        kept = self._level
        due = kept is None or level.step > kept.step + kept.step // LEVEL_SPACING
        if due or (kept is not None and _jumps(kept.bytes, level.bytes) and self._level_jumps.take(level.step)):
            self._level = level
            self._file().level(level)

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        """Plot the first tapes: the second is the first to hold an update, and the third is the first typical one."""
        wanted = tape.step <= GUARANTEED_TAPES and not tape.refused
        wanted = wanted and (tape.step == 1 or any(each.phase is Phase.BACKWARD for each in reversed(tape.operators)))
        if wanted and (timeline := memory_timeline.of_tape(tape)) is not None:
            self._file().memory_timeline(timeline)

    def _current_step(self) -> int:
        """An optimizer may step inside the backward pass that it belongs to, or in a loop that never calls backward."""
        return self._run.step + values.in_backward() or self._run.updates

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        layers = self._layers(fact.step)
        layers.line = None if fact.site is None else fact.site.line
        if not self._registry.optimizers:  # Plain tensors may be updated by hand.
            self._assign_rows([*fact.written])
        for parameter, row in self._rows.items():
            gradient = fact.after.gradients.get(parameter)
            if parameter not in fact.written:
                layers.gradients.setdefault(row, FROZEN if row in self._frozen else ABSENT)
            elif gradient is not None and gradient.norm is not None:
                layers.gradients[row] = gradient.norm / (fact.scale or 1.0)

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        layers = self._layers(self._current_step())
        self._assign_rows([*fact.changes])
        if not layers.updates:
            layers.updates = {row: FROZEN if row in self._frozen else ABSENT for row in self._rows.values()}
        for parameter, change in fact.changes.items():
            if (row := self._rows.get(parameter)) is None:
                continue
            layers.updates.pop(row, None)
            if (ratio := _ratio(change)) is not None:
                layers.updates[row] = ratio if ratio or change.trainable else FROZEN
            gradient = fact.before.gradients.get(parameter)
            if gradient is not None and gradient.norm is not None:  # The gradient may never be in `.grad` after a pass.
                layers.gradients.setdefault(row, gradient.norm)

    def _layers(self, step: int) -> LayerReadings:
        if self._open is None or self._open.step != step:
            self._write_layers()
            self._open = LayerReadings(step, None)
            # No measurement includes a frozen parameter, but the plot must show it.
            with values.unobserved():
                trainable = {tracked.parameter: tensor.requires_grad for tensor, tracked in self._registry.alive()}
            self._assign_rows([each for each in trainable if each.name and (each.declared or each.optimizers)])
            self._frozen = {row for parameter, row in self._rows.items() if not trainable.get(parameter, True)}
        return self._open

    def _assign_rows(self, parameters: list[Parameter]) -> None:
        """Give each parameter a row of the plot. One that replaces another of the same name takes over its row."""
        new = sorted((each for each in parameters if each not in self._rows), key=lambda each: each.serial)
        taken = set(self._rows.values()) if new else set()
        free = {name: row for row, name in enumerate(self._names) if row not in taken} if new else {}
        for parameter in new:
            if parameter.name in free:
                self._rows[parameter] = free.pop(parameter.name)
            elif len(self._names) < MAX_ROWS:
                self._rows[parameter] = len(self._names)
                self._names.append("")
        for parameter in parameters:
            row = self._rows.get(parameter)
            if row is not None and self._names[row] != parameter.name:
                self._names[row] = self._renamed[row] = parameter.name

    @on(SamplingGap)
    def _write_layers(self, _: object = None) -> None:
        layers, self._open = self._open, None
        if layers is None:
            return
        norms = layers.gradients.values()
        largest = max(norms, default=0.0) if all(map(math.isfinite, norms)) else math.inf
        if self._steps.take(layers.step) or (largest > SPIKE * self._largest and self._spikes.take(layers.step)):
            self._file().layers(layers, self._renamed)
            self._largest, self._renamed = largest, {}


def _jumps(before: float, after: float) -> bool:
    return after > JUMP * before or before > JUMP * after


def _ratio(change: Change) -> float | None:
    """Return the update's size relative to the weights: 1 if they were zero, and None if the sample cannot tell."""
    if not change.distance:
        return None if change.moved or (change.moved is None and not change.size) else 0.0
    return change.distance / change.size if change.size else 1.0
