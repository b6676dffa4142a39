"""The model's inputs are far too large or too small for its first layer.

Pixels from 0 to 255, prices and timestamps overwhelm weights that were initialised for numbers near one. Pixels that
are divided by 255 twice are negligible beside the biases. The finding is a warning if gradsleuth measures harm to the
training, and a note otherwise. If only a placeholder such as -999 is large, it is a warning only if the model does not
learn. The rule does not report inputs that the model scales or normalises itself.

Bad:

    model[1] = nn.ReLU()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(1000 * x + 5000, y)

Good:

    model.insert(0, nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(1000 * x + 5000, y)
"""

import math
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.analysis.numerics.tape_origin import OriginKind
from gradsleuth.facts.data.batches import Task, TrainingBatch
from gradsleuth.facts.loop import End
from gradsleuth.facts.tape import Extent, ModelCall, Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, Rule, Severity, Site, on

LARGE_INPUT = 100.0  # Standardised data stays below about 10, and scikit-learn's digits end at 16.
LARGE_OUTPUT = 25.0  # The first layer's output must be this large too, since its weights may be small to match.
SMALL_INPUT = 0.01  # Inputs are too small if no magnitude exceeds this.
CONFIDENTLY_WRONG = 3.0  # A first loss of this many times the loss of guessing counts as harm.
SATURATED = 0.6  # The first activation counts as saturated if more than this fraction of its values are.
PLACEHOLDER_RATIO = 10.0  # A placeholder is at least this many times as large as any other input.
MIN_TAPES = 2  # The scale must be wrong on this many tapes.

_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn")


@dataclass
class _FirstLayer:
    call: ModelCall
    operator: Operator
    extent: Extent
    saturated: bool
    placeholder: bool
    """Whether the inputs are of a usual size, apart from a value that stands for a missing one."""
    tapes: int = 0
    severity: Severity | None = None


class InputScale(Rule):
    name = "data/input-scale"
    examines = "first layer"
    if_absent = "no trained layer is given real numbers straight from the data"
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("gradient/exploding", "gradient/vanishing", "gradient/always-zero", "numerics/divergence")
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._first_layers: dict[Site | None, _FirstLayer | None] = {}
        """The badly scaled layer for each line that calls backward, or None once a tape has shown usual inputs."""

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        site = flow.tape.site
        if self._first_layers.get(site, ...) is None or len(self._first_layers) > 16:
            return
        known = self._first_layers.get(site)
        if known is None or known.tapes < MIN_TAPES:
            call = next(iter(paths.training_calls(flow)), None)
            if call is None:
                self.decline("the step calls no nn.Module, so its inputs cannot be told from its weights", "model")
                return  # After a long evaluation the first step's call is not described, and the next one's is.
            operator = _first_layer(flow, call)
            self.examined("model", count=operator is not None)
            found = _badly_scaled(flow, call, operator) if operator is not None else None
            known = self._first_layers[site] = found and (known or found)
        if known is not None:
            known.tapes += 1
            self._judge(site, known)

    @on(TrainingBatch, End)
    def on_training_batch_or_end(self, fact: TrainingBatch | End) -> None:
        if isinstance(fact, End) or fact.step % 16 == 0:
            for site, first in self._first_layers.items():
                if first is not None:
                    self._judge(site, first)

    def _judge(self, site: Site | None, first: _FirstLayer) -> None:
        harm = self._harm(site, first)
        severity = Severity.WARNING if harm else Severity.NOTE
        if first.tapes < MIN_TAPES or severity is first.severity:
            return
        first.severity, batch = severity, first.call.batch
        loader = batch.loader if batch is not None else None
        size, output = "large" if first.extent.magnitude > 1 else "small", first.operator.outputs[0].extent
        self.report(
            severity,
            f"the model's inputs are {wording.extent(first.extent)}, far too {size} for its weights",
            at=first.call.site,
            fix="unless the model is meant to see the placeholder, fill in missing values and add a feature for them"
            if first.placeholder
            else "scale each feature to a mean near 0 and a standard deviation near 1",
            parameters=batch.model.parameters if batch is not None else (),
            related=[
                *wording.input_origins(first.call),
                (loader.fetches_at or loader.built_at if loader else None, "the inputs come from here"),
            ],
            details=[f"the first layer's outputs are {wording.extent(output)}", *filter(None, [harm])],
            evidence={"lowest": first.extent.low, "highest": first.extent.high},
        )

    def _harm(self, site: Site | None, first: _FirstLayer) -> str | None:
        """Return a description of the harm that the scale has done to the training, if there is any."""
        curve, event = self.run.progress.curves.get(site), self.run.non_finite.event
        small_targets = curve is not None and curve.baseline < SMALL_INPUT  # Small inputs may suit small targets.
        if curve is not None and curve.no_better_than_guessing and not (small_targets and first.extent.magnitude < 1):
            return wording.against_guessing(curve)
        if first.extent.magnitude < 1 or first.placeholder:
            return None
        if first.saturated:
            return "the activation after that layer is saturated"
        if event is not None and event.origin.kind is OriginKind.DIVERGENCE:
            return f"the loss overflowed on step {event.origin.step}"
        if curve and curve.task is Task.CLASSES and curve.first > CONFIDENTLY_WRONG * max(curve.baseline, math.log(2)):
            return f"the first loss is {wording.figure(curve.first)}: the model starts out confidently wrong"
        return None


def _first_layer(flow: Flow, call: ModelCall) -> Operator | None:
    """Return the first trained layer of a call, unless its input already depends on trained parameters."""
    trained = (flow.operators[i] for i in call.operators if i in flow.feeding and flow.live.get(i))
    operator = next((each for each in trained if each.name in LAYERS or each.name in _RECURRENT), None)
    return None if operator is None or flow.depends_of(_data(operator)) else operator


def _data(layer: Operator) -> Value:
    return layer.inputs[1 if layer.name == "addmm" else 0]


def _badly_scaled(flow: Flow, call: ModelCall, operator: Operator) -> _FirstLayer | None:
    """Describe the first layer if the data is far too large or too small for it."""
    data, readers = _data(operator), _readers(flow, operator)
    extent, output = data.extent, operator.outputs[0].extent
    if extent is None or output is None or any("_norm" in each.name for each in readers):
        return None
    unscaled = output.magnitude >= LARGE_OUTPUT or operator.name in _RECURRENT
    large = math.inf > extent.magnitude >= LARGE_INPUT and unscaled
    small = 0 < extent.magnitude <= SMALL_INPUT and output.magnitude < 1
    saturated = any((o.inactive_share or 0) > SATURATED for o in readers if o.name.startswith(("tanh", "sigmoid")))
    return (
        _FirstLayer(call, operator, extent, saturated, large and _has_placeholder(call, extent))
        if large or small
        else None
    )


def _has_placeholder(call: ModelCall, extent: Extent) -> bool:
    """Return whether only the most extreme value is large. In a batch too large to keep, it must be like 999."""
    others = {value for value in (call.inputs[0].contents if call.inputs else ()) if abs(value) != extent.magnitude}
    if not others:
        return set(f"{extent.magnitude:g}") == {"9"} and min(abs(extent.low), abs(extent.high)) < LARGE_INPUT
    return len(others) > 1 and max(map(abs, others)) < min(LARGE_INPUT, extent.magnitude / PLACEHOLDER_RATIO)


def _readers(flow: Flow, operator: Operator) -> list[Operator]:
    """Return the operators that read the output of `operator`, directly or through views."""
    found = list(flow.readers[operator.index])
    for reader in found:
        found += flow.readers[reader.index] if reader.is_view else []
    return found
