"""Trace a NaN or an infinity on a tape back to the operator that made it from finite numbers."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.batches import Loader
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Extent, Node, Operator, Phase, Value

SELECTIONS = ("Where", "Nansum", "NanToNum", "MaskedSelect", "MaskedFill", "Index")
MAX_NODES_AHEAD = 4  # Between a branch and the selection that drops it.

_FILLS = frozenset({"masked_fill", "full", "full_like", "new_full", "fill", "scalar_tensor", "where", "index_put"})
_PICKS = frozenset({"index", "index_select", "embedding"})


class OriginKind(enum.Enum):
    DATA = enum.auto()
    WEIGHTS = enum.auto()
    """They were never finite."""
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    DIVERGENCE = enum.auto()


@dataclass(frozen=True)
class OperandSummary:
    shape: tuple[int, ...]
    dtype: str
    extent: Extent | None
    flaws: str = ""


@dataclass
class NonFiniteOrigin:
    kind: OriginKind
    step: int
    operator: str = ""
    """Empty if it is not known. For data, the one that first reads it."""
    site: Site | None = None
    module: str = ""
    operands: list[OperandSummary] = field(default_factory=list)
    result: Extent | None = None
    related: list[tuple[Site | None, str]] = field(default_factory=list)
    masked: bool = False
    """Forward: its input held a deliberate -inf. Backward: a selection drops its result."""
    inferred: bool = False
    """The operator itself was not seen to fail. It is the one that can, on the way to what was seen."""
    unseen: bool = False
    """Only the loss of that step is known, which was fetched from an accelerator later."""
    parameter: Parameter | None = None
    loader: Loader | None = None
    taped: frozenset[Site | None] = frozenset()
    """For data, the lines that were seen to be innocent."""


def is_bad(extent: Extent | None) -> bool:
    return extent is not None and not extent.finite


def at(kind: OriginKind, step: int, operator: Operator) -> NonFiniteOrigin:
    operands = [OperandSummary(v.shape, v.dtype, v.extent, v.flaws) for v in operator.inputs[:2] if v.dtype != "bool"]
    result = next((v.extent for v in operator.outputs if is_bad(v.extent)), None)
    name = operator.function.name if operator.function and "loss" in operator.name else operator.name
    return NonFiniteOrigin(kind, step, name, operator.site, operator.module, operands, result)


def from_data(flow: Flow, step: int, reader: Operator, operand: OperandSummary) -> NonFiniteOrigin:
    call = next((c for c in flow.tape.model_calls if c.batch and reader.index < c.operators.stop), None)
    birth = NonFiniteOrigin(OriginKind.DATA, step, reader.name, reader.site, reader.module, [operand])
    birth.taped = frozenset(operator.site for operator in flow.path)
    if call is not None and reader.index in call.operators:
        birth.site, birth.related = call.site, [(reader.site, "it is first computed with here")]
    elif call is not None:
        birth.related = [(call.site, "it enters the model here")]
    calls = paths.training_calls(flow)
    birth.loader = calls[0].batch.loader if calls and calls[0].batch else None
    return birth


def forward(flow: Flow, value: Value, reader: Operator | None = None) -> NonFiniteOrigin | None:
    step, noticed, seen = flow.tape.step, None, value
    while True:
        operator = _writer(flow, value)
        if operator is None or operator.name == "lift_fresh":
            if value.parameter is not None and value.parameter.declared:
                return NonFiniteOrigin(
                    OriginKind.WEIGHTS, step, site=value.parameter.made_at, parameter=value.parameter
                )
            if noticed is not None and "softmax" in noticed.name and seen.extent and seen.extent.high < math.inf:
                return _masked(step, noticed, None)
            flawed = value if value.flaws else seen
            operand = OperandSummary(flawed.shape, flawed.dtype, seen.extent, flawed.flaws)
            return None if reader is None else from_data(flow, step, reader, operand)
        if operator.is_view or operator.name in _PICKS:
            value, reader = operator.inputs[0], reader if operator.is_view else operator
            continue
        bad = [each for each in operator.inputs if is_bad(each.extent)]
        if not bad:
            break
        nans = [each for each in bad if each.extent and each.extent.has_nan]
        if not nans and operator.outputs and operator.outputs[0].extent and operator.outputs[0].extent.has_nan:
            noticed = operator
        value = seen = (nans or bad)[0]
        reader = operator
    if noticed is not None and operator.name.rstrip("_") in _FILLS:
        return _masked(step, noticed, operator.site)
    birth = at(OriginKind.FORWARD, step, operator)
    birth.related = [(noticed.site, "the infinity becomes a NaN here")] if noticed else []
    birth.related += makers(flow, operator)
    return birth


def makers(flow: Flow, operator: Operator) -> list[tuple[Site | None, str]]:
    found = (flow.maker(paths.base(flow, value)) for value in reversed(operator.inputs[:2]))
    return [(maker.site, "its input is computed here") for maker in found if maker is not None]


def _masked(step: int, operator: Operator, mask_at: Site | None) -> NonFiniteOrigin:
    birth = at(OriginKind.FORWARD, step, operator)
    birth.masked, birth.related = True, [(mask_at, "the -inf is put in here")]
    return birth


def _writer(flow: Flow, value: Value) -> Operator | None:
    """Past any that wrote sound numbers to another part of its storage."""
    operator = flow.maker(value)
    if operator is None or operator.is_view or not operator.outputs:
        return operator
    extent = operator.outputs[0].extent
    if extent is None or not extent.finite or operator.outputs[0].storage != value.storage:
        return operator
    earlier = (o for o in reversed(flow.operators[: operator.index]) if o.outputs and o.index in flow.parents)
    return next((o for o in earlier if o.outputs[0].storage == value.storage and is_bad(o.outputs[0].extent)), None)


def backward(flow: Flow, victims: list[Parameter]) -> NonFiniteOrigin | None:
    """From the parameters towards the loss, along the edges that carried a bad gradient."""
    nodes = flow.tape.nodes
    senders: dict[int, int] = {}
    for index, node in enumerate(nodes):
        for edge, norm in zip(node.edges, node.outgoing, strict=False):
            if edge is not None and not math.isfinite(norm):
                senders.setdefault(edge, index)
    current = next((i for i, node in enumerate(nodes) if node.parameter in victims and i in senders), None)
    if current is None:
        return None
    while current in senders:
        current = senders[current]
    node, step = nodes[current], flow.tape.step
    creator = creator_of(flow, node) if node.call is None else None
    birth = (
        at(OriginKind.BACKWARD, step, creator)
        if creator
        else NonFiniteOrigin(OriginKind.BACKWARD, step, graph.kind(node), node.site)
    )
    if node.call is not None and node.call.backward_at is not None:
        birth.site, birth.related = node.call.returns_at, [(node.site, "it is applied here")]
    note_selection(birth, nodes, current)
    flawed = next((v for v in creator.inputs if is_bad(v.extent)), None) if creator else None
    origin = forward(flow, flawed, creator) if flawed is not None else None
    if origin is not None and origin.masked and "softmax" in origin.operator:
        return origin  # The loss ignores that row, and the gradient does not.
    if origin is not None:
        birth.related.insert(0, (origin.site, "its input stops being finite here"))
    birth.related += makers(flow, creator) if creator else []
    return birth


def creator_of(flow: Flow, node: Node) -> Operator | None:
    forward_operators = (o for o in flow.operators if o.phase is Phase.FORWARD)
    return next((o for o in forward_operators if o.sequence == node.sequence), None)


def note_selection(birth: NonFiniteOrigin, nodes: list[Node], index: int) -> None:
    ahead = {index}
    for _ in range(MAX_NODES_AHEAD):
        ahead = {i for i, node in enumerate(nodes) if not ahead.isdisjoint(node.edges)}
        selection = next((nodes[i] for i in ahead if nodes[i].name.startswith(SELECTIONS)), None)
        if selection is not None:
            birth.masked = True
            birth.related.append((selection.site, "this selection comes too late"))
            return


def update(flow: Flow, step: int) -> NonFiniteOrigin | None:
    """A tape begins with the update that followed the pass before it."""
    end = min((call.operators.start for call in flow.tape.model_calls), default=0)
    for operator in flow.operators[:end]:
        if not operator.grad_enabled and any(is_bad(value.extent) for value in operator.outputs):
            if any(is_bad(value.extent) for value in operator.inputs):
                return None
            birth = at(OriginKind.OPTIMIZER, step, operator)
            birth.operands = [OperandSummary(v.shape, v.dtype, v.extent) for v in operator.inputs[-1:]]
            return birth
    return None
