"""An operator writes to memory that it is still reading, and gets a wrong result.

PyTorch refuses some overlaps between a destination and a source, but cannot detect an overlap between strided views.
This rule reports a call only if the same call gives a different result on separate copies.

Bad:

    history = torch.randn(16, 8)
    for x, y in batches:
        history[:, 1:] = history[:, :-1]
        history[:, 0] = x[:, 0]
        train_on(x + history, y)

Good:

    history = torch.randn(16, 8)
    for x, y in batches:
        history[:, 1:] = history[:, :-1].clone()
        history[:, 0] = x[:, 0]
        train_on(x + history, y)
"""

from gradsleuth.facts.kernels import CallGroup, KernelFault, Symptom
from gradsleuth.rules.base import Severity, on
from gradsleuth.rules.kernel import mismatches
from gradsleuth.rules.kernel.groups import GroupRule


class OverlappingArguments(GroupRule):
    name = "kernel/overlapping-arguments"
    group = CallGroup.OVERLAP
    if_absent = "no operator wrote to the storage of its own source on the recorded steps"

    @on(KernelFault)
    def on_fault(self, fault: KernelFault) -> None:
        mismatch = fault.mismatch
        if mismatch.symptom is Symptom.SMEARED:
            self.report(
                Severity.ERROR,
                f"aten.{mismatch.operator} overwrites its own source before it has read it",
                at=fault.context.site,
                fix="add .clone() to the source",
                details=[mismatch.description, "the result is right when the source is a separate copy"],
                evidence=mismatches.evidence(mismatch),
            )
