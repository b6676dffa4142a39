"""A sum in half precision stops growing, and loses most of its value.

Some kernels, such as those behind embeddings' gradients and `index_add`, keep their running total in the tensor's own
dtype. The total stops growing after about 256 terms in bfloat16, and after about 2,048 in float16. Smaller rounding
errors are never reported.

Bad:

    table = nn.Embedding(2, 8, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        table(torch.randint(2, (4096,))).float().square().mean().backward()
        optimizer.step()

Good:

    table = nn.Embedding(2, 8, dtype=torch.float32)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    for _ in range(10):
        optimizer.zero_grad()
        table(torch.randint(2, (4096,))).float().square().mean().backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph.layouts import LayoutOrigin
from gradsleuth.facts.kernels import KernelFault, Symptom
from gradsleuth.facts.tape import Phase
from gradsleuth.rules.base import Component, Rule, Severity, on
from gradsleuth.rules.kernel import mismatches


class SaturatedSum(Rule):
    name = "kernel/saturated-sum"
    uses = (Component.KERNEL_AUDIT,)
    explains = ("update/lost-to-rounding",)
    needs_audit = True

    @on(KernelFault)
    def on_fault(self, fault: KernelFault) -> None:
        mismatch, context = fault.mismatch, fault.context
        if mismatch.symptom is not Symptom.SATURATED:
            return
        what = "a gradient" if context.phase is Phase.BACKWARD else "the total"
        lost = 1 - abs(mismatch.got / mismatch.expected)
        self.report(
            Severity.WARNING,
            f"aten.{mismatch.operator} sums in {mismatch.dtype}, and loses {lost:.0%} of {what}",
            at=context.site,
            fix="give this operator float32 tensors, and cast its result back",
            related=mismatches.related_lines(mismatch, context, LayoutOrigin(None)),
            parameters=fault.parameters,
            details=[*mismatches.details(mismatch), mismatches.reproducer(fault)],
            evidence=mismatches.evidence(mismatch) | {"reproducer": fault.reproducer or None},
        )
