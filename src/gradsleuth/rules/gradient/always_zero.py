"""Parameters are in the graph, and their gradient is exactly zero on every step.

Some operator in the backward pass lets no gradient through: ReLUs that are all off, a clamp that clips every
element, a softmax over one element, or layers that all start at zero and so keep each other at zero. A zero
initialisation that the model trains out of, as in LoRA, is not reported. A loss term with a weight of zero gets
only a note, and so does any other operator that has let no gradient through since the start, or compiled code.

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

import math

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredUpdate
from gradsleuth.facts.requests import MeasureMore
from gradsleuth.facts.tape import Node
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, FrameworkSetting, Parameter, PlotKind, Rule, Severity, Site, on

UPDATES = 8  # Updates needed for a report. In a chain of zero-initialised layers, one more starts to learn on each.
MIN_WIDTH = 8  # In a layer with fewer units than this, all the units can start switched off by chance.
ATTENTION_DEPTH = 8  # At most this many graph nodes lie between attention's matrix product and its softmax.

_SATURATING = ("Relu", "Threshold", "Clamp", "Hardtanh", "Hardsigmoid", "Sigmoid", "Tanh")
_NORMALISERS = ("Softmax", "LogSoftmax", "NativeLayerNorm")
_PRODUCTS = ("Addmm", "Mm", "Linear", "Convolution", "Mul", "Bmm")
_STAIRCASES = ("Round", "Floor", "Ceil", "Sign", "Trunc")


class AlwaysZero(Rule):
    name = "gradient/always-zero"
    examines = "optimizer step"
    plots = (PlotKind.GRADIENTS,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("gradient/vanishing",)
    uses = (Component.TAPE,)
    needs_updates = UPDATES

    def start(self) -> None:
        self._zero_updates: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        """For each parameter, the number of consecutive updates in which its gradient was zero."""
        self._blamed: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()
        self._awaiting_tape: WeakSet[Parameter] = WeakSet()

    def why_not_checked(self) -> str | None:
        if waiting := [parameter for parameter in self._awaiting_tape if parameter in self._zero_updates]:
            return f"the gradient of {wording.names(waiting)} is zero, and no later step shows why; use --deep-at"
        return super().why_not_checked()

    @on(MeasuredBackward)
    def on_measured_backward(self, fact: MeasuredBackward) -> None:
        for parameter in fact.written:
            gradient = fact.after.gradients.get(parameter)
            if gradient is not None and gradient.norm == 0 and parameter.share and not parameter.parts:
                self._zero_updates.setdefault(parameter, 0)
            else:
                self._zero_updates.pop(parameter, None)
                if parameter in self._blamed:
                    self.withdraw(self._blamed.pop(parameter))

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        stepped = [p for p in self._zero_updates if p in fact.changes and fact.changes[p].rate]
        for parameter in stepped:
            self._zero_updates[parameter] += 1
        self.examined()
        if overdue := [parameter for parameter in stepped if self._zero_updates[parameter] == UPDATES]:
            self._awaiting_tape.update(overdue)
            self.send(MeasureMore(deep=True))

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        nodes = flow.tape.nodes
        dead = {p for p, updates in self._zero_updates.items() if updates >= UPDATES and p not in self._blamed}
        if not dead:
            return
        self._awaiting_tape.difference_update(node.parameter for node in nodes if node.parameter is not None)
        blockers = [
            (node, edges) for node in sorted(nodes, key=lambda n: -n.sequence) if (edges := graph.blocked_edges(node))
        ]
        for node, blocked in blockers:
            affected = [p for p in graph.parameters_behind(nodes, blocked) if p in dead and p not in self._blamed]
            diagnosis = self._diagnose(nodes, node, blocked, affected) if affected else None
            if diagnosis is not None:
                self._report(node, affected, *diagnosis)
        never = {parameter for parameter in dead if not self.run.histories[parameter].nonzero}
        for node, blocked in blockers if never else ():
            affected = [p for p in graph.parameters_behind(nodes, blocked) if p in never and p not in self._blamed]
            if affected:
                fix = "if these parameters should learn, check what this selects or masks; otherwise freeze them"
                if graph.kind(node) == graph.COMPILED:
                    fix = (
                        "torch.compile hid the operator that is to blame; run once with TORCHDYNAMO_DISABLE=1 to see it"
                    )
                self._report(node, affected, False, "passes on only zeros", fix)

    def _diagnose(
        self, nodes: list[Node], node: Node, blocked: list[int], affected: list[Parameter]
    ) -> tuple[bool, str, str] | None:
        """Return whether a blocked gradient is surely a fault, with its cause and fix, or None if it is harmless."""
        kind = graph.kind(node)
        held = [p for optimizer in affected[0].optimizers for p in optimizer.parameters]
        everything = all(p in self._zero_updates or not self.run.histories[p].passes for p in held)
        converged = any(self.run.histories[p].nonzero for p in affected)
        if kind.startswith(_SATURATING):
            wide = math.prod(node.incoming_shape[1:]) >= MIN_WIDTH
            feeds_layer = graph.feeds_a_layer(nodes, node)
            if converged and not (wide and feeds_layer):
                return None  # A hinge loss whose margin is met rightly has no gradient.
            direct = len(affected) == 1 and any(n.parameter is affected[0] for n in graph.nearest(nodes, blocked, 2))
            starts_stuck = direct and not converged and self.run.histories.is_untrained(affected[0])
            sure = (wide and feeds_layer) or (everything and not converged) or starts_stuck
            fix = "keep its input in the range where it has a slope: check the scale, offset and learning rate"
            return sure, "has zero slope at every element of its input", fix
        if converged:
            return None
        if kind in _STAIRCASES:
            return True, "has a derivative of zero", "use a straight-through estimator"
        if kind in _NORMALISERS:
            attention = any(graph.kind(n) in ("Bmm", "Baddbmm") for n in graph.nearest(nodes, blocked, ATTENTION_DEPTH))
            fix = "normalise over a dimension that has more than one element"
            return not attention, "gives the same output whatever its input", fix
        if kind in _PRODUCTS and len(blocked) > 1:
            fix = "initialise at least one of the factors at random"
            return True, "multiplies factors that are all zero, and so stay zero", fix
        if kind in _PRODUCTS:
            fix = "if the zero factor is a mistake, correct it; otherwise freeze these parameters"
            only_optimizer = affected[0].optimizers[0].updates == self.run.updates if affected[0].optimizers else False
            return everything and only_optimizer, "multiplies the gradient by zero", fix
        return None

    def _report(self, node: Node, affected: list[Parameter], sure: bool, how: str, fix: str) -> None:
        site, kind = node.site or affected[0].made_at, graph.kind(node).lower()
        self._blamed.update(dict.fromkeys(affected, site))
        if not sure and self.has_reported(site):
            return
        kind = "compiled code" if graph.kind(node) == graph.COMPILED else kind
        where = f" in {node.module}" if node.module else ""
        self.report(
            Severity.WARNING if sure else Severity.NOTE,
            f"the gradient of {wording.names(affected)} is exactly zero, because {kind}{where} {how}",
            at=site,
            fix=fix,
            related=[(max(affected, key=lambda p: p.serial).made_at, "the last affected layer is created here")],
            parameters=affected,
            details=[
                f"{kind} receives a gradient of norm {wording.figure(node.incoming)} and shape "
                f"{list(node.incoming_shape)}, and passes on zeros; the gradient has been zero for {UPDATES} updates"
            ],
            evidence={"operator": kind, "incoming_norm": node.incoming, "updates": UPDATES},
        )
