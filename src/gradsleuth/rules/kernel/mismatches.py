"""The wording and evidence that the kernel rules share when they describe a wrong result."""

import ast
import re
from collections.abc import Sequence

from gradsleuth.analysis.code import source
from gradsleuth.analysis.graph import layouts
from gradsleuth.analysis.graph.layouts import LayoutOrigin
from gradsleuth.facts.kernels import CallContext, Factor, KernelFault, KernelMismatch, KernelOperand, Layout
from gradsleuth.facts.tape import Phase
from gradsleuth.rules import wording
from gradsleuth.rules.base import Evidence, Parameter, Related, Site

EXPLAINED_RULES = (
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
"""A wrong result can cause the findings of these rules."""

_RAW_READS = ("numpy", "data_ptr", "as_strided", "untyped_storage", "storage")


def trigger_operands(mismatch: KernelMismatch) -> tuple[KernelOperand, ...]:
    """Return the arguments whose layout triggers the mismatch."""
    return next((variant.operands for variant in mismatch.working_variants if variant.factor is Factor.LAYOUT), ())


def origin(mismatch: KernelMismatch, context: CallContext, parameters: Sequence[Parameter] = ()) -> LayoutOrigin:
    operands = trigger_operands(mismatch)
    return layouts.origin(operands[0], context, parameters) if operands else LayoutOrigin(None)


def trigger(mismatch: KernelMismatch) -> str:
    """Return the condition that triggers the mismatch as the end of a sentence, such as " when self is transposed"."""
    if not mismatch.working_variants or mismatch.working_variants[0].factor in (Factor.DEVICE, Factor.KERNEL):
        return ""
    first = mismatch.working_variants[0]
    if first.factor is Factor.LAYOUT:
        names = " and ".join(f"`{operand.name}`" for operand in first.operands)
        return f" when {names} {'are' if first.operands[1:] else 'is'} {first.operands[0].layout.value}"
    return f" in {mismatch.dtype}" if first.factor is Factor.DTYPE else f" {first.change.replace('False', 'True')}"


def details(mismatch: KernelMismatch) -> list[str]:
    outcomes = [
        f"{word} {' or '.join(changes)}"
        for word, works in (("right", True), ("still wrong", False))
        if (changes := [variant.change for variant in mismatch.variants if variant.works is works])
    ]
    return [mismatch.description] + ([f"on copies, the result is {', and '.join(outcomes)}"] if outcomes else [])


def reproducer(fault: KernelFault) -> str:
    if not fault.reproducer:
        return fault.no_reproducer_reason
    values = f"it holds your data for {', '.join(fault.own_values)}" if fault.own_values else "its values are generated"
    return f"{fault.reproducer} reproduces the fault with torch alone; {values}"


def evidence(mismatch: KernelMismatch) -> Evidence:
    operands = trigger_operands(mismatch)
    return {
        "operator": mismatch.operator,
        "device": " to ".join(mismatch.devices),
        "dtype": mismatch.dtype,
        "trigger": mismatch.working_variants[0].factor.value if mismatch.working_variants else None,
        "strides": str(operands[0].strides) if operands else None,
        "wrong": mismatch.wrong,
        "elements": mismatch.elements,
        "got": mismatch.got,
        "expected": mismatch.expected,
    }


def related_lines(mismatch: KernelMismatch, context: CallContext, layout: LayoutOrigin) -> Related:
    """Return the line on which the tensor got its layout, and the line that builds the optimizer or the layer."""
    related: list[tuple[Site | None, str]] = []
    for operand in trigger_operands(mismatch)[:1]:
        subject = layout.parameter.name if layout.parameter else "the gradient" if layout.in_backward else operand.name
        how = f"{'probably ' * layout.inferred}becomes {operand.layout.value} here, with strides {operand.strides}"
        related.append((layout.site, f"{subject} {how}"))
    if context.phase is Phase.OPTIMIZER:
        related.append((context.built_at, "the optimizer is built here"))
    elif context.layer is not None and context.layer.builtin:
        related.append((wording.built_at(context.layer), "the layer is built here"))
    return related


def contiguous_call(operand: KernelOperand) -> str:
    """Return the call that fixes the layout. `contiguous()` does nothing if PyTorch considers the tensor contiguous."""
    passes_as_contiguous = operand.layout in (Layout.OFFSET, Layout.AMBIGUOUS)
    return ".clone(memory_format=torch.contiguous_format)" if passes_as_contiguous else ".contiguous()"


def raw_read_line(definition: Site | None, operand: KernelOperand) -> Site | None:
    """Return the function's first line that accesses raw memory, preferring a line that names this operand."""
    attributes = source.nodes_in(source.enclosing(definition, ast.FunctionDef), ast.Attribute)
    uses = [node for node in attributes if node.attr in _RAW_READS]
    own = [node for node in uses if re.search(rf"\b{re.escape(operand.name)}\b", ast.unparse(node.value))]
    return Site(definition.file, min(node.lineno for node in own or uses)) if definition and uses else None
