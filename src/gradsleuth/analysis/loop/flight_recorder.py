"""Keep the recent losses and what has changed around them, in bounded memory, and publish each spike with its cause.

All of it comes from facts that every step has anyway. They may arrive late, so each entry carries its own step.
"""

import math
from collections import deque

from gradsleuth._weak import WeakSet
from gradsleuth.analysis.loop import spikes
from gradsleuth.analysis.loop.rate_rises import PAUSE, RateRises
from gradsleuth.analysis.loop.rises import FOLLOWED, MIN_STEPS, Reading, Rise, RiseFinder
from gradsleuth.analysis.loop.spikes import Cause, LoopChange, Spike
from gradsleuth.facts import loop
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.data.batches import LossTargets, Task, TrainingBatch
from gradsleuth.facts.data.recent_batches import RecentBatches
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredUpdate
from gradsleuth.facts.subjects import Parameter, Site

MAX_LINES = 16
MAX_CHANGES = 64
MAX_WAITING = 4096  # Steps whose losses are still on an accelerator.
FADING = 0.8  # One step's gradient may be tiny by chance, so earlier ones count too, by this factor for each step.
GUESSING = 1.2  # A loss below this multiple of a constant prediction's is no worse than guessing.
MAX_CLASSES = 4096
NEW_CLASSES = (
    0.75  # A batch is of new classes if this share of its labels is. Few steps are traced, so some always are.
)


class FlightRecorder:
    def __init__(self) -> None:
        self.judged = 0
        """The number of losses that had enough others before them to be told from a spike."""
        self.has_losses = False
        self._step = self._updates = 0
        self._model = 0
        """This grows whenever an optimizer begins on parameters that have not been trained."""
        self._trained: WeakSet[Parameter] = WeakSet()
        self._finders: dict[Site | None, RiseFinder] = {}
        self._spikes: dict[Rise, Spike] = {}
        self._update: loop.Update | None = None
        self._waiting: deque[tuple[Reading, int]] = deque(maxlen=MAX_WAITING)
        """The readings whose losses have not arrived, each with its model."""
        self._rates, self._changes = RateRises(), deque[LoopChange](maxlen=MAX_CHANGES)
        self._batches: RecentBatches | None = None
        self._latest: dict[Site | None, loop.Backward] = {}
        self._scale: float | None = None
        self._tasks: dict[Site | None, set[Task]] = {}
        self._classes: set[float] = set()
        """The labels of the traced steps outside any spike."""
        self._sizes: dict[str, dict[Parameter, float]] = {"gradient": {}, "update": {}}
        """The sizes of the gradients and the updates on the latest measured steps outside any spike."""

    def is_raised_at(self, step: int) -> bool:
        """Return whether a loss had risen by this step, and is still far above what it was."""
        rises = (rise for finder in self._finders.values() for rise in finder.open)
        return any(rise.began.step <= step and rise.level > rise.usual.limit for rise in rises)

    def mixes_tasks(self, site: Site | None) -> bool:
        """Return whether a line's loss is for classification on some steps, and for regression on others."""
        return len(self._tasks.get(site, ())) > 1

    def is_rate_climbing_at(self, step: int) -> bool:
        """Return whether a rate had only just grown, step by step, to a new peak, as it does in a range test."""
        climbs = (each for each in self._rates.recent if not each.is_jump and each.high > each.earlier_peak)
        return any(each.first_step <= step <= each.last_step + PAUSE for each in climbs)

    @on(loop.Backward)
    def on_backward(self, fact: loop.Backward) -> list[Fact] | None:
        self._step, previous = fact.step, self._latest.get(fact.site)
        if previous is None or previous.modes != fact.modes or previous.layout != fact.layout:
            self._note_setup(previous, fact)
        reading = Reading(fact.step, _comparable(fact.loss or 0.0), self._updates, self._update)
        if fact.loss is not None:
            return self._add(fact.site, reading, self._model)
        if fact.on_device:
            self._waiting.append((reading, self._model))
        return None

    @on(loop.LateLosses)
    def on_late_losses(self, fact: loop.LateLosses) -> list[Fact]:
        found: list[Fact] = []
        for step, site, loss in fact.losses:
            while self._waiting and self._waiting[0][0].step <= step:
                reading, model = self._waiting.popleft()
                if reading.step == step:
                    found += self._add(site, reading._replace(loss=_comparable(loss)), model) or ()
        return found

    @on(loop.End)
    def on_end(self, _: loop.End) -> list[Fact]:
        return self._judge([rise for finder in self._finders.values() for rise in finder.open])

    @on(loop.Update)
    def on_update(self, fact: loop.Update) -> None:
        self._updates, self._update = self._updates + 1, fact
        self._rates.add(fact, self._step)
        optimizer = fact.optimizer
        if optimizer.updates == 1:
            if not any(parameter in self._trained for parameter in optimizer.parameters):
                self._model += self._updates > 1
            elif fact.state_was_empty:
                self._note(Cause.STATE, optimizer.built_at, f"a new {optimizer.kind} without any state takes over")
            self._trained.update(optimizer.parameters)
        elif fact.state_was_empty and fact.keeps_state:
            self._note(Cause.STATE, fact.site, f"the state of the {optimizer.kind} is emptied")

    @on(loop.SchedulerStep)
    def on_scheduler_step(self, fact: loop.SchedulerStep) -> None:
        self._rates.note_setter(fact.drives, fact)

    @on(loop.StateLoaded)
    def on_state_loaded(self, fact: loop.StateLoaded) -> None:
        self._rates.note_setter(fact.optimizer, fact)
        self._note(Cause.STATE, fact.site, f"a saved state is loaded into the {fact.optimizer.kind}")

    @on(loop.WeightsLoaded)
    def on_weights_loaded(self, fact: loop.WeightsLoaded) -> None:
        if not fact.onto_itself and any(parameter in self._trained for parameter in fact.parameters):
            self._note(Cause.LOAD, fact.site, "other weights are loaded into the model")

    @on(loop.ScalerStep)
    def on_scaler_step(self, fact: loop.ScalerStep) -> None:
        before, self._scale = self._scale, fact.scale
        if fact.skipped:
            self._note(Cause.SCALE, fact.scaler_built_at, "the gradients overflow, and the GradScaler skips an update")
        elif before and fact.scale and fact.scale > before:
            self._note(Cause.SCALE, fact.scaler_built_at, f"the loss scale grows from {before:g} to {fact.scale:g}")

    @on(RecentBatches)
    def on_recent_batches(self, fact: RecentBatches) -> None:
        self._batches = fact

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        """A new mode or a spike has the next steps traced, which shows the line of the mode and the labels."""
        if fact.batches and self._changes and self._changes[-1].cause is Cause.MODE and not self._changes[-1].site:
            self._changes[-1] = self._changes[-1]._replace(site=fact.batches[-1].mode.set_at)
        if (targets := fact.loss_targets) is None:
            return
        if fact.site in self._finders:
            self._tasks.setdefault(fact.site, set()).add(targets.task)
        if targets.task is Task.CLASSES:
            young = self._young_spikes()
            if young and self._is_other_task(targets):
                for spike in young:
                    spike.other_task_steps.add(fact.step)
            if not young and targets.loss < GUESSING * targets.baseline and len(self._classes) < MAX_CLASSES:
                self._classes.update(targets.labels)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        gradients, scale = fact.after.gradients, fact.scale or 1.0
        norms = {each: (gradients[each].norm or 0.0) / scale for each in fact.written if each in gradients}
        for spike in self._young_spikes():
            if norms.keys() != self._sizes["gradient"].keys():
                spike.other_task_steps.add(fact.step)
        self._compare("gradient", norms)

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        self._compare("update", {parameter: change.distance for parameter, change in fact.changes.items()})

    def _is_other_task(self, targets: LossTargets) -> bool:
        new = sum(label not in self._classes for label in targets.labels) if self._classes else 0
        return targets.loss < GUESSING * targets.baseline or new > NEW_CLASSES * len(targets.labels)

    def _compare(self, what: str, sizes: dict[Parameter, float]) -> None:
        young = self._young_spikes()
        for spike in young:
            spike.compared_layers = True
            spike.standout = spike.standout or spikes.standout(what, self._sizes[what], sizes)
        if not young:
            earlier = self._sizes[what]
            self._sizes[what] = {each: max(size, FADING * earlier.get(each, 0.0)) for each, size in sizes.items()}

    def _young_spikes(self) -> list[Spike]:
        rises = (rise for finder in self._finders.values() for rise in finder.open if rise.steps < FOLLOWED)
        return [self._spikes.setdefault(rise, Spike(rise)) for rise in rises]

    def _note_setup(self, previous: loop.Backward | None, fact: loop.Backward) -> None:
        if previous is not None or len(self._latest) < MAX_LINES:
            self._latest[fact.site] = fact
        if previous is None:
            return
        if fact.layout[1] > previous.layout[1]:
            self._changes.append(LoopChange(Cause.UNFROZEN, fact.step, None, "frozen layers begin to be trained"))
        if len(fact.modes) == len(previous.modes) and fact.modes != previous.modes:
            mode = "train" if sum(fact.modes) > sum(previous.modes) else "eval"
            self._changes.append(LoopChange(Cause.MODE, fact.step, None, f"the training goes on in {mode} mode"))

    def _note(self, cause: Cause, site: Site | None, words: str) -> None:
        self._changes.append(LoopChange(cause, self._step + 1, site, words))

    def _add(self, site: Site | None, reading: Reading, model: int) -> list[Fact] | None:
        finder, due = self._finders.get(site), []
        if finder is None or finder.model != model:
            if finder is None and len(self._finders) >= MAX_LINES:
                return None
            # A new model is known only at its first update. The jump to its first losses is no spike of the old one.
            due = [rise for rise in finder.open if rise.began.updates < reading.updates - 1] if finder else []
            finder = self._finders[site] = RiseFinder(site, model)
            self.has_losses = True
        self.judged += finder.steps >= MIN_STEPS
        due += finder.add(reading)
        return self._judge(due) if due else None

    def _judge(self, rises: list[Rise]) -> list[Fact]:
        judged = [self._spikes.setdefault(rise, Spike(rise)) for rise in rises]
        for spike in judged:
            if spike.rise.steps <= FOLLOWED or spike.cause is Cause.UNKNOWN:
                spikes.explain(spike, self._rates.recent, self._changes, self._batches)
        still_open = {rise for finder in self._finders.values() for rise in finder.open}
        self._spikes = {rise: spike for rise, spike in self._spikes.items() if rise in still_open}
        return [*judged]


def _comparable(loss: float) -> float:
    return loss if math.isfinite(loss) else math.inf
