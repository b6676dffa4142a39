"""Track one parameter's weights from snapshot to snapshot, through a small sample of its elements."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.measurements import MaskedDrift


class Weights:
    """Detects whether a tensor has changed. A checksum backs up the sample until the sample has shown a change."""

    def __init__(self) -> None:
        self.sample: Tensor | None = None
        self._checksum: int | None = None
        self.ever_moved = False
        self._before_update: Tensor | None = None

    def resample(self, tensor: Tensor) -> bool | None:
        """Take a new sample, and return whether the tensor has changed since the previous one, or None if unknown."""
        tensor = values.shard(tensor)
        previous, self.sample = self.sample, values.sample(tensor)
        previous_checksum, self._checksum = self._checksum, None
        if previous is None or self.sample is None or previous.dtype != self.sample.dtype:
            return None
        if not values.same(previous, self.sample):
            self.ever_moved = True
            return True
        if self.ever_moved and self.sample.numel() == values.SAMPLE_SIZE:
            return False  # The sample has already shown that it catches this tensor's changes.
        self._checksum = values.checksum(tensor)
        if self._checksum is None:
            return False
        return None if previous_checksum is None else previous_checksum != self._checksum

    def note_update(self, before: Tensor) -> None:
        """Remember that an optimizer has moved the weights from the sample `before`."""
        if self._before_update is None:
            self._before_update = before

    def was_restored(self) -> bool:
        """Return whether the latest sample equals the weights before an optimizer moved them, and forget those."""
        before, self._before_update = self._before_update, None
        return before is not None and self.sample is not None and values.same(before, self.sample)


class Mask:
    """Finds the elements whose gradient the program zeroes on every step, as people do to freeze part of a tensor."""

    def __init__(self) -> None:
        self._computed: Tensor | None = None
        self._zeroed: Tensor | None = None
        self._passed: Tensor | None = None
        self._start: Tensor | None = None
        self._updates = 0

    def note_computed(self, gradient: Tensor) -> None:
        """Note the elements for which the backward pass has computed a gradient that is not zero."""
        sample = values.sample(gradient)
        if sample is not None:
            earlier, nonzero = self._computed, sample != 0
            self._computed = earlier | nonzero if earlier is not None and earlier.shape == nonzero.shape else nonzero

    def note_cleared(self) -> None:
        self._computed = None

    def note_applied(self, gradient: Tensor, weights: Tensor) -> None:
        """Compare the computed gradient with the sample that the optimizer got, when the weights were `weights`."""
        computed, self._computed = self._computed, None
        if computed is None or computed.shape != gradient.shape:
            return
        passed = gradient != 0
        zeroed = computed & ~passed
        if self._zeroed is None or self._passed is None or self._zeroed.shape != zeroed.shape:
            if not zeroed.any():
                return
            self._zeroed, self._passed, self._start, self._updates = zeroed, passed, weights, 0
        self._zeroed, self._passed = self._zeroed | zeroed, self._passed | passed
        self._updates += 1
        if (self._zeroed & self._passed).any():  # The mask varies, as with dropout or top-k of the gradient.
            self._zeroed = self._passed = self._start = None

    def drift(self, weights: Tensor | None) -> MaskedDrift | None:
        """Return how far the masked elements have moved, or None if they have stayed in place."""
        if self._zeroed is None or self._start is None or weights is None or weights.shape != self._start.shape:
            return None
        start, now = self._start[self._zeroed].double(), weights[self._zeroed].double()
        if (start != now).sum() * 2 <= start.numel() or not now.any():
            return None  # Most of the elements are unchanged, or all were set to zero, as in pruning.
        change = float(torch.dist(start, now) / start.norm().clamp_min(1e-30))
        return MaskedDrift(self._updates, start.numel() / weights.numel(), change)
