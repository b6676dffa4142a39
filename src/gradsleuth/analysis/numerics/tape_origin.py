"""Trace a NaN or an infinity on a tape back to the operator that made it from finite numbers."""

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import nodes as graph
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.data.batches import Loader
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Extent, Node, Operator, Phase, Value

SELECTIONS = ("Where", "Nansum", "NanToNum", "MaskedSelect", "MaskedFill", "Index")
MAX_NODES_AHEAD = 4  # A selection that drops a branch is looked for up to this many nodes after the branch.

_FILLS = frozenset({"masked_fill", "full", "full_like", "new_full", "fill", "scalar_tensor", "where", "index_put"})
_PICKS = frozenset({"index", "index_select", "embedding"})


class OriginKind(enum.Enum):
    DATA = enum.auto()
    WEIGHTS = enum.auto()
    """The weights were never finite."""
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
    """The place where a NaN or an infinity first appeared."""

    kind: OriginKind
    step: int
    operator: str = ""
    """The operator's name, or "" if it is not known. For data, this is the operator that first reads the data."""
    site: Site | None = None
    module: str = ""
    operands: list[OperandSummary] = field(default_factory=list)
    result: Extent | None = None
    related: list[tuple[Site | None, str]] = field(default_factory=list)
    masked: bool = False
    """In the forward pass, the input held a deliberate -inf. In the backward pass, a selection drops the result."""
    inferred: bool = False
    """The operator was not seen to fail. It is the operator behind the non-finite value that is able to fail."""
    loss_only: bool = False
    """Only the loss of that step is known, because it was fetched from an accelerator later."""
    parameter: Parameter | None = None
    loader: Loader | None = None
    taped_sites: frozenset[Site | None] = frozenset()
    """For data, the lines that the tape showed not to be the cause."""


def is_non_finite(extent: Extent | None) -> bool:
    return extent is not None and not extent.finite


def has_nan(extent: Extent | None) -> bool:
    return extent is not None and extent.has_nan


def from_operator(kind: OriginKind, step: int, operator: Operator) -> NonFiniteOrigin:
    operands = [OperandSummary(v.shape, v.dtype, v.extent, v.flaws) for v in operator.inputs[:2] if v.dtype != "bool"]
    result = next((v.extent for v in operator.outputs if is_non_finite(v.extent)), None)
    name = operator.function.name if operator.function and "loss" in operator.name else operator.name
    return NonFiniteOrigin(kind, step, name, operator.site, operator.module, operands, result)


def from_weight(step: int, parameter: Parameter) -> NonFiniteOrigin:
    return NonFiniteOrigin(OriginKind.WEIGHTS, step, site=parameter.made_at, parameter=parameter)


def from_data(flow: Flow, step: int, reader: Operator, operand: OperandSummary) -> NonFiniteOrigin:
    """Return the origin for data that was already non-finite when `reader` first computed with it."""
    call = next((c for c in flow.tape.model_calls if c.batch and reader.index < c.operators.stop), None)
    origin = NonFiniteOrigin(OriginKind.DATA, step, reader.name, reader.site, reader.module, [operand])
    origin.taped_sites = frozenset(operator.site for operator in flow.path)
    if call is not None and reader.index in call.operators:
        origin.site, origin.related = call.site, [(reader.site, "the data is first used here")]
    elif call is not None:
        origin.related = [(call.site, "the data enters the model here")]
    calls = paths.training_calls(flow)
    origin.loader = calls[0].batch.loader if calls and calls[0].batch else None
    return origin


def forward(flow: Flow, value: Value, reader: Operator | None = None) -> NonFiniteOrigin | None:
    """Follow a non-finite value back through the forward pass, and return its origin."""
    step, became_nan, seen = flow.tape.step, None, value
    while True:
        operator = _writer(flow, value)
        if operator is None or operator.name == "lift_fresh":
            if value.parameter is not None and value.parameter.declared:
                return from_weight(step, value.parameter)
            if became_nan is not None and "softmax" in became_nan.name and seen.extent and seen.extent.high < math.inf:
                return _masked(step, became_nan, None)
            flawed = value if value.flaws else seen
            operand = OperandSummary(flawed.shape, flawed.dtype, seen.extent, flawed.flaws)
            return None if reader is None else from_data(flow, step, reader, operand)
        if operator.is_view or operator.name in _PICKS:
            value, reader = operator.inputs[0], reader if operator.is_view else operator
            continue
        bad = [each for each in operator.inputs if is_non_finite(each.extent)]
        if not bad:
            break
        if operator.gathers and bad[0] is not operator.inputs[0]:  # The replica in which it arose is not on the tape.
            return None
        nans = [each for each in bad if has_nan(each.extent)]
        if not nans and operator.outputs and has_nan(operator.outputs[0].extent):
            became_nan = operator
        value = seen = (nans or bad)[0]
        reader = operator
    if became_nan is not None and operator.name.rstrip("_") in _FILLS:
        return _masked(step, became_nan, operator.site)
    origin = from_operator(OriginKind.FORWARD, step, operator)
    origin.related = [(became_nan.site, "the infinity becomes a NaN here")] if became_nan else []
    origin.related += input_sites(flow, operator)
    return origin


def input_sites(flow: Flow, operator: Operator) -> list[tuple[Site | None, str]]:
    found = (flow.maker(paths.base(flow, value)) for value in reversed(operator.inputs[:2]))
    return [(maker.site, "the operator's input is computed here") for maker in found if maker is not None]


def _masked(step: int, operator: Operator, mask_at: Site | None) -> NonFiniteOrigin:
    origin = from_operator(OriginKind.FORWARD, step, operator)
    origin.masked, origin.related = True, [(mask_at, "the -inf is put in here")]
    return origin


def _writer(flow: Flow, value: Value) -> Operator | None:
    """Return the operator that made the value, skipping any that wrote finite numbers elsewhere in its storage."""
    operator = flow.maker(value)
    if operator is None or operator.is_view or not operator.outputs:
        return operator
    extent = operator.outputs[0].extent
    if extent is None or not extent.finite or operator.outputs[0].storage != value.storage:
        return operator
    earlier = (o for o in reversed(flow.operators[: operator.index]) if o.outputs and o.index in flow.parents)
    writers = (o for o in earlier if o.outputs[0].storage == value.storage)
    return next((o for o in writers if is_non_finite(o.outputs[0].extent)), None)


def backward(flow: Flow, parameters: list[Parameter]) -> NonFiniteOrigin | None:
    """Follow a non-finite gradient from the parameters towards the loss, and return its origin."""
    nodes = flow.tape.nodes
    senders: dict[int, int] = {}
    for index, node in enumerate(nodes):
        for edge, norm in zip(node.edges, node.outgoing, strict=False):
            if edge is not None and not math.isfinite(norm):
                senders.setdefault(edge, index)
    current = next((i for i, node in enumerate(nodes) if node.parameter in parameters and i in senders), None)
    if current is None:
        return None
    while current in senders:
        current = senders[current]
    node, step = nodes[current], flow.tape.step
    creator = creator_of(flow, node) if node.call is None else None
    if creator:
        origin = from_operator(OriginKind.BACKWARD, step, creator)
    else:
        origin = NonFiniteOrigin(OriginKind.BACKWARD, step, graph.kind(node), node.site)
    if node.call is not None and node.call.backward_at is not None:
        origin.site, origin.related = node.call.returns_at, [(node.site, "the custom Function is applied here")]
    if not creator or origin.result is not None:  # On a tape, only a result that is not finite is kept.
        note_selection(origin, nodes, current)
    flawed = next((v for v in creator.inputs if is_non_finite(v.extent)), None) if creator else None
    earlier = forward(flow, flawed, creator) if flawed is not None else None
    if earlier is not None and earlier.masked and "softmax" in earlier.operator:
        return earlier  # The loss ignores the fully masked row, but the gradient does not.
    if earlier is not None:
        origin.related.insert(0, (earlier.site, "the operator's input stops being finite here"))
    origin.related += input_sites(flow, creator) if creator else []
    return origin


def creator_of(flow: Flow, node: Node) -> Operator | None:
    return next((o for o in flow.operators if o.phase is Phase.FORWARD and o.sequence == node.sequence), None)


def note_selection(origin: NonFiniteOrigin, nodes: list[Node], index: int) -> None:
    """Mark the origin as masked if a selection such as `where()` soon drops the result of the node at `index`."""
    if origin.result is not None and origin.result.finite:
        return  # Nothing had to be dropped, as for the root of zero.
    ahead = {index}
    for _ in range(MAX_NODES_AHEAD):
        ahead = {i for i, node in enumerate(nodes) if not ahead.isdisjoint(node.edges)}
        selection = next((nodes[i] for i in ahead if nodes[i].name.startswith(SELECTIONS)), None)
        if selection is not None:
            origin.masked = True
            origin.related.append((selection.site, "this selection comes too late"))
            return


def update(flow: Flow, step: int) -> NonFiniteOrigin | None:
    """Return the origin in the update of `step`, which is at the start of the next step's tape."""
    end = min((call.operators.start for call in flow.tape.model_calls), default=0)
    for operator in flow.operators[:end]:
        if not operator.grad_enabled and any(is_non_finite(value.extent) for value in operator.outputs):
            if any(is_non_finite(value.extent) for value in operator.inputs):
                return None
            origin = from_operator(OriginKind.OPTIMIZER, step, operator)
            origin.operands = [OperandSummary(v.shape, v.dtype, v.extent) for v in operator.inputs[-1:]]
            return origin
    return None
