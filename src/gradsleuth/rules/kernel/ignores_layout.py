"""A custom operator or `autograd.Function` gives another result when a tensor is not contiguous.

Code that reads a tensor's memory, through NumPy, a pointer or a kernel of its own, must follow its strides. A
transpose before it, or in backward after it, changes them. The code is run again on contiguous copies only if its real
call was seen to [have no other effect](../kernels.md#your-own-code).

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

from __future__ import annotations

from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.kernels import ExtensionFault, Unaudited
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.kernel import mismatches


class IgnoresLayout(Rule):
    name = "kernel/ignores-layout"
    uses = (Component.KERNEL_AUDIT,)
    explains = mismatches.SYMPTOMS
    needs_audit = True

    def start(self) -> None:
        self._obstacles: BoundedDict[str, str] = BoundedDict(str)
        self._blamed: set[str] = set()

    def why_not_checked(self) -> str | None:
        return (
            "; ".join(f"{name}: {reason}" for name, reason in self._obstacles.items() if reason)
            or super().why_not_checked()
        )

    @on(Unaudited)
    def passed_over(self, fact: Unaudited) -> None:
        if not fact.compiled:
            self._obstacles[fact.name] = fact.reason

    @on(ExtensionFault)
    def faulted(self, fault: ExtensionFault) -> None:
        found, where = fault.mismatch, fault.context
        operands = mismatches.culprits(found)
        if not operands or found.operator in self._blamed or self.has_reported(where.site):
            return
        self._blamed.add(found.operator)
        self.report(
            Severity.WARNING,
            f"{found.operator} gives another result{mismatches.trigger(found)}",
            at=where.site,
            fix=f"call {mismatches.make_contiguous(operands[0])} on {operands[0].name} before its memory is read",
            related=[
                (mismatches.reader(where.built_at, operands[0]), "it is read here"),
                *mismatches.places(found, where, mismatches.origin(found, where)),
                (where.built_at, "it is defined here"),
            ],
            details=mismatches.details(found),
            evidence=mismatches.evidence(found),
        )
