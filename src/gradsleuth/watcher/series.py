"""Keep in the trail what the HTML report plots, from facts that are captured anyway, and thin it as the run grows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsleuth.analysis.memory import memory_timeline
from gradsleuth.analysis.run import Run
from gradsleuth.capture.control.sampling import GUARANTEED_TAPES
from gradsleuth.capture.core import values
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.base import on
from gradsleuth.facts.loop import End, Update
from gradsleuth.facts.measurements import Change, MeasuredBackward, MeasuredUpdate, SamplingGap
from gradsleuth.facts.series import ABSENT, FROZEN, LayerReadings, MemoryLevel, MemoryTimeline, Rate
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Tape
from gradsleuth.record.trace_writer import TraceWriter

MAX_ROWS = 4096  # Parameters. A step of so many takes at most 44 kB.
FREE_STEPS, STEPS_PER_ROOT = 128, 2  # Measured steps that are kept: 1,022 by step 200,000, twice what is scheduled.
SPIKE = 10.0  # Times the largest norm of the step kept last. Spikes have an allowance of their own, as large.
MAX_OPTIMIZERS = 6  # Lines that build one, whose rates are kept.
RATE_SPACING = 256  # A change of rate is kept if it comes this fraction of the run after the last.
STEADY_SPACING = 16  # Likewise for a rate that has not changed, to show that its optimizer still steps.
LEVEL_SPACING = 64  # Likewise for a level of memory.
JUMP = 1.2  # A rate or a level that has changed by this factor is kept at once, within the same allowance.


class _Allowance:
    """Grows with the square root of the steps, so a run of any length stays small."""

    def __init__(self) -> None:
        self._used = 0

    def take(self, step: int) -> bool:
        granted = self._used < FREE_STEPS + STEPS_PER_ROOT * math.isqrt(step)
        self._used += granted
        return granted


@dataclass(slots=True)
class _Rates:
    """Of the optimizers that one line builds."""

    name: str
    kept: tuple[float, ...] = ()
    kept_step: int = 0
    latest: tuple[float, ...] = ()
    latest_step: int = 0


class SeriesRecorder:
    def __init__(self, registry: ParameterRegistry, run: Run, file: Callable[[], TraceWriter]) -> None:
        self._registry, self._run = registry, run
        self._file = file
        self._rows: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._names: list[str] = []
        self._renamed: dict[int, str] = {}
        self._open: LayerReadings | None = None
        self._frozen: set[int] = set()
        self._largest = 0.0
        self._steps, self._spikes, self._rate_jumps, self._level_jumps = (_Allowance() for _ in range(4))
        self._rates: dict[tuple[str, Site | None], _Rates] = {}
        self._level: MemoryLevel | None = None

    @on(MemoryTimeline)
    def on_memory_timeline(self, timeline: MemoryTimeline) -> None:
        self._file().memory_timeline(timeline)

    @on(Update)
    def _updated(self, fact: Update) -> None:
        kind, site = key = fact.optimizer.kind, fact.optimizer.built_at
        it = self._rates.get(key)
        if it is None and len(self._rates) < MAX_OPTIMIZERS:
            it = self._rates[key] = _Rates(kind if site is None else f"{kind} of line {site.line}")
        if it is None or not fact.rates:
            return
        it.latest, it.latest_step = rates, step = fact.rates, self._clock()
        changed = rates != it.kept
        due = not it.kept or step > it.kept_step + it.kept_step // (RATE_SPACING if changed else STEADY_SPACING)
        if due or (changed and _jumps(max(it.kept), max(rates)) and self._rate_jumps.take(step)):
            self._keep_rates(it)

    def _keep_rates(self, it: _Rates) -> None:
        it.kept, it.kept_step = it.latest, it.latest_step
        self._file().rate(it.name, Rate(it.kept_step, min(it.kept), max(it.kept)))

    @on(End)
    def _ended(self, _: End) -> None:
        self._close()
        for each in self._rates.values():
            if each.latest_step > each.kept_step:
                self._keep_rates(each)

    @on(MemoryLevel)
    def _levelled(self, level: MemoryLevel) -> None:
        kept = self._level
        due = kept is None or level.step > kept.step + kept.step // LEVEL_SPACING
        if due or (kept is not None and _jumps(kept.bytes, level.bytes) and self._level_jumps.take(level.step)):
            self._level = level
            self._file().level(level)

    @on(Tape)
    def _taped(self, tape: Tape) -> None:
        """The second is the first with an optimizer's step in it, and the third the first like all the rest."""
        if (
            tape.step <= GUARANTEED_TAPES
            and not tape.refused
            and (timeline := memory_timeline.of_tape(tape)) is not None
        ):
            self._file().memory_timeline(timeline)

    def _clock(self) -> int:
        """An optimizer may step inside the pass that it belongs to, or in a loop that never calls backward."""
        return self._run.step + in_backward() or self._run.updates

    @on(MeasuredBackward)
    def _measured_pass(self, fact: MeasuredBackward) -> None:
        layers = self._layers(fact.step)
        layers.line = None if fact.site is None else fact.site.line
        if not self._registry.optimizers:  # Plain tensors may be updated by hand.
            self._admit([*fact.written])
        for parameter, row in self._rows.items():
            gradient = fact.after.gradients.get(parameter)
            if parameter not in fact.written:
                layers.gradients.setdefault(row, FROZEN if row in self._frozen else ABSENT)
            elif gradient is not None and gradient.norm is not None:
                layers.gradients[row] = gradient.norm / (fact.scale or 1.0)

    @on(MeasuredUpdate)
    def _measured_update(self, fact: MeasuredUpdate) -> None:
        layers = self._layers(self._clock())
        self._admit([*fact.changes])
        if not layers.updates:
            layers.updates = {row: FROZEN if row in self._frozen else ABSENT for row in self._rows.values()}
        for parameter, change in fact.changes.items():
            if (row := self._rows.get(parameter)) is None:
                continue
            layers.updates.pop(row, None)
            if (ratio := _ratio(change)) is not None:
                layers.updates[row] = ratio if ratio or change.trainable else FROZEN
            gradient = fact.before.gradients.get(parameter)
            if gradient is not None and gradient.norm is not None:  # No pass may ever leave it in `.grad`.
                layers.gradients.setdefault(row, gradient.norm)

    def _layers(self, step: int) -> LayerReadings:
        if self._open is None or self._open.step != step:
            self._close()
            self._open = LayerReadings(step, None)
            # A frozen parameter is in no measurement, and is just what the picture must show.
            with values.unobserved():
                trains = {tracked.parameter: tensor.requires_grad for tensor, tracked in self._registry.alive()}
            self._admit([each for each in trains if each.name and (each.declared or each.optimizers)])
            self._frozen = {row for parameter, row in self._rows.items() if not trains.get(parameter, True)}
        return self._open

    def _admit(self, parameters: list[Parameter]) -> None:
        """A parameter that replaces another of its name takes over that one's row."""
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
    def _close(self, _: object = None) -> None:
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
    """None where the sample of elements says nothing. Weights that start at zero change by all that they then are."""
    if not change.distance:
        return None if change.moved or (change.moved is None and not change.size) else 0.0
    return change.distance / change.size if change.size else 1.0
