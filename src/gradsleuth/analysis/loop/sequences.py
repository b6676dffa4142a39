"""Split batches of tokens into sequences, without their padding, and say which tokens of each are targets."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph.alignment import Alignments
from gradsleuth.facts.base import Fact, on
from gradsleuth.facts.data.tokens import TokenBatch, TokenRow, Vocabulary
from gradsleuth.facts.subjects import Site

UNPREDICTED = 2  # Up to this many first tokens may be no target without being a prompt, as the start token is not.


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One row without its padding or, if the model is given positions that start again, one example of a packed row."""

    ids: list[int]
    trained: bytes
    """For each token, 1 if it is a target, and otherwise 0."""
    length: int
    """The number of these tokens that the model reads. The last target may lie beyond them."""

    @property
    def first(self) -> int:
        """The index of the first target, or -1 if there is none. So with `last`."""
        return self.trained.find(1)

    @property
    def last(self) -> int:
        return self.trained.rfind(1)

    @property
    def has_masked_prompt(self) -> bool:
        return self.first > UNPREDICTED

    def targets(self) -> list[int]:
        return list(itertools.compress(self.ids, self.trained))


@dataclass
class Sequences(Fact):
    """The sequences of one `TokenBatch`."""

    source: TokenBatch
    found: list[TokenSequence]
    padding: int = 0
    """The number of positions of padding."""
    padding_targets: int = 0
    """How many of those are targets. The first after a sequence is not counted, since it serves as an end token."""

    @property
    def vocabulary(self) -> Vocabulary:
        return self.source.vocabulary

    @property
    def has_attention_mask(self) -> bool:
        return self.source.rows[0].attended is not None


class TokenView:
    def __init__(self) -> None:
        self.loss_site: Site | None = None
        """The line of the language model's loss, once a tape has shown it."""
        self._predicts = self._read = False

    @property
    def is_unreadable(self) -> bool:
        """Whether a tape has shown a model that predicts its tokens, and yet the targets of no batch could be read."""
        return self._predicts and not self._read

    @on(Alignments)
    def on_alignments(self, fact: Alignments) -> None:
        for each in fact.found:
            if each.tokens and each.offset:
                self._predicts, self.loss_site = True, each.site

    @on(TokenBatch)
    def on_token_batch(self, batch: TokenBatch) -> list[Fact]:
        self._read |= batch.predicts or batch.rewarded
        return [_split(batch)] if batch.rows else []


def _split(batch: TokenBatch) -> Sequences:
    fact, filler = Sequences(batch, []), _filler(batch)
    spans = [_text_of(row, batch, filler) for row in batch.rows]
    # If the end token also pads, a program may take it for padding. Even the longest row then has one of them.
    rooms = [len(row.ids) - stop - row.ids[stop:].count(-1) for row, (_, stop) in zip(batch.rows, spans, strict=True)]
    hides_end = batch.vocabulary.size is not None and (batch.rows[0].attended is None or min(rooms) == 1)
    last_ids = (row.ids[max(stop - 1, 0) : stop + 1] for row, (_, stop) in zip(batch.rows, spans, strict=True))
    hides_end = hides_end and not any(map(batch.vocabulary.ends.isdisjoint, last_ids))
    for row, (start, stop) in zip(batch.rows, spans, strict=True):
        while stop < len(row.ids) and row.trained[stop] and row.ids[stop] != filler:
            stop += 1
        ended = stop > start and row.ids[stop - 1] in batch.vocabulary.ends
        if start < stop < len(row.ids) and not ended and row.ids[stop] in batch.vocabulary.ends:
            stop += bool(row.trained[stop] or hides_end)
        fact.padding += start + max(batch.length - stop, 0)
        fact.padding_targets += row.trained.count(1, 0, start) + row.trained.count(1, stop + 1)
        for begin, end in itertools.pairwise([start, *_restarts(row, start, stop), stop]) if start < stop else ():
            fact.found.append(TokenSequence(row.ids[begin:end], row.trained[begin:end], min(end, batch.length) - begin))
    return fact


def _filler(batch: TokenBatch) -> int | None:
    """Return the id that pads: the one behind the mask, or one that is repeated at the end of rows to no purpose."""
    last, known = batch.length - 1, {batch.vocabulary.padding, *batch.vocabulary.ends}
    seen: Counter[int] = Counter()
    for row in batch.rows:
        if row.attended is not None:
            seen.update(row.ids[at] for at in (0, last) if not row.attended[at])
        elif last and row.ids[last] == row.ids[last - 1] and (row.ids[last] in known or not row.trained[last]):
            seen[row.ids[last]] += 1
    return seen.most_common(1)[0][0] if seen else batch.vocabulary.padding


def _text_of(row: TokenRow, batch: TokenBatch, filler: int | None) -> tuple[int, int]:
    """Return where the input begins and ends, without the padding on either side."""
    if row.attended is not None:
        return max(row.attended.find(1), 0), row.attended.rfind(1) + 1
    start, stop, padding = 0, batch.length, batch.vocabulary.padding
    while stop and (row.ids[stop - 1] == filler or row.ids[stop - 1] < 0):
        stop -= 1
    while start < stop and row.ids[start] == padding != batch.vocabulary.start:
        start += 1
    return start, stop


def _restarts(row: TokenRow, start: int, stop: int) -> Iterator[int]:
    while row.starts is not None and (start := row.starts.find(1, start + 1, stop)) > 0:
        yield start
