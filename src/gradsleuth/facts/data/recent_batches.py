"""The latest batches that the dataloaders have delivered, and the step that trained on each."""

import marshal
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Loader

MAX_BATCHES = 400  # A loss is judged at most 256 steps late, and a spike is followed for 64 steps.
MAX_AHEAD = 2  # Accelerate and hand-written prefetchers hold one batch back. More than this are skipped batches.
MAX_ACCUMULATED = 64  # The Trainer takes all batches of an update at once, before its first backward pass.


@dataclass(eq=False, slots=True)
class Epoch:
    """One iteration over a dataloader."""

    loader: Loader
    first_step: int = 0
    """The number of backward passes before its first batch."""
    ahead: int | None = None
    """How many more batches it gave at first than there were steps until the next. It is None until there is a next."""


class DeliveredBatch(NamedTuple):
    epoch: Epoch
    position: int
    """The batch's place in its epoch, counted from 1."""
    indices: list[int]
    """The indices of its samples in the dataloader's dataset. A stream has none."""


@dataclass(slots=True)
class RecentBatches(Fact):
    """Published once, when the first iteration over a dataloader begins. Capture keeps it up to date."""

    is_published: bool = False
    _entries: deque[tuple[int, Epoch, int, bytes]] = field(default_factory=lambda: deque(maxlen=MAX_BATCHES))

    def add(self, epoch: Epoch, step: int, position: int, indices: list[int] | None) -> None:
        """Note a batch that is delivered after `step` backward passes. Packed, an index takes 5 bytes and not 36."""
        if epoch.ahead is None:
            if position == 1:
                epoch.first_step = step
            elif step > epoch.first_step:
                epoch.ahead = position - 1 - (step - epoch.first_step)
            elif position > MAX_AHEAD + MAX_ACCUMULATED * epoch.loader.trains:
                return  # This is an evaluation, whose batches would push out all others.
        self._entries.append((step, epoch, position, marshal.dumps(indices)))

    def of(self, step: int) -> DeliveredBatch | None:
        """Return the batch of a step, or None if it is not known or the step has drawn on several dataloaders."""
        earlier = [e for e in self._entries if e[0] < step and (e[1].ahead is not None or e[1].loader.trains)]
        if not earlier:
            return None
        taken, epoch, position, _ = earlier[-1]
        together = [entry for entry in earlier if entry[0] == taken]
        if any(entry[1].loader is not epoch.loader for entry in together):
            return None
        if epoch.ahead is not None and 0 <= epoch.ahead <= MAX_AHEAD:  # Each step takes the oldest unused batch.
            used = min(entry[2] for entry in together if entry[1] is epoch) - 1 - epoch.ahead
            position = max(used, 0) + step - taken
        elif step - taken > 1 - min(epoch.ahead or 0, 0):  # A batch lasts for as many steps as the first one did.
            return None
        packed = next((entry[3] for entry in earlier if entry[1] is epoch and entry[2] == position), None)
        return None if packed is None else DeliveredBatch(epoch, position, marshal.loads(packed) or [])
