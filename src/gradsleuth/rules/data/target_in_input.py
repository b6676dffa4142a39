"""The target is one of the columns of the model's input.

The model learns to copy that column, scores almost perfectly in training and validation, and is useless on new data.
This happens when the label is not dropped from a table, or when a window includes the value that it is to forecast. The
column is also recognised after it has been standardised.

The rule judges a program with one loss and one target for each sample, so autoencoders, denoisers, teacher forcing,
masked modelling and conditional generators are left alone. The finding is at most a note if the target has nothing to
do with the other columns, as in a toy problem.

Bad:

    table = torch.cat([inputs[:, :7], labels[:, None] / 2], 1)
    for x, y in zip(table.split(16), labels.split(16)):
        train_on(x, y)

Good:

    for x, y in zip(inputs.split(16), labels.split(16)):
        train_on(x, y)
"""

import math
import statistics
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import paths, terms
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.analysis.loop.model_groups import NewModel
from gradsleuth.facts.tape import ModelCall, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Rule, Severity, Site, on

MIN_SAMPLES = 8  # In a smaller batch, a column may match by chance.
MIN_TAPES = 3  # The same column must match on this many tapes.
ROUNDING = 1e-5  # A standardised float32 copy is exact to this fraction of its size.
RELATED = 4.0  # A column is related to the target if its correlation is this many standard deviations above chance.
MAX_COLUMNS = 256  # This many of the other columns are tested for that.

_Numbers = tuple[float, ...]


@dataclass
class _Match:
    column: int | None = None
    tapes: int = 0
    is_cleared: bool = False
    rows: dict[_Numbers, float] = field(default_factory=dict)
    """The target of each distinct sample, by its other columns."""


class TargetInInput(Rule):
    name = "data/target-in-input"
    examines = "batch with one target for each sample"
    if_absent = "no model is given a small table of numbers, with one loss and one target for each sample"
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    needs_tapes = MIN_TAPES

    def start(self) -> None:
        self._matches: BoundedDict[Site | None, _Match] = BoundedDict(_Match)

    @on(NewModel)
    def on_new_model(self, _: NewModel) -> None:
        self._matches.clear()

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        match = self._matches[flow.tape.site]
        if match.is_cleared or (found := _table_and_target(flow)) is None:
            return
        call, table, target = found
        width = len(table.contents) // len(target.contents)
        columns = _copies(table.contents, target.contents)
        self.examined()
        # Where several columns match, the data itself is a straight line.
        match.is_cleared = len(columns) != 1 or match.column not in (None, columns[0])
        if match.is_cleared:
            return
        match.column, match.tapes = columns[0], match.tapes + 1
        for index, value in enumerate(target.contents):
            row = table.contents[index * width : (index + 1) * width]
            match.rows[(row[: columns[0]] + row[columns[0] + 1 :])[-MAX_COLUMNS:]] = value
        # An adversary, which has a backward pass of its own, may be asked for an attribute that the encoder is given.
        if match.tapes >= MIN_TAPES and len(self._matches) == 1:
            classes = not paths.is_float(target) and len(set(match.rows.values())) > 2
            match.is_cleared = classes or _is_related(match.rows)
            if match.is_cleared or paths.base(flow, target).storage != table.storage:  # A toy may take `x[:, 0]`.
                self._report(call, table, columns[0], certain=match.is_cleared)
            match.is_cleared |= match.tapes >= 2 * MIN_TAPES

    def _report(self, call: ModelCall, table: Value, column: int, *, certain: bool) -> None:
        sizes = table.shape[1:]
        index = ", ".join(str(column // math.prod(sizes[axis + 1 :]) % size) for axis, size in enumerate(sizes))
        fix = "leave the target's column out of the inputs, or end the window before the value that is forecast"
        self.report(
            Severity.WARNING if certain else Severity.NOTE,
            f"the model is handed its target: input[:, {index}] is a copy of it",
            at=call.site,
            fix=fix if certain else f"unless this is a toy problem, {fix}",
            related=wording.input_origins(call),
            parameters=call.batch.model.parameters if call.batch is not None else (),
            details=[f"they were equal, up to a scale and an offset, for every sample of {MIN_TAPES} batches"],
            evidence={"column": column},
        )


def _table_and_target(flow: Flow) -> tuple[ModelCall, Value, Value] | None:
    """Return the step's first model call, its input, and the targets if there is one for each row and they vary."""
    targets = {id(loss.target): loss.target for loss in paths.losses(flow)}
    targets |= {id(error.target): error.target for error in terms.errors(flow)}
    target = next(iter(targets.values())) if len(targets) == 1 else None
    if target is None or len(target.contents) < MIN_SAMPLES or len(set(target.contents)) < 2 or flow.depends_of(target):
        return None
    for call in paths.training_calls(flow)[:1]:
        for table, part in zip(call.inputs, (call.replica or call).inputs, strict=False):
            is_table = paths.is_float(table) and table.shape[:1] == (len(target.contents),)
            if is_table and len(table.contents) > len(target.contents) and _is_read_whole(flow, part):
                return call, table, target
    return None


def _is_read_whole(flow: Flow, table: Value) -> bool:
    """Return whether a layer takes all of the input. A model may also cut the target out of it, or mask it."""
    for operator in flow.path:
        read = [value for value in operator.inputs if value.storage == table.storage]
        if read and not operator.is_view and operator.name not in paths.COPIES:
            is_layer = operator.name in LAYERS or "norm" in operator.name or "rnn" in operator.name
            return is_layer and paths.size(read[0]) == paths.size(table)
        if read and operator.name in paths.COPIES and paths.size(read[0]) == paths.size(table):
            table = operator.outputs[0]
    return False


def _copies(table: _Numbers, target: _Numbers) -> list[int]:
    """Return the columns that are the target, up to a scale and an offset."""
    width, low, high = len(table) // len(target), target.index(min(target)), target.index(max(target))
    ends = zip(table[low * width : (low + 1) * width], table[high * width : (high + 1) * width], strict=True)
    left = [(at, start, end - start) for at, (start, end) in enumerate(ends) if start != end]
    for row, value in enumerate(target):
        share = (value - target[low]) / (target[high] - target[low])
        left = [
            (at, start, span)
            for at, start, span in left
            if abs(table[row * width + at] - start - share * span) <= ROUNDING * (abs(start) + abs(span))
        ]
    return [at for at, _, _ in left]


def _is_related(rows: dict[_Numbers, float]) -> bool:
    targets = list(rows.values())
    columns = (column for column in zip(*rows, strict=True) if len(set(column)) > 1 < len(set(targets)))
    return any(abs(statistics.correlation(column, targets)) * math.sqrt(len(rows)) > RELATED for column in columns)
