"""One of PyTorch's own operators computes a wrong result, or leaves its destination unwritten.

The [kernel audit](../kernels.md) runs the program's real calls again on copies: contiguous, in float64 on the CPU,
and with an independent formula. It then changes one thing at a time to find the trigger and a workaround, and writes a
script that reproduces the fault. Copies between devices are checked in the same way. The finding is a warning, not an
error, if only a formula contradicts the kernel or only a wider dtype fixes a sum.

The examples install a faulty kernel that drops its writes to a transposed tensor, as Apple's MPS backend once did.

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

from gradsleuth.analysis.graph.layouts import LayoutOrigin
from gradsleuth.facts.kernels import Factor, KernelFault, Symptom
from gradsleuth.facts.tape import Phase
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, Rule, Severity, Site, on
from gradsleuth.rules.kernel import mismatches

MIN_AUDITED = 0.5  # Fraction of the kinds of call. Every program has a few that are too large or have no reference.


class WrongResult(Rule):
    name = "kernel/wrong-result"
    uses = (Component.KERNEL_AUDIT,)
    explains = (*mismatches.EXPLAINED_RULES, "kernel/ignores-layout")
    needs_audit = True

    def start(self) -> None:
        self._faults: BoundedDict[Site | None, dict[str, KernelFault]] = BoundedDict(dict)

    def why_not_checked(self) -> str | None:
        audit, reason = self.run.audit, super().why_not_checked()
        if reason is None and audit.checked < MIN_AUDITED * audit.seen:
            return f"only {audit.checked} of {audit.seen} kinds of call were audited; --audit all raises the limits"
        return reason

    def why_passed(self) -> str | None:
        return (
            f"{self.run.audit.checked} of {self.run.audit.seen} kinds of call were audited, and agree with a reference"
        )

    @on(KernelFault)
    def on_fault(self, latest: KernelFault) -> None:
        if latest.mismatch.symptom in (Symptom.SATURATED, Symptom.IMPRECISE, Symptom.SMEARED):
            return
        on_line = self._faults[latest.context.site]
        on_line[latest.mismatch.operator] = latest
        fault, *others = on_line.values()
        mismatch, context = fault.mismatch, fault.context
        parameters = [parameter for each in (fault, *others) for parameter in each.parameters]
        origin = mismatches.origin(mismatch, context, parameters)
        details = mismatches.details(mismatch)
        if others:
            details.append(f"{' and '.join('aten.' + each.mismatch.operator for each in others)} also failed here")
        self.report(
            Severity.ERROR if mismatch.proved and not mismatch.shrunk else Severity.WARNING,
            _message(fault) + (f", in the update of {wording.names(parameters)}" if parameters else ""),
            at=context.site,
            fix=_fix(fault, origin),
            related=[
                *mismatches.related_lines(mismatch, context, origin),
                *((parameter.cast_at, f"{parameter.name} gets its dtype here") for parameter in parameters[:1]),
            ],
            parameters=parameters,
            details=[*details, mismatches.reproducer(fault)],
            evidence=mismatches.evidence(mismatch) | {"reproducer": fault.reproducer or None},
        )


def _message(fault: KernelFault) -> str:
    mismatch = fault.mismatch
    if len(mismatch.devices) > 1:
        return f"a copy from {' to '.join(mismatch.devices)} corrupts the data{mismatches.trigger(mismatch)}"
    if mismatch.symptom is Symptom.SLOPE:
        return f"autograd's gradient of aten.{mismatch.operator} is not that operator's derivative"
    if mismatch.symptom is Symptom.UNWRITTEN:
        harm = "leaves its destination unwritten"
    else:
        harm = f"gives a wrong {'gradient' if fault.context.phase is Phase.BACKWARD else 'result'}"
    return f"aten.{mismatch.operator} on {mismatch.devices[0]} {harm}{mismatches.trigger(mismatch)}"


def _fix(fault: KernelFault, origin: LayoutOrigin) -> str:
    """Return the fix, which names the first two workarounds that worked on copies."""
    mismatch, context = fault.mismatch, fault.context
    as_shown, workarounds = ", as the reproducer does" if fault.reproducer else "", list[str]()
    for variant in sorted(mismatch.working_variants, key=lambda each: not (each.operands or "=False" in each.change)):
        if variant.factor is Factor.LAYOUT:
            workarounds.append(_make_contiguous(fault, origin))
        elif "=False" in variant.change:
            workarounds.append(f"pass {variant.change.removeprefix('with ')}")
        elif variant.factor is Factor.KERNEL:
            workarounds += [] if workarounds else ["compute the result from simpler operators" + as_shown]
        else:
            subject = "keep these parameters" if context.phase is Phase.OPTIMIZER else "compute this"
            workarounds.append(f"{subject} {variant.change}")
    report = "report the fault to PyTorch" + (" with the reproducer" if fault.reproducer else "")
    if not workarounds:
        return f"try another version of PyTorch, and {report}"
    return f"{', or '.join(workarounds[:2])}; and {report}"


def _make_contiguous(fault: KernelFault, origin: LayoutOrigin) -> str:
    operand = mismatches.trigger_operands(fault.mismatch)[0]
    call, context = mismatches.contiguous_call(operand), fault.context
    if context.phase is Phase.BACKWARD and (origin.in_backward or operand.name.startswith("grad")):
        line = wording.line(context.site)
        return f"make the gradient of the result on {line} contiguous: result.register_hook(lambda g: g{call})"
    if context.phase is Phase.OPTIMIZER and operand.name.startswith("grad"):
        return "give each gradient its parameter's strides before the step: p.grad = torch.empty_like(p).copy_(g)"
    if origin.site is None:
        return f"add {call} to the {operand.layout.value} tensor that is used on {wording.line(context.site)}"
    return f"add {call} on {wording.line(origin.site)}"
