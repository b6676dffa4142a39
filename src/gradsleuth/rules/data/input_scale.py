"""The model's inputs are far too large or too small for its first layer.

Pixels from 0 to 255, prices or timestamps swamp weights that were initialised for numbers near one, and pixels
divided by 255 twice vanish beside the biases. It is a warning where the harm is measured, and otherwise a note.
Inputs that the model scales or normalises itself are left alone.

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

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.analysis.numerics.tape_origin import OriginKind
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Task, TrainingBatch
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import End
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Extent, ModelCall, Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

LARGE = 100.0  # Standardised data stays below about 10, and the digits of scikit-learn end at 16.
LARGE_OUTPUT = 25.0  # From the first layer, whose weights may have been made small to match.
SMALL = 0.01
CONFIDENTLY_WRONG = 3.0  # The first loss, over that of guessing.
SATURATED = 0.6  # Of the first activation's values.
TAPES = 2

_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn")


@dataclass
class _Entry:
    call: ModelCall
    layer: Operator
    extent: Extent
    saturated: bool
    tapes: int = 0
    severity: Severity | None = None


class InputScale(Rule):
    name = "data/input-scale"
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = (
        "gradient/exploding",
        "gradient/vanishing",
        "gradient/always-zero",
        "numerics/divergence",
    )
    needs_tapes = TAPES

    def start(self) -> None:
        self._entries: dict[Site | None, _Entry | None] = {}
        """For each line that calls backward. None once its inputs have been seen on a usual scale."""

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        site = flow.tape.site
        if self._entries.get(site, ...) is None or len(self._entries) > 16:
            return
        known = self._entries.get(site)
        if known is None or known.tapes < TAPES:
            found = _entry(flow)
            known = self._entries[site] = found and (known or found)
        if known is not None:
            known.tapes += 1
            self._judge(site, known)

    @on(TrainingBatch, End)
    def look(self, fact: TrainingBatch | End) -> None:
        if isinstance(fact, End) or fact.step % 16 == 0:
            for site, entry in self._entries.items():
                if entry is not None:
                    self._judge(site, entry)

    def _judge(self, site: Site | None, entry: _Entry) -> None:
        harm = self._harm(site, entry)
        severity = Severity.WARNING if harm else Severity.NOTE
        if entry.tapes < TAPES or severity is entry.severity:
            return
        entry.severity, batch = severity, entry.call.batch
        loader = batch.loader if batch is not None else None
        size, output = "large" if entry.extent.magnitude > 1 else "small", entry.layer.outputs[0].extent
        self.report(
            severity,
            f"the model's inputs are {wording.extent(entry.extent)}, far too {size} for its weights",
            at=entry.call.site,
            fix="scale each feature to a mean near 0 and a deviation near 1",
            related=[
                *wording.feeders(entry.call),
                (loader.fetches_at or loader.built_at if loader else None, "they come from here"),
            ],
            details=[f"the first layer puts out values {wording.extent(output)}", *filter(None, [harm])],
            evidence={"lowest": entry.extent.low, "highest": entry.extent.high},
        )

    def _harm(self, site: Site | None, entry: _Entry) -> str | None:
        course, event = self.run.progress.courses.get(site), self.run.non_finite.event
        to_scale = course is not None and course.baseline < SMALL  # Small inputs may suit targets that are as small.
        if course is not None and course.no_better_than_guessing and not (to_scale and entry.extent.magnitude < 1):
            return wording.against_guessing(course)
        if entry.extent.magnitude < 1:
            return None
        if entry.saturated:
            return "the activation after it is saturated"
        if event is not None and event.birth.kind is OriginKind.DIVERGENCE:
            return f"the loss overflowed on step {event.birth.step}"
        classes = course is not None and course.task is Task.CLASSES
        if course is not None and classes and course.first > CONFIDENTLY_WRONG * max(course.baseline, math.log(2)):
            return f"the first loss is {wording.figure(course.first)}: the model starts out sure, and wrong"
        return None


def _entry(flow: Flow) -> _Entry | None:
    """The first layer that the data meets, if the two are on scales far apart."""
    call = next(iter(paths.training_calls(flow)), None)
    trained = (flow.operators[i] for i in (call.operators if call else ()) if i in flow.feeding and flow.live.get(i))
    layer = next((each for each in trained if each.name in LAYERS or each.name in _RECURRENT), None)
    if call is None or layer is None:
        return None
    data, readers = layer.inputs[1 if layer.name == "addmm" else 0], _readers(flow, layer)
    extent, output = data.extent, layer.outputs[0].extent
    if extent is None or output is None or flow.depends_of(data) or any("_norm" in each.name for each in readers):
        return None
    large = math.inf > extent.magnitude >= LARGE and (output.magnitude >= LARGE_OUTPUT or layer.name in _RECURRENT)
    small = 0 < extent.magnitude <= SMALL and output.magnitude < 1
    saturated = any((each.flat or 0) > SATURATED for each in readers if each.name.startswith(("tanh", "sigmoid")))
    return _Entry(call, layer, extent, saturated) if large or small else None


def _readers(flow: Flow, layer: Operator) -> list[Operator]:
    found = list(flow.readers[layer.index])
    for reader in found:
        found += flow.readers[reader.index] if reader.is_view else []
    return found
