"""Find the line on which a tensor got its layout."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from gradsleuth.analysis.code import source
from gradsleuth.facts.kernels import CallContext, KernelOperand, Layout, layout_of
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Operator, Phase, Value

_RELAYS = re.compile(r"\.m?T\b|\.t\(\)|transpose|permute|movedim|swapaxes|channels_last|expand|strided|\[.*:.*\]")


class LayoutOrigin(NamedTuple):
    site: Site | None
    in_backward: bool = False
    """It is the gradient of what that line computes."""
    inferred: bool = False
    """From the program's text, since it happened before any tape."""
    parameter: Parameter | None = None


def origin(operand: KernelOperand, where: CallContext, parameters: Sequence[Parameter]) -> LayoutOrigin:
    found, operators = LayoutOrigin(None), where.operators
    value = _sighted(operand, operators)
    while value is not None:
        if value.parameter is not None:
            return of_parameter(value.parameter)
        maker = _maker(value, operators)
        if maker is None:
            break
        place, operators = _place(maker, where), operators[: maker.index]
        found = found if place.site is None else place
        value = next((each for each in maker.inputs if _is_alike(each, value)), None)
    if found.site is None and parameters and not operand.name.startswith("grad"):
        return of_parameter(parameters[0])  # An optimizer's state is laid out as its parameter is.
    if found.site is None and parameters and where.site is not None:
        return LayoutOrigin(_assignment(where.site.file, "grad", ""), inferred=True)
    return found


def of_parameter(parameter: Parameter) -> LayoutOrigin:
    if parameter.laid_out_at is not None or parameter.made_at is None:
        return LayoutOrigin(parameter.laid_out_at, parameter=parameter)
    site = _assignment(parameter.made_at.file, "data", parameter.name)
    return LayoutOrigin(site or parameter.made_at, inferred=True, parameter=parameter)


def _layout(value: Value) -> Layout:
    return layout_of(value.shape, value.strides, value.offset) if value.storage is not None else Layout.CONTIGUOUS


def _sighted(operand: KernelOperand, operators: Sequence[Operator]) -> Value | None:
    """The latest tensor that looks like it. One that a kernel makes for itself takes after another."""
    values = (value for entry in operators[::-1] for value in (*entry.inputs, *entry.outputs))
    alike = (each for each in values if (each.shape, each.strides) == (operand.shape, operand.strides))
    return next((each for each in alike if each.source is not None or each.parameter or _maker(each, operators)), None)


def _maker(value: Value, operators: Sequence[Operator]) -> Operator | None:
    """The first to return it, since an operator that works in place returns it too."""

    def holds(values: list[Value]) -> bool:
        return any((v.storage, v.shape, v.strides) == (value.storage, value.shape, value.strides) for v in values)

    return next((entry for entry in operators if holds(entry.outputs) and not holds(entry.inputs)), None)


def _is_alike(given: Value, made: Value) -> bool:
    """Whether an operator only hands on a layout that it was given."""
    kinds = {Layout.TRANSPOSED, Layout.CHANNELS_LAST, Layout.AMBIGUOUS}
    return _layout(given) is _layout(made) or {_layout(given), _layout(made)} <= kinds


def _place(maker: Operator, where: CallContext) -> LayoutOrigin:
    if maker.phase is not Phase.BACKWARD:
        return LayoutOrigin(maker.site if maker.phase is Phase.FORWARD else None)
    creator = where.creators.get(maker.sequence) if maker.sequence is not None else None
    return LayoutOrigin(None if creator is None else creator.site, in_backward=True)


def _assignment(file: str, attribute: str, name: str) -> Site | None:
    """The line that assigns to this attribute of a tensor, and best fits the tensor's name."""
    scores: dict[Site, int] = {}
    for node in source.everything(file):
        if isinstance(node, ast.Assign) and attribute in map(source.last_name, node.targets):
            words = set(re.findall(r"\w+", ast.unparse(node.targets[0])))
            relays = bool(_RELAYS.search(ast.unparse(node.value)))
            scores[Site(file, node.lineno)] = 2 * relays + len(words & set(name.split(".")))
    return max(scores, key=scores.__getitem__, default=None)
