"""A region under `torch.compile` gives results or gradients that differ from those of eager mode.

gradsleuth runs the graph that Dynamo captured eagerly, on copies of the inputs of its first three calls. A graph that
would run your own code again, such as a custom operator, is compared only if you pass `--audit compiled`.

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

from gradsleuth.facts.kernels import RegionCompared, RegionMismatch, Unaudited
from gradsleuth.rules import wording
from gradsleuth.rules.base import Component, Rule, Severity, on
from gradsleuth.rules.kernel import mismatches


class Miscompiled(Rule):
    name = "kernel/miscompiled"
    examines = "compiled graph"
    uses = (Component.TAPE, Component.KERNEL_AUDIT, Component.COMPILED_REGIONS)
    explains = mismatches.EXPLAINED_RULES

    def why_not_checked(self) -> str | None:
        return self.run.audit.skip_reason or None

    def why_not_applicable(self) -> str | None:
        audit = self.run.audit
        return None if self._compiles or self.run.compiled or audit.skip_reason else "nothing ran under torch.compile"

    def start(self) -> None:
        self._compiles = False

    @on(Unaudited)
    def on_unaudited(self, fact: Unaudited) -> None:
        if fact.compiled:
            self._compiles = True
            self.decline(f"{fact.name}: {fact.reason}", fact.name)

    @on(RegionCompared)
    def on_region_compared(self, _: RegionCompared) -> None:
        self._compiles = True
        self.examined()

    @on(RegionMismatch)
    def on_region_mismatch(self, fact: RegionMismatch) -> None:
        self.report(
            Severity.ERROR,
            f"{fact.what} is {wording.figure(100 * fact.error)}% off from eager mode when compiled by {fact.backend}",
            at=fact.site or fact.called_at,
            fix="exclude this code with torch.compiler.disable, and report the fault to the compiler's authors",
            related=[(fact.called_at, "the region is called here")],
            details=[
                "two calls differed from the same graph run eagerly on copies of the same inputs; "
                f"rounding explains a difference of only {wording.figure(100 * fact.rounding)}%"
            ],
            evidence={"backend": fact.backend, "result": fact.what, "error": fact.error, "rounding": fact.rounding},
        )
