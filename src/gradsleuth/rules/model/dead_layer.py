"""Nearly all of a layer's units are dead or saturated.

A ReLU that is off for every sample, or a tanh or sigmoid far out on its tails, passes next to no gradient. A rate
that is too high, a bias or initialisation that is too large, or unscaled inputs put it there. It is a warning where
the loss is no better than guessing, or the layer starts so and holds the loss back. Otherwise it is a note.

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

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.analysis.code import hints
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import Related

DEAD = 0.9  # Of the units. Healthy ReLU layers lose up to about half.
SATURATED = 0.75  # Of the values.
TAPES = 2  # In a row.
STEPS = 200  # In which a layer that starts flat may yet come right.
LEARNT = 0.1  # Of the loss of guessing.
NARROWEST = 8  # Units.


@dataclass
class _Layer:
    tapes: int = 0
    born_so: bool | None = None
    operator: Operator | None = None
    weights: Parameter | None = None
    backward_at: Site | None = None
    severity: Severity | None = None


class DeadLayer(Rule):
    name = "model/dead-layer"
    plots = (PlotKind.GRADIENTS,)
    explains = ("gradient/vanishing", "gradient/always-zero")
    symptom_of = ("loop", "loss", "data")
    needs_tapes = TAPES

    def start(self) -> None:
        self._layers: BoundedDict[Parameter, _Layer] = BoundedDict(_Layer)
        self._flat: dict[Parameter, _Layer] = {}

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        seen = set()
        for operator in flow.path:
            is_last = operator.index in flow.head  # A confident classifier saturates its output, and rightly.
            counts = not is_last or ("relu" in operator.name and operator.within is not None)
            wanted = operator.flat is not None and counts and not _is_gate(flow, operator)
            weights = _weights(flow, operator, 1 if is_last else NARROWEST) if wanted else None
            if weights is None or operator.flat is None or weights in seen:
                continue
            seen.add(weights)
            layer, flat = self._layers[weights], operator.flat >= (DEAD if "relu" in operator.name else SATURATED)
            layer.born_so = flat if layer.born_so is None else layer.born_so
            layer.tapes = layer.tapes + 1 if flat else 0
            if layer.tapes == 1:
                self.send(MeasureMore(deep=True))
            if layer.tapes >= TAPES:
                layer.operator, layer.weights, layer.backward_at = operator, weights, flow.tape.site
                self._flat[weights] = layer
            elif self._flat.pop(weights, None) is not None and layer.operator is not None:
                self.withdraw(wording.written_at(layer.operator))
                layer.severity = None
        self._judge()

    @on(Backward)
    def passed(self, fact: Backward) -> None:
        if self._flat and fact.step % 8 == 0:
            self._judge()

    def _judge(self) -> None:
        """Only the first such layer, since it starves or floods the others."""
        for layer in list(self._flat.values())[:1]:
            course = self.run.progress.courses.get(layer.backward_at)
            hampered = course is not None and course.steps >= STEPS and course.recent > LEARNT * course.baseline
            harmed = course is not None and (course.no_better_than_guessing or (layer.born_so and hampered))
            severity = Severity.WARNING if harmed else Severity.NOTE
            if severity is not layer.severity and layer.operator is not None and layer.weights is not None:
                layer.severity = severity
                self._report(layer, layer.operator, layer.weights, severity)

    def _report(self, layer: _Layer, operator: Operator, weights: Parameter, severity: Severity) -> None:
        name, share = wording.operator(operator.name), operator.flat or 0.0
        state = "units are off for every sample" if name == "relu" else "values are saturated"
        built_at = next((optimizer.built_at for optimizer in weights.optimizers), None)
        related: Related
        if layer.born_so:
            initialised = hints.initialisers(weights.made_at.file) if weights.made_at is not None else []
            related = [(site, "weights are initialised here") for site in initialised[:1]]
            fix = "initialise the layer with smaller weights and a bias near zero, and scale its input"
        else:
            related, fix = [(built_at, "training took it there")], "lower the learning rate, warm it up, or normalise"
        self.report(
            severity,
            f"{share:.0%} of the {state}, in the {name} after {weights.layer or weights.name}",
            at=wording.written_at(operator),
            fix=fix,
            related=[*related, (weights.made_at, "the layer is made here")],
            details=[
                f"its input is {wording.extent(operator.inputs[0].extent)}, "
                f"and it {'has been so from the start' if layer.born_so else 'was not so at first'}"
            ],
            evidence={"activation": name, "share": share},
        )


def _is_gate(flow: Flow, activation: Operator) -> bool:
    """One that is shut or open is doing its job."""
    return "sigmoid" in activation.name and any(reader.name == "mul" for reader in flow.readers[activation.index])


def _weights(flow: Flow, activation: Operator, narrowest: int) -> Parameter | None:
    """Of the trained layer that feeds it."""
    source = paths.sources(flow, activation.inputs[0])[0].operator
    if source is None or source.name not in LAYERS or source.outputs[0].shape[1:2] < (narrowest,):
        return None
    found = (paths.base(flow, value).parameter for value in reversed(source.inputs) if value.requires_grad)
    return next((parameter for parameter in found if parameter is not None and len(parameter.shape) > 1), None)
