"""`backward()` raised, because an earlier backward pass had already freed a part of this graph.

There are three usual causes: two losses share a forward pass, a tensor is carried from one step into the next, or a
tensor is computed once before the loop. PyTorch's advice, `retain_graph=True`, is right only for the first cause.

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

import ast

from gradsleuth.analysis.code import frameworks, operands, source
from gradsleuth.facts.crashes import FreedGraph, UnexplainedCrash
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, FrameworkSetting, Rule, Severity, Site, on


class BackwardTwice(Rule):
    name = "gradient/backward-twice"
    uses = (Component.CRASHES,)
    framework_settings = (FrameworkSetting.LOSS,)
    explains = ("memory/graphs-kept",)

    def why_passed(self) -> str | None:
        return "the program did not end with this error"

    @on(UnexplainedCrash)
    def on_unexplained_crash(self, fact: UnexplainedCrash) -> None:
        if "backward through the graph a second time" in fact.crash.message:
            self.decline("the program raised this error, and the graph node that failed could not be found")

    @on(FreedGraph)
    def on_freed_graph(self, fact: FreedGraph) -> None:
        failed_node, raised_at = fact.failed_node, fact.crash.site
        name, bound_at = _linking_variable(fact)
        same_line = fact.freed_at == raised_at
        if fact.same_loss and same_line:
            message, fix = "this loss has already been backpropagated", "compute it again for each backward()"
        elif same_line:
            message = f"{name or 'a tensor'} links this step to the graph of an earlier step, which has been freed"
            fix = "detach the tensor between steps or, if gradients should flow through it, compute it inside the loop"
        else:
            through = f", through {name}" if name else ""
            lines = f"{wording.line(fact.freed_at)} and {wording.line(raised_at)}"
            message = f"the backward passes on {lines} share a graph{through}"
            fix = "detach the shared tensor for one loss, sum the losses, or pass retain_graph=True the first time"
        if not same_line and frameworks.starts_framework(raised_at):
            bound_at, fix = fact.freed_at, "only return the loss: the framework calls backward() and step() itself"
        saved_at = failed_node.site or _line_of_node(failed_node.name, raised_at)
        saved = f"{failed_node.name} {'probably ' if failed_node.inferred else ''}saved a tensor here"
        self.report(
            Severity.ERROR,
            message,
            at=bound_at or saved_at or raised_at,
            fix=fix,
            related=[
                (fact.freed_at, "this backward pass freed the graph"),
                (raised_at, "this backward pass raised the error"),
                (saved_at, saved),
            ],
            details=[
                f"{failed_node.name}, from {wording.line(saved_at)} in step {max(failed_node.step, 1)}, "
                f"needs a tensor that {wording.line(fact.freed_at)} has freed"
            ],
            evidence={"node": failed_node.name, "made_in_step": failed_node.step, "carried_by": name},
        )


def _linking_variable(fact: FreedGraph) -> tuple[str, Site | None]:
    """Return the name and the assignment of the variable through which the new graph reads the freed one.

    The variable may already have been assigned its next value, so a tensor that resembles the linking one also counts.
    """
    ranked = []
    for frame in fact.crash.user_frames:
        for path, variable in frame.variables.items():
            if variable.node is None:
                continue
            bindings = operands.bindings(path, frame.site)
            last = path.partition("[")[0].rpartition(".")[2]
            carried = [b for b in bindings if any(n.rpartition(".")[2] == last for n in operands.names_read([b.value]))]
            for sequence, kind, shape in fact.entries:
                alike = variable.node not in fact.older and variable.shape == shape
                if variable.node == sequence or (alike and (carried or variable.node_name == kind)):
                    binding = next(reversed(carried or ([] if "[" in path else bindings)), None)
                    rank = (variable.node == sequence, bool(carried), variable.node_name == kind, -len(path))
                    ranked.append((rank, path, binding.site if binding else None))
    return max(ranked, key=lambda entry: entry[0])[1:] if ranked else ("", None)


def _line_of_node(node: str, near: Site | None) -> Site | None:
    """Return the line that calls the function after which a graph node is named, if the file has only one such line."""
    wanted = node.partition("Backward")[0].lower()
    calls = (each for each in source.all_nodes(near.file) if isinstance(each, ast.Call)) if near else ()
    lines = {call.lineno for call in calls if (source.last_name(call.func) or "").replace("_", "").lower() == wanted}
    return Site(near.file, lines.pop()) if near is not None and len(lines) == 1 else None
