"""A sum in half precision stops growing, and loses much of its value.

Some kernels keep their running total in the tensor's own dtype: on the CPU, those behind `index_add` and the gradients
of embeddings and layer norms. The total stops growing after about 256 terms in bfloat16, and after about 2,048 in
float16. The finding is a warning if the error exceeds 30% of the largest result, and a note from 5%. An error that the
rounding of the inputs and the result explains is not reported.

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
from gradsleuth.facts.kernels import CallGroup, KernelFault, Symptom
from gradsleuth.facts.tape import Phase
from gradsleuth.rules.base import Severity, Site, on
from gradsleuth.rules.kernel import mismatches
from gradsleuth.rules.kernel.groups import GroupRule


class SaturatedSum(GroupRule):
    name = "kernel/saturated-sum"
    group = CallGroup.HALF_SUM
    if_absent = "nothing was summed in float16 or bfloat16 on the recorded steps"
    explains = ("update/lost-to-rounding",)

    def start(self) -> None:
        self._warned: set[Site | None] = set()

    @on(KernelFault)
    def on_fault(self, fault: KernelFault) -> None:
        mismatch, context = fault.mismatch, fault.context
        is_gross = mismatch.symptom is Symptom.SATURATED
        if is_gross:
            self._warned.add(context.site)
        elif mismatch.symptom is not Symptom.IMPRECISE or context.site in self._warned:
            return
        what = "a gradient" if context.phase is Phase.BACKWARD else "the total"
        lost = 1 - mismatch.got / mismatch.expected if mismatch.expected else 0.0
        harm = f"loses {lost:.0%} of {what}" if 0 < lost <= 1 else f"gets {what} wrong by more than rounding"
        self.report(
            Severity.WARNING if is_gross else Severity.NOTE,
            f"aten.{mismatch.operator} sums in {mismatch.dtype}, and {harm}",
            at=context.site,
            fix="give this operator float32 tensors, and cast its result back",
            related=mismatches.related_lines(mismatch, context, LayoutOrigin(None)),
            parameters=fault.parameters,
            details=[*mismatches.details(mismatch), *([mismatches.reproducer(fault)] if is_gross else [])],
            evidence=mismatches.evidence(mismatch) | {"reproducer": fault.reproducer or None},
        )
