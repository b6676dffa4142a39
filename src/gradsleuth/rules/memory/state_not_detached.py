"""State is carried from step to step with its graph, so each backward pass goes through all the earlier steps.

PyTorch raises an error for this, and `retain_graph=True` silences it. Memory and time then grow with every step, and
the old part of the graph belongs to weights that have since changed.

Bad:

    state = torch.zeros(16, 16)
    for x, y in batches:
        state = torch.tanh(model[0](x) + 0.5 * state)
        optimizer.zero_grad()
        loss_fn(model[2](state), y).backward(retain_graph=True)
        optimizer.step()

Good:

    state = torch.zeros(16, 16)
    for x, y in batches:
        state = torch.tanh(model[0](x) + 0.5 * state.detach())
        optimizer.zero_grad()
        loss_fn(model[2](state), y).backward()
        optimizer.step()
"""

from __future__ import annotations

import ast

from gradsleuth.analysis.code import operands
from gradsleuth.analysis.memory.growth import HolderTrend
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict
from gradsleuth.rules.memory import holders


class StateNotDetached(holders.HolderRule):
    name = "memory/state-not-detached"
    uses = (Component.HEAP_SCAN,)
    plots = (PlotKind.MEMORY_BY_STEP,)
    explains = ("memory/graphs-kept", "memory/growth")

    def start(self) -> None:
        super().start()
        self._holders: BoundedDict[Site | None, str] = BoundedDict(str)
        """For each line that calls backward. A state of several tensors is one fault."""

    @on(HolderTrend)
    def counted(self, trend: HolderTrend) -> None:
        holder, graphs, scan = trend.holder, trend.holder.graphs, trend.scan
        if graphs is None or not graphs.backpropagated or not self.leaks_graphs(trend):
            self.drop(holder)
            return
        if trend.step != scan.step:
            return
        if self._holders[scan.site] in self._sites and self._holders[scan.site] != holder.pattern:
            return
        self._holders[scan.site] = holder.pattern
        at, related = holders.lines(holder, scan.files)
        at = at or scan.site
        each = graphs.size / graphs.steps
        backward = "retain_graph=True keeps the old graphs here" if scan.retained else "backward() runs here"
        self.move(holder, at)
        self.report(
            Severity.WARNING,
            f"{_carried(at) or holder.example} carries its graph into the next step, "
            f"and backward() now goes through {graphs.steps:,} steps",
            at=at,
            fix="detach the state between steps" + (", and drop retain_graph=True" if scan.retained else ""),
            related=[(scan.site, backward), *related[1:], related[0]],
            details=[f"it grows by about {wording.size(each)} a step, and has {graphs.nodes:,} nodes"],
            evidence={"holder": holder.example, "steps": graphs.steps, "bytes_a_step": round(each)},
        )


def _carried(site: Site | None) -> str | None:
    """`hidden` in `out, hidden = rnn(x, hidden)`. Both results hold the graph, and only one passes it on."""
    parts = operands.parts(site)
    targets = (each for part in parts if isinstance(part, ast.Tuple) for each in part.elts)
    return next((name for name in map(ast.unparse, targets) if name in operands.mentioned(parts[-1:])), None)
