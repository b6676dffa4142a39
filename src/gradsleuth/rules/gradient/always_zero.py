"""Parameters are in the graph, and their gradient is exactly zero on every step.

Some operator on the way back passes nothing on: ReLUs that are all off, a clamp that always binds, a softmax
over one element, or layers that all start at zero and so hold each other there. A zero start that wears
off, as in LoRA, is left alone, and a term with a weight of zero is a note.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        features = torch.relu(model[0](x) - 100)
        loss_fn(model[2](features), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        features = torch.relu(model[0](x))
        loss_fn(model[2](features), y).backward()
        optimizer.step()
"""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredUpdate
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Node
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

UPDATES = 8  # A chain of zero-initialised layers wakes one layer on each update.
NARROWEST = 8  # Units. In a narrower layer, all can start switched off by chance.
NEARBY = 8  # Nodes between attention's product and its softmax.

_GATES = ("Relu", "Threshold", "Clamp", "Hardtanh", "Hardsigmoid", "Sigmoid", "Tanh")
_NORMALISERS = ("Softmax", "LogSoftmax", "NativeLayerNorm")
_PRODUCTS = ("Addmm", "Mm", "Convolution", "Mul", "Bmm")
_STAIRCASES = ("Round", "Floor", "Ceil", "Sign", "Trunc")


class AlwaysZero(Rule):
    name = "gradient/always-zero"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("gradient/vanishing",)
    needs_tapes = 1
    needs_updates = UPDATES

    def start(self) -> None:
        self._zeros: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        """Updates for which each has had only zeros."""
        self._blamed: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()

    @on(MeasuredBackward)
    def passed(self, fact: MeasuredBackward) -> None:
        for parameter in fact.written:
            gradient = fact.after.gradients.get(parameter)
            if gradient is not None and gradient.norm == 0 and parameter.share and not parameter.parts:
                self._zeros.setdefault(parameter, 0)
            else:
                self._zeros.pop(parameter, None)
                if parameter in self._blamed:
                    self.withdraw(self._blamed.pop(parameter))

    @on(MeasuredUpdate)
    def updated(self, fact: MeasuredUpdate) -> None:
        ripe = False
        for parameter in list(self._zeros):
            change = fact.changes.get(parameter)
            if change is not None and change.rate:
                self._zeros[parameter] += 1
                ripe |= self._zeros[parameter] == UPDATES
        if ripe:
            self.send(MeasureMore(deep=True))

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        nodes = flow.tape.nodes
        dead = {p for p, updates in self._zeros.items() if updates >= UPDATES and p not in self._blamed}
        if not dead:
            return
        for node in sorted(nodes, key=lambda node: -node.sequence):
            shut = graph.shut_edges(node)
            victims = [p for p in graph.parameters_behind(nodes, shut) if p in dead and p not in self._blamed]
            verdict = self._diagnose(nodes, node, shut, victims) if victims else None
            if verdict is not None:
                self._report(node, victims, *verdict)

    def _diagnose(
        self, nodes: list[Node], node: Node, shut: list[int], victims: list[Parameter]
    ) -> tuple[Severity, str, str] | None:
        kind = graph.kind(node)
        held = [p for optimizer in victims[0].optimizers for p in optimizer.parameters]
        everything = all(p in self._zeros or not self.run.histories[p].passes for p in held)
        converged = any(self.run.histories[p].nonzero for p in victims)
        if kind.startswith(_GATES):
            wide = math.prod(node.incoming_shape[1:]) >= NARROWEST
            feeds_layer = graph.feeds_a_layer(nodes, node)
            if converged and not (wide and feeds_layer):
                return None  # A hinge that has been satisfied.
            direct = any(near.parameter is victims[0] for near in graph.nearest(nodes, shut, 2)) and len(victims) == 1
            born_stuck = direct and not converged and self.run.histories.is_untrained(victims[0])
            sure = (wide and feeds_layer) or (everything and not converged) or born_stuck
            fix = "keep its input in the range where it has a slope: check the scale, the offset and the rate"
            return _severity(sure), "is flat for every element that it gets", fix
        if converged:
            return None
        if kind in _STAIRCASES:
            return Severity.WARNING, "has a derivative of zero", "pass the gradient straight through it"
        if kind in _NORMALISERS:
            attention = any(graph.kind(n) in ("Bmm", "Baddbmm") for n in graph.nearest(nodes, shut, NEARBY))
            fix = "normalise over a dimension that has more than one element"
            return _severity(not attention), "gives the same output whatever its input", fix
        if kind in _PRODUCTS and len(shut) > 1:
            fix = "initialise at least one of the factors at random"
            return Severity.WARNING, "multiplies factors that are all zero, and so stay zero", fix
        if kind in _PRODUCTS:
            fix = "if the zero factor is not meant, correct it; otherwise freeze these parameters"
            alone = victims[0].optimizers[0].updates == self.run.updates if victims[0].optimizers else False
            return _severity(everything and alone), "multiplies them by zero", fix
        return None

    def _report(self, node: Node, victims: list[Parameter], severity: Severity, how: str, fix: str) -> None:
        site, kind = node.site or victims[0].made_at, graph.kind(node).lower()
        for parameter in victims:
            self._blamed[parameter] = site
        where = f" in {node.module}" if node.module else ""
        self.report(
            severity,
            f"the gradient of {wording.names(victims)} is exactly zero, because {kind}{where} {how}",
            at=site,
            fix=fix,
            related=[(max(victims, key=lambda p: p.serial).made_at, "the layer before it is made here")],
            parameters=victims,
            details=[
                f"a gradient of norm {wording.figure(node.incoming)} reaches it, with shape "
                f"{list(node.incoming_shape)}, and none comes out; so it has been for {UPDATES} updates"
            ],
            evidence={"operator": kind, "incoming_norm": node.incoming, "updates": UPDATES},
        )


def _severity(sure: bool) -> Severity:
    return Severity.WARNING if sure else Severity.NOTE
