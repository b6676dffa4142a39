"""A column meets a row on the way to the loss, so every sample is compared with every other.

`[N, 1]` against `[N]` gives `[N, N]`. The best that a model can then do is to predict one constant. Pairwise
losses are left alone: they pair a tensor with itself, mask or weight the pairs, or pick among them.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        (model(x)[:, :1] - y).square().mean().backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        (model(x)[:, 0] - y).square().mean().backward()
        optimizer.step()
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

TAPES = 2
MAX_CANDIDATES = 32  # On one tape.

_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_LINEAR = _ARITHMETIC | paths.REGRESSIONS | {"neg", "rsub", "pow", "abs", "mean", "sum", "clone", "_to_copy"}
_ELEMENTWISE = _LINEAR | paths.COMPARISONS | {
    *("exp", "log", "log1p", "sqrt", "clamp", "clamp_min", "clamp_max", "minimum", "maximum", "where", "relu"),
    *("cosh", "sigmoid", "softplus", "log_sigmoid_forward", "binary_cross_entropy_with_logits", "tanh", "sign"),
}  # fmt: skip
_SPECIAL_VIEWS = frozenset({"diagonal", "select", "slice", "as_strided", "t", "transpose", "permute"})


@dataclass(frozen=True, eq=False)
class _Meeting:
    operator: Operator
    column: Value
    row: Value
    """The operand with fewer axes."""
    result: tuple[int, ...]
    builtin: bool


class Broadcast(Rule):
    name = "loss/broadcast"
    needs_tapes = TAPES

    def start(self) -> None:
        self._seen: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        found = (_meeting(flow, operator) for operator in flow.path if operator.index in flow.head)
        meetings = list(itertools.islice(filter(None, found), MAX_CANDIDATES))
        squares = {m: _square_part(flow, m) for m in meetings}
        unpaired = {m: part for m, part in squares.items() if part is not None and not _is_pairwise(flow, m, part)}
        explained = {operator.index for part in unpaired.values() for operator in part}
        covered: set[int] = set()
        guilty: dict[Site | None, _Meeting] = {}
        for meeting, part in unpaired.items():
            deliberate = len(unpaired) < len(meetings) or _meets_another_square(flow, meeting, part, explained)
            reduced = (
                meeting.operator.function is not None and meeting.operator.function.options.get("reduction") != "none"
            )
            if (meeting.builtin and reduced) or (not deliberate and _is_accidental(flow, meeting, part)):
                indices = {operator.index for operator in part}
                indices |= {-1 - (meeting.row.storage or 0)}
                if covered.isdisjoint(indices):  # Otherwise an earlier meeting has the same square, or the same row.
                    guilty.setdefault(meeting.operator.site, meeting)
                covered |= indices
        for site, meeting in guilty.items():
            self._seen[site] += 1
            if self._seen[site] == TAPES:
                self._report(flow, meeting)

    def _report(self, flow: Flow, meeting: _Meeting) -> None:
        column, row = wording.shape(meeting.column.shape), wording.shape(meeting.row.shape)
        operator = meeting.operator
        name = operator.function.name if meeting.builtin and operator.function else wording.operator(operator.name)
        makers = [(flow.maker(value), shape) for value, shape in ((meeting.column, column), (meeting.row, row))]
        self.report(
            Severity.ERROR if meeting.builtin else Severity.WARNING,
            f"{name} broadcasts {column} against {row}, so every sample is paired with every other",
            at=operator.site,
            fix="give both the same shape, with squeeze() on one or unsqueeze() on the other",
            related=[(maker.site, f"{shape} is made here") for maker, shape in makers if maker is not None],
            details=[f"the result is {wording.shape(meeting.result)}, and all of it is summed into the loss"],
            evidence={"operator": name, "first_shape": column, "second_shape": row},
        )


def _meeting(flow: Flow, operator: Operator) -> _Meeting | None:
    function = operator.function
    builtin = function is not None and function.target is not None and function.name in paths.REGRESSIONS
    if function is not None and function.target is not None and builtin:
        pair = [function.input, function.target] if operator.name in paths.REGRESSIONS | {"sub"} else []
    else:
        pair = operator.inputs if operator.name in _ARITHMETIC else []
    if len(pair) != 2 or (len(pair[0].shape) == len(pair[1].shape) and not (builtin and len(pair[0].shape) == 2)):
        return None
    row, column = sorted(pair, key=lambda value: len(value.shape))
    aligned = list(zip(column.shape, (1,) * (len(column.shape) - len(row.shape)) + row.shape, strict=True))
    own, other = ({sizes[side] for sizes in aligned if sizes[1 - side] == 1 < sizes[side]} for side in (0, 1))
    if not own & other or any(paths.base(flow, value).parameter is not None for value in pair):
        return None
    if len(row.shape) == len(column.shape) and any(_is_spelled_out(flow, value, operator.site) for value in pair):
        return None
    return _Meeting(operator, column, row, tuple(map(max, aligned)), builtin)


def _square_part(flow: Flow, meeting: _Meeting) -> list[Operator] | None:
    """The operators that work on all the pairs. None if any of them treats the pairs as pairs."""
    part, count = [meeting.operator], math.prod(meeting.result)
    for operator in part:
        if operator.outputs and paths.size(operator.outputs[0]) >= count:
            for reader in flow.readers[operator.index]:
                if reader.index not in flow.feeding or any(reader is each for each in part):
                    continue
                if reader.name in _SPECIAL_VIEWS or not (reader.is_view or reader.name.rstrip("_") in _ELEMENTWISE):
                    return None
                part.append(reader)
    return part


def _is_pairwise(flow: Flow, meeting: _Meeting, part: list[Operator]) -> bool:
    """It pairs a tensor with itself, or takes the distances between two draws from the model."""
    draws = flow.live_of(meeting.column) == flow.live_of(meeting.row) != 0 and part[1:2] and part[1].name == "abs"
    same = paths.base(flow, meeting.column).storage in (None, paths.base(flow, meeting.row).storage)
    return same or (bool(draws) and not meeting.builtin)


def _meets_another_square(flow: Flow, meeting: _Meeting, part: list[Operator], explained: set[int]) -> bool:
    """A mask or a weight for each pair shows that pairs are meant."""
    for value in (value for operator in part[1:] for value in operator.inputs):
        full = value.shape == meeting.result and 0 not in value.strides
        if full and flow.producer(value) not in explained:
            return True
    return False


def _is_accidental(flow: Flow, meeting: _Meeting, part: list[Operator]) -> bool:
    """Where the column was made on purpose, only a loss that can gain nothing from the pairs is."""
    function = next((o.function for o in part if o.function is not None and o.function.target is not None), None)
    if function is not None and function.target is not None and function.input.shape != function.target.shape:
        return True
    names = {operator.name.rstrip("_") for operator in part if not operator.is_view}
    product = meeting.operator.name == "mul"
    both_live = flow.live_of(meeting.column) and flow.live_of(meeting.row)
    if not _is_spelled_out(flow, meeting.column, None):
        squared = "pow" in names and names <= _LINEAR
        return product or (not _is_pooled_by_row(flow, part) and (squared or not both_live))
    if _is_spelled_out(flow, meeting.column, meeting.operator.site) or both_live:
        plain = names <= ({"mul", "neg", "mean", "sum"} if product else {"sub", "pow", "mean", "sum"})
        return plain and not both_live and len(meeting.result) == 2
    return names <= _LINEAR | {"minimum", "clamp"}


def _is_pooled_by_row(flow: Flow, part: list[Operator]) -> bool:
    """One axis is summed and the result worked on, as in a kernel density or a soft histogram."""
    sums = (o for o in part if o.name in ("sum", "mean") and paths.size(o.outputs[0]) > 1)
    return any(reader.name not in ("sum", "mean", "neg") for o in sums for reader in flow.readers[o.index])


def _is_spelled_out(flow: Flow, value: Value, site: Site | None) -> bool:
    """Whether the loss's own code gave it its extra axis, on this line if one is given."""
    for operator in paths.views_behind(flow, value):
        if len(operator.outputs[0].shape) > len(operator.inputs[0].shape):
            return site in (None, operator.site)
    return False
