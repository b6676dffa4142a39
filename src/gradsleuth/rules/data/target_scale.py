"""The regression targets are on a scale that the model cannot reach.

Either its last activation is bounded and the targets lie outside, or they are so large or so small that the run ends
with the model no better than their mean. Large targets that the model does fit are left alone.

Bad:

    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), 3 * x).backward()
        optimizer.step()

Good:

    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sigmoid()).backward()
        optimizer.step()
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import Backward, End, Ending
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Extent, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

LARGE = 500.0
TINY = 1e-4  # Of the first predictions. An optimizer's own jitter is larger.
BEYOND = 100.0  # Times the first predictions.
OUTSIDE = 0.5  # Beyond a bounded output's range. Noise on targets within it keeps their bulk under this.
TAIL = 10  # One in this many targets, at either end, may be an outlier.
TAPES = 3
STEPS = 60  # Before a model can be said not to get there.

_RANGES = {"sigmoid": (0.0, 1.0), "_softmax": (0.0, 1.0), "tanh": (-1.0, 1.0), "relu": (0.0, math.inf)}


@dataclass
class _Large:
    site: Site | None
    target: Extent
    prediction: Extent
    related: list[tuple[Site | None, str]]


class TargetScale(Rule):
    name = "data/target-scale"
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("gradient/exploding", "gradient/vanishing", "numerics/divergence")
    needs_tapes = TAPES

    def start(self) -> None:
        self._outside: BoundedDict[Site | None, int] = BoundedDict(int)
        self._large: BoundedDict[Site | None, _Large | None] = BoundedDict(lambda: None)

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        first = flow.tape.site not in self._large
        self._large[flow.tape.site] = self._large[flow.tape.site]
        for site, prediction, target in {each[0]: each for each in _comparisons(flow)}.values():
            if target.extent is None or prediction.extent is None or not target.extent.finite:
                continue
            self._judge_range(flow, site, prediction, _bulk(target, target.extent))
            size, predicted = _bulk(target, target.extent).magnitude, prediction.extent.magnitude
            varied = target.extent.low < target.extent.high
            if first and (size >= max(LARGE, BEYOND * predicted) or (varied and 0 < size < TINY * min(predicted, 1))):
                related = [place for call in paths.training_calls(flow)[:1] for place in wording.feeders(call)]
                self._large[flow.tape.site] = _Large(
                    site, target.extent, prediction.extent, wording.origins(site) + related
                )

    @on(Backward, End)
    def look(self, fact: Backward | End) -> None:
        if fact.step % 256 if isinstance(fact, Backward) else fact.ending is Ending.STOPPED:
            return
        for backward_at, large in self._large.items():
            harm = self._harm(backward_at) if large is not None else None
            if large is not None and harm is not None:
                self.report(
                    Severity.WARNING,
                    f"the targets are {wording.extent(large.target)}, and the model does not get there",
                    at=large.site,
                    fix="standardise the targets for training, and undo that on the predictions",
                    related=large.related,
                    details=[f"its first predictions were {wording.extent(large.prediction)}", harm],
                    evidence={"lowest": large.target.low, "highest": large.target.high},
                )
            elif large is not None and self._outside[large.site] < TAPES:
                self.withdraw(large.site)

    def _harm(self, backward_at: Site | None) -> str | None:
        course, span, event = (
            self.run.progress.courses.get(backward_at),
            self.run.loss_span(),
            self.run.non_finite.event,
        )
        if event is not None and event.victims and event.birth.step < STEPS:
            return f"the loss overflowed on step {event.birth.step}"
        if self.run.step < STEPS:
            return None
        if course is not None and not course.baseline:
            return f"the loss is {wording.figure(course.recent)}, and the targets' variance underflows to zero"
        if course is not None:
            return wording.against_guessing(course) if course.no_better_than_guessing else None
        if span is not None and backward_at == self.run.loss_site and span[1] > span[0] / 2:
            return f"the loss has only gone from {wording.figure(span[0])} to {wording.figure(span[1])}"
        return None

    def _judge_range(self, flow: Flow, site: Site | None, prediction: Value, target: Extent) -> None:
        source = paths.made_by(flow, prediction, set(_RANGES))
        if source is None or source.operator is None or source.factor != 1 or len(paths.sources(flow, prediction)) > 1:
            return
        low, high = _RANGES[source.name]
        margin = OUTSIDE if math.isfinite(high) else OUTSIDE * target.high
        self._outside[site] += target.low < low - margin or target.high > high + margin
        if self._outside[site] == TAPES and not self.has_reported(site):
            name = wording.operator(source.name)
            self.report(
                Severity.WARNING,
                f"the targets are {wording.extent(target)}, and the model ends in a {name}, which cannot reach them",
                at=site,
                fix=f"scale the targets into its range, or leave the {name} out",
                related=[(wording.written_at(source.operator), f"the {name} is here"), *wording.origins(site)],
                details=[f"its output lies between {wording.figure(low)} and {wording.figure(high)}"],
                evidence={"lowest": target.low, "highest": target.high, "activation": name},
            )


def _bulk(target: Value, extent: Extent) -> Extent:
    """Without the outliers, where its elements are known."""
    ordered = sorted(target.contents)
    return Extent(ordered[len(ordered) // TAIL], ordered[-1 - len(ordered) // TAIL]) if ordered else extent


def _comparisons(flow: Flow) -> Iterator[tuple[Site | None, Value, Value]]:
    """Each prediction with its target, in built-in losses and in differences. A mask may hide a sentinel."""
    for loss in paths.losses(flow):
        masked = loss.options.get("reduction") == "none"
        if loss.name in paths.REGRESSIONS and loss.target and not (masked or flow.depends_of(loss.target)):
            yield loss.site, loss.input, loss.target
    for operator in flow.path:
        if operator.name != "sub" or operator.function or len(operator.inputs) != 2 or operator.index not in flow.head:
            continue
        target, prediction = sorted(operator.inputs, key=lambda value: bool(flow.live_of(value)))
        errors = [reader for reader in flow.readers[operator.index] if reader.name in ("pow", "abs")]
        summed = any(reader.name in ("mean", "sum") for error in errors for reader in flow.readers[error.index])
        if summed and flow.live_of(prediction) and not flow.depends_of(target) and target.shape == prediction.shape:
            yield operator.site, prediction, target
