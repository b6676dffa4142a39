"""Gradients grow without bound, from layer to layer or from step to step.

Weights that are too large multiply the gradient at every layer or time step, and a rate that is too high
multiplies it at every update. Gradients that are clipped, and a rate that is raised until the loss diverges
in order to find its limit, are left alone.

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

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.depth import LayerGradient
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

GROWTH = 1e4  # Healthy runs and healthy networks stay within about 1e3.
LOSS_GROWTH = 100.0  # Over the first loss. A spike that training recovers from is smaller.
LARGE = 1e3  # A gradient norm below this harms no optimizer at a usual rate.
UPDATES = 3  # For growth with depth, which is there from the first step.


@dataclass
class _Course:
    first_norm: float = 0.0
    first_loss: float | None = None
    steep: int = 0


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
        self._courses: BoundedDict[Optimizer, _Course] = BoundedDict(_Course)
        self._used_at: dict[Parameter, Site | None] = {}
        self._arriving: dict[Parameter, float] = {}
        """The norm of the gradient that reaches each layer, on the latest tape."""

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        operators = (flow.operators[index] for index in flow.parents)
        self._used_at = {v.parameter: o.site for o in operators for v in o.inputs if v.parameter and o.sequence}
        self._arriving = {}
        for node in flow.tape.nodes:
            for near in graph.nearest(flow.tape.nodes, [edge for edge in node.edges if edge is not None], 2):
                if near.parameter is not None and graph.kind(node) in ("Addmm", "Mm", "Convolution"):
                    self._arriving.setdefault(near.parameter, node.incoming or 0.0)

    def _signal(self, layers: list[LayerGradient]) -> list[LayerGradient]:
        """In a ReLU network, large activations late make up for the small gradient there, and hide the slope."""
        return [dataclasses.replace(layer, norm=self._arriving.get(layer.parameter, 0.0)) for layer in layers]

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        update, course = fact.update, self._courses[fact.update.optimizer]
        shares = [share for content in fact.contents.values() for share in content.fresh]
        if not shares or any(s.clipped or s.edited or (s.origin.scale != 1 and not s.unscaled) for s in shares):
            return
        norms = {p: g.norm for p, g in update.before.gradients.items() if g.norm and math.isfinite(g.norm)}
        if not norms or len(norms) < sum(g.norm != 0 for g in update.before.gradients.values()):
            return
        norm, loss = wording.total(norms.values()), shares[-1].origin.loss
        if not course.first_norm:
            course.first_norm, course.first_loss = norm, loss
        layers = depth.profile(fact)
        layers = layers if _is_steep(layers) else self._signal(layers)
        steep = _is_steep(layers) and norm > LARGE
        course.steep = course.steep + 1 if steep else 0
        if course.steep == UPDATES:
            self._report_depth(fact, layers)
        if loss is None or course.first_loss is None or self.run.rate_is_rising(update.optimizer):
            return
        diverged = loss > LOSS_GROWTH * max(abs(course.first_loss), 0.1)
        if diverged and norm > max(GROWTH * course.first_norm, LARGE):
            self._report_growth(fact, course, max(norms, key=norms.__getitem__), norm, loss)

    def _report_depth(self, fact: GradientsApplied, layers: list[LayerGradient]) -> None:
        last, worst = layers[-1], max(layers, key=lambda layer: layer.norm)
        start = next(layer for layer in reversed(layers) if layer.norm > math.sqrt(GROWTH) * last.norm).parameter
        self.report(
            Severity.WARNING,
            f"gradients explode on the way back from {start.layer or start.name}",
            at=start.made_at or self._used_at.get(start) or fact.update.site,
            fix="initialise with a smaller scale, add normalisation, or clip the gradients",
            related=[
                (self._used_at.get(start), "it is applied here"),
                (fact.update.site, "this step is unclipped"),
            ],
            parameters=fact.contents,
            details=[
                f"gradient norm {wording.figure(last.norm)} at {last.parameter.name}, and "
                f"{wording.figure(worst.norm)} at {worst.parameter.name}, on {UPDATES} updates running"
            ],
            evidence={"last_layer_norm": last.norm, "largest_norm": worst.norm},
        )

    def _report_growth(
        self, fact: GradientsApplied, course: _Course, worst: Parameter, norm: float, loss: float
    ) -> None:
        update = fact.update
        site, rate = update.optimizer.built_at or update.site, update.changes[worst].rate
        if self.has_reported(site):
            return
        self.report(
            Severity.WARNING,
            f"training diverges: the gradient norm has grown from {wording.figure(course.first_norm)} "
            f"to {wording.figure(norm)}, most of all in {worst.name}",
            at=site,
            fix=f"lower the learning rate from {wording.figure(rate)}, scale the inputs, or clip the gradients",
            related=[(update.site, "this step is unclipped"), (worst.made_at, f"{worst.name} is made here")],
            parameters=fact.contents,
            details=[f"the loss has gone from {wording.figure(course.first_loss)} to {wording.figure(loss)}"],
            evidence={"first_norm": course.first_norm, "norm": norm, "loss": loss, "rate": rate},
        )


def _is_steep(layers: list[LayerGradient]) -> bool:
    return len(layers) > 1 and max(layer.norm for layer in layers) > GROWTH * layers[-1].norm > 0
