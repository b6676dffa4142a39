"""One of PyTorch's own operators computes a wrong result, or leaves its destination unwritten.

The [kernel audit](../kernels.md) runs the program's real calls again on copies: contiguous, in float64 on the CPU,
and by an independent formula. It then changes one thing at a time to find the trigger and a workaround, and writes a
reproducer. Copies between devices are checked in the same way. It is a warning where only a formula contradicts
the kernel, or where only a wider dtype cures a sum.

The examples plant a kernel that drops its writes to a transposed tensor, as Apple's MPS backend once did.

Bad:

    with torch.library._scoped_library("aten", "IMPL") as backend:
        backend.impl("addcdiv_", lambda x, a, b, value=1: (x.contiguous().add_(value * a / b), x)[1], "CPU")
        model[0].weight = nn.Parameter(torch.randn(8, 16).T)
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in batches:
            train_on(x, y)

Good:

    with torch.library._scoped_library("aten", "IMPL") as backend:
        backend.impl("addcdiv_", lambda x, a, b, value=1: (x.contiguous().add_(value * a / b), x)[1], "CPU")
        model[0].weight = nn.Parameter(torch.randn(8, 16).T.contiguous())
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in batches:
            train_on(x, y)
"""

from __future__ import annotations

from gradsleuth.analysis.graph.layouts import LayoutOrigin
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.kernels import Factor, KernelFault, Symptom
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.kernel import mismatches


class WrongResult(Rule):
    name = "kernel/wrong-result"
    uses = (Component.KERNEL_AUDIT,)
    explains = (*mismatches.SYMPTOMS, "kernel/ignores-layout")
    needs_audit = True

    def start(self) -> None:
        self._faults: BoundedDict[Site | None, dict[str, KernelFault]] = BoundedDict(dict)

    @on(KernelFault)
    def faulted(self, latest: KernelFault) -> None:
        if latest.mismatch.symptom in (Symptom.SATURATED, Symptom.SMEARED):
            return
        where = latest.context
        self._faults[where.site][latest.mismatch.operator] = latest
        fault, *others = self._faults[where.site].values()
        found, where = fault.mismatch, fault.context
        parameters = [parameter for each in (fault, *others) for parameter in each.parameters]
        source = mismatches.origin(found, where, parameters)
        details = mismatches.details(found)
        if others:
            details.append(f"{' and '.join('aten.' + each.mismatch.operator for each in others)} fails here too")
        self.report(
            Severity.ERROR if found.proved and not found.shrunk else Severity.WARNING,
            _message(fault) + (f", in the update of {wording.names(parameters)}" if parameters else ""),
            at=where.site,
            fix=_fix(fault, source),
            related=[
                *mismatches.places(found, where, source),
                *((parameter.cast_at, "it gets its dtype here") for parameter in parameters[:1]),
            ],
            parameters=parameters,
            details=[*details, mismatches.reproducer(fault)],
            evidence=mismatches.evidence(found) | {"reproducer": fault.reproducer or None},
        )


def _message(fault: KernelFault) -> str:
    found = fault.mismatch
    if len(found.devices) > 1:
        return f"a copy from {' to '.join(found.devices)} corrupts the data{mismatches.trigger(found)}"
    if found.symptom is Symptom.SLOPE:
        return f"autograd's gradient of aten.{found.operator} is not that operator's derivative"
    if found.symptom is Symptom.UNWRITTEN:
        harm = "leaves its destination unwritten"
    else:
        harm = f"gives a wrong {'gradient' if fault.context.phase is Phase.BACKWARD else 'result'}"
    return f"aten.{found.operator} on {found.devices[0]} {harm}{mismatches.trigger(found)}"


def _fix(fault: KernelFault, source: LayoutOrigin) -> str:
    """The first two workarounds that were seen to work."""
    found, where = fault.mismatch, fault.context
    ways = []
    for trial in sorted(found.remedies, key=lambda trial: not (trial.operands or "=False" in trial.change)):
        if trial.factor is Factor.LAYOUT:
            ways.append(_make_contiguous(fault, source))
        elif "=False" in trial.change:
            ways.append(f"pass {trial.change.removeprefix('with ')}")
        elif trial.factor is Factor.KERNEL:
            ways += [] if ways else ["compute it from simpler operators, as the reproducer does"]
        else:
            subject = "keep these parameters" if where.phase is Phase.OPTIMIZER else "compute this"
            ways.append(f"{subject} {trial.change}")
    report = "report it to PyTorch with the reproducer"
    return f"{', or '.join(ways[:2])}; and {report}" if ways else f"try another version of PyTorch, and {report}"


def _make_contiguous(fault: KernelFault, source: LayoutOrigin) -> str:
    operand = mismatches.culprits(fault.mismatch)[0]
    call, where = mismatches.make_contiguous(operand), fault.context
    if where.phase is Phase.BACKWARD and (source.in_backward or operand.name.startswith("grad")):
        line = wording.line(where.site)
        return f"make the gradient of the result on {line} contiguous: result.register_hook(lambda g: g{call})"
    if where.phase is Phase.OPTIMIZER and operand.name.startswith("grad"):
        return "give each gradient its parameter's strides before the step: p.grad = torch.empty_like(p).copy_(g)"
    if source.site is None:
        return f"add {call} to the {operand.layout.value} tensor that {wording.line(where.site)} takes"
    return f"add {call} on {wording.line(source.site)}"
