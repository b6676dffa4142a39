"""Gradients grow without bound, from layer to layer or from step to step.

Weights that are too large multiply the gradient at every layer or time step, and a learning rate that is too high
multiplies it at every update. Gradients that are clipped are not reported. Neither is a learning rate range test,
which raises the learning rate until the loss diverges.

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
from dataclasses import dataclass, replace

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.depth import LayerGradient
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.rules import wording
from gradsleuth.rules.base import (
    BoundedDict,
    Component,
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


@dataclass
class _Trend:
    first_norm: float = 0.0
    first_loss: float | None = None
    steep_updates: int = 0


class Exploding(Rule):
    name = "gradient/exploding"
    requires = (Component.CLIPPING,)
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

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        self._used_at = {v.parameter: o.site for o in flow.forward for v in o.inputs if v.parameter and o.sequence}
        self._arriving = {}
        for node in flow.tape.nodes:
            for near in graph.nearest(flow.tape.nodes, [edge for edge in node.edges if edge is not None], 2):
                if near.parameter is not None and graph.kind(node) in graph.LAYER_KINDS:
                    self._arriving.setdefault(near.parameter, node.incoming or 0.0)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        update, trend = fact.update, self._trends[fact.update.optimizer]
        contributions = fact.fresh
        altered = any(c.clipped or c.edited or (c.origin.scale != 1 and not c.unscaled) for c in contributions)
        if altered or not contributions:
            return
        norms = {p: g.norm for p, g in update.before.gradients.items() if g.norm and math.isfinite(g.norm)}
        if not norms or len(norms) < sum(g.norm != 0 for g in update.before.gradients.values()):
            return
        norm, loss = wording.total_norm(norms.values()), contributions[-1].origin.loss
        if not trend.first_norm:
            trend.first_norm, trend.first_loss = norm, loss
        layers = depth.profile(fact)
        if not _is_steep(layers):
            # In a ReLU network, large activations in the late layers offset their small incoming gradients. That hides
            # the growth in the weights' gradients, so the gradients of the layers' outputs are compared instead.
            layers = [replace(layer, norm=self._arriving.get(layer.parameter, 0.0)) for layer in layers]
        steep = _is_steep(layers) and norm > LARGE_NORM
        trend.steep_updates = trend.steep_updates + 1 if steep else 0
        if trend.steep_updates == UPDATES:
            self._report_depth(fact, layers)
        if loss is None or trend.first_loss is None or self.run.rate_is_rising(update.optimizer):
            return
        diverged = loss > LOSS_GROWTH * max(abs(trend.first_loss), 0.1)
        if diverged and norm > max(GROWTH * trend.first_norm, LARGE_NORM):
            self._report_growth(fact, trend, max(norms, key=norms.__getitem__), norm, loss)

    def _report_depth(self, fact: GradientsApplied, layers: list[LayerGradient]) -> None:
        last, worst = layers[-1], max(layers, key=lambda layer: layer.norm)
        start = next(layer for layer in reversed(layers) if layer.norm > math.sqrt(GROWTH) * last.norm).parameter
        self.report(
            Severity.WARNING,
            f"gradients explode on the way back from {start.layer or start.name}",
            at=start.made_at or self._used_at.get(start) or fact.update.site,
            fix="initialise with a smaller scale, add normalisation, or clip the gradients",
            related=[(self._used_at.get(start), "the layer runs here"), (fact.update.site, "this step is not clipped")],
            parameters=fact.gradients,
            details=[
                f"gradient norm {wording.figure(last.norm)} at {last.parameter.name}, and "
                f"{wording.figure(worst.norm)} at {worst.parameter.name}, on {UPDATES} updates in a row"
            ],
            evidence={"last_layer_norm": last.norm, "largest_norm": worst.norm},
        )

    def _report_growth(self, fact: GradientsApplied, trend: _Trend, worst: Parameter, norm: float, loss: float) -> None:
        update = fact.update
        site, rate = update.optimizer.built_at or update.site, update.changes[worst].rate
        if self.has_reported(site):
            return
        self.report(
            Severity.WARNING,
            f"training diverges: the gradient norm has grown from {wording.figure(trend.first_norm)} "
            f"to {wording.figure(norm)}, most of all in {worst.name}",
            at=site,
            fix=f"lower the learning rate from {wording.figure(rate)}, scale the inputs, or clip the gradients",
            related=[(update.site, "this step is not clipped"), (worst.made_at, f"{worst.name} is created here")],
            parameters=fact.gradients,
            details=[f"the loss has gone from {wording.figure(trend.first_loss)} to {wording.figure(loss)}"],
            evidence={"first_norm": trend.first_norm, "norm": norm, "loss": loss, "rate": rate},
        )


def _is_steep(layers: list[LayerGradient]) -> bool:
    return len(layers) > 1 and max(layer.norm for layer in layers) > GROWTH * layers[-1].norm > 0
