"""Put the guard's sightings together: where the first NaN or infinity was born, and what harm it has done."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.analysis import lineage
from gradsleuth.analysis.flow import Flow
from gradsleuth.analysis.lineage import Birth, Cradle
from gradsleuth.analysis.postmortem import Postmortem, suspect_update
from gradsleuth.facts.loop import Backward, Fact, LateLoss, LateLosses, ScalerStep, Update
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.numerics import BadGradients, BadLoss, Poisoned
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

MOST_TEMPLATES = 3  # Tapes kept for their lines, one for each line that calls backward.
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
class Outbreak(Fact):
    """Told again whenever more is known."""

    birth: Birth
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


class Births:
    def __init__(self) -> None:
        self.outbreak: Outbreak | None = None
        self._templates: dict[Site | None, Flow] = {}
        self._losses: dict[Site | None, tuple[float, float]] = {}
        self._site: Site | None = None
        self._optimizer: Optimizer | None = None
        self._gradient = 0.0
        """The largest norm on the latest measured step."""
        self._step = self._updated_at = self._updated_before = self._skips = 0

    def backward(self, fact: Backward) -> None:
        self._step, self._site = fact.step, fact.site
        self._note_loss(fact)

    def late(self, fact: LateLosses) -> list[Fact]:
        """Their graphs are gone, so only the step can be told."""
        told: list[Fact] = []
        for each in fact.losses:
            self._note_loss(each)
            if not math.isfinite(each.loss):
                known = self.outbreak is not None and self.outbreak.in_loss and self.outbreak.latest + 1 >= each.step
                birth = None if known else Birth(Cradle.FORWARD, each.step, unseen=True)
                told = self._sighted(birth, each.step, each.site, in_loss=True) or told
        return told

    def _note_loss(self, fact: Backward | LateLoss) -> None:
        if fact.loss is not None and math.isfinite(fact.loss) and (len(self._losses) < 64 or fact.site in self._losses):
            self._losses[fact.site] = (self._losses.get(fact.site, (fact.loss,))[0], fact.loss)

    def measured(self, fact: MeasuredBackward) -> None:
        norms = [gradient.norm or 0.0 for gradient in fact.after.gradients.values()]
        if all(map(math.isfinite, norms)) and fact.scale == 1:
            self._gradient = max(norms, default=0.0)

    def update(self, fact: Update) -> list[Fact] | None:
        self._optimizer, self._skips, outbreak = fact.optimizer, 0, self.outbreak
        if self._updated_at != self._step:
            self._updated_before, self._updated_at = self._updated_at, self._step
        if outbreak is None or outbreak.latest != self._step or not outbreak.in_loss or outbreak.gradients:
            return None
        return self._worsen(outbreak, Harm.REPORTED)

    def scaler_step(self, fact: ScalerStep) -> list[Fact] | None:
        self._skips += fact.skipped
        stuck = self._skips >= STUCK_SKIPS and (fact.scale or 1) < 1
        return self._worsen(self.outbreak, Harm.PERSISTENT) if stuck and self.outbreak else None

    def bad_loss(self, fact: BadLoss) -> list[Fact] | None:
        if not fact.remains:
            return self._sighted(None, fact.step, fact.site, in_loss=True)
        birth = Postmortem(fact.remains, self._template(fact.site), fact.step).forward()
        told = self._sighted(birth, fact.step, fact.site, in_loss=True)
        return self._worsen(self.outbreak, Harm.FATAL) if fact.fatal and self.outbreak else told

    def bad_gradients(self, fact: BadGradients) -> list[Fact] | None:
        outbreak, told = self.outbreak, None
        if outbreak is None or outbreak.latest != fact.step:
            birth = Birth(Cradle.BACKWARD, fact.step, site=fact.site)
            if fact.born_at is not None:
                birth = Postmortem(fact.remains, self._template(fact.site), fact.step).backward(fact.born_at)
            told = self._sighted(birth, fact.step, fact.site, in_loss=False, scaled=fact.scaled)
        if self.outbreak is not None and self.outbreak.harm is not Harm.POISONED:
            self.outbreak.gradients = fact.parameters
        return told

    def poisoned(self, fact: Poisoned) -> list[Fact] | None:
        outbreak = self.outbreak
        if outbreak is None or fact.gradients_finite or outbreak.latest <= self._updated_before:
            cradle = Cradle.OPTIMIZER if fact.gradients_finite else Cradle.BACKWARD
            birth = Birth(cradle, fact.step, site=fact.site if fact.gradients_finite else self._site)
            if fact.gradients_finite is None:
                birth = suspect_update(self._template(self._site), fact.step) or birth
            outbreak = self._begin(birth, self._site, in_loss=False)
        outbreak.victims, outbreak.epsilon = fact.parameters, fact.epsilon
        outbreak.optimizer = fact.optimizer or outbreak.optimizer
        outbreak.harm = Harm.POISONED
        return [outbreak]

    def taped(self, flow: Flow) -> list[Fact] | None:
        tape, outbreak = flow.tape, self.outbreak
        if not tape.refused:
            self._templates.pop(tape.site, None)
            self._templates = dict([*self._templates.items()][1 - MOST_TEMPLATES :]) | {tape.site: flow}
        birth = None
        if outbreak is not None and outbreak.birth.step == tape.step:
            if outbreak.in_loss and tape.roots:
                birth = lineage.forward(flow, tape.roots[0])
            elif not outbreak.in_loss:
                birth = lineage.backward(flow, outbreak.gradients)
        elif outbreak is not None and outbreak.birth.step + 1 == tape.step and not outbreak.birth.operator:
            birth = lineage.update(flow, outbreak.birth.step) if not outbreak.gradients else None
        if outbreak is None or birth is None:
            return None
        earlier = outbreak.birth
        if birth.cradle is Cradle.DATA and earlier.inferred and all(o.site != earlier.site for o in tape.operators):
            return None  # This tape opened after the line that an earlier one has shown to be at fault.
        outbreak.birth = self._classified(birth, outbreak.site)
        return [outbreak]

    def _sighted(
        self, birth: Birth | None, step: int, site: Site | None, *, in_loss: bool, scaled: bool = False
    ) -> list[Fact] | None:
        outbreak = self.outbreak
        if outbreak is not None and outbreak.harm is Harm.POISONED:
            return None
        if birth is not None and (outbreak is None or self._is_another(outbreak, birth, in_loss)):
            outbreak = self._begin(birth, site, in_loss=in_loss)
            outbreak.scaled = scaled
            return [outbreak]
        if outbreak is None:
            return None
        outbreak.steps, outbreak.latest, outbreak.gradients = outbreak.steps + 1, step, []
        # Training goes on where the program skips some steps, or cleans their gradients and applies them.
        stuck = self._updated_at < step - PERSISTENT_STEPS
        always = outbreak.steps >= ALWAYS * (step - outbreak.birth.step + 1)
        persistent = outbreak.steps >= PERSISTENT_STEPS and always and (in_loss or (stuck and not scaled))
        return self._worsen(outbreak, Harm.PERSISTENT) if persistent else None

    def _is_another(self, outbreak: Outbreak, birth: Birth, in_loss: bool) -> bool:
        """The first stands while its gradients wait to be applied, and while the same thing goes on happening."""
        if outbreak.gradients and outbreak.latest > self._updated_at and not outbreak.scaled:
            return False
        if outbreak.birth.unseen:
            return not birth.unseen or birth.step > outbreak.latest + 1
        return outbreak.in_loss != in_loss or (birth.site != outbreak.birth.site and birth.step > outbreak.latest + 1)

    def _begin(self, birth: Birth, site: Site | None, *, in_loss: bool) -> Outbreak:
        self.outbreak = Outbreak(self._classified(birth, site), site, in_loss, latest=birth.step)
        self.outbreak.optimizer, self.outbreak.losses = self._optimizer, self._losses.get(site)
        return self.outbreak

    def _classified(self, birth: Birth, site: Site | None) -> Birth:
        """Arithmetic on weights that have grown for many steps overflows wherever it happens to."""
        first, last = self._losses.get(site, (0.0, 0.0))
        huge = any(o.extent is not None and math.inf > o.extent.magnitude > OVERFLOW for o in birth.operands)
        blown_up = abs(last) > BLOWN_UP * max(abs(first), 1.0)
        blown_up |= self._gradient > OVERFLOW and birth.cradle is Cradle.BACKWARD
        if birth.cradle is not Cradle.DATA and blown_up and (huge or birth.operator != "exp"):
            birth.cradle = Cradle.DIVERGENCE
        return birth

    def _worsen(self, outbreak: Outbreak, harm: Harm) -> list[Fact] | None:
        if harm <= outbreak.harm:
            return None
        outbreak.harm = harm
        return [outbreak]

    def _template(self, site: Site | None) -> Flow | None:
        return self._templates.get(site) or next(reversed(self._templates.values()), None)
