"""A region under `torch.compile` returns other results or gradients than it does eagerly.

The graph that Dynamo captured is run eagerly, on copies of the inputs of its first three calls. A graph that calls
your own code again, such as a custom operator, is compared only under `--audit compiled`.

The examples use a small compiler that replaces one operator.

Bad:

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sigmoid
        graph.recompile()
        return lambda *args: graph(*args)

    model = torch.compile(model, backend=backend)
    for x, y in batches:
        train_on(x, y)

Good:

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.ops.aten.tanh
        graph.recompile()
        return lambda *args: graph(*args)

    model = torch.compile(model, backend=backend)
    for x, y in batches:
        train_on(x, y)
"""

from __future__ import annotations

from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.kernels import RegionMismatch, Unaudited
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.kernel import mismatches

MAX_NAMED = 3  # Regions that could not be compared.


class Miscompiled(Rule):
    name = "kernel/miscompiled"
    uses = (Component.TAPE, Component.KERNEL_AUDIT, Component.COMPILED_REGIONS)
    explains = mismatches.SYMPTOMS

    def start(self) -> None:
        self._obstacles: BoundedDict[str, str] = BoundedDict(str)

    def why_not_checked(self) -> str | None:
        reasons = [f"{name}: {reason}" for name, reason in self._obstacles.items()]
        more = [f"and {len(reasons) - MAX_NAMED} more"] if len(reasons) > MAX_NAMED else []
        return self.run.audit.skip_reason or "; ".join(reasons[:MAX_NAMED] + more) or None

    @on(Unaudited)
    def passed_over(self, fact: Unaudited) -> None:
        if fact.compiled:
            self._obstacles[fact.name] = fact.reason

    @on(RegionMismatch)
    def mismatched(self, fact: RegionMismatch) -> None:
        self.report(
            Severity.ERROR,
            f"compiled by {fact.backend}, {fact.what} is off by {wording.figure(100 * fact.error)}% from eager",
            at=fact.site or fact.called_at,
            fix="leave this code uncompiled, with torch.compiler.disable, and report it to the compiler's authors",
            related=[(fact.called_at, "the region is called here")],
            details=[
                "so it is on two calls, against the same graph run eagerly on copies of the same inputs; "
                f"rounding moves it by {wording.figure(100 * fact.rounding)}%"
            ],
            evidence={"backend": fact.backend, "result": fact.what, "error": fact.error, "rounding": fact.rounding},
        )
