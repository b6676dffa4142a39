"""Nearly all of a layer's units are dead or saturated.

A ReLU that is off for every sample, or a tanh or sigmoid that is saturated, passes back almost no gradient. The usual
causes are a learning rate that is too high, a bias or an initialisation that is too large, and unscaled inputs. The
finding is a warning if the loss is no better than guessing, or if the layer was dead from the start and holds the loss
back. Otherwise it is a note, as it is while the learning rate is still climbing, since a range test is meant to go
too far.

Bad:

    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 3))
    nn.init.constant_(model[0].bias, 6.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches:
        train_on(x, y)

Good:

    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 3))
    nn.init.zeros_(model[0].bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, y in batches:
        train_on(x, y)
"""

from dataclasses import dataclass, field

from gradsleuth.analysis.code import hints
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow, union
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Parameter, PlotKind, Related, Rule, Severity, Site, on

DEAD = 0.9  # A ReLU layer is dead if this fraction of its units is off. Healthy ReLU layers lose up to about half.
SATURATED = 0.75  # A tanh or sigmoid layer is saturated if this fraction of its values is.
MIN_TAPES = 2  # The layer must be dead or saturated on this many tapes in a row.
RECOVERY_STEPS = 200  # A layer that starts dead or saturated is given this many steps to recover.
LEARNT = 0.1  # A layer does not hold training back once the loss is below this fraction of the loss of guessing.
MIN_UNITS = 8  # Hidden layers with fewer units are not checked.


@dataclass
class _Layer:
    tapes: int = 0
    flat_from_start: bool | None = None
    operator: Operator | None = None
    backward_at: Site | None = None
    severity: Severity | None = None
    affected: list[Parameter] = field(default_factory=list)


class DeadLayer(Rule):
    name = "model/dead-layer"
    examines = "activation"
    if_absent = f"no ReLU, tanh or sigmoid follows a trained hidden layer of {MIN_UNITS} or more units"
    plots = (PlotKind.GRADIENTS,)
    explains = ("gradient/vanishing", "gradient/always-zero")
    symptom_of = ("loop", "loss", "data")
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._layers: BoundedDict[Parameter, _Layer] = BoundedDict(_Layer)
        self._flat: dict[Parameter, _Layer] = {}
        """The layers that are dead or saturated now, by their weight."""

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        seen = set()
        for operator in flow.path:
            is_activation = operator.name.rstrip("_") in ("relu", "tanh", "sigmoid")
            if not is_activation or (weights := _weights(flow, operator)) is None or weights in seen:
                continue
            seen.add(weights)
            if operator.inactive_share is None:
                self.decline("a batch is too small to tell a dead unit from one that is merely off", weights.name)
                continue
            self.examined(weights.name)
            layer = self._layers[weights]
            flat = operator.inactive_share >= (DEAD if "relu" in operator.name else SATURATED)
            layer.flat_from_start = flat if layer.flat_from_start is None else layer.flat_from_start
            layer.tapes = layer.tapes + 1 if flat else 0
            if layer.tapes == 1:
                self.send(MeasureMore(deep=True))
            if layer.tapes >= MIN_TAPES:
                layer.operator, layer.backward_at = operator, flow.tape.site
                trained = flow.parameters(union(map(flow.live_of, flow.tape.roots)))
                layer.affected = [parameter for parameter in trained if parameter.model == weights.model]
                self._flat[weights] = layer
            elif self._flat.pop(weights, None) is not None and layer.operator is not None:
                self.withdraw(wording.written_at(layer.operator))
                layer.severity = None
        self._judge()

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        if self._flat and fact.step % 8 == 0:
            self._judge()

    def _judge(self) -> None:
        """Report only a model's first such layer, because it makes the inputs of later layers too small or large."""
        for weights, layer in {each[0].model: each for each in reversed(self._flat.items())}.values():
            curve = self.run.progress.curves.get(layer.backward_at)
            hampered = curve is not None and curve.steps >= RECOVERY_STEPS and curve.recent > LEARNT * curve.baseline
            harmed = curve is not None and (curve.no_better_than_guessing or (layer.flat_from_start and hampered))
            if curve is not None and harmed and not layer.flat_from_start:
                harmed = not self.run.flight_recorder.is_rate_climbing_at(curve.last_step)
            severity = Severity.WARNING if harmed else Severity.NOTE
            if severity is not layer.severity and layer.operator is not None:
                layer.severity = severity
                self._report(layer, layer.operator, weights, severity)

    def _report(self, layer: _Layer, operator: Operator, weights: Parameter, severity: Severity) -> None:
        name, share = wording.operator(operator.name), operator.inactive_share or 0.0
        state = "units are off for every sample" if name == "relu" else "values are saturated"
        built_at = next((optimizer.built_at for optimizer in weights.optimizers), None)
        related: Related
        if layer.flat_from_start:
            initialised = hints.initialisers(weights.made_at.file) if weights.made_at is not None else []
            related = [(site, "weights are initialised here") for site in initialised[:1]]
            fix = "initialise the layer with smaller weights and a bias near zero, and scale its input"
        else:
            related = [(built_at, "the optimizer whose updates caused this is built here")]
            fix = "lower the learning rate, warm it up, or add a normalisation layer"
        history = "has been like this from the start" if layer.flat_from_start else "was healthy at first"
        self.report(
            severity,
            f"{share:.0%} of the {state}, in the {name} after {weights.layer or weights.name}",
            at=wording.written_at(operator),
            fix=fix,
            related=[*related, (weights.made_at, "the layer is made here")],
            parameters=layer.affected,
            details=[f"the {name}'s inputs are {wording.extent(operator.inputs[0].extent)}, and the layer {history}"],
            evidence={"activation": name, "share": share},
        )


def _weights(flow: Flow, activation: Operator) -> Parameter | None:
    """Return the weight of the trained layer that feeds the activation, or None if that layer is not checked."""
    is_last = activation.index in flow.head
    if is_last and not ("relu" in activation.name and activation.within is not None):
        return None  # A confident classifier rightly saturates its output.
    if "sigmoid" in activation.name and any(reader.name == "mul" for reader in flow.readers[activation.index]):
        return None  # A gate is meant to be fully shut or fully open.
    source = paths.sources(flow, activation.inputs[0])[0].operator
    if source is not None and source.name.endswith(("batch_norm", "layer_norm", "group_norm")):
        source = paths.sources(flow, source.inputs[0])[0].operator
    if source is None or source.name not in LAYERS or source.outputs[0].shape[1:2] < (1 if is_last else MIN_UNITS,):
        return None
    found = (paths.base(flow, value).parameter for value in reversed(source.inputs) if value.requires_grad)
    return next((parameter for parameter in found if parameter is not None and len(parameter.shape) > 1), None)
