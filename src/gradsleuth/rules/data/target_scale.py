"""The regression targets are on a scale that the model cannot reach.

Either the model's last activation is bounded and the targets lie outside its range, or the targets are so large or so
small that the run ends with the model no better than their mean. The rule does not report large targets that the model
does fit. Targets outside the range draw only a note while their mean lies inside it and the activation is not
saturated, since noisy targets such as pseudo-outcomes may have an expectation that the model can reach.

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

import math
import statistics
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import paths, terms
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.loop import Backward, End, Ending
from gradsleuth.facts.tape import Extent, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Parameter, Rule, Severity, Site, on

LARGE = 500.0  # Targets are too large only if their magnitude reaches this.
TINY_RATIO = 1e-4  # Targets under this fraction of the first predictions are smaller than an optimizer's own jitter.
LARGE_RATIO = 100.0  # Targets are too large only if they are also this many times the first predictions.
MARGIN = 0.5  # Targets may exceed a bounded output's range by this much. Noise on targets within the range adds less.
TAIL = 10  # One in this many targets, at either end, may be an outlier.
INSIDE = 0.15  # A mean that is not this far inside the range is on its edge, as that of standardised targets is.
SATURATED = 0.1  # With this share of its outputs at a bound, the model is being pushed beyond the range.
MAX_PSEUDO_OUTCOME = 10.0  # Weighting by inverse propensities takes fewer than one outcome in ten beyond this.
MAX_TARGETS = 4096  # The mean is taken over this many targets.
MIN_TAPES = 3  # The targets must lie outside the activation's range on this many tapes.
MIN_STEPS = 60  # The model is given this many steps to reach the targets.

_RANGES = {"sigmoid": (0.0, 1.0), "_softmax": (0.0, 1.0), "tanh": (-1.0, 1.0), "relu": (0.0, math.inf)}


@dataclass
class _Mismatch:
    site: Site | None
    target: Extent
    prediction: Extent
    related: list[tuple[Site | None, str]]
    parameters: list[Parameter]


@dataclass
class _Outside:
    """What the tapes of one loss have shown about targets outside the last activation's range."""

    tapes: int = 0
    targets: list[float] = field(default_factory=list)
    severity: Severity | None = None


class TargetScale(Rule):
    name = "data/target-scale"
    examines = "batch of regression targets"
    if_absent = "no loss is a squared or an absolute error against data"
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("gradient/exploding", "gradient/vanishing", "numerics/divergence")
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._outside: BoundedDict[Site | None, _Outside] = BoundedDict(_Outside)
        self._mismatches: BoundedDict[Site | None, _Mismatch | None] = BoundedDict(lambda: None)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        first = flow.tape.site not in self._mismatches
        if first:
            self._mismatches[flow.tape.site] = None
        for loss in paths.losses(flow):
            if loss.name in paths.REGRESSIONS and loss.options.get("reduction") == "none":
                self.decline("a regression loss is not reduced, so a mask may hide some of its targets")
        for site, error in {e.site: e for e in terms.errors(flow) if not flow.depends_of(e.target)}.items():
            prediction, target = error.prediction, error.target
            if target.extent is None or prediction.extent is None or not target.extent.finite:
                continue
            ordered, outliers = sorted(target.contents), len(target.contents) // TAIL
            trimmed = Extent(ordered[outliers], ordered[-1 - outliers]) if ordered else target.extent
            self.examined()
            self._judge_range(flow, site, prediction, trimmed, target.contents)
            size, predicted = trimmed.magnitude, prediction.extent.magnitude
            tiny = target.extent.low < target.extent.high and 0 < size < TINY_RATIO * min(predicted, 1)
            if first and (size >= max(LARGE, LARGE_RATIO * predicted) or tiny):
                feeders = [place for call in paths.training_calls(flow)[:1] for place in wording.input_origins(call)]
                related = wording.data_origins(site) + feeders
                parameters = flow.parameters(flow.depends_of(prediction))
                self._mismatches[flow.tape.site] = _Mismatch(
                    site, target.extent, prediction.extent, related, parameters
                )

    @on(Backward, End)
    def on_backward_or_end(self, fact: Backward | End) -> None:
        if fact.step % 256 if isinstance(fact, Backward) else fact.ending is Ending.STOPPED:
            return
        for backward_at, mismatch in self._mismatches.items():
            if mismatch is None:
                continue
            if (harm := self._harm(backward_at)) is not None:
                self.report(
                    Severity.WARNING,
                    f"the targets are {wording.extent(mismatch.target)}, and the model does not reach them",
                    at=mismatch.site,
                    fix="standardise the targets for training, and undo that on the predictions",
                    related=mismatch.related,
                    parameters=mismatch.parameters,
                    details=[f"the model's first predictions were {wording.extent(mismatch.prediction)}", harm],
                    evidence={"lowest": mismatch.target.low, "highest": mismatch.target.high},
                )
            elif self._outside[mismatch.site].severity is None:
                self.withdraw(mismatch.site)

    def why_not_checked(self) -> str | None:
        if any(self._mismatches.values()) and (self.run.step < MIN_STEPS or self.run.ending is Ending.STOPPED):
            return (
                "the targets are far from the first predictions, and the run was too short to show if they are reached"
            )
        return super().why_not_checked()

    def _harm(self, backward_at: Site | None) -> str | None:
        """Return a description of how the training has failed to reach the targets, if it has."""
        curve = self.run.progress.curves.get(backward_at)
        span, event = self.run.loss_span(), self.run.non_finite.event
        if event is not None and event.weights and event.origin.step < MIN_STEPS:
            return f"the loss overflowed on step {event.origin.step}"
        if self.run.step < MIN_STEPS:
            return None
        if curve is not None and not curve.baseline:
            return f"the loss is {wording.figure(curve.recent)}, and the targets' variance underflows to zero"
        if curve is not None:
            return wording.against_guessing(curve) if curve.no_better_than_guessing else None
        if span is not None and backward_at == self.run.loss_site and span[1] > span[0] / 2:
            return f"the loss has only gone from {wording.figure(span[0])} to {wording.figure(span[1])}"
        return None

    def _judge_range(
        self, flow: Flow, site: Site | None, prediction: Value, target: Extent, values: tuple[float, ...]
    ) -> None:
        """Report targets that lie outside the range of the model's last activation."""
        source = paths.made_by(flow, prediction, set(_RANGES))
        if source is None or source.operator is None or source.factor != 1 or len(paths.sources(flow, prediction)) > 1:
            return
        low, high = _RANGES[source.name]
        margin = MARGIN if math.isfinite(high) else MARGIN * target.high
        outside = self._outside[site]
        outside.tapes += target.low < low - margin or target.high > high + margin
        outside.targets += values[: MAX_TARGETS - len(outside.targets)]
        if outside.tapes < MIN_TAPES or outside.severity is Severity.WARNING:
            return
        saturated = math.isfinite(high) and (source.operator.inactive_share or 0) >= SATURATED
        certain = (
            saturated or target.magnitude > MAX_PSEUDO_OUTCOME or not _mean_may_be_inside(outside.targets, low, high)
        )
        severity, name = Severity.WARNING if certain else Severity.NOTE, wording.operator(source.name)
        if severity is not outside.severity and (certain or not self.has_reported(site)):
            outside.severity, fix = severity, f"scale the targets into the range of the {name}, or remove it"
            self.report(
                severity,
                f"the targets are {wording.extent(target)}, and the model ends in a {name}, which cannot reach them",
                at=site,
                fix=fix if certain else f"unless only their expectation is meant to lie in that range, {fix}",
                parameters=flow.parameters(flow.depends_of(prediction)),
                related=[(wording.written_at(source.operator), f"the {name} is here"), *wording.data_origins(site)],
                details=[f"the model's output lies between {wording.figure(low)} and {wording.figure(high)}"],
                evidence={"lowest": target.low, "highest": target.high, "activation": name},
            )


def _mean_may_be_inside(targets: list[float], low: float, high: float) -> bool:
    if len(targets) < 2:
        return False
    mean, spread = statistics.fmean(targets), statistics.pstdev(targets)
    error, edge = spread / math.sqrt(len(targets)), INSIDE * (1 if math.isfinite(high) else spread)
    return mean + error > low + edge and mean - error < high - edge
