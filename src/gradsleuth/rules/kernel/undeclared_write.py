"""A custom operator or `autograd.Function` overwrites a tensor that is still needed, without declaring the write.

A write through NumPy, a pointer or `.data` bypasses autograd's check for in-place changes. The backward pass, or a
later line, then computes with the new values. The tensor may be an input, a gradient that another branch shares, or an
earlier result that is stored in a reused buffer.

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

import math

from gradsleuth.facts.kernels import CallGroup, UndeclaredWrite
from gradsleuth.facts.tape import Operator, Phase, Tape, Value
from gradsleuth.rules.base import MAX_FINDINGS, Severity, on
from gradsleuth.rules.kernel import mismatches
from gradsleuth.rules.kernel.groups import GroupRule


class UndeclaredWrites(GroupRule):
    name = "kernel/undeclared-write"
    group = CallGroup.EXTENSION
    if_absent = "no custom operator or autograd.Function was called on the recorded steps"
    explains = mismatches.EXPLAINED_RULES
    needs_tapes = 1

    def start(self) -> None:
        self._writes: list[UndeclaredWrite] = []

    @on(UndeclaredWrite)
    def on_undeclared_write(self, write: UndeclaredWrite) -> None:
        self._writes = [*self._writes[-MAX_FINDINGS:], write]

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            earlier = write.context.operators
            if not earlier or earlier[0] is not tape.operators[0] or self.has_reported(write.context.site):
                continue
            reader = _later_reader(tape, write)
            # Only a custom operator, through its schema, promises not to change tensors that outlive the step.
            if reader is not None or (tape.storages[write.storage].lasting and "::" in write.operator):
                self._report(write, reader)

    def _report(self, write: UndeclaredWrite, reader: Operator | None) -> None:
        context, size = write.context, math.prod(write.operand.shape)
        related = [(mismatches.raw_read_line(context.built_at, write.operand), "the tensor's memory is accessed here")]
        related.append((context.built_at, f"{write.operator} is defined here"))
        if reader is not None and reader.phase is Phase.BACKWARD:
            site = context.creators.get(reader.sequence or 0, reader).site
            related.append((site, "the backward pass of this line reads the overwritten tensor"))
        elif reader is not None:
            related.append((reader.site, "this line reads the overwritten tensor"))
        if write.changed is None:
            detail, fix = "two of its results share the same memory", "return a new tensor from each call"
        else:
            detail = f"{write.changed:,} of the tensor's {size:,} elements changed, unknown to autograd"
            declare = "; or declare the write, with mutates_args or ctx.mark_dirty()"
            fix = "write to a copy" + declare * (context.phase is not Phase.BACKWARD)
        self.report(
            Severity.WARNING,
            f"{write.operator} overwrites {write.operand.name}, which is still in use",
            at=context.site,
            fix=fix,
            related=related,
            details=[detail],
            evidence={"operator": write.operator, "argument": write.operand.name, "changed": write.changed},
        )


def _later_reader(tape: Tape, write: UndeclaredWrite) -> Operator | None:
    """Return an operator that needed the old values. Users of the call's own result may rightly read that memory."""
    in_forward = write.context.phase is not Phase.BACKWARD
    backwards = (each for each in tape.custom_backwards if each.call.sequence == write.sequence)
    returned = (value for each in backwards for value in each.returned if value.storage == write.storage)
    is_gradient = any(not _is_view_by_function(tape, value, write) for value in returned)
    for entry in tape.operators[write.after :]:
        reads = [value for value in entry.inputs if value.storage == write.storage]
        if in_forward and entry.phase is Phase.BACKWARD:
            # A fused loss leaves its gradient in place of the logits, and its backward passes that tensor on.
            reads = [value for value in reads if not _is_view_by_function(tape, value, write)][is_gradient:]
        if not reads or entry.is_view or entry.name.endswith("_like") or entry.sequence is None:
            continue
        if entry.sequence < write.sequence if in_forward and entry.phase is Phase.BACKWARD else not write.returned:
            return entry
    return None


def _is_view_by_function(tape: Tape, value: Value, write: UndeclaredWrite) -> bool:
    """Return whether a tensor is a view that the writing Function has made itself, or a view of such a view."""
    while value.source is not None and (maker := tape.operators[value.source]).inputs:
        if maker.sequence == write.sequence and (maker.call is not None or maker.phase is Phase.BACKWARD):
            return True
        if not maker.is_view:
            break
        value = maker.inputs[0]
    return False
