"""State is carried from step to step with its graph, so each backward pass goes through all the earlier steps.

PyTorch raises an error for this mistake, and `retain_graph=True` silences the error. Memory and time then grow with
every step, and the old part of the graph belongs to weights that have since changed.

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

import ast

from gradsleuth.analysis.code import operands
from gradsleuth.analysis.memory.growth import HolderTrend
from gradsleuth.facts import units
from gradsleuth.rules.base import BoundedDict, Severity, Site, on
from gradsleuth.rules.memory import holders


class StateNotDetached(holders.HolderRule):
    name = "memory/state-not-detached"
    explains = ("memory/graphs-kept", "memory/growth")

    def start(self) -> None:
        super().start()
        self._holders: BoundedDict[Site | None, str] = BoundedDict(str)
        """The holder reported for each line that calls backward, so that a state of several tensors is one finding."""

    @on(HolderTrend)
    def on_holder_trend(self, trend: HolderTrend) -> None:
        holder, graphs, scan = trend.holder, trend.holder.graphs, trend.scan
        if graphs is None or not graphs.backpropagated or not self.leaks_graphs(trend):
            self.withdraw_finding(holder)
            return
        if trend.step != scan.step or self._holders[scan.site] in self._sites.keys() - {holder.pattern}:
            return
        self._holders[scan.site] = holder.pattern
        at, related = holders.lines(holder, scan.files)
        at = at or scan.site
        per_step = graphs.size / graphs.steps
        backward = "retain_graph=True keeps the old graphs here" if scan.retained else "backward() runs here"
        self.move_finding(holder, at)
        self.report(
            Severity.WARNING,
            f"{_carried(at) or holder.example} carries its graph into the next step, "
            f"and backward() now goes through {graphs.steps:,} steps",
            at=at,
            fix="detach the state between steps" + (", and drop retain_graph=True" if scan.retained else ""),
            related=[(scan.site, backward), *related[1:], related[0]],
            details=[f"the graph grows by about {units.size(per_step)} a step, and has {graphs.nodes:,} nodes"],
            evidence={"holder": holder.example, "steps": graphs.steps, "bytes_a_step": round(per_step)},
        )


def _carried(site: Site | None) -> str | None:
    """Return the state's name: `hidden` in `out, hidden = rnn(x, hidden)`, although `out` holds the graph too."""
    parts = operands.expressions(site)
    targets = (each for part in parts if isinstance(part, ast.Tuple) for each in part.elts)
    return next((name for name in map(ast.unparse, targets) if name in operands.names_read(parts[-1:])), None)
