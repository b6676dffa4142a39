"""Put the guard's sightings together: where the first NaN or infinity was born, and what harm it has done."""

from __future__ import annotations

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

MAX_TEMPLATES = 3  # Tapes kept for their lines, one for each line that calls backward.
PERSISTENT_STEPS = 10
ALWAYS = 0.9  # The share of the steps since the birth.
STUCK_SKIPS = 24  # In a row. A GradScaler starts at 2**16 and halves on each, so by then scale is not the cause.
BLOWN_UP = 1e4  # Times the first loss.
OVERFLOW = 1e15  # An operand this large overflows float32 when it is squared and summed.


class Harm(enum.IntEnum):
    CONTAINED = enum.auto()
    """No weight has been touched by it."""
    REPORTED = enum.auto()
    """The loss was not finite, its gradients were, and the step went ahead."""
    PERSISTENT = enum.auto()
    FATAL = enum.auto()
    POISONED = enum.auto()


@dataclass
class NonFiniteEvent(Fact):
    """Told again whenever more is known."""

    birth: NonFiniteOrigin
    site: Site | None
    """The backward call."""
    in_loss: bool
    scaled: bool = False
    harm: Harm = Harm.CONTAINED
    steps: int = 1
    latest: int = 0
    """The latest step on which it was seen."""
    gradients: list[Parameter] = field(default_factory=list)
    victims: list[Parameter] = field(default_factory=list)
    optimizer: Optimizer | None = None
    epsilon: float | None = None
    losses: tuple[float, float] | None = None
    """The first, and the last that was finite."""


class NonFiniteEvents:
    def __init__(self) -> None:
        self.event: NonFiniteEvent | None = None
        self._templates: dict[Site | None, Flow] = {}
        self._losses: dict[Site | None, tuple[float, float]] = {}
        self._site: Site | None = None
        self._optimizer: Optimizer | None = None
        self._gradient = 0.0
        """The largest norm on the latest measured step."""
        self._step = self._updated_at = self._updated_before = self._skips = 0

    @on(Backward)
    def backward(self, fact: Backward) -> None:
        self._step, self._site = fact.step, fact.site
        self._note_loss(fact)

    @on(LateLosses)
    def late(self, fact: LateLosses) -> list[Fact]:
        """Their graphs are gone, so only the step can be told."""
        told: list[Fact] = []
        for each in fact.losses:
            self._note_loss(each)
            if not math.isfinite(each.loss):
                known = self.event is not None and self.event.in_loss and self.event.latest + 1 >= each.step
                birth = None if known else NonFiniteOrigin(OriginKind.FORWARD, each.step, unseen=True)
                told = self._sighted(birth, each.step, each.site, in_loss=True) or told
        return told

    def _note_loss(self, fact: Backward | LateLoss) -> None:
        if fact.loss is not None and math.isfinite(fact.loss) and (len(self._losses) < 64 or fact.site in self._losses):
            self._losses[fact.site] = (self._losses.get(fact.site, (fact.loss,))[0], fact.loss)

    @on(MeasuredBackward)
    def measured(self, fact: MeasuredBackward) -> None:
        norms = [gradient.norm or 0.0 for gradient in fact.after.gradients.values()]
        if all(map(math.isfinite, norms)) and fact.scale == 1:
            self._gradient = max(norms, default=0.0)

    @on(Update)
    def update(self, fact: Update) -> list[Fact] | None:
        self._optimizer, self._skips, event = fact.optimizer, 0, self.event
        if self._updated_at != self._step:
            self._updated_before, self._updated_at = self._updated_at, self._step
        if event is None or event.latest != self._step or not event.in_loss or event.gradients:
            return None
        return self._worsen(event, Harm.REPORTED)

    @on(ScalerStep)
    def scaler_step(self, fact: ScalerStep) -> list[Fact] | None:
        self._skips += fact.skipped
        stuck = self._skips >= STUCK_SKIPS and (fact.scale or 1) < 1
        return self._worsen(self.event, Harm.PERSISTENT) if stuck and self.event else None

    @on(NonFiniteLoss)
    def bad_loss(self, fact: NonFiniteLoss) -> list[Fact] | None:
        if not fact.node_records:
            return self._sighted(None, fact.step, fact.site, in_loss=True)
        birth = OriginSearch(fact.node_records, self._template(fact.site), fact.step).forward()
        told = self._sighted(birth, fact.step, fact.site, in_loss=True)
        return self._worsen(self.event, Harm.FATAL) if fact.fatal and self.event else told

    @on(NonFiniteGradients)
    def bad_gradients(self, fact: NonFiniteGradients) -> list[Fact] | None:
        event, told = self.event, None
        if event is None or event.latest != fact.step:
            birth = NonFiniteOrigin(OriginKind.BACKWARD, fact.step, site=fact.site)
            if fact.born_at is not None:
                birth = OriginSearch(fact.node_records, self._template(fact.site), fact.step).backward(fact.born_at)
            told = self._sighted(birth, fact.step, fact.site, in_loss=False, scaled=fact.scaled)
        if self.event is not None and self.event.harm is not Harm.POISONED:
            self.event.gradients = fact.parameters
        return told

    @on(NonFiniteWeights)
    def poisoned(self, fact: NonFiniteWeights) -> list[Fact] | None:
        event = self.event
        if event is None or fact.gradients_finite or event.latest <= self._updated_before:
            kind = OriginKind.OPTIMIZER if fact.gradients_finite else OriginKind.BACKWARD
            birth = NonFiniteOrigin(kind, fact.step, site=fact.site if fact.gradients_finite else self._site)
            if fact.gradients_finite is None:
                birth = suspect_update(self._template(self._site), fact.step) or birth
            event = self._begin(birth, self._site, in_loss=False)
        event.victims, event.epsilon = fact.parameters, fact.epsilon
        event.optimizer = fact.optimizer or event.optimizer
        event.harm = Harm.POISONED
        return [event]

    @on(Flow)
    def taped(self, flow: Flow) -> list[Fact] | None:
        tape, event = flow.tape, self.event
        if not tape.refused:
            self._templates.pop(tape.site, None)
            self._templates = dict([*self._templates.items()][1 - MAX_TEMPLATES :]) | {tape.site: flow}
        birth = None
        if event is not None and event.birth.step == tape.step:
            if event.in_loss and tape.roots:
                birth = tape_origin.forward(flow, tape.roots[0])
            elif not event.in_loss:
                birth = tape_origin.backward(flow, event.gradients)
        elif event is not None and event.birth.step + 1 == tape.step and not event.birth.operator:
            birth = tape_origin.update(flow, event.birth.step) if not event.gradients else None
        if event is None or birth is None:
            return None
        earlier = event.birth
        if birth.kind is OriginKind.DATA and earlier.inferred and all(o.site != earlier.site for o in tape.operators):
            return None  # This tape opened after the line that an earlier one has shown to be at fault.
        event.birth = self._classified(birth, event.site)
        return [event]

    def _sighted(
        self, birth: NonFiniteOrigin | None, step: int, site: Site | None, *, in_loss: bool, scaled: bool = False
    ) -> list[Fact] | None:
        event = self.event
        if event is not None and event.harm is Harm.POISONED:
            return None
        if birth is not None and (event is None or self._is_another(event, birth, in_loss)):
            event = self._begin(birth, site, in_loss=in_loss)
            event.scaled = scaled
            return [event]
        if event is None:
            return None
        event.steps, event.latest, event.gradients = event.steps + 1, step, []
        # Training goes on where the program skips some steps, or cleans their gradients and applies them.
        stuck = self._updated_at < step - PERSISTENT_STEPS
        always = event.steps >= ALWAYS * (step - event.birth.step + 1)
        persistent = event.steps >= PERSISTENT_STEPS and always and (in_loss or (stuck and not scaled))
        return self._worsen(event, Harm.PERSISTENT) if persistent else None

    def _is_another(self, event: NonFiniteEvent, birth: NonFiniteOrigin, in_loss: bool) -> bool:
        """The first stands while its gradients wait to be applied, and while the same thing goes on happening."""
        if event.gradients and event.latest > self._updated_at and not event.scaled:
            return False
        if event.birth.unseen:
            return not birth.unseen or birth.step > event.latest + 1
        return event.in_loss != in_loss or (birth.site != event.birth.site and birth.step > event.latest + 1)

    def _begin(self, birth: NonFiniteOrigin, site: Site | None, *, in_loss: bool) -> NonFiniteEvent:
        self.event = NonFiniteEvent(self._classified(birth, site), site, in_loss, latest=birth.step)
        self.event.optimizer, self.event.losses = self._optimizer, self._losses.get(site)
        return self.event

    def _classified(self, birth: NonFiniteOrigin, site: Site | None) -> NonFiniteOrigin:
        """Arithmetic on weights that have grown for many steps overflows wherever it happens to."""
        first, last = self._losses.get(site, (0.0, 0.0))
        huge = any(o.extent is not None and math.inf > o.extent.magnitude > OVERFLOW for o in birth.operands)
        blown_up = abs(last) > BLOWN_UP * max(abs(first), 1.0)
        blown_up |= self._gradient > OVERFLOW and birth.kind is OriginKind.BACKWARD
        if birth.kind is not OriginKind.DATA and blown_up and (huge or birth.operator != "exp"):
            birth.kind = OriginKind.DIVERGENCE
        return birth

    def _worsen(self, event: NonFiniteEvent, harm: Harm) -> list[Fact] | None:
        if harm <= event.harm:
            return None
        event.harm = harm
        return [event]

    def _template(self, site: Site | None) -> Flow | None:
        return self._templates.get(site) or next(reversed(self._templates.values()), None)
