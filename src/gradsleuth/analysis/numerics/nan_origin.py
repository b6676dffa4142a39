"""Find the origin of a NaN or an infinity on a step that has no tape.

The search reads the tensors that the step's graph saved. Lines come from the template, which is an earlier tape.
"""

import difflib
import re
from collections.abc import Sequence

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.numerics import tape_origin
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OperandSummary, OriginKind, has_nan, is_non_finite
from gradsleuth.facts.numerics import NodeRecord, SavedTensor
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Node, Operator, Phase

SMALLEST_HALF = 6e-8  # A smaller epsilon is zero in float16.
MAX_MATCHED_NODES = 4000  # Matching two graphs that differ takes time in proportion to the square of this.

_CAN_FAIL = ("Div", "Softmax", "SafeSoftmax", "LogSoftmax", "Std", "Var", "Xlogy", "CtcLoss", "Prod", "ScaledDot")
_MASKS = ("MaskedFill", "Where", "Add", "IndexPut", "CopySlices")
_SINGULAR = ("std", "var", "div", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "exp", "acos", "mean")


class OriginSearch:
    def __init__(self, node_records: list[NodeRecord], template: Flow | None, step: int) -> None:
        self._nodes, self._template, self._step = node_records, template, step
        self._counterparts = _match_nodes(node_records, template)
        self._results = [each.result for each in node_records]
        for each in node_records:
            for saved in each.saved:
                if saved.source_node is not None and self._results[saved.source_node] is None:
                    self._results[saved.source_node] = saved.extent

    def forward(self, current: int = 0) -> NonFiniteOrigin:
        """Follow a non-finite value back from the node at `current`, and return its origin."""
        became_nan = None
        while True:
            unknown, bad = self._behind(current)
            nans = [index for index in bad if has_nan(self._results[index])]
            data = ((i, s) for i in (current, *unknown) for s in self._nodes[i].saved if s.source_node is None)
            entry = next(((i, s) for i, s in data if is_non_finite(s.extent) and "mask" not in s.name), None)
            if entry is not None and not (nans and not has_nan(entry[1].extent)):
                return self._from_outside(*entry)
            if not bad:
                break
            if not nans and has_nan(self._results[current]):
                became_nan = current
            current = (nans or bad)[0]
        return self._origin_near(current, unknown, became_nan)

    def among_read_nodes(self) -> NonFiniteOrigin | None:
        """Return the origin in a graph of which only a few nodes were read, or None if it lies in none of them."""
        nodes = self._nodes
        for index in sorted(range(len(nodes)), key=lambda at: nodes[at].sequence):
            bad = [saved for saved in nodes[index].saved if is_non_finite(saved.extent)]
            if bad and bad[0].source_node is None:
                return self._from_outside(index, bad[0])
            if any(has_nan(saved.extent) for saved in bad):
                return None
            if is_non_finite(nodes[index].result) and not bad:
                origin = self._from_node(OriginKind.FORWARD, index)
                origin.inferred = not nodes[index].saved and not nodes[index].name.startswith("NllLoss")
                return self._with_inputs(origin, index)
        return None

    def backward(self, index: int) -> NonFiniteOrigin:
        """Return the origin for a gradient that stopped being finite in the node at `index`."""
        if "Softmax" in self._nodes[index].name and has_nan(self._results[index]):
            return self.forward(index)
        origin = self._from_node(OriginKind.BACKWARD, index)
        template, counterpart = self._template, self._counterparts.get(index)
        if template is not None and counterpart is not None:
            call = template.tape.nodes[counterpart].call
            if call is not None and call.backward_at is not None:
                origin.site, origin.related = call.returns_at, [(call.site, "the custom Function is applied here")]
            tape_origin.note_selection(origin, template.tape.nodes, counterpart)
        return self._with_inputs(origin, index)

    def _origin_near(self, current: int, unknown: list[int], became_nan: int | None) -> NonFiniteOrigin:
        """Return the likeliest origin among the node at `current` and the nodes with unknown results behind it."""
        node = self._nodes[current]
        if node.parameter is not None:
            return tape_origin.from_weight(self._step, node.parameter)
        region = [current, *unknown]
        if became_nan is not None and node.name.startswith(_MASKS):
            region, became_nan = [became_nan, *region], None
        empty = [index for index in region if self._nodes[index].empty]
        suspects = [index for index in region if self._may_fail(index)]
        if not (empty or suspects or (node.result is not None and current)):
            for index in region:  # The cause may be an unsaved operand, such as the target in `prediction - target`.
                operator = self._operator(index)
                inputs = operator.inputs if operator is not None and operator.name in ("sub", "add") else []
                if len(inputs) == 2 and (data := [value for value in inputs if not value.requires_grad]):
                    return self._from_outside(index, SavedTensor("", None, data[0].shape, data[0].dtype, None))
        culprit = (empty or suspects or [current])[0]
        origin = self._from_node(OriginKind.FORWARD, culprit)
        origin.inferred = self._results[culprit] is None and not empty
        mask = next((i for i in region if self._nodes[i].name.startswith(_MASKS)), None)
        if "Softmax" in self._nodes[culprit].name and mask is not None and became_nan is None:
            origin.masked, origin.related = True, [(self._site(mask), "the -inf is put in here")]
        if became_nan is not None:
            origin.related.append((self._site(became_nan), "the infinity becomes a NaN here"))
        return self._with_inputs(origin, culprit)

    def _may_fail(self, index: int) -> bool:
        """Return whether the node's operator can fail. A division cannot if its divisor was saved and is harmless."""
        node = self._nodes[index]
        harmless = node.name.startswith("Div") and node.result is None and node.saved
        return node.name.startswith(_CAN_FAIL) and not harmless

    def _behind(self, start: int) -> tuple[list[int], list[int]]:
        """Return the nodes behind `start` whose results are unknown, and the non-finite nodes just behind those."""
        unknown, bad, seen = [start], [], {start}
        for index in unknown:
            for edge in self._nodes[index].edges:
                if edge is not None and edge not in seen:
                    seen.add(edge)
                    if self._results[edge] is None:
                        unknown.append(edge)
                    elif is_non_finite(self._results[edge]):
                        bad.append(edge)
        return unknown[1:], bad

    def _from_outside(self, index: int, saved: SavedTensor) -> NonFiniteOrigin:
        """Return the origin of a value that was computed outside the graph. The template shows what ran there."""
        template, reader = self._template, self._operator(index)
        operand = OperandSummary(saved.shape, saved.dtype, saved.extent, saved.flaws)
        if template is None or reader is None:
            return NonFiniteOrigin(OriginKind.DATA, self._step, _operator_name(self._nodes[index]), operands=[operand])
        data = [value for value in reader.inputs if not value.requires_grad and paths.is_float(value)]
        behind = template.behind(producer for value in data for producer in template.producers(value))
        suspects = [o for i in sorted(behind, reverse=True) if _can_fail(template, o := template.operators[i])]
        spreads = [o for o in suspects if o.name in ("std", "var")] if saved.shape[:1] == (1,) else []
        suspects = spreads or [o for o in suspects if o.name not in ("std", "var")]
        if not suspects:
            return tape_origin.from_data(template, self._step, reader, operand)
        last = suspects[0]
        origin = NonFiniteOrigin(OriginKind.FORWARD, self._step, last.name, last.site, last.module, [operand])
        origin.inferred = True
        origin.related = [(o.site, f"{o.name} could also be the cause") for o in suspects[1:2]]
        origin.related.append((reader.site, "the non-finite value is first seen here"))
        return origin

    def _operator(self, index: int) -> Operator | None:
        if self._template is None or index not in self._counterparts:
            return None
        return tape_origin.creator_of(self._template, self._template.tape.nodes[self._counterparts[index]])

    def _site(self, index: int) -> Site | None:
        operator = self._operator(index)
        return operator.site if operator is not None else None

    def _from_node(self, kind: OriginKind, index: int) -> NonFiniteOrigin:
        node, operator = self._nodes[index], self._operator(index)
        saved = sorted(node.saved, key=lambda each: each.name != "self")
        operands = [OperandSummary(each.shape, each.dtype, each.extent) for each in saved[:2] if each.dtype != "bool"]
        if node.empty:
            operands = [OperandSummary((0,), "", None)]
        origin = NonFiniteOrigin(kind, self._step, _operator_name(node), operands=operands, result=self._results[index])
        if operator is not None:
            origin.site, origin.module = operator.site, operator.module
        return origin

    def _with_inputs(self, origin: NonFiniteOrigin, index: int) -> NonFiniteOrigin:
        operator = self._operator(index)
        if operator is not None and self._template is not None:
            origin.related += tape_origin.input_sites(self._template, operator)
        return origin


def _operator_name(node: NodeRecord) -> str:
    if not node.name[-1].isdigit():
        return node.name.removesuffix("Backward")
    words = re.findall(r"[A-Z][a-z0-9]*", re.sub(r"Backward\d*$", "", node.name))
    return "_".join(words).lower().replace("1_p", "1p")


def _can_fail(flow: Flow, operator: Operator) -> bool:
    """Return whether the operator has a singular point, and neither an epsilon nor a clamp keeps its input from it."""
    name = operator.name.rstrip("_")
    if name not in _SINGULAR or (name == "div" and len(operator.inputs) < 2):
        return False
    source = flow.maker(operator.inputs[-1])
    if name == "mean":
        return source is not None and any(value.dtype == "bool" for value in source.inputs)
    if source is not None and source.name == "add" and len(source.inputs) == 1:
        return source.outputs[0].dtype == "float16" and not sum(source.numbers) >= SMALLEST_HALF
    return source is None or not source.name.startswith("clamp")


def _match_nodes(node_records: list[NodeRecord], template: Flow | None) -> dict[int, int]:
    """Map the index of each node record to the index of its counterpart on the template."""
    if template is None:
        return {}
    nodes = template.tape.nodes
    # Some operators take another overload on a tape, which shows in the digit that ends a node's name.
    own, other = ([each.name.rstrip("0123456789") for each in group] for group in (node_records, nodes))
    if own == other[: len(own)]:
        return {index: index for index in range(len(own))}
    ours, theirs = _latest_in_order(node_records), _latest_in_order(nodes)
    matcher = difflib.SequenceMatcher(None, [own[i] for i in ours], [other[i] for i in theirs], autojunk=False)
    matched = {ours[a + k]: theirs[b + k] for a, b, size in matcher.get_matching_blocks() for k in range(size)}
    # A loop that ran longer than on the tape repeats the same lines.
    places: dict[str, set[object]] = {}
    for index in theirs:
        places.setdefault(other[index], set()).add(nodes[index].site)
    single = {other[index]: index for index in theirs if len(places[other[index]]) == 1}
    return {index: single[own[index]] for index in ours if own[index] in single} | matched


def _latest_in_order(nodes: Sequence[NodeRecord | Node]) -> list[int]:
    indices = (index for index, node in enumerate(nodes) if node.parameter is None)
    return sorted(indices, key=lambda index: nodes[index].sequence)[-MAX_MATCHED_NODES:]


def suspect_update(template: Flow | None, step: int) -> NonFiniteOrigin | None:
    """Return the inferred origin in a hand-written update, if just one of its lines can fail on finite gradients."""
    if template is None:
        return None
    end = min((call.operators.start for call in template.tape.model_calls), default=0)
    updating = [o for o in template.operators[:end] if not o.grad_enabled and o.within is None]
    by_hand = len({o.site for o in updating if o.phase is Phase.OPTIMIZER}) != 1
    found = {o.site: o for o in updating if o.name.rstrip("_") in ("div", "rsqrt") and _has_no_epsilon(template, o)}
    if not by_hand or len(found) != 1:
        return None
    ((site, operator),) = found.items()
    return NonFiniteOrigin(OriginKind.OPTIMIZER, step, operator.name, site, inferred=True)


def _has_no_epsilon(template: Flow, operator: Operator) -> bool:
    source = operator.inputs[-1].source
    maker = template.operators[source].name if source is not None else ""
    return (operator.name == "rsqrt" or len(operator.inputs) > 1) and not maker.startswith(("add", "clamp", "max"))
