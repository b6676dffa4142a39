"""The views of one run that rules share. Each fact goes through here before any rule hears it."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from gradsleuth.analysis import alignment
from gradsleuth.analysis.births import Births
from gradsleuth.analysis.flow import Flow
from gradsleuth.analysis.growth import Growth
from gradsleuth.analysis.health import Health
from gradsleuth.analysis.histories import Histories
from gradsleuth.analysis.ledger import Ledger, Spent
from gradsleuth.analysis.progress import Progress
from gradsleuth.analysis.schedules import Schedules
from gradsleuth.analysis.starvation import Starvation
from gradsleuth.facts import batches, holders, kernels, loop, measurements, numerics, ranks
from gradsleuth.facts.loop import Ending, Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import Tape

LOSS_WINDOW = 10  # Steps averaged for the first and the latest loss, to even out the batches.


class Run:
    def __init__(self) -> None:
        self.step = self.updates = self.measured_steps = self.measured_updates = self.deep_steps = 0
        self.optimizers_seen = False
        self.ending: Ending | None = None
        self.first_losses: list[float] = []
        self.last_losses: collections.deque[float] = collections.deque(maxlen=LOSS_WINDOW)
        """Both from the first backward call's line, since different losses do not compare."""
        self.ledger = ledger = Ledger()
        self.histories = histories = Histories()
        self.schedules = schedules = Schedules()
        self.progress = progress = Progress()
        self.births = births = Births()
        self.audit = kernels.Coverage()
        self.ranks = ranks.Coverage()
        self.growth = Growth()
        self.health = Health()
        self.lessons = self.labelled_lessons = 0
        self._flow: Flow | None = None
        self._starvation = Starvation(histories)
        self.loss_site: Site | None = None
        self.backward_at: Site | None = None
        """The line of the latest pass."""
        self._rates: WeakKeyDictionary[Optimizer, tuple[float, float, float]] = WeakKeyDictionary()
        self._views: dict[type, list[Callable[[Any], list[Fact] | None]]] = {
            loop.Backward: [self._backward, births.backward, progress.backward],
            loop.LateLosses: [self._late_losses, births.late, progress.late],
            loop.Update: [self._update, births.update],
            loop.ScalerStep: [births.scaler_step],
            batches.Lesson: [self._lesson, progress.lesson],
            holders.Census: [self.growth.counted],
            numerics.BadLoss: [births.bad_loss],
            numerics.BadGradients: [births.bad_gradients],
            numerics.Poisoned: [births.poisoned],
            Flow: [births.taped, alignment.taped],
            loop.OptimizerBuilt: [self._optimizer_built],
            loop.SchedulerBuilt: [schedules.placed],
            loop.SchedulerRestored: [schedules.placed],
            loop.SchedulerStep: [schedules.stepped],
            loop.End: [self._end],
            measurements.MeasuredBackward: [
                self._measured_backward,
                histories.backward,
                ledger.backward,
                births.measured,
            ],
            measurements.MeasuredClear: [ledger.clear],
            measurements.MeasuredClip: [ledger.clip],
            measurements.Unscale: [ledger.unscale],
            measurements.SkippedUpdate: [ledger.skip],
            measurements.MeasuredUpdate: [histories.update, ledger.update, self.health.update],
            measurements.Gap: [ledger.gap],
            measurements.LastLook: [histories.last_look],
            Spent: [self._spent, self._starvation.spent],
            Tape: [self._taped],
        }

    def hear(self, fact: Fact) -> list[Fact]:
        """Returns the fact, then all that follows from it."""
        facts = [fact]
        for each in facts:
            for view in self._views.get(type(each), ()):
                facts += view(each) or ()
        return facts

    def is_trained(self, parameter: Parameter) -> bool:
        return bool(parameter.optimizers) or (parameter.declared and not self.optimizers_seen)

    def rate_is_rising(self, optimizer: Optimizer) -> bool:
        previous, latest, _ = self._rates.get(optimizer, (0.0, 0.0, 0.0))
        return latest > previous

    def peak_rate(self, optimizer: Optimizer) -> float:
        return self._rates.get(optimizer, (0.0, 0.0, 0.0))[2]

    def loss_span(self) -> tuple[float, float] | None:
        """The mean of the first few losses and of the latest few, which do not overlap."""
        count = len(self.first_losses)
        window = count if self.step >= 2 * LOSS_WINDOW else max(count // 3, 1)
        if count < 2:
            return None
        return sum(self.first_losses[:window]) / window, sum(list(self.last_losses)[-window:]) / window

    def _backward(self, fact: loop.Backward) -> None:
        self.step, self.backward_at = fact.step, fact.site
        self._note_loss(fact)

    def _late_losses(self, fact: loop.LateLosses) -> None:
        for each in fact.losses:
            self._note_loss(each)

    def _note_loss(self, fact: loop.Backward | loop.LateLoss) -> None:
        if fact.loss is None:
            return
        if not self.first_losses:
            self.loss_site = fact.site
        if fact.site == self.loss_site:
            self.last_losses.append(fact.loss)
            if len(self.first_losses) < LOSS_WINDOW and math.isfinite(fact.loss):
                self.first_losses.append(fact.loss)

    def _update(self, fact: loop.Update) -> None:
        self.updates += 1
        self.optimizers_seen = True
        rate = max(fact.rates, default=0.0)
        _, latest, peak = self._rates.get(fact.optimizer, (rate, rate, rate))
        self._rates[fact.optimizer] = (latest, rate, max(peak, rate))

    def _optimizer_built(self, _: Fact) -> None:
        self.optimizers_seen = True

    def _measured_backward(self, _: Fact) -> None:
        self.measured_steps += 1

    def _lesson(self, fact: batches.Lesson) -> None:
        self.lessons += bool(fact.batches)
        self.labelled_lessons += bool(fact.batches) and fact.supervision is not None

    def _spent(self, _: Fact) -> None:
        self.measured_updates += 1

    def _end(self, fact: loop.End) -> None:
        self.ending = fact.ending

    def _taped(self, tape: Tape) -> list[Fact]:
        self.deep_steps += 1
        flow = self._flow = Flow(tape, self.is_trained, self._flow)
        self._starvation.taped(flow)
        return [flow]
