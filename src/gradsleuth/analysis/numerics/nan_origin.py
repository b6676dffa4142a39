"""Find a birthplace on a step that had no tape: from what its graph saved, with lines from an earlier tape."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.numerics import tape_origin
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OperandSummary, OriginKind, is_bad
from gradsleuth.facts.numerics import NodeRecord, SavedTensor
from gradsleuth.facts.tape import Extent, Operator, Phase

SMALLEST_HALF = 6e-8  # A smaller epsilon is zero in float16.
LONGEST_COMPARISON = 4000  # Nodes. Lining up two graphs that differ takes the square of this.

_CAN_FAIL = ("Div", "Softmax", "SafeSoftmax", "LogSoftmax", "Std", "Var", "Xlogy", "CtcLoss", "Prod", "ScaledDot")
_MASKS = ("MaskedFill", "Where", "Add", "IndexPut", "CopySlices")
_SINGULAR = ("std", "var", "div", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal", "exp", "acos", "mean")


class OriginSearch:
    def __init__(self, node_records: list[NodeRecord], template: Flow | None, step: int) -> None:
        self._remains, self._template, self._step = node_records, template, step
        self._twins = _line_up(node_records, template)
        self._results = [each.result for each in node_records]
        for each in node_records:
            for saved in each.saved:
                if saved.maker is not None and self._results[saved.maker] is None:
                    self._results[saved.maker] = saved.extent

    def forward(self, current: int = 0) -> NonFiniteOrigin:
        noticed = None
        while True:
            unknown, bad = self._behind(current)
            nans = [index for index in bad if self._has_nan(index)]
            entry = next(self._entries([current, *unknown]), None)
            if entry is not None and not (nans and not _is_nan(entry[1].extent)):
                return self._from_outside(*entry)
            if not bad:
                break
            if not nans and self._has_nan(current):
                noticed = current
            current = (nans or bad)[0]
        return self._blame(current, unknown, noticed)

    def backward(self, index: int) -> NonFiniteOrigin:
        if "Softmax" in self._remains[index].name and self._has_nan(index):
            return self.forward(index)
        birth = self._at(OriginKind.BACKWARD, index)
        template, twin = self._template, self._twins.get(index)
        if template is not None and twin is not None:
            call = template.tape.nodes[twin].call
            if call is not None and call.backward_at is not None:
                birth.site, birth.related = call.returns_at, [(call.site, "it is applied here")]
            tape_origin.note_selection(birth, template.tape.nodes, twin)
        return self._with_makers(birth, index)

    def _blame(self, current: int, unknown: list[int], noticed: int | None) -> NonFiniteOrigin:
        node = self._remains[current]
        if node.parameter is not None:
            return NonFiniteOrigin(
                OriginKind.WEIGHTS, self._step, site=node.parameter.made_at, parameter=node.parameter
            )
        region = [current, *unknown]
        if noticed is not None and node.name.startswith(_MASKS):
            region, noticed = [noticed, *region], None
        empty = [index for index in region if self._remains[index].empty]
        able = [index for index in region if self._remains[index].name.startswith(_CAN_FAIL) and self._divides(index)]
        if not (empty or able or (node.result is not None and current)):
            for index in region:  # An operand that was not saved, such as the target in `prediction - target`.
                operator = self._operator(index)
                if operator is not None and operator.name in ("sub", "add") and len(operator.inputs) == 2:
                    data = [value for value in operator.inputs if not value.requires_grad]
                    if data:
                        return self._from_outside(index, SavedTensor("", None, data[0].shape, data[0].dtype, None))
        culprit = (empty or able or [current])[0]
        birth = self._at(OriginKind.FORWARD, culprit)
        birth.inferred = self._results[culprit] is None and not empty
        mask = next((i for i in region if self._remains[i].name.startswith(_MASKS)), None)
        if "Softmax" in self._remains[culprit].name and mask is not None and noticed is None:
            birth.masked, birth.related = True, [(self._at(OriginKind.FORWARD, mask).site, "the -inf is put in here")]
        if noticed is not None:
            birth.related.append((self._at(OriginKind.FORWARD, noticed).site, "the infinity becomes a NaN here"))
        return self._with_makers(birth, culprit)

    def _divides(self, index: int) -> bool:
        """False for a division whose divisor was saved and is harmless."""
        node = self._remains[index]
        return not node.name.startswith("Div") or node.result is not None or not node.saved

    def _behind(self, start: int) -> tuple[list[int], list[int]]:
        """The nodes whose results are not known, and those beyond them that are known to be bad."""
        unknown, bad, seen = [start], [], {start}
        for index in unknown:
            for edge in self._remains[index].edges:
                if edge is not None and edge not in seen:
                    seen.add(edge)
                    if self._results[edge] is None:
                        unknown.append(edge)
                    elif is_bad(self._results[edge]):
                        bad.append(edge)
        return unknown[1:], bad

    def _entries(self, indices: list[int]) -> Iterator[tuple[int, SavedTensor]]:
        for index in indices:
            for saved in self._remains[index].saved:
                if saved.maker is None and is_bad(saved.extent) and "mask" not in saved.name:
                    yield index, saved

    def _from_outside(self, index: int, saved: SavedTensor) -> NonFiniteOrigin:
        """It was born where no graph is built. The earlier tape says what is computed there."""
        template, reader = self._template, self._operator(index)
        operand = OperandSummary(saved.shape, saved.dtype, saved.extent, saved.flaws)
        if template is None or reader is None:
            return NonFiniteOrigin(OriginKind.DATA, self._step, _name(self._remains[index]), operands=[operand])
        data = [value for value in reader.inputs if not value.requires_grad and paths.is_float(value)]
        behind = template.behind(producer for value in data for producer in template.producers(value))
        able = [o for i in sorted(behind, reverse=True) if _can_fail(template, o := template.operators[i])]
        spreads = [o for o in able if o.name in ("std", "var")] if saved.shape[:1] == (1,) else []
        able = spreads or [o for o in able if o.name not in ("std", "var")]
        if not able:
            return tape_origin.from_data(template, self._step, reader, operand)
        birth = NonFiniteOrigin(
            OriginKind.FORWARD, self._step, able[0].name, able[0].site, able[0].module, [operand], inferred=True
        )
        birth.related = [(o.site, f"{o.name} is also on its way") for o in able[1:2]]
        birth.related.append((reader.site, "it is first seen here"))
        return birth

    def _has_nan(self, index: int) -> bool:
        return _is_nan(self._results[index])

    def _operator(self, index: int) -> Operator | None:
        template, twin = self._template, self._twins.get(index)
        return None if template is None or twin is None else tape_origin.creator_of(template, template.tape.nodes[twin])

    def _at(self, kind: OriginKind, index: int) -> NonFiniteOrigin:
        node, operator = self._remains[index], self._operator(index)
        saved = sorted(node.saved, key=lambda each: each.name != "self")
        operands = [OperandSummary(each.shape, each.dtype, each.extent) for each in saved[:2] if each.dtype != "bool"]
        if node.empty:
            operands = [OperandSummary((0,), "", None)]
        birth = NonFiniteOrigin(kind, self._step, _name(node), operands=operands, result=self._results[index])
        if operator is not None:
            birth.site, birth.module = operator.site, operator.module
        return birth

    def _with_makers(self, birth: NonFiniteOrigin, index: int) -> NonFiniteOrigin:
        operator = self._operator(index)
        if operator is not None and self._template is not None:
            birth.related += tape_origin.makers(self._template, operator)
        return birth


def _is_nan(extent: Extent | None) -> bool:
    return extent is not None and extent.has_nan


def _name(node: NodeRecord) -> str:
    words = re.findall(r"[A-Z][a-z0-9]*", re.sub(r"Backward\d*$", "", node.name))
    return (
        "_".join(words).lower().replace("1_p", "1p") if node.name[-1].isdigit() else node.name.removesuffix("Backward")
    )


def _can_fail(flow: Flow, operator: Operator) -> bool:
    name = operator.name.rstrip("_")
    if name not in _SINGULAR or (name == "div" and len(operator.inputs) < 2):
        return False
    source = flow.maker(operator.inputs[-1])
    if name == "mean":
        return source is not None and any(value.dtype == "bool" for value in source.inputs)
    shifted = source is not None and source.name == "add" and len(source.inputs) == 1
    if source is not None and source.outputs[0].dtype == "float16":
        shifted = shifted and sum(source.numbers) >= SMALLEST_HALF
    return not (shifted or (source is not None and source.name.startswith("clamp")))


def _line_up(node_records: list[NodeRecord], template: Flow | None) -> dict[int, int]:
    """Each node's twin on the earlier tape."""
    if template is None:
        return {}
    nodes = template.tape.nodes
    # Some operators take another overload on a tape, which shows in the digit that ends a node's name.
    own, other = ([each.name.rstrip("0123456789") for each in group] for group in (node_records, nodes))
    if own == other[: len(own)]:
        return {index: index for index in range(len(own))}
    ours = sorted(
        (i for i, each in enumerate(node_records) if each.parameter is None), key=lambda i: node_records[i].sequence
    )
    theirs = sorted((i for i, node in enumerate(nodes) if node.parameter is None), key=lambda i: nodes[i].sequence)
    ours, theirs = ours[-LONGEST_COMPARISON:], theirs[-LONGEST_COMPARISON:]
    matcher = difflib.SequenceMatcher(None, [own[i] for i in ours], [other[i] for i in theirs], autojunk=False)
    twins = {ours[a + k]: theirs[b + k] for a, b, size in matcher.get_matching_blocks() for k in range(size)}
    # A loop that ran longer than on the tape repeats the same lines.
    places: dict[str, set[object]] = {}
    for index in theirs:
        places.setdefault(other[index], set()).add(nodes[index].site)
    single = {other[index]: index for index in theirs if len(places[other[index]]) == 1}
    return {index: single[own[index]] for index in ours if own[index] in single} | twins


def suspect_update(template: Flow | None, step: int) -> NonFiniteOrigin | None:
    """The one operator of an update written by hand that can fail on finite gradients."""
    if template is None:
        return None
    end = min((call.operators.start for call in template.tape.model_calls), default=0)
    updating = [o for o in template.operators[:end] if not o.grad_enabled and o.within is None]
    by_hand = len({o.site for o in updating if o.phase is Phase.OPTIMIZER}) != 1
    found = {o.site: o for o in updating if o.name.rstrip("_") in ("div", "rsqrt") and _unguarded(template, o)}
    if not by_hand or len(found) != 1:
        return None
    ((site, operator),) = found.items()
    return NonFiniteOrigin(OriginKind.OPTIMIZER, step, operator.name, site, inferred=True)


def _unguarded(template: Flow, operator: Operator) -> bool:
    source = operator.inputs[-1].source
    maker = template.operators[source].name if source is not None else ""
    return (operator.name == "rsqrt" or len(operator.inputs) > 1) and not maker.startswith(("add", "clamp", "max"))
