"""The graphs of past steps are kept alive.

A tensor that requires a gradient holds the whole graph that computed it. `backward()` frees the activations that it
passes, but not the graph's nodes. It frees nothing on a branch that it does not visit, such as a running statistic. The
rule does not report a short window of recent steps, a small bounded deque, or graphs that wait for one backward pass.
The finding is withdrawn if a later backward pass goes through the old graphs, as it does for a meta-gradient.

Bad:

    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss)

Good:

    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
"""

from gradsleuth.analysis.memory.growth import HolderTrend
from gradsleuth.facts import units
from gradsleuth.facts.memory.retention import NODE_BYTES, UnreachedGraphs
from gradsleuth.rules.base import Severity, on
from gradsleuth.rules.memory import holders


class GraphsKept(holders.HolderRule):
    name = "memory/graphs-kept"
    explains = ("memory/growth", "memory/view-pins-storage")

    @on(HolderTrend)
    def on_holder_trend(self, trend: HolderTrend) -> None:
        holder, graphs = trend.holder, trend.holder.graphs
        if graphs is None or graphs.backpropagated or not self.leaks_graphs(trend):
            self.withdraw_finding(holder)
            return
        at, related = holders.lines(holder, trend.scan.files)
        per_step = (graphs.size + (0 if graphs.chained else holder.size)) / graphs.steps
        activations = f"{units.size(graphs.saved)} of activations" if graphs.saved else "no activations"
        details = [f"{graphs.nodes:,} graph nodes and {activations} are held through {holder.example}"]
        if trend.dropped:
            details.append("the graphs are freed now and then, so memory rises and falls")
        fix = "store tensor.detach(), or tensor.item() for a number"
        if holder.pattern.endswith(".grad"):
            at, related = trend.scan.site, []
            fix = "set .grad to None between steps: create_graph=True gives it a graph, which zeroing does not free"
        elif graphs.chained:
            fix = "detach the values that go into this tensor, or update it under torch.no_grad()"
        self.move_finding(holder, at)
        self.report(
            Severity.WARNING,
            f"{holders.name(holder)} keeps the graphs of {graphs.steps:,} steps alive, "
            f"about {units.size(per_step)} a step",
            at=at,
            fix=fix,
            related=related,
            subjects=[holders.name(holder)],
            details=details,
            evidence={
                "holder": holder.example,
                "steps": graphs.steps,
                "nodes": graphs.nodes,
                "activation_bytes": graphs.saved,
                "bytes_a_step": round(per_step),
            },
        )

    @on(UnreachedGraphs)
    def on_unreached_graphs(self, fact: UnreachedGraphs) -> None:
        if not fact.sampled:
            self.withdraw(fact.site or self.run.loss_site)
            return
        self.report(
            Severity.WARNING,
            f"the graph of every past loss is still alive, about {units.size(fact.nodes * NODE_BYTES)} a step",
            at=fact.site or self.run.loss_site,
            fix="use loss.item() or loss.detach() wherever the loss is logged or added up",
            details=[
                f"none of {fact.sampled} losses sampled since step 1 has been freed, and no variable of the program "
                "leads to them: a library, a generator or another thread holds them"
            ],
            evidence={"sampled": fact.sampled, "bytes_a_step": fact.nodes * NODE_BYTES},
        )
