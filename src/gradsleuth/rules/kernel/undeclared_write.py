"""A custom operator or `autograd.Function` overwrites a tensor unseen, and the old values are needed later.

A write through NumPy, a pointer or `.data` gets past autograd's check for in-place changes. Backward, or a later
line, then computes with the new values. The tensor may be an input, a gradient that another branch shares, or an
earlier result that lies in a reused buffer.

Bad:

    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            values = x.detach().numpy()
            return torch.tensor(values.clip(0, 1, out=values))

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model[2](Clip.apply(model[:2](x))), y).backward()
        optimizer.step()

Good:

    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            values = x.detach().numpy()
            return torch.tensor(values.clip(0, 1))

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model[2](Clip.apply(model[:2](x))), y).backward()
        optimizer.step()
"""

from __future__ import annotations

import math

from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.kernels import UndeclaredWrite
from gradsleuth.facts.tape import Operator, Phase, Tape
from gradsleuth.rules.base import MAX_FINDINGS, Rule
from gradsleuth.rules.kernel import mismatches


class UndeclaredWrites(Rule):
    name = "kernel/undeclared-write"
    uses = (Component.KERNEL_AUDIT,)
    explains = mismatches.SYMPTOMS
    needs_audit = True
    needs_tapes = 1

    def start(self) -> None:
        self._writes: list[UndeclaredWrite] = []

    @on(UndeclaredWrite)
    def written(self, write: UndeclaredWrite) -> None:
        self._writes = [*self._writes[-MAX_FINDINGS:], write]

    @on(Tape)
    def taped(self, tape: Tape) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            where = write.context
            if not where.operators or where.operators[0] is not tape.operators[0] or self.has_reported(where.site):
                continue
            victim = _victim(tape, write)
            # Only an operator's schema promises to leave alone what outlives the step.
            if victim is not None or (tape.storages[write.storage].lasting and "::" in write.operator):
                self._report(write, victim)

    def _report(self, write: UndeclaredWrite, victim: Operator | None) -> None:
        where, size = write.context, math.prod(write.operand.shape)
        related = [(mismatches.reader(where.built_at, write.operand), "its memory is reached here")]
        related.append((where.built_at, "it is defined here"))
        if victim is not None and victim.phase is Phase.BACKWARD:
            related.append((where.creators.get(victim.sequence or 0, victim).site, "the backward of this reads it"))
        elif victim is not None:
            related.append((victim.site, "this reads it"))
        if write.changed is None:
            detail, fix = "two of its results lie in the same memory", "return a new tensor from each call"
        else:
            detail = f"{write.changed:,} of its {size:,} elements changed, and PyTorch was not told"
            declare = "; or declare the write, with mutates_args or ctx.mark_dirty()"
            fix = "write to a copy" + declare * (where.phase is not Phase.BACKWARD)
        self.report(
            Severity.WARNING,
            f"{write.operator} overwrites {write.operand.name}, which is still in use",
            at=where.site,
            fix=fix,
            related=related,
            details=[detail],
            evidence={"operator": write.operator, "argument": write.operand.name, "changed": write.changed},
        )


def _victim(tape: Tape, write: UndeclaredWrite) -> Operator | None:
    """An operator that meant to read the old values. Those that use the call's result may share their memory."""
    in_forward = write.context.phase is not Phase.BACKWARD
    for entry in tape.operators[write.after :]:
        reads = any(value.storage == write.storage for value in entry.inputs)
        if not reads or entry.is_view or entry.name.endswith("_like") or entry.sequence is None:
            continue
        if entry.sequence < write.sequence if in_forward and entry.phase is Phase.BACKWARD else not write.returned:
            return entry
    return None
