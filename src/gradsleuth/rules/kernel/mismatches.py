"""What the rules of the kernel family say alike about a wrong result."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

from gradsleuth.analysis.code import source
from gradsleuth.analysis.graph import layouts
from gradsleuth.analysis.graph.layouts import LayoutOrigin
from gradsleuth.facts.findings import Evidence
from gradsleuth.facts.kernels import CallContext, Factor, KernelFault, KernelMismatch, KernelOperand, Layout
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Phase
from gradsleuth.rules import wording

SYMPTOMS = (
    "update/not-applied",
    "update/impossible-state",
    "update/lost-to-rounding",
    "gradient/always-zero",
    "gradient/vanishing",
    "gradient/exploding",
    "gradient/custom-backward",
    "numerics/born-in-forward",
    "numerics/born-in-backward",
    "numerics/born-in-optimizer",
    "numerics/divergence",
    "model/dead-layer",
    "model/samples-mix",
    "model/future-leak",
)
"""The rules whose findings a wrong result can cause."""

_RAW_READS = ("numpy", "data_ptr", "as_strided", "untyped_storage", "storage")


def culprits(found: KernelMismatch) -> tuple[KernelOperand, ...]:
    """The arguments whose layout triggers it."""
    return next((trial.operands for trial in found.remedies if trial.factor is Factor.LAYOUT), ())


def origin(found: KernelMismatch, where: CallContext, parameters: Sequence[Parameter] = ()) -> LayoutOrigin:
    operands = culprits(found)
    return layouts.origin(operands[0], where, parameters) if operands else LayoutOrigin(None)


def trigger(found: KernelMismatch) -> str:
    """The end of a sentence, such as " when self is transposed"."""
    if not found.remedies or found.remedies[0].factor in (Factor.DEVICE, Factor.KERNEL):
        return ""
    first = found.remedies[0]
    if first.factor is Factor.LAYOUT:
        names = " and ".join(f"`{operand.name}`" for operand in first.operands)
        return f" when {names} {'are' if first.operands[1:] else 'is'} {first.operands[0].layout.value}"
    return f" in {found.dtype}" if first.factor is Factor.DTYPE else f" {first.change.replace('False', 'True')}"


def details(found: KernelMismatch) -> list[str]:
    outcomes = [
        f"{word} {' or '.join(changes)}"
        for word, works in (("right", True), ("still wrong", False))
        if (changes := [trial.change for trial in found.trials if trial.works is works])
    ]
    return [found.account] + ([f"tried again on copies, it is {', and '.join(outcomes)}"] if outcomes else [])


def reproducer(fault: KernelFault) -> str:
    if not fault.reproducer:
        return fault.trouble
    values = f"it holds your data for {', '.join(fault.own_values)}" if fault.own_values else "its values are generated"
    return f"{fault.reproducer} shows it with torch alone; {values}"


def evidence(found: KernelMismatch) -> Evidence:
    operands = culprits(found)
    return {
        "operator": found.operator,
        "device": " to ".join(found.devices),
        "dtype": found.dtype,
        "trigger": found.remedies[0].factor.value if found.remedies else None,
        "strides": str(operands[0].strides) if operands else None,
        "wrong": found.wrong,
        "elements": found.elements,
        "got": found.got,
        "expected": found.expected,
    }


def places(found: KernelMismatch, where: CallContext, arose: LayoutOrigin) -> list[tuple[Site | None, str]]:
    """Where the layout arose, and where the optimizer or the layer is built."""
    related: list[tuple[Site | None, str]] = []
    for operand in culprits(found)[:1]:
        subject = arose.parameter.name if arose.parameter else "its gradient" if arose.in_backward else operand.name
        how = f"{'probably ' * arose.inferred}becomes {operand.layout.value} here, with strides {operand.strides}"
        related.append((arose.site, f"{subject} {how}"))
    if where.phase is Phase.OPTIMIZER:
        related.append((where.built_at, "the optimizer is built here"))
    elif where.layer is not None and where.layer.builtin:
        related.append((wording.built_at(where.layer), "the layer is built here"))
    return related


def make_contiguous(operand: KernelOperand) -> str:
    """`contiguous()` does nothing to a tensor that already counts as such."""
    counts = operand.layout in (Layout.OFFSET, Layout.AMBIGUOUS)
    return ".clone(memory_format=torch.contiguous_format)" if counts else ".contiguous()"


def reader(definition: Site | None, operand: KernelOperand) -> Site | None:
    """The first line of a function that reaches for a tensor's memory, and this tensor's if there is one."""
    function = source.around(definition, ast.FunctionDef)
    if definition is None or function is None:
        return None
    uses = [node for node in ast.walk(function) if isinstance(node, ast.Attribute) and node.attr in _RAW_READS]
    own = [node for node in uses if re.search(rf"\b{re.escape(operand.name)}\b", ast.unparse(node.value))]
    return min((Site(definition.file, node.lineno) for node in own or uses), default=None)
