"""Each step leaves a tensor that keeps itself alive through a reference cycle.

`backward(create_graph=True)` gives a leaf tensor a `.grad` whose graph leads back to the leaf, and that cycle is never
freed. A custom Function that keeps its output on `ctx`, and Python objects that refer to each other, are freed only
when the garbage collector runs, and the collector counts objects, not bytes. The finding is a warning once the cycles
hold 256 kB in all or, for a cycle of Python objects, 512 kB a step. Below that it is a note.

Bad:

    for x, y in batches:
        x = x.repeat(64, 1).requires_grad_()
        model(x).sum().backward(create_graph=True, inputs=[x])
        optimizer.zero_grad()
        (loss_fn(model(x[:16]), y) + 0.1 * x.grad.square().mean()).backward()
        optimizer.step()

Good:

    for x, y in batches:
        x = x.repeat(64, 1).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        optimizer.zero_grad()
        (loss_fn(model(x[:16]), y) + 0.1 * slope.square().mean()).backward()
        optimizer.step()
"""

import ast

from gradsleuth.analysis.code import source
from gradsleuth.facts import units
from gradsleuth.facts.memory.retention import CycleKind, Cycles
from gradsleuth.rules.base import BoundedDict, Severity, Site, on
from gradsleuth.rules.memory.holders import HolderRule

GRAPH_CYCLE_BYTES = 256_000  # Bytes held at once. Less than this is a scalar or two from each step.
OBJECT_CYCLE_BYTES = 512_000  # Bytes per step. The collector may not run for 100 steps, which makes 50 MB.


class ReferenceCycle(HolderRule):
    name = "memory/reference-cycle"

    def start(self) -> None:
        super().start()
        self._most_alive: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(Cycles)
    def on_cycles(self, fact: Cycles) -> None:
        if fact.alive <= self._most_alive[fact.site]:
            return
        self._most_alive[fact.site], held, at = fact.alive, fact.alive * fact.size, fact.site
        if fact.kind is CycleKind.GRADIENT:
            message = "create_graph=True ties a tensor to its own .grad, and neither is ever freed"
            fix = "take the derivative with torch.autograd.grad(..., create_graph=True), or set .grad to None after use"
        elif fact.kind is CycleKind.CONTEXT:
            message = f"{fact.names[0]} keeps its own output in ctx.{fact.names[1]}, so each keeps the other alive"
            fix = "use ctx.save_for_backward() and ctx.saved_tensors"
            at = _assignment(fact.site, fact.names[1])
        else:
            message = f"the tensors made here are held by a cycle of references, through {' and '.join(fact.names)}"
            fix = "break the cycle, with a weak reference or by clearing one link when the step is over"
        heavy = fact.size >= OBJECT_CYCLE_BYTES if fact.kind is CycleKind.OBJECTS else held >= GRAPH_CYCLE_BYTES
        self.report(
            Severity.WARNING if heavy else Severity.NOTE,
            message,
            at=at,
            fix=fix,
            related=[(fact.made_at, "the Function is applied here"), *_definitions(fact)],
            details=[f"the cycles of at least {fact.alive:,} steps are alive, about {units.size(fact.size)} a step"],
            evidence={"alive": fact.alive, "bytes_a_step": fact.size},
        )


def _assignment(function: Site | None, attribute: str) -> Site | None:
    """Return the first line of a function that mentions `attribute`, or else the function's own line."""
    named = source.nodes_in(source.enclosing(function, ast.FunctionDef), ast.Attribute)
    line = min((node.lineno for node in named if node.attr == attribute), default=None)
    return Site(function.file, line) if function is not None and line is not None else function


def _definitions(fact: Cycles) -> list[tuple[Site | None, str]]:
    """Return the lines that define the functions and classes in a cycle of objects."""
    if fact.kind is not CycleKind.OBJECTS or fact.site is None:
        return []
    nodes = (node for node in source.all_nodes(fact.site.file) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    links = (Site(fact.site.file, node.lineno) for node in nodes if node.name in fact.names)
    return [(site, "this definition is part of the cycle") for site in links]
