"""Gradients grow without bound, from layer to layer or from step to step.

Weights that are too large multiply the gradient at every layer or time step, and a learning rate that is too high
multiplies it at every update. Gradients are measured as the optimizer applies them, after any clipping.

Growth that comes from a growing weight in the loss, as in a penalty method, is not reported. Growth under a rising
learning rate is a note, because a range test raises the rate until the loss diverges.

Bad:

    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=20.0)
    for x, y in batches:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()

Good:

    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
"""

import math
import statistics
from dataclasses import dataclass, field, replace

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.depth import LayerGradient
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.loop import End
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.rules import wording
from gradsleuth.rules.base import (
    BoundedDict,
    FrameworkSetting,
    Optimizer,
    Parameter,
    PlotKind,
    Rule,
    Severity,
    Site,
    on,
)

GROWTH = 1e4  # In healthy training, gradient norms differ by a factor of at most about 1e3 across layers or steps.
LOSS_GROWTH = 100.0  # The loss must grow to this multiple of its first value. A harmless spike is smaller.
LARGE_NORM = 1e3  # A gradient norm below this harms no optimizer at a usual learning rate.
UPDATES = 3  # Consecutive updates needed to report growth from layer to layer, which is there from the first step.
WEIGHT_GROWTH = 3.0  # A rate that makes training diverge also multiplies the size of a typical weight by this much.


@dataclass
class _Growth:
    """An update on which the loss and the gradient norm were far above their first values."""

    fact: GradientsApplied
    backward_at: Site | None
    worst: Parameter
    norm: float
    loss: float
    waited: int = 0


@dataclass
class _Trend:
    first_norm: float = 0.0
    first_loss: float | None = None
    first_sizes: dict[Parameter, float] = field(default_factory=dict)
    steep_updates: int = 0
    suspect: _Growth | None = None
    """Growth that waits for a tape, which shows whether a weight in the loss explains it."""
    warned: bool = False


class Exploding(Rule):
    name = "gradient/exploding"
    examines = "optimizer step"
    plots = (PlotKind.GRADIENTS, PlotKind.LOSS)
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    explains = (
        *("gradient/always-zero", "gradient/vanishing", "update/lost-to-rounding", "update/not-applied"),
        "numerics/divergence",
    )
    needs_updates = UPDATES

    def start(self) -> None:
        self._trends: BoundedDict[Optimizer, _Trend] = BoundedDict(_Trend)
        self._used_at: dict[Parameter, Site | None] = {}
        self._arriving: dict[Parameter, float] = {}
        """For each layer's parameters, the norm of the gradient of the layer's output on the latest tape."""
        self._first_factors: BoundedDict[Site | None, dict[Site | None, float]] = BoundedDict(dict)
        self._factor_growth: BoundedDict[Site | None, float] = BoundedDict(lambda: 1.0)
        """For each line that calls backward, the most that a weight in its loss has grown since the first tape."""

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        self._used_at = {v.parameter: o.site for o in flow.forward for v in o.inputs if v.parameter and o.sequence}
        self._arriving = {}
        for node in flow.tape.nodes:
            for near in graph.nearest(flow.tape.nodes, [edge for edge in node.edges if edge is not None], 2):
                if near.parameter is not None and graph.kind(node) in graph.LAYER_KINDS:
                    self._arriving.setdefault(near.parameter, node.incoming or 0.0)
        site, factors = flow.tape.site, _factors(flow)
        if site not in self._first_factors:
            self._first_factors[site] = factors
        first = self._first_factors[site]
        self._factor_growth[site] = max([1.0, *(factor / (first.get(at) or 1.0) for at, factor in factors.items())])
        for trend in self._trends.values():
            if trend.suspect is not None and trend.suspect.backward_at == site:
                growth, trend.suspect = trend.suspect, None
                if self._diverges(trend, growth):
                    self._report_growth(trend, growth, Severity.WARNING)

    @on(End)
    def on_end(self, _: End) -> None:
        for trend in self._trends.values():
            self._judge_without_tape(trend)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        update, trend = fact.update, self._trends[fact.update.optimizer]
        if trend.suspect is not None:
            trend.suspect.waited += 1
            if trend.suspect.waited == UPDATES:
                self._judge_without_tape(trend)
        contributions, built_at = fact.fresh, update.optimizer.built_at
        if not contributions:
            self.decline("the optimizer was not seen to apply the gradients of a finished backward pass", built_at)
            return
        origin = contributions[-1].origin
        scale = 1.0 if contributions[-1].unscaled else origin.scale or 1.0  # A fused optimizer unscales by itself.
        gradients = update.before.gradients
        norms = {p: g.norm / scale for p, g in gradients.items() if g.norm and math.isfinite(g.norm)}
        if not norms or len(norms) < sum(g.norm != 0 for g in gradients.values()):
            self.decline("the gradients were not finite, or could not be read", built_at)
            return
        norm, loss = wording.total_norm(norms.values()), origin.loss
        if loss is None:
            self.decline("the loss is not one number, so its growth could not be followed", built_at)
        else:
            self.examined(built_at)
        if not trend.first_norm:
            trend.first_norm, trend.first_sizes = norm, {p: c.size for p, c in update.changes.items() if c.size}
        if trend.first_loss is None:
            trend.first_loss = loss
        layers = depth.profile(fact)
        if not _is_steep(layers):
            # In a ReLU network, large activations in the late layers offset their small incoming gradients. That hides
            # the growth in the weights' gradients, so the gradients of the layers' outputs are compared instead.
            layers = [replace(layer, norm=self._arriving.get(layer.parameter, 0.0)) for layer in layers]
        steep = _is_steep(layers) and norm > LARGE_NORM
        trend.steep_updates = trend.steep_updates + 1 if steep else 0
        if trend.steep_updates == UPDATES and not trend.warned:
            self._report_depth(fact, layers)
        if loss is None or trend.warned or trend.suspect is not None:
            return
        growth = _Growth(fact, origin.site, max(norms, key=norms.__getitem__), norm, loss)
        if not self._diverges(trend, growth):
            return
        if self.run.rate_is_rising(update.optimizer):
            self._report_growth(trend, growth, Severity.NOTE, "the learning rate is rising, as it does in a range test")
        else:
            trend.suspect = growth
            self.send(MeasureMore(deep=True))

    def _diverges(self, trend: _Trend, growth: _Growth) -> bool:
        factor = self._factor_growth[growth.backward_at]
        loss_grew = growth.loss / factor > LOSS_GROWTH * max(abs(trend.first_loss or 0.0), 0.1)
        return loss_grew and growth.norm / factor > max(GROWTH * trend.first_norm, LARGE_NORM)

    def _judge_without_tape(self, trend: _Trend) -> None:
        growth, trend.suspect = trend.suspect, None
        if growth is None:
            return
        changes = growth.fact.update.changes
        ratios = [changes[p].size / size for p, size in trend.first_sizes.items() if p in changes]
        if ratios and statistics.median_high(ratios) > WEIGHT_GROWTH:
            self._report_growth(trend, growth, Severity.WARNING)
        else:
            self._report_growth(
                trend,
                growth,
                Severity.NOTE,
                "the parameters have hardly grown, as when a weight in the loss is raised on purpose",
            )

    def _report_depth(self, fact: GradientsApplied, layers: list[LayerGradient]) -> None:
        last, worst = layers[-1], max(layers, key=lambda layer: layer.norm)
        start = next(layer for layer in reversed(layers) if layer.norm > math.sqrt(GROWTH) * last.norm).parameter
        self.report(
            Severity.WARNING,
            f"gradients explode on the way back from {start.layer or start.name}",
            at=start.made_at or self._used_at.get(start) or fact.update.site,
            fix="initialise with a smaller scale, add normalisation, or clip the gradients",
            related=[(self._used_at.get(start), "the layer runs here"), (fact.update.site, "this step applies them")],
            parameters=fact.gradients,
            details=[
                f"gradient norm {wording.figure(last.norm)} at {last.parameter.name}, and "
                f"{wording.figure(worst.norm)} at {worst.parameter.name}, on {UPDATES} updates in a row"
            ],
            evidence={"last_layer_norm": last.norm, "largest_norm": worst.norm},
        )

    def _report_growth(self, trend: _Trend, growth: _Growth, severity: Severity, *doubts: str) -> None:
        update, worst = growth.fact.update, growth.worst
        site, rate = update.optimizer.built_at or update.site, update.changes[worst].rate
        if severity is Severity.NOTE and self.has_reported(site):
            return
        trend.warned = severity is Severity.WARNING
        self.report(
            severity,
            f"{'training diverges: ' if trend.warned else ''}the gradient norm has grown from "
            f"{wording.figure(trend.first_norm)} to {wording.figure(growth.norm)}, most of all in {worst.name}",
            at=site,
            fix=f"lower the learning rate from {wording.figure(rate)}, scale the inputs, or clip the gradients",
            related=[
                (update.site, "this step applies the gradients"),
                (worst.made_at, f"{worst.name} is created here"),
            ],
            parameters=growth.fact.gradients,
            details=[
                f"the loss has gone from {wording.figure(trend.first_loss)} to {wording.figure(growth.loss)}",
                *doubts,
            ],
            evidence={"first_norm": trend.first_norm, "norm": growth.norm, "loss": growth.loss, "rate": rate},
        )


def _factors(flow: Flow) -> dict[Site | None, float]:
    """Return, for each line after the last layers, the largest constant by which it multiplies a part of the loss."""
    found: dict[Site | None, float] = {}
    for operator in (flow.operators[index] for index in flow.head if flow.live[index]):
        name = operator.name.rstrip("_")
        if name in ("mul", "div"):
            constants = [v for v in operator.inputs[name == "div" :] if not (v.requires_grad or flow.depends_of(v))]
            sizes = [*map(abs, operator.numbers), *(value.extent.magnitude for value in constants if value.extent)]
            for size in filter(lambda size: 0 < size < math.inf, sizes):
                found[operator.site] = max(size if name == "mul" else 1 / size, found.get(operator.site, 0.0))
    return found


def _is_steep(layers: list[LayerGradient]) -> bool:
    return len(layers) > 1 and max(layer.norm for layer in layers) > GROWTH * layers[-1].norm > 0
