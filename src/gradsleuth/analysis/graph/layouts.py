"""Find the line on which a tensor got its memory layout."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.analysis.code import source
from gradsleuth.facts.kernels import CallContext, KernelOperand, Layout, layout_of
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Operator, Phase, Value

_RESTRIDES = re.compile(r"\.m?T\b|\.t\(\)|transpose|permute|movedim|swapaxes|channels_last|expand|strided|\[.*:.*\]")


class LayoutOrigin(NamedTuple):
    site: Site | None
    in_backward: bool = False
    """Whether the tensor is the gradient of what that line computes."""
    inferred: bool = False
    """Whether the line was inferred from the source code, because no tape recorded it."""
    parameter: Parameter | None = None


def origin(operand: KernelOperand, context: CallContext, parameters: Sequence[Parameter]) -> LayoutOrigin:
    found, operators = LayoutOrigin(None), context.operators
    value = _latest_match(operand, operators)
    while value is not None:
        if value.parameter is not None:
            return of_parameter(value.parameter)
        maker = _maker(value, operators)
        if maker is None:
            break
        place, operators = _origin_at(maker, context), operators[: maker.index]
        found = found if place.site is None else place
        value = next((each for each in maker.inputs if _keeps_layout(each, value)), None)
    if found.site is None and parameters and not operand.name.startswith("grad"):
        return of_parameter(parameters[0])  # Optimizer state has the same layout as its parameter.
    if found.site is None and parameters and context.site is not None:
        return LayoutOrigin(_assignment(context.site.file, "grad", ""), inferred=True)
    return found


def of_parameter(parameter: Parameter) -> LayoutOrigin:
    if parameter.laid_out_at is not None or parameter.made_at is None:
        return LayoutOrigin(parameter.laid_out_at, parameter=parameter)
    site = _assignment(parameter.made_at.file, "data", parameter.name)
    return LayoutOrigin(site or parameter.made_at, inferred=True, parameter=parameter)


def _layout(value: Value) -> Layout:
    return layout_of(value.shape, value.strides, value.offset) if value.storage is not None else Layout.CONTIGUOUS


def _latest_match(operand: KernelOperand, operators: Sequence[Operator]) -> Value | None:
    """Return the latest tensor with the operand's shape and strides. A kernel's own temporary mimics such a tensor."""
    values = (value for operator in operators[::-1] for value in (*operator.inputs, *operator.outputs))
    alike = (each for each in values if (each.shape, each.strides) == (operand.shape, operand.strides))
    return next((each for each in alike if each.source is not None or each.parameter or _maker(each, operators)), None)


def _maker(value: Value, operators: Sequence[Operator]) -> Operator | None:
    """Return the operator that first returned this tensor. In-place operators, which return it again, are skipped."""

    def holds(values: list[Value]) -> bool:
        return any((v.storage, v.shape, v.strides) == (value.storage, value.shape, value.strides) for v in values)

    return next((operator for operator in operators if holds(operator.outputs) and not holds(operator.inputs)), None)


def _keeps_layout(given: Value, made: Value) -> bool:
    """Return whether an operator's result only inherits the layout of this input."""
    kinds = {Layout.TRANSPOSED, Layout.CHANNELS_LAST, Layout.AMBIGUOUS}
    return _layout(given) is _layout(made) or {_layout(given), _layout(made)} <= kinds


def _origin_at(maker: Operator, context: CallContext) -> LayoutOrigin:
    if maker.phase is not Phase.BACKWARD:
        return LayoutOrigin(maker.site if maker.phase is Phase.FORWARD else None)
    creator = context.creators.get(maker.sequence) if maker.sequence is not None else None
    return LayoutOrigin(None if creator is None else creator.site, in_backward=True)


def _assignment(file: str, attribute: str, name: str) -> Site | None:
    """Return the line that assigns to this attribute of a tensor and best fits the tensor's name."""
    scores: dict[Site, int] = {}
    for node in source.all_nodes(file):
        if isinstance(node, ast.Assign) and attribute in map(source.last_name, node.targets):
            words = set(re.findall(r"\w+", ast.unparse(node.targets[0])))
            changes_layout = bool(_RESTRIDES.search(ast.unparse(node.value)))
            scores[Site(file, node.lineno)] = 2 * changes_layout + len(words & set(name.split(".")))
    return max(scores, key=scores.__getitem__, default=None)
