"""Combine the NaN guard's facts into one event: where the first NaN or infinity appeared, and what harm it did."""

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.numerics import tape_origin
from gradsleuth.analysis.numerics.nan_origin import OriginSearch, suspect_update
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.loop import Backward, LateLoss, LateLosses, ScalerStep, Update
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.numerics import NonFiniteGradients, NonFiniteLoss, NonFiniteWeights
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

MAX_TEMPLATES = 3  # This many tapes are kept for their lines, each for a different line that calls backward.
PERSISTENT_STEPS = 10  # An event is persistent once it has occurred on this many steps.
PERSISTENT_FRACTION = 0.9  # A persistent event must also occur on this fraction of the steps since its origin.
STUCK_SKIPS = 24  # A GradScaler starts at 2**16 and halves on each skip, so it is not the cause of this many in a row.
DIVERGED = 1e4  # Training has diverged if the loss is this many times the first loss.
OVERFLOW = 1e15  # An operand this large overflows float32 when it is squared and summed.


class Harm(enum.IntEnum):
    """How far a non-finite value has got, from the least to the most harmful."""

    CONTAINED = enum.auto()
    """No weight has been affected."""
    LOSS_ONLY = enum.auto()
    """The loss was not finite, its gradients were finite, and the step went ahead."""
    PERSISTENT = enum.auto()
    FATAL = enum.auto()
    """The program raised an error."""
    WEIGHTS = enum.auto()
    """Some weights are no longer finite."""


@dataclass
class NonFiniteEvent(Fact):
    """A NaN or an infinity and its consequences. The event is published again whenever more is known."""

    origin: NonFiniteOrigin
    site: Site | None
    """The line that calls backward."""
    in_loss: bool
    scaled: bool = False
    harm: Harm = Harm.CONTAINED
    steps: int = 1
    latest: int = 0
    """The latest step on which a non-finite value was seen."""
    gradients: list[Parameter] = field(default_factory=list)
    weights: list[Parameter] = field(default_factory=list)
    optimizer: Optimizer | None = None
    epsilon: float | None = None
    losses: tuple[float, float] | None = None
    """The first loss, and the last finite loss."""


class NonFiniteEvents:
    def __init__(self) -> None:
        self.event: NonFiniteEvent | None = None
        self._templates: dict[Site | None, Flow] = {}
        self._losses: dict[Site | None, tuple[float, float]] = {}
        self._site: Site | None = None
        self._optimizer: Optimizer | None = None
        self._largest_norm = 0.0
        """The largest gradient norm on the latest measured step."""
        self._step = self._updated_at = self._updated_before = self._skips = 0

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        self._step, self._site = fact.step, fact.site
        self._note_loss(fact)

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> list[Fact]:
        """Record losses that were fetched late. Their graphs are gone, so only the step of a failure is known."""
        derived: list[Fact] = []
        for each in fact.losses:
            self._note_loss(each)
            if not math.isfinite(each.loss):
                known = self.event is not None and self.event.in_loss and self.event.latest + 1 >= each.step
                origin = None if known else NonFiniteOrigin(OriginKind.FORWARD, each.step, loss_only=True)
                derived = self._record(origin, each.step, each.site, in_loss=True) or derived
        return derived

    def _note_loss(self, fact: Backward | LateLoss) -> None:
        if fact.loss is not None and math.isfinite(fact.loss) and (len(self._losses) < 64 or fact.site in self._losses):
            self._losses[fact.site] = (self._losses.get(fact.site, (fact.loss,))[0], fact.loss)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        norms = [gradient.norm or 0.0 for gradient in fact.after.gradients.values()]
        if all(map(math.isfinite, norms)) and fact.scale == 1:
            self._largest_norm = max(norms, default=0.0)

    @on(Update)
    def on_update(self, fact: Update) -> list[Fact] | None:
        self._optimizer, self._skips, event = fact.optimizer, 0, self.event
        if self._updated_at != self._step:
            self._updated_before, self._updated_at = self._updated_at, self._step
        if event is None or event.latest != self._step or not event.in_loss or event.gradients:
            return None
        return self._worsen(event, Harm.LOSS_ONLY)

    @on(ScalerStep)
    def on_scaler_step(self, fact: ScalerStep) -> list[Fact] | None:
        self._skips += fact.skipped
        stuck = self._skips >= STUCK_SKIPS and (fact.scale or 1) < 1
        return self._worsen(self.event, Harm.PERSISTENT) if stuck and self.event else None

    @on(NonFiniteLoss)
    def on_non_finite_loss(self, fact: NonFiniteLoss) -> list[Fact] | None:
        if not fact.node_records:
            return self._record(None, fact.step, fact.site, in_loss=True)
        origin = OriginSearch(fact.node_records, self._template(fact.site), fact.step).forward()
        derived = self._record(origin, fact.step, fact.site, in_loss=True)
        return self._worsen(self.event, Harm.FATAL) if fact.fatal and self.event else derived

    @on(NonFiniteGradients)
    def on_non_finite_gradients(self, fact: NonFiniteGradients) -> list[Fact] | None:
        event, derived = self.event, None
        if event is None or event.latest != fact.step:
            origin = NonFiniteOrigin(OriginKind.BACKWARD, fact.step, site=fact.site)
            if fact.origin_node is not None:
                search = OriginSearch(fact.node_records, self._template(fact.site), fact.step)
                origin = search.backward(fact.origin_node)
            derived = self._record(origin, fact.step, fact.site, in_loss=False, scaled=fact.scaled)
        if self.event is not None and self.event.harm is not Harm.WEIGHTS:
            self.event.gradients = fact.parameters
        return derived

    @on(NonFiniteWeights)
    def on_non_finite_weights(self, fact: NonFiniteWeights) -> list[Fact] | None:
        event = self.event
        if event is None or fact.gradients_finite or event.latest <= self._updated_before:
            kind = OriginKind.OPTIMIZER if fact.gradients_finite else OriginKind.BACKWARD
            origin = NonFiniteOrigin(kind, fact.step, site=fact.site if fact.gradients_finite else self._site)
            if fact.gradients_finite is None:
                origin = suspect_update(self._template(self._site), fact.step) or origin
            event = self._begin(origin, self._site, in_loss=False, scaled=False)
        event.weights, event.epsilon = fact.parameters, fact.epsilon
        event.optimizer = fact.optimizer or event.optimizer
        event.harm = Harm.WEIGHTS
        return [event]

    @on(Flow)
    def on_flow(self, flow: Flow) -> list[Fact] | None:
        """Keep the tape as a template, and use it to find the exact origin if it covers the event's step."""
        tape, event = flow.tape, self.event
        if not tape.refused:
            self._templates.pop(tape.site, None)
            self._templates = dict([*self._templates.items()][1 - MAX_TEMPLATES :]) | {tape.site: flow}
        if event is None:
            return None
        earlier, origin = event.origin, None
        if earlier.step == tape.step and not event.in_loss:
            origin = tape_origin.backward(flow, event.gradients)
        elif earlier.step == tape.step and tape.roots:
            origin = tape_origin.forward(flow, tape.roots[0])
        elif earlier.step + 1 == tape.step and not earlier.operator and not event.gradients:
            origin = tape_origin.update(flow, earlier.step)
        if origin is None:
            return None
        if origin.kind is OriginKind.DATA and earlier.inferred and all(o.site != earlier.site for o in tape.operators):
            return None  # This tape began after the line that an earlier tape has shown to be at fault.
        event.origin = self._classified(origin, event.site)
        return [event]

    def _record(
        self, origin: NonFiniteOrigin | None, step: int, site: Site | None, *, in_loss: bool, scaled: bool = False
    ) -> list[Fact] | None:
        """Start a new event, or count one more step of the current event. Return the event if it must be published."""
        event = self.event
        if event is not None and event.harm is Harm.WEIGHTS:
            return None
        if origin is not None and (event is None or self._is_new_event(event, origin, in_loss)):
            return [self._begin(origin, site, in_loss=in_loss, scaled=scaled)]
        if event is None:
            return None
        event.steps, event.latest, event.gradients = event.steps + 1, step, []
        # Training goes on where the program skips some steps, or cleans their gradients and applies them.
        stuck = self._updated_at < step - PERSISTENT_STEPS
        always = event.steps >= PERSISTENT_FRACTION * (step - event.origin.step + 1)
        persistent = event.steps >= PERSISTENT_STEPS and always and (in_loss or (stuck and not scaled))
        return self._worsen(event, Harm.PERSISTENT) if persistent else None

    def _is_new_event(self, event: NonFiniteEvent, origin: NonFiniteOrigin, in_loss: bool) -> bool:
        """Return whether `origin` starts a new event.

        The current event stands while its gradients wait to be applied, and while the same failure goes on.
        """
        if event.gradients and event.latest > self._updated_at and not event.scaled:
            return False
        if event.origin.loss_only:
            return not origin.loss_only or origin.step > event.latest + 1
        return event.in_loss != in_loss or (origin.site != event.origin.site and origin.step > event.latest + 1)

    def _begin(self, origin: NonFiniteOrigin, site: Site | None, *, in_loss: bool, scaled: bool) -> NonFiniteEvent:
        self.event = NonFiniteEvent(self._classified(origin, site), site, in_loss, scaled, latest=origin.step)
        self.event.optimizer, self.event.losses = self._optimizer, self._losses.get(site)
        return self.event

    def _classified(self, origin: NonFiniteOrigin, site: Site | None) -> NonFiniteOrigin:
        """Return the origin, marked as divergence if training has diverged. Huge weights overflow in any operator."""
        first, last = self._losses.get(site, (0.0, 0.0))
        huge = any(o.extent is not None and math.inf > o.extent.magnitude > OVERFLOW for o in origin.operands)
        diverged = abs(last) > DIVERGED * max(abs(first), 1.0)
        diverged |= self._largest_norm > OVERFLOW and origin.kind is OriginKind.BACKWARD
        if origin.kind is not OriginKind.DATA and diverged and (huge or origin.operator != "exp"):
            origin.kind = OriginKind.DIVERGENCE
        return origin

    def _worsen(self, event: NonFiniteEvent, harm: Harm) -> list[Fact] | None:
        if harm <= event.harm:
            return None
        event.harm = harm
        return [event]

    def _template(self, site: Site | None) -> Flow | None:
        return self._templates.get(site) or next(reversed(self._templates.values()), None)
