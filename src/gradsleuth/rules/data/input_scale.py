"""The model's inputs are far too large or too small for its first layer.

Pixels from 0 to 255, prices and timestamps overwhelm weights that were initialised for numbers near one. Pixels that
are divided by 255 twice are negligible beside the biases. The finding is a warning if gradsleuth measures harm to the
training, and a note otherwise. The rule does not report inputs that the model scales or normalises itself.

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
from gradsleuth.facts.batches import Task, TrainingBatch
from gradsleuth.facts.loop import End
from gradsleuth.facts.tape import Extent, ModelCall, Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, Rule, Severity, Site, on

LARGE_INPUT = 100.0  # Standardised data stays below about 10, and scikit-learn's digits end at 16.
LARGE_OUTPUT = 25.0  # The first layer's output must be this large too, since its weights may be small to match.
SMALL_INPUT = 0.01  # Inputs are too small if no magnitude exceeds this.
CONFIDENTLY_WRONG = 3.0  # A first loss of this many times the loss of guessing counts as harm.
SATURATED = 0.6  # The first activation counts as saturated if more than this fraction of its values are.
MIN_TAPES = 2  # The scale must be wrong on this many tapes.

_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn")


@dataclass
class _FirstLayer:
    call: ModelCall
    operator: Operator
    extent: Extent
    saturated: bool
    tapes: int = 0
    severity: Severity | None = None


class InputScale(Rule):
    name = "data/input-scale"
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
            found = _badly_scaled_layer(flow)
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
            fix="scale each feature to a mean near 0 and a standard deviation near 1",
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
        if first.extent.magnitude < 1:
            return None
        if first.saturated:
            return "the activation after that layer is saturated"
        if event is not None and event.origin.kind is OriginKind.DIVERGENCE:
            return f"the loss overflowed on step {event.origin.step}"
        if curve and curve.task is Task.CLASSES and curve.first > CONFIDENTLY_WRONG * max(curve.baseline, math.log(2)):
            return f"the first loss is {wording.figure(curve.first)}: the model starts out confidently wrong"
        return None


def _badly_scaled_layer(flow: Flow) -> _FirstLayer | None:
    """Return the first trained layer that the data reaches, if the data is far too large or too small for it."""
    call = next(iter(paths.training_calls(flow)), None)
    trained = (flow.operators[i] for i in (call.operators if call else ()) if i in flow.feeding and flow.live.get(i))
    operator = next((each for each in trained if each.name in LAYERS or each.name in _RECURRENT), None)
    if call is None or operator is None:
        return None
    data, readers = operator.inputs[1 if operator.name == "addmm" else 0], _readers(flow, operator)
    extent, output = data.extent, operator.outputs[0].extent
    if extent is None or output is None or flow.depends_of(data) or any("_norm" in each.name for each in readers):
        return None
    unscaled = output.magnitude >= LARGE_OUTPUT or operator.name in _RECURRENT
    large = math.inf > extent.magnitude >= LARGE_INPUT and unscaled
    small = 0 < extent.magnitude <= SMALL_INPUT and output.magnitude < 1
    saturated = any((o.inactive_share or 0) > SATURATED for o in readers if o.name.startswith(("tanh", "sigmoid")))
    return _FirstLayer(call, operator, extent, saturated) if large or small else None


def _readers(flow: Flow, operator: Operator) -> list[Operator]:
    """Return the operators that read the output of `operator`, directly or through views."""
    found = list(flow.readers[operator.index])
    for reader in found:
        found += flow.readers[reader.index] if reader.is_view else []
    return found
