"""The state of one run that all rules share. It is updated with each fact before any rule receives that fact."""

import collections
import math

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.graph import alignment
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.checkpoints import Checkpoints
from gradsleuth.analysis.loop.comparisons import EvaluationHistory
from gradsleuth.analysis.loop.flight_recorder import FlightRecorder
from gradsleuth.analysis.loop.health import Health
from gradsleuth.analysis.loop.histories import Histories
from gradsleuth.analysis.loop.ledger import GradientLedger, GradientsApplied
from gradsleuth.analysis.loop.missing_gradients import MissingGradients
from gradsleuth.analysis.loop.model_groups import ModelGroups
from gradsleuth.analysis.loop.progress import Progress
from gradsleuth.analysis.loop.schedules import Schedules
from gradsleuth.analysis.loop.sequences import TokenView
from gradsleuth.analysis.memory.growth import HolderTrends
from gradsleuth.analysis.numerics.non_finite import NonFiniteEvents
from gradsleuth.facts import kernels, loop, measurements, ranks
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.data import batches
from gradsleuth.facts.loop import Ending
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import Tape

LOSS_WINDOW = 10  # Steps that are averaged for the first and for the latest loss, to even out the batches.


class Run:
    """What is known about the run so far. A rule reads it as `self.run`."""

    def __init__(self) -> None:
        self.step = 0
        """The number of the latest step (an outermost backward pass), counted from 1."""
        self.updates = 0
        """How many times `optimizer.step()` has run, over all optimizers."""
        self.measured_steps = self.measured_updates = 0
        """How many of the steps and of the updates had their gradients and weights read."""
        self.deep_steps = 0
        """How many steps have a tape, which is a recording of every operator."""
        self.training_batches = self.labelled_batches = 0
        """How many steps had their input batch traced, and how many of those also had readable loss targets."""
        self.compiled = False
        self.compiled_at: Site | None = None
        """Whether a step with a tape ran code under `torch.compile`, which the tape lacks, and from which line."""
        self.optimizers_seen = False
        """Whether the program has built or stepped an optimizer. If not, it may be updating weights by hand."""
        self.ending: Ending | None = None
        """How the run ended, or None while it is still going."""
        self.backward_at: Site | None = None
        """The line of the latest backward pass."""
        self.loss_site: Site | None = None
        """The line of the first backward pass whose loss was readable and finite."""
        self.first_losses: list[float] = []
        self.last_losses: collections.deque[float] = collections.deque(maxlen=LOSS_WINDOW)
        """The first finite losses and the latest losses, from `loss_site` only: different losses do not compare."""
        self.ledger = GradientLedger()
        """Which backward passes each `.grad` holds, and whether they were applied, read, clipped or unscaled."""
        self.histories = Histories()
        """`histories[parameter]` says whether that parameter has ever had a gradient, or moved."""
        self.models = ModelGroups()
        """Which parameters are trained together, and which belong to unrelated models."""
        self.schedules = Schedules()
        """`schedules[scheduler]` says how often that scheduler has stepped, and what learning rate it set."""
        self.checkpoints = Checkpoints(self.schedules)
        """Which trained parameters have been saved, and what the run restored before it trained."""
        self.progress = Progress()
        """The loss curve of each line that calls `backward()`, with the loss that a constant prediction would get."""
        self.flight_recorder = FlightRecorder()
        """The recent losses and what changed around them. It publishes each `Spike` with its cause."""
        self.non_finite = NonFiniteEvents()
        """The first NaN or infinity that harmed training, with its origin."""
        self.audit = kernels.AuditCoverage()
        """How many kinds of operator call the kernel audit has seen and checked."""
        self.ranks = ranks.RankCoverage()
        """The world size, and how far this rank could be compared with another."""
        self.holder_trends = HolderTrends()
        """How the tensors and graphs that the program holds grow from one heap scan to the next."""
        self.comparisons = EvaluationHistory()
        """How each evaluation compares with training."""
        self.health = Health()
        """The figures that the Lightning and Transformers callbacks log."""
        self.tokens = TokenView()
        """Splits each batch of tokens into `Sequences`, and knows the line of a language model's loss."""
        self._flow: Flow | None = None
        self._rates: WeakKeyDictionary[Optimizer, tuple[float, float, float]] = WeakKeyDictionary()
        """The previous, the latest and the peak learning rate of each optimizer, taken from its highest group."""
        self.views: tuple[object, ...] = (
            self,
            self.models,
            self.histories,
            self.ledger,
            MissingGradients(self.histories),
            self.non_finite,
            self.progress,
            self.flight_recorder,
            self.comparisons,
            self.health,
            self.schedules,
            self.checkpoints,
            self.holder_trends,
            alignment.Aligner(),
            self.tokens,
        )
        """These subscribe to the event bus. Their order is the order in which they receive each fact."""

    def is_trained(self, parameter: Parameter) -> bool:
        """Return whether an optimizer holds the parameter. In a run with no optimizer, every `nn.Parameter` counts."""
        return bool(parameter.optimizers) or (parameter.declared and not self.optimizers_seen)

    def rate_is_rising(self, optimizer: Optimizer) -> bool:
        """Return whether the learning rate was higher at the latest update than at the one before, as in a warm-up."""
        previous, latest, _ = self._rates.get(optimizer, (0.0, 0.0, 0.0))
        return latest > previous

    def peak_rate(self, optimizer: Optimizer) -> float:
        """Return the highest learning rate at which the optimizer has stepped, or 0 if it has not stepped."""
        return self._rates.get(optimizer, (0.0, 0.0, 0.0))[2]

    def loss_span(self) -> tuple[float, float] | None:
        """Return the means of the first few and of the latest few losses, which do not overlap, or None if too few."""
        count = len(self.first_losses)
        window = count if self.step >= 2 * LOSS_WINDOW else max(count // 3, 1)
        if count < 2:
            return None
        return sum(self.first_losses[:window]) / window, sum(list(self.last_losses)[-window:]) / window

    @on(loop.Backward)
    def on_backward(self, fact: loop.Backward) -> None:
        self.step, self.backward_at = fact.step, fact.site
        self._add_loss(fact)

    @on(loop.LateLosses)
    def on_late_losses(self, fact: loop.LateLosses) -> None:
        for each in fact.losses:
            self._add_loss(each)

    def _add_loss(self, fact: loop.Backward | loop.LateLoss) -> None:
        if fact.loss is None:
            return
        if not self.first_losses:
            self.loss_site = fact.site
        if fact.site == self.loss_site:
            self.last_losses.append(fact.loss)
            if len(self.first_losses) < LOSS_WINDOW and math.isfinite(fact.loss):
                self.first_losses.append(fact.loss)

    @on(loop.Update)
    def on_update(self, fact: loop.Update) -> None:
        self.updates += 1
        self.optimizers_seen = True
        rate = max(fact.rates, default=0.0)
        _, latest, peak = self._rates.get(fact.optimizer, (rate, rate, rate))
        self._rates[fact.optimizer] = (latest, rate, max(peak, rate))

    @on(loop.OptimizerBuilt)
    def on_optimizer_built(self, _: Fact) -> None:
        self.optimizers_seen = True

    @on(measurements.MeasuredBackward)
    def on_measured_backward(self, _: Fact) -> None:
        self.measured_steps += 1

    @on(batches.TrainingBatch)
    def on_training_batch(self, fact: batches.TrainingBatch) -> None:
        self.training_batches += bool(fact.batches)
        self.labelled_batches += bool(fact.batches) and fact.loss_targets is not None

    @on(GradientsApplied)
    def on_gradients_applied(self, _: Fact) -> None:
        self.measured_updates += 1

    @on(loop.End)
    def on_end(self, fact: loop.End) -> None:
        self.ending = fact.ending

    @on(Tape)
    def on_tape(self, tape: Tape) -> list[Fact]:
        self.deep_steps += 1
        if tape.compiled and not self.compiled:
            self.compiled, self.compiled_at = True, tape.compiled_at
        self._flow = Flow(tape, self.is_trained, self._flow)
        return [self._flow]
