"""Recognise a model that predicts its own input sequence, by lining its targets up with that input."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.requests import Alteration, Replay, Replayed
from gradsleuth.facts.tape import FunctionCall, Operator, Value

MIN_MATCHES = 24  # This many targets must equal the input, since fewer could match by chance.
MIN_LENGTH = 4  # A sequence must have at least this many positions.
MAX_CANDIDATES = 4  # At most this many losses on a tape are tried, and this many embeddings for each loss.
OFFSETS = (1, 0, 2)  # An offset of -1 is left out, because recalling the previous token is a common toy task.


@dataclass(frozen=True, eq=False)
class Alignment:
    """A match between the targets of a loss and a sequence that the model reads."""

    loss: FunctionCall
    predictions: Value
    sequence: Value
    entry_operator: Operator
    """The embedding that reads the sequence or, for a sequence of real numbers, the model's first operator."""
    time_axis: int
    offset: int
    """The target at each position equals the input this many positions later."""
    length: int
    """The number of predictions in each sequence."""
    counted: dict[int, tuple[int, int]]
    """For each target that the loss does not ignore, its flat index mapped to its row and its position."""

    @property
    def tokens(self) -> bool:
        return self.entry_operator.name == "embedding"

    @functools.cached_property
    def altered(self) -> dict[int, int]:
        """The input position to alter in each row: the last counted prediction's, plus one if targets lie ahead."""
        end, last = self.sequence.shape[self.time_axis] - 1, dict[int, int]()
        for row, position in self.counted.values():
            last[row] = min(max(position + (self.offset > 0), last.get(row, 0)), end)
        return last

    def replay_request(self, *, trace: bool = False) -> Replay:
        """Return a request to replay the forward pass with one input position altered in each row."""
        places = tuple(self.altered.items())
        alteration = Alteration(self.sequence, self.entry_operator.index, self.time_axis, places, transient=self.tokens)
        features = 1 if self.tokens else len(self.predictions.shape) - 1
        return Replay((alteration,), self.predictions, self.loss.first, features, trace)

    def changed_predictions(self, answer: Replayed) -> list[tuple[int, float]] | None:
        """Return, for each counted prediction that changed, its distance to the altered input and its change."""
        changed = answer.effects[0].goal if answer.effects else None
        if changed is None:
            return None
        places = ((self.counted.get(place), change) for place, change in changed.positions.items())
        return [(self.altered[at[0]] - at[1], change) for at, change in places if at is not None]


@dataclass
class Alignments(Fact):
    """All the matches on one tape between a loss's targets and a sequence that the model reads."""

    flow: Flow
    found: list[Alignment]


class Aligner:
    @on(Flow)
    def on_flow(self, flow: Flow) -> list[Fact]:
        return [Alignments(flow, _alignments(flow) if flow.tape.replayable else [])]


def _alignments(flow: Flow) -> list[Alignment]:
    found: list[Alignment] = []
    embeddings = [o for o in flow.path if o.name == "embedding" and len(o.inputs[1].shape) == 2]
    for loss in paths.losses(flow)[:MAX_CANDIDATES]:
        if loss.target is None or not loss.target.contents:
            continue
        if loss.name in ("cross_entropy", "nll_loss") and not paths.is_float(loss.target):
            behind = flow.behind(flow.producers(loss.input))
            for embedding in [each for each in embeddings if each.index in behind][:MAX_CANDIDATES]:
                found += _align(flow, loss, loss.input, loss.target, embedding.inputs[1], embedding)
        elif loss.name in paths.REGRESSIONS and loss.input.shape == loss.target.shape:
            for call in paths.training_calls(flow)[:1]:
                for arrange in (_features_last, _channels_last) if call.inputs else ():
                    predictions, target, sequence = map(arrange, (loss.input, loss.target, call.inputs[0]))
                    if predictions and target and sequence and sequence.shape[2] == target.shape[2]:
                        found += _align(flow, loss, predictions, target, sequence, flow.operators[call.operators.start])
    return found


def _features_last(value: Value) -> Value | None:
    if len(value.shape) == 2:
        return dataclasses.replace(value, shape=(*value.shape, 1), strides=(*value.strides, 1))
    return value if len(value.shape) == 3 else None


def _channels_last(value: Value) -> Value | None:
    """Rearrange a convolution's [batch, channel, time] tensor as [batch, time, channel]."""
    if len(value.shape) != 3 or value.storage is None:
        return None
    rows, channels, steps = value.shape
    places = ((r * channels + c) * steps + t for r in range(rows) for t in range(steps) for c in range(channels))
    contents = tuple(value.contents[place] for place in places) if value.contents else ()
    strides = (value.strides[0], value.strides[2], value.strides[1])
    return dataclasses.replace(value, shape=(rows, steps, channels), strides=strides, contents=contents)


def _align(
    flow: Flow, loss: FunctionCall, predictions: Value, target: Value, sequence: Value, enters: Operator
) -> Iterator[Alignment]:
    width = sequence.shape[2] if len(sequence.shape) == 3 else 1
    inputs, targets = (_group_by_position(value.contents, width) for value in (sequence, target))
    ignored = loss.options.get("ignore_index")
    for axis in (1, 0) if inputs else ():
        rows, steps = sequence.shape[1 - axis], sequence.shape[axis]
        length, rest = divmod(len(targets), rows)
        start = 0 if length == steps else _first_prediction(flow, loss.input, steps, length)
        if rest or not MIN_LENGTH <= length <= steps or start is None:
            continue
        counted = {}
        for place, item in enumerate(targets):
            row, position = divmod(place, length) if axis else divmod(place, rows)[::-1]
            if item != ignored:
                counted[place] = (row, position + start)
        by_row = [inputs[row * steps : (row + 1) * steps] if axis else inputs[row::rows] for row in range(rows)]
        for offset in OFFSETS:
            shifted = ((place, row, position + offset) for place, (row, position) in counted.items())
            if _matches((by_row[row][at], targets[place]) for place, row, at in shifted if 0 <= at < steps):
                yield Alignment(loss, predictions, sequence, enters, axis, offset, length, counted)


def _group_by_position(contents: tuple[float, ...], width: int) -> list[object]:
    return list(contents) if width == 1 else [contents[i : i + width] for i in range(0, len(contents), width)]


def _matches(pairs: Iterator[tuple[object, object]]) -> bool:
    """Return whether each input equals its target, in enough pairs and with more than one value."""
    seen = []
    for given, target in pairs:
        if given != target:
            return False
        seen.append(target)
    return len(seen) >= MIN_MATCHES and len(set(seen)) > 1


def _first_prediction(flow: Flow, predictions: Value, steps: int, length: int) -> int | None:
    """Return the position of the first prediction, from the slice that cut the predictions to the targets' length."""
    for operator in paths.views_behind(flow, predictions):
        whole, part = operator.inputs[0], operator.outputs[0]
        for axis, sizes in enumerate(zip(whole.shape, part.shape, strict=False)):
            if operator.name == "slice" and sizes == (steps, length):
                return (part.offset - whole.offset) // whole.strides[axis]
    return None
