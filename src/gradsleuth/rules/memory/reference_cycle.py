"""Each step leaves a tensor that keeps itself alive.

`backward(create_graph=True)` gives a leaf a `.grad` whose graph leads back to the leaf, and that is never freed. A
custom Function that keeps its output on `ctx`, and Python objects that refer to each other, are freed only when the
garbage collector runs, which counts objects and not bytes. This is a note while it amounts to less than 256 kB
or, for a cycle of objects, 512 kB a step.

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

from __future__ import annotations

import ast

from gradsleuth.analysis.code import source
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.retention import CycleKind, Cycles
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

KNOT_BYTES = 256 << 10  # Held at once. Less is a scalar or two in each step.
RING_BYTES = 512 << 10  # In each step. The collector may not run for a hundred steps, which is then 50 MB.


class ReferenceCycle(Rule):
    name = "memory/reference-cycle"
    uses = (Component.HEAP_SCAN,)
    plots = (PlotKind.MEMORY_BY_STEP,)

    def start(self) -> None:
        self._most: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(Cycles)
    def found(self, fact: Cycles) -> None:
        if fact.alive <= self._most[fact.site]:
            return
        self._most[fact.site], held, at = fact.alive, fact.alive * fact.size, fact.site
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
        heavy = fact.size >= RING_BYTES if fact.kind is CycleKind.OBJECTS else held >= KNOT_BYTES
        self.report(
            Severity.WARNING if heavy else Severity.NOTE,
            message,
            at=at,
            fix=fix,
            related=[(fact.made_at, "it is applied here"), *_definitions(fact)],
            details=[f"those of at least {fact.alive:,} steps are alive, about {wording.size(fact.size)} a step"],
            evidence={"alive": fact.alive, "bytes_a_step": fact.size},
        )


def _assignment(function: Site | None, attribute: str) -> Site | None:
    body = source.around(function, ast.FunctionDef)
    named = (node for node in ast.walk(body) if isinstance(node, ast.Attribute)) if body else ()
    line = min((node.lineno for node in named if node.attr == attribute), default=None)
    return Site(function.file, line) if function is not None and line is not None else function


def _definitions(fact: Cycles) -> list[tuple[Site | None, str]]:
    """Of the functions and classes in a ring."""
    if fact.kind is not CycleKind.OBJECTS or fact.site is None:
        return []
    nodes = (node for node in source.everything(fact.site.file) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return [(Site(fact.site.file, node.lineno), "a link of the cycle") for node in nodes if node.name in fact.names]
