"""The views of one run that rules share. Each fact goes through here before any rule hears it."""

from __future__ import annotations

import collections
import math
from weakref import WeakKeyDictionary

from gradsleuth.analysis.graph import alignment
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.health import Health
from gradsleuth.analysis.loop.histories import Histories
from gradsleuth.analysis.loop.ledger import GradientLedger, GradientsApplied
from gradsleuth.analysis.loop.missing_gradients import MissingGradients
from gradsleuth.analysis.loop.progress import Progress
from gradsleuth.analysis.loop.schedules import Schedules
from gradsleuth.analysis.memory.growth import HolderTrends
from gradsleuth.analysis.numerics.non_finite import NonFiniteEvents
from gradsleuth.facts import batches, kernels, loop, measurements, ranks
from gradsleuth.facts.base import Fact, handlers, on
from gradsleuth.facts.loop import Ending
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
        self.ledger = GradientLedger()
        self.histories = Histories()
        self.schedules = Schedules()
        self.progress = Progress()
        self.non_finite = NonFiniteEvents()
        self.audit = kernels.AuditCoverage()
        self.ranks = ranks.RankCoverage()
        self.growth = HolderTrends()
        self.health = Health()
        self.training_batches = self.labelled_batches = 0
        self._flow: Flow | None = None
        self.loss_site: Site | None = None
        self.backward_at: Site | None = None
        """The line of the latest pass."""
        self._rates: WeakKeyDictionary[Optimizer, tuple[float, float, float]] = WeakKeyDictionary()
        self.views: tuple[object, ...] = (
            self,
            self.histories,
            self.ledger,
            MissingGradients(self.histories),
            self.non_finite,
            self.progress,
            self.health,
            self.schedules,
            self.growth,
            alignment.Aligner(),
        )
        """These subscribe to the event bus. Their order is the order in which they receive each fact."""

    def hear(self, fact: Fact) -> list[Fact]:
        facts = [fact]
        for each in facts:
            for view in self.views:
                for kind, handler in handlers(view):
                    if kind is type(each):
                        facts += handler(each) or ()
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

    @on(loop.Backward)
    def _backward(self, fact: loop.Backward) -> None:
        self.step, self.backward_at = fact.step, fact.site
        self._note_loss(fact)

    @on(loop.LateLosses)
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

    @on(loop.Update)
    def _update(self, fact: loop.Update) -> None:
        self.updates += 1
        self.optimizers_seen = True
        rate = max(fact.rates, default=0.0)
        _, latest, peak = self._rates.get(fact.optimizer, (rate, rate, rate))
        self._rates[fact.optimizer] = (latest, rate, max(peak, rate))

    @on(loop.OptimizerBuilt)
    def _optimizer_built(self, _: Fact) -> None:
        self.optimizers_seen = True

    @on(measurements.MeasuredBackward)
    def _measured_backward(self, _: Fact) -> None:
        self.measured_steps += 1

    @on(batches.TrainingBatch)
    def _lesson(self, fact: batches.TrainingBatch) -> None:
        self.training_batches += bool(fact.batches)
        self.labelled_batches += bool(fact.batches) and fact.loss_targets is not None

    @on(GradientsApplied)
    def _spent(self, _: Fact) -> None:
        self.measured_updates += 1

    @on(loop.End)
    def _end(self, fact: loop.End) -> None:
        self.ending = fact.ending

    @on(Tape)
    def _taped(self, tape: Tape) -> list[Fact]:
        self.deep_steps += 1
        flow = self._flow = Flow(tape, self.is_trained, self._flow)
        return [flow]
