"""`backward()` raised, because an earlier pass had already freed a part of this graph.

Two losses share a forward pass, or a tensor is carried from one step into the next, or is computed once before the
loop. PyTorch's advice, `retain_graph=True`, is right only for the first of these.

Bad:

    state = torch.zeros(16, 16)
    for x, y in batches:
        state = torch.tanh(model[0](x) + state)
        optimizer.zero_grad()
        loss_fn(model[2](state), y).backward()
        optimizer.step()

Good:

    state = torch.zeros(16, 16)
    for x, y in batches:
        state = torch.tanh(model[0](x) + state.detach())
        optimizer.zero_grad()
        loss_fn(model[2](state), y).backward()
        optimizer.step()
"""

from __future__ import annotations

import ast

from gradsleuth.analysis.code import frameworks, operands, source
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.crashes import FreedGraph
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting


class BackwardTwice(Rule):
    name = "gradient/backward-twice"
    uses = (Component.CRASHES,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("memory/graphs-kept",)

    @on(FreedGraph)
    def crashed(self, fact: FreedGraph) -> None:
        failed_node, again = fact.failed_node, fact.crash.site
        name, bound_at = _bridge(fact)
        same_line = fact.freed_at == again
        if fact.same_loss and same_line:
            message, fix = "this loss has already been backpropagated", "compute it afresh for each backward()"
        elif same_line:
            message = f"{name or 'a tensor'} brings the graph of an earlier step into this one, and that is freed"
            fix = "detach it between steps or, if it is to be trained through, compute it inside the loop"
        else:
            through = f", through {name}" if name else ""
            message = (
                f"the backward passes on {wording.line(fact.freed_at)} and {wording.line(again)} share a graph{through}"
            )
            fix = "detach it for the loss that is not to train it, add the losses up, or retain the graph in the first"
        if not same_line and frameworks.hands_over(again):
            bound_at, fix = fact.freed_at, "only return the loss: the framework calls backward() and step() itself"
        saved_at = failed_node.site or _named_by(failed_node.name, again)
        saved = f"{failed_node.name} saved a tensor here" + (", it seems" if failed_node.inferred else "")
        self.report(
            Severity.ERROR,
            message,
            at=bound_at or saved_at or again,
            fix=fix,
            related=[(fact.freed_at, "this pass freed the graph"), (again, "this pass raised"), (saved_at, saved)],
            details=[
                f"{failed_node.name}, from {wording.line(saved_at)} in step {max(failed_node.step, 1)}, needs a tensor that "
                f"{wording.line(fact.freed_at)} has freed"
            ],
            evidence={"node": failed_node.name, "made_in_step": failed_node.step, "carried_by": name},
        )


def _bridge(fact: FreedGraph) -> tuple[str, Site | None]:
    """The variable through which the new graph reads the old, or that has since been given its successor."""
    ranked = []
    for frame in fact.crash.user_frames:
        for path, held in frame.variables.items():
            bindings = operands.bindings(path, frame.site) if held.node is not None else []
            last = path.partition("[")[0].rpartition(".")[2]
            carried = [
                each for each in bindings if last in [n.rpartition(".")[2] for n in operands.mentioned([each.value])]
            ]
            for sequence, kind, shape in fact.entries if held.node is not None else ():
                alike = held.node not in fact.older and held.shape == shape
                if held.node == sequence or (alike and (carried or held.node_name == kind)):
                    binding = next(reversed(carried or ([] if "[" in path else bindings)), None)
                    rank = (held.node == sequence, bool(carried), held.node_name == kind, -len(path))
                    ranked.append((rank, path, binding.site if binding else None))
    return max(ranked, key=lambda entry: entry[0])[1:] if ranked else ("", None)


def _named_by(node: str, near: Site | None) -> Site | None:
    """The one line of a file that calls the function after which a node is named."""
    wanted = node.partition("Backward")[0].lower()
    calls = (each for each in source.everything(near.file) if isinstance(each, ast.Call)) if near else ()
    lines = {call.lineno for call in calls if (source.last_name(call.func) or "").replace("_", "").lower() == wanted}
    return Site(near.file, lines.pop()) if near is not None and len(lines) == 1 else None
