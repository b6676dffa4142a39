"""A custom operator or `autograd.Function` gives a different result when a tensor is not contiguous.

Code that reads a tensor's memory, through NumPy, a pointer or a kernel of its own, must respect the tensor's
strides. A transpose before the call changes an input's strides, and a transpose after it changes a gradient's.
The code is rerun on contiguous copies only if the real call [had no side effects](../kernels.md#your-own-code). The
finding is a note if the code seems to need the layout that it gets: moving the rows of its input then moves the rows of
its result in that layout, and not in a contiguous one.

Bad:

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * torch.from_numpy(gradient.numpy().ravel("K").reshape(gradient.shape))

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(Double.apply(model(x).T.contiguous()).T, y).backward()
        optimizer.step()

Good:

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * torch.from_numpy(gradient.contiguous().numpy().ravel("K").reshape(gradient.shape))

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(Double.apply(model(x).T.contiguous()).T, y).backward()
        optimizer.step()
"""

from gradsleuth.facts.kernels import CallGroup, ExtensionFault, Unaudited
from gradsleuth.rules.base import Severity, on
from gradsleuth.rules.kernel import mismatches
from gradsleuth.rules.kernel.groups import GroupRule


class IgnoresLayout(GroupRule):
    name = "kernel/ignores-layout"
    group = CallGroup.EXTENSION
    if_absent = "no custom operator or autograd.Function was called on the recorded steps"
    explains = mismatches.EXPLAINED_RULES

    def start(self) -> None:
        self._blamed: set[str] = set()

    @on(Unaudited)
    def on_unaudited(self, fact: Unaudited) -> None:
        if not fact.compiled:
            self.decline(f"{fact.name}: {fact.reason}", fact.name)

    @on(ExtensionFault)
    def on_fault(self, fault: ExtensionFault) -> None:
        mismatch, context = fault.mismatch, fault.context
        operands = mismatches.trigger_operands(mismatch)
        if not operands or mismatch.operator in self._blamed or self.has_reported(context.site):
            return
        self._blamed.add(mismatch.operator)
        fix = f"call {mismatches.contiguous_call(operands[0])} on {operands[0].name} before its memory is read"
        if not mismatch.proved:
            fix = f"assert the strides of {operands[0].name}, since the code seems to need this layout and no other"
        self.report(
            Severity.WARNING if mismatch.proved else Severity.NOTE,
            f"{mismatch.operator} gives a different result{mismatches.trigger(mismatch)}",
            at=context.site,
            fix=fix,
            related=[
                (mismatches.raw_read_line(context.built_at, operands[0]), "the tensor's memory is read here"),
                *mismatches.related_lines(mismatch, context, mismatches.origin(mismatch, context)),
                (context.built_at, f"{mismatch.operator} is defined here"),
            ],
            details=mismatches.details(mismatch),
            evidence=mismatches.evidence(mismatch),
        )
