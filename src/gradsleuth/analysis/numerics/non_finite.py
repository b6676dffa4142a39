"""Combine the NaN guard's facts into one event for each model: where its NaN first appeared, and what harm it did."""

import enum
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop.model_groups import NewModel
from gradsleuth.analysis.numerics import tape_origin
from gradsleuth.analysis.numerics.nan_origin import OriginSearch, suspect_update
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.loop import Backward, LateLoss, LateLosses, ScalerStep, Update
from gradsleuth.facts.measurements import MeasuredBackward
from gradsleuth.facts.numerics import LateGraph, NonFiniteGradients, NonFiniteLoss, NonFiniteWeights
from gradsleuth.facts.subjects import Optimizer, Parameter, Site

MAX_EVENTS = 16  # Events are kept for this many models.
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


@dataclass(eq=False)
class NonFiniteEvent(Fact):
    """A NaN or an infinity and its consequences. The event is published again whenever more is known."""

    origin: NonFiniteOrigin
    site: Site | None
    """The line that calls backward."""
    in_loss: bool
    parameters: set[Parameter]
    """The parameters of the model that it befell. It is empty if they are not known."""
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
    updated_at: int = 0
    updated_before: int = 0
    """The latest two steps after which an optimizer updated these parameters."""

    def is_updated_by(self, optimizer: Optimizer) -> bool:
        held = [parameter for parameter in self.parameters if parameter.optimizers]
        return not held or any(optimizer in parameter.optimizers for parameter in held)


class NonFiniteEvents:
    def __init__(self) -> None:
        self.events: list[NonFiniteEvent] = []
        """The current event of each model that has had one, oldest first."""
        self._templates: dict[Site | None, Flow] = {}
        self._losses: dict[Site | None, tuple[float, float]] = {}
        self._site: Site | None = None
        self._largest_norm = 0.0
        """The largest gradient norm on the latest measured step."""
        self._step = self._updated_at = self._skips = 0

    @property
    def event(self) -> NonFiniteEvent | None:
        """The newest event, of whichever model."""
        return self.events[-1] if self.events else None

    def event_of(self, parameters: Collection[Parameter]) -> NonFiniteEvent | None:
        """Return the event of the model that has these parameters. Unknown parameters match any model."""
        for event in reversed(self.events):
            if not (parameters and event.parameters) or not event.parameters.isdisjoint(parameters):
                return event
        return None

    @on(NewModel)
    def on_new_model(self, _: NewModel) -> None:
        self._losses, self._largest_norm = {}, 0.0

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        self._step, self._site = fact.step, fact.site
        self._note_loss(fact)

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> list[Fact]:
        """Record losses that arrived late. Their graphs are gone, but for the few nodes that were read in time."""
        derived: list[Fact] = []
        graph = fact.graph
        trained = {site: _trained(flow) for site, flow in self._templates.items()}
        for each in fact.losses:
            self._note_loss(each)
            if not math.isfinite(each.loss):
                parameters = trained.get(each.site, [])
                event = self.event_of(parameters)
                known = event is not None and event.in_loss and event.latest + 1 >= each.step
                origin = None
                if graph is not None and graph.step <= each.step and not known:
                    origin, graph = self._late_origin(graph), None
                if origin is None and not (known or (event and event.in_loss and not event.origin.loss_only)):
                    origin = NonFiniteOrigin(OriginKind.FORWARD, each.step, loss_only=True)
                derived += self._record(origin, each.step, each.site, parameters, in_loss=True)
        if graph is not None and not fact.losses:  # The loss that it has spoiled was read at once.
            parameters = trained.get(graph.site, [])
            derived += self._record(self._late_origin(graph), graph.step, graph.site, parameters, in_loss=False)
        return list({id(event): event for event in derived}.values())[-MAX_EVENTS:]

    def _late_origin(self, graph: LateGraph) -> NonFiniteOrigin | None:
        search = OriginSearch(graph.node_records, self._template(graph.site), graph.step)
        return search.among_read_nodes() if graph.failed_node is None else search.backward(graph.failed_node)

    def _note_loss(self, fact: Backward | LateLoss) -> None:
        if fact.loss is not None and math.isfinite(fact.loss) and (len(self._losses) < 64 or fact.site in self._losses):
            self._losses[fact.site] = (self._losses.get(fact.site, (fact.loss,))[0], fact.loss)

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        norms = [gradient.norm or 0.0 for gradient in fact.after.gradients.values()]
        if all(map(math.isfinite, norms)) and fact.scale == 1:
            self._largest_norm = max(norms, default=0.0)

    @on(Update)
    def on_update(self, fact: Update) -> list[Fact]:
        self._skips, self._updated_at = 0, self._step
        derived: list[Fact] = []
        for event in self.events:
            if event.harm is Harm.WEIGHTS or not event.is_updated_by(fact.optimizer):
                continue
            if event.updated_at != self._step:
                event.updated_before, event.updated_at = event.updated_at, self._step
            if event.latest == self._step and event.in_loss and not event.gradients:
                derived += self._worsen(event, Harm.LOSS_ONLY)
        return derived

    @on(ScalerStep)
    def on_scaler_step(self, fact: ScalerStep) -> list[Fact] | None:
        self._skips += fact.skipped
        stuck = self._skips >= STUCK_SKIPS and (fact.scale or 1) < 1
        event = self.event_of(fact.optimizer.parameters) if stuck else None
        return None if event is None else self._worsen(event, Harm.PERSISTENT)

    @on(NonFiniteLoss)
    def on_non_finite_loss(self, fact: NonFiniteLoss) -> list[Fact]:
        origin = None
        if fact.node_records:
            origin = OriginSearch(fact.node_records, self._template(fact.site), fact.step).forward()
        derived = self._record(origin, fact.step, fact.site, fact.parameters, in_loss=True)
        event = self.event_of(fact.parameters)
        return self._worsen(event, Harm.FATAL) if fact.fatal and event and origin else derived

    @on(NonFiniteGradients)
    def on_non_finite_gradients(self, fact: NonFiniteGradients) -> list[Fact]:
        event, derived = self.event_of(fact.parameters), []
        if event is None or event.latest != fact.step:
            origin = NonFiniteOrigin(OriginKind.BACKWARD, fact.step, site=fact.site)
            if fact.origin_node is not None:
                search = OriginSearch(fact.node_records, self._template(fact.site), fact.step)
                origin = search.backward(fact.origin_node)
            derived = self._record(origin, fact.step, fact.site, fact.parameters, in_loss=False, scaled=fact.scaled)
        if (event := self.event_of(fact.parameters)) is not None and event.harm is not Harm.WEIGHTS:
            event.gradients = fact.parameters
        return derived

    @on(NonFiniteWeights)
    def on_non_finite_weights(self, fact: NonFiniteWeights) -> list[Fact]:
        event = self.event_of(fact.parameters)
        if event is not None and event.harm is Harm.WEIGHTS and event.updated_at >= fact.step - 1:
            event.weights = [*dict.fromkeys([*event.weights, *fact.parameters])]  # A second optimizer has stepped.
            return [event]
        if event is None or fact.gradients_finite or event.latest <= event.updated_before:
            kind = OriginKind.OPTIMIZER if fact.gradients_finite else OriginKind.BACKWARD
            origin = NonFiniteOrigin(kind, fact.step, site=fact.site if fact.gradients_finite else self._site)
            if fact.gradients_finite is None:
                origin = suspect_update(self._template(self._site), fact.step) or origin
            event = self._begin(origin, self._site, fact.parameters, in_loss=False, scaled=False)
        event.weights, event.epsilon = fact.parameters, fact.epsilon
        event.parameters.update(fact.parameters)
        event.optimizer = fact.optimizer or event.optimizer
        event.harm, event.updated_at = Harm.WEIGHTS, fact.step
        return [event]

    @on(Flow)
    def on_flow(self, flow: Flow) -> list[Fact]:
        """Keep the tape as a template, and use it to find the exact origin if it covers an event's step."""
        tape = flow.tape
        if not tape.refused:
            self._templates.pop(tape.site, None)
            self._templates = dict([*self._templates.items()][1 - MAX_TEMPLATES :]) | {tape.site: flow}
        return [event for event in self.events if self._locate(event, flow)]

    def _locate(self, event: NonFiniteEvent, flow: Flow) -> bool:
        """Replace the event's origin by the exact one, and return whether the tape shows that."""
        tape, earlier, origin = flow.tape, event.origin, None
        if earlier.step == tape.step and not event.in_loss:
            origin = tape_origin.backward(flow, event.gradients)
        elif earlier.step == tape.step and tape.roots:
            origin = tape_origin.forward(flow, tape.roots[0])
        elif earlier.step + 1 == tape.step and not earlier.operator and not event.gradients:
            origin = tape_origin.update(flow, earlier.step)
        if origin is None:
            return False
        if origin.kind is OriginKind.DATA and earlier.inferred and all(o.site != earlier.site for o in tape.operators):
            return False  # This tape began after the line that an earlier tape has shown to be at fault.
        event.origin = self._classified(origin, event.site)
        return True

    def _record(
        self,
        origin: NonFiniteOrigin | None,
        step: int,
        site: Site | None,
        parameters: list[Parameter],
        *,
        in_loss: bool,
        scaled: bool = False,
    ) -> list[Fact]:
        """Start a new event, or count one more step of the model's event. Return the event if it must be published."""
        event = self.event_of(parameters)
        if event is None and (event := self._upstream_event(site, parameters)) is not None:
            event.parameters.update(parameters)
        if event is not None and event.harm is Harm.WEIGHTS:
            event.updated_at = step
            return []
        if origin is not None and (event is None or self._is_new_event(event, origin, in_loss)):
            return [self._begin(origin, site, parameters, in_loss=in_loss, scaled=scaled)]
        if event is None:
            return []
        event.steps, event.latest, event.gradients = event.steps + 1, step, []
        # Training goes on where the program skips some steps, or cleans their gradients and applies them.
        stuck = event.updated_at < step - PERSISTENT_STEPS
        always = event.steps >= PERSISTENT_FRACTION * (step - event.origin.step + 1)
        persistent = event.steps >= PERSISTENT_STEPS and always and (in_loss or (stuck and not scaled))
        return self._worsen(event, Harm.PERSISTENT) if persistent else []

    def _upstream_event(self, site: Site | None, parameters: list[Parameter]) -> NonFiniteEvent | None:
        """Return the event of a model whose bad weights feed this loss, as a generator's feed a discriminator's."""
        template = self._templates.get(site)
        used = {value.parameter for operator in template.path for value in operator.inputs} if template else set()
        if used.isdisjoint(parameters):
            return None  # The tape is of another model, which was trained on the same line.
        return next((event for event in self.events if not used.isdisjoint(event.weights)), None)

    def _is_new_event(self, event: NonFiniteEvent, origin: NonFiniteOrigin, in_loss: bool) -> bool:
        """Return whether `origin` starts a new event.

        The current event stands while its gradients wait to be applied, and while the same failure goes on.
        """
        if event.gradients and event.latest > event.updated_at and not event.scaled:
            return False
        if event.origin.loss_only:
            return not origin.loss_only or origin.step > event.latest + 1
        return event.in_loss != in_loss or (origin.site != event.origin.site and origin.step > event.latest + 1)

    def _begin(
        self, origin: NonFiniteOrigin, site: Site | None, parameters: list[Parameter], *, in_loss: bool, scaled: bool
    ) -> NonFiniteEvent:
        """Start an event, which takes the place of the same model's earlier one."""
        earlier, origin = self.event_of(parameters), self._classified(origin, site)
        event = NonFiniteEvent(origin, site, in_loss, set(parameters), scaled, latest=origin.step)
        holders = [optimizer for parameter in parameters for optimizer in parameter.optimizers]
        event.optimizer = max(holders, key=lambda optimizer: optimizer.serial, default=None)
        event.losses, event.updated_at = self._losses.get(site), self._updated_at
        self.events = [*(each for each in self.events if each is not earlier), event][-MAX_EVENTS:]
        return event

    def _classified(self, origin: NonFiniteOrigin, site: Site | None) -> NonFiniteOrigin:
        """Return the origin, marked as divergence if training has diverged. Huge weights overflow in any operator."""
        first, last = self._losses.get(site, (0.0, 0.0))
        huge = any(o.extent is not None and math.inf > o.extent.magnitude > OVERFLOW for o in origin.operands)
        diverged = abs(last) > DIVERGED * max(abs(first), 1.0)
        diverged |= self._largest_norm > OVERFLOW and origin.kind is OriginKind.BACKWARD
        if origin.kind is not OriginKind.DATA and diverged and (huge or origin.operator != "exp"):
            origin.kind = OriginKind.DIVERGENCE
        return origin

    def _worsen(self, event: NonFiniteEvent, harm: Harm) -> list[Fact]:
        if harm <= event.harm:
            return []
        event.harm = harm
        return [event]

    def _template(self, site: Site | None) -> Flow | None:
        return self._templates.get(site) or next(reversed(self._templates.values()), None)


def _trained(flow: Flow) -> list[Parameter]:
    return [node.parameter for node in flow.tape.nodes if node.parameter is not None]
