"""Recognise a model that predicts its own input sequence, by lining its targets up with that input."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gradsleuth.analysis.graph import paths, predictions
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.analysis.graph.predictions import Located, Scoring
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.requests import Alteration, Replay, Replayed
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import FunctionCall, Operator, Value

MIN_EVIDENCE = 16.0  # Matches count once their chance is below exp(-16), as that of 24 tosses of a coin is.
MIN_LENGTH = 4  # A sequence must have at least this many positions.
MAX_CANDIDATES = 4  # At most this many losses on a tape are tried on their own, and this many embeddings.
MAX_TARGETS = 1024  # The last this many targets of a step are compared, which is plenty and keeps the search short.
MAX_LINES = 64  # Evidence is gathered over steps for this many lines that call backward.
OFFSETS = (1, 0, 2)  # An offset of -1 is left out, because recalling the previous token is a common toy task.

_TOO_LARGE = "a batch has too many elements to compare its targets with its inputs; run once with a smaller batch"
_NOT_FOLLOWED = "the loss does not show which position of the sequence each target belongs to"


@dataclass(frozen=True, eq=False)
class Alignment:
    """A match between the targets of a loss and a sequence that the model reads."""

    site: Site | None
    """The line of the loss."""
    target: Value
    predictions: Value
    feature_axis: int
    before: int
    """The index of the operator that reads `predictions`."""
    sequence: Value
    entry_operator: Operator
    """The embedding that reads the sequence or, for a sequence of real numbers, the model's first operator."""
    time_axis: int
    offset: int
    """The target at each position equals the input this many positions later."""
    length: int
    """The number of predictions in each sequence."""
    counted: dict[int, tuple[int, int]]
    """For each prediction with a target that counts, its flat index mapped to its row and its position."""
    evidence: float
    """Minus the logarithm of the chance that so many targets would equal the inputs by accident."""
    sole: bool = True
    """Whether all the losses on this sequence have this offset."""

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
        return Replay((alteration,), self.predictions, self.before, self.feature_axis, trace)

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
    found: list[Alignment] = field(default_factory=list)
    compared: bool = False
    """Whether the targets of some loss could be compared with a sequence of tokens, whatever the result."""
    skip_reason: str = ""
    """Why it is not known whether the model predicts its own input. It is empty once that is known."""


class Aligner:
    def __init__(self) -> None:
        self._evidence: dict[Site | None, dict[object, float]] = {}
        """For each line that calls backward, the evidence for each match that has held on all its latest tapes."""

    @on(Flow)
    def on_flow(self, flow: Flow) -> list[Fact]:
        """A step may have only a few targets, as behind a masked prompt, so the evidence adds up over steps."""
        fact, site = Alignments(flow), flow.tape.site
        candidates = [*_of_tokens(fact), *_of_numbers(fact)]
        earlier, totals = self._evidence.get(site, {}), dict[object, float]()
        for each in candidates:
            key = (each.site, each.time_axis, each.offset)
            totals[key] = earlier.get(key, 0.0) + each.evidence
            fact.found += [each] if totals[key] >= MIN_EVIDENCE else []
        if candidates and (site in self._evidence or len(self._evidence) < MAX_LINES):
            self._evidence[site] = totals
        elif fact.compared:
            self._evidence.pop(site, None)
        if fact.found:
            fact.skip_reason = ""
        elif candidates:
            fact.skip_reason = "too few targets were seen to compare them with the inputs; run once with a larger batch"
        return [fact]


def _of_tokens(fact: Alignments) -> Iterator[Alignment]:
    flow = fact.flow
    embeddings = [operator for operator in flow.path if operator.name == "embedding"]
    scorings = predictions.scorings(flow) if embeddings else []
    sequences = [o for o in embeddings if len(shape := o.inputs[1].shape) == 2 and max(shape) >= MIN_LENGTH]
    for embedding in sequences[:MAX_CANDIDATES] if scorings else ():
        ahead = flow.ahead(embedding.index)
        fed = [each for each in scorings if not ahead.isdisjoint(flow.producers(each.predictions))]
        if not all(
            value.contents or not paths.size(value) for value in (embedding.inputs[1], *(s.target for s in fed))
        ):
            long = sum(paths.size(each.target) for each in fed) > max(embedding.inputs[1].shape)
            fact.skip_reason = _TOO_LARGE if long else fact.skip_reason
            continue
        found = list(_align_tokens(fact, embedding, fed))
        for scoring in fed[-MAX_CANDIDATES:] if not found and len(fed) > 1 else ():  # Heads may differ in offset.
            apart = _align_tokens(fact, embedding, [scoring])
            found += [dataclasses.replace(each, sole=False) for each in apart if each.evidence >= MIN_EVIDENCE]
        yield from found
    if not (fact.compared or fact.skip_reason) and _scores_its_vocabulary(flow, embeddings):
        fact.skip_reason = _NOT_FOLLOWED


def _scores_its_vocabulary(flow: Flow, embeddings: list[Operator]) -> bool:
    """Return whether the loss has many predictions for each sequence, each with a score for every input token."""
    for embedding in embeddings[:MAX_CANDIDATES]:
        tokens, sequences = embedding.inputs[0].shape[0], min(embedding.inputs[1].shape, default=1)
        head = (flow.operators[index] for index in flow.head)
        scores = [o.inputs[0] for o in head if o.name in ("_log_softmax", "_softmax", "logsumexp")]
        count = sum(paths.size(value) // tokens for value in scores if tokens in value.shape[1:])
        if count >= MIN_LENGTH * sequences and count > max(embedding.inputs[1].shape, default=1):
            return True
    return False


def _align_tokens(fact: Alignments, embedding: Operator, scorings: list[Scoring]) -> Iterator[Alignment]:
    """Yield the matches that hold for all of these scorings, which may be the chunks of one loss."""
    sequence, parts = embedding.inputs[1], list[tuple[Scoring, Located, list[float]]]()
    counts = Counter(target for scoring in scorings for target in scoring.target.contents)
    # A loss without `ignore_index` is masked afterwards, and one token may stand in for most of its targets.
    padding = next((token for token, count in counts.most_common(1) if 2 * count > counts.total() > MAX_TARGETS), None)
    room = MAX_TARGETS
    for scoring in reversed(scorings):
        contents, skipped = predictions.recorded_targets(fact.flow, scoring), (scoring.ignored, padding)
        places = [place for place, token in enumerate(contents) if token >= 0 and token not in skipped][-room:]
        located = predictions.locate(fact.flow, scoring, places, sequence.shape) if places else None
        if located is not None:
            parts.append((scoring, located, [contents[place] for place in places]))
            if not (room := room - len(places)):
                break
    if not parts:
        return
    fact.compared = True
    scoring, last, _ = parts[0]
    sizes = [size for axis, size in enumerate(last.whole.shape) if axis != last.feature_axis]
    # The model may have swapped the two axes, and if they are equally long, it is not known whether it has.
    for swapped in [each for each in (False, True) if sizes[:: -1 if each else 1] == list(sequence.shape)]:
        for axis in (each for each in (1, 0) if sequence.shape[each] >= MIN_LENGTH):
            along = axis ^ swapped
            targets = [
                (at[1 - along], at[along], token)
                for _, located, tokens in parts
                for at, token in zip(located.places, tokens, strict=True)
            ]
            same = (located for _, located, _ in parts if located.whole.storage == last.whole.storage)
            flat = {at[0] * sizes[1] + at[1]: (at[1 - along], at[along]) for each in same for at in each.places}
            for offset, evidence, filler in _offsets(sequence, axis, targets, fills=True):
                masked = {(row, position) for row, position, token in targets if token == filler}
                counted = {place: at for place, at in flat.items() if at not in masked}
                goal, length = (last.whole, last.feature_axis, last.before), sequence.shape[axis]
                yield Alignment(
                    scoring.site, scoring.target, *goal, sequence, embedding, axis, offset, length, counted, evidence
                )


def _of_numbers(fact: Alignments) -> Iterator[Alignment]:
    flow = fact.flow
    for loss in paths.losses(flow)[:MAX_CANDIDATES]:
        if loss.name not in paths.REGRESSIONS or loss.target is None or loss.input.shape != loss.target.shape:
            continue
        for call in (each for each in paths.training_calls(flow)[:1] if each.inputs):
            given = call.inputs[0]
            alike = len(given.shape) == 3 and given.shape == loss.target.shape
            itself = (given.storage, given.offset) == (loss.target.storage, loss.target.offset)
            if alike and not (itself or given.requires_grad or loss.target.requires_grad or given.contents):
                fact.skip_reason = fact.skip_reason or _TOO_LARGE
            for arrange in (_features_last, _channels_last) if given.contents and loss.target.contents else ():
                predicted, target, sequence = map(arrange, (loss.input, loss.target, given))
                if predicted and target and sequence and sequence.shape[2] == target.shape[2]:
                    enters = flow.operators[call.operators.start]
                    yield from _align_numbers(flow, loss, predicted, target, sequence, enters)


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


def _align_numbers(
    flow: Flow, loss: FunctionCall, predicted: Value, target: Value, sequence: Value, enters: Operator
) -> Iterator[Alignment]:
    items = _by_position(target)
    for axis in (1, 0):
        rows, steps = sequence.shape[1 - axis], sequence.shape[axis]
        length, rest = divmod(len(items), rows)
        start = 0 if length == steps else _first_prediction(flow, loss.input, steps, length)
        if rest or not MIN_LENGTH <= length <= steps or start is None:
            continue
        places = (divmod(place, length) if axis else divmod(place, rows)[::-1] for place in range(len(items)))
        counted = {place: (row, position + start) for place, (row, position) in enumerate(places)}
        targets = [(*at, items[place]) for place, at in counted.items()]
        for offset, evidence, _ in _offsets(sequence, axis, targets, fills=False):
            yield Alignment(
                loss.site, target, predicted, 2, loss.first, sequence, enters, axis, offset, length, counted, evidence
            )


def _by_position(value: Value) -> Sequence[object]:
    """Return the tokens of a batch of sequences, or its vectors of features, in order."""
    contents, width = value.contents, value.shape[2] if len(value.shape) == 3 else 1
    return contents if width == 1 else [contents[i : i + width] for i in range(0, len(contents), width)]


def _offsets(
    sequence: Value, axis: int, targets: Sequence[tuple[int, int, object]], *, fills: bool
) -> Iterator[tuple[int, float, object]]:
    """Yield each offset at which every target equals the input, with the evidence for it and the filler, if any.

    `targets` holds rows, positions and values. If `fills` is set, one value may differ from the inputs: it is the
    filler that the program has put in place of the masked targets.
    """
    inputs, steps, width = _by_position(sequence), sequence.shape[axis], sequence.shape[1]
    counts = Counter(inputs)
    for offset in OFFSETS:
        matched, filler = [], None
        for row, position, target in (each for each in targets if each[1] + offset < steps):
            given = inputs[row * width + position + offset if axis else (position + offset) * width + row]
            if given == target:
                matched.append(target)
            elif fills and filler in (None, target):
                filler = target
            else:
                break
        else:
            matched = [target for target in matched if target != filler]
            if len(set(matched)) > 1 or (matched and filler is None and len(matched) < MIN_LENGTH):
                yield offset, sum(math.log(len(inputs) / counts[target]) for target in matched), filler


def _first_prediction(flow: Flow, predictions: Value, steps: int, length: int) -> int | None:
    """Return the position of the first prediction, from the slice that cut the predictions to the targets' length."""
    for operator in paths.views_behind(flow, predictions):
        whole, part = operator.inputs[0], operator.outputs[0]
        for axis, sizes in enumerate(zip(whole.shape, part.shape, strict=False)):
            if operator.name == "slice" and sizes == (steps, length):
                return (part.offset - whole.offset) // whole.strides[axis]
    return None
