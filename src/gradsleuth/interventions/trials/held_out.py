"""Keep some of the program's samples out of the trials, so that learning can be told from learning by heart."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.subject import Subject

MAX_BATCHES = 8  # At most this many batches are held out,
ENOUGH_SAMPLES = 128  # or fewer if they hold this many samples,
MAX_SHARE = 0.25  # and at most this share of all samples.
KEY_LENGTH = 256  # Samples are the same if about this many of their numbers are.


class SplitBatches(NamedTuple):
    training: list[StepBatch]
    held_out: list[StepBatch]
    unseen: int
    """The number of held-out samples that are known to be in no training batch."""


def split(subject: Subject) -> SplitBatches:
    """Hold out batches from all over the run. A batch that has to lose samples repeats others, and keeps its size."""
    batches, main = [batch for _, batch in subject.batches], subject.input
    spread = [*range(0, len(batches), len(batches) // MAX_BATCHES + 1)]
    if main is None or subject.outside_data or any(None in each.axes or not each.size for each in batches):
        others = [each for index, each in enumerate(batches) if index not in spread]
        return SplitBatches(others or batches, [batches[index] for index in spread], 0)
    keys = [_keys(each, main) for each in batches]
    room = int(MAX_SHARE * len(set(itertools.chain(*keys))))
    held: set[Hashable] = set()
    held_out = []
    for index in spread:
        new = [key for key in dict.fromkeys(keys[index]) if key not in held]
        is_enough = len(held) >= min(room, ENOUGH_SAMPLES)
        if not is_enough and len(new := new[: room - len(held)]) >= min(2, batches[index].size):
            held.update(new)
            held_out.append(_only(batches[index], keys[index], set(new)))
    training = [_only(batch, own, set(own) - held) for batch, own in zip(batches, keys, strict=True) if set(own) - held]
    return SplitBatches(training, held_out or batches[:1], len(held))


def _only(batch: StepBatch, keys: list[Hashable], wanted: set[Hashable]) -> StepBatch:
    rows = [row for row, key in enumerate(keys) if key in wanted]
    return batch if len(rows) == batch.size else batch.rows([*itertools.islice(itertools.cycle(rows), batch.size)])


def _keys(batch: StepBatch, index: int) -> list[Hashable]:
    """Return a key for each sample. A run of equal tokens counts once, so that the amount of padding does not."""
    rows = batch.by_sample(index).reshape(batch.size, -1).cpu()
    parts = (row if row.is_floating_point() or row.is_complex() else row.unique_consecutive() for row in rows)
    return [hash(tuple(each[:: len(each) // KEY_LENGTH + 1].tolist())) for each in parts]
