"""Track one parameter's weights from snapshot to snapshot, through a small sample of its elements."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, values
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.measurements import MaskedDrift

_NO_SAMPLE: Readout[Tensor | None] = readings.known(None)


class Weights:
    """Detects whether a tensor has changed. A checksum backs up the sample until the sample has shown a change."""

    def __init__(self) -> None:
        self.reading: Readout[Tensor | None] = _NO_SAMPLE
        self._checksum: int | None = None
        self.ever_moved = False
        self._before_update: Tensor | None = None

    def resample(self, tensor: Tensor) -> Readout[bool | None]:
        """Take a new sample, and read whether the tensor has changed since the previous one, or None if unknown."""
        tensor = values.shard(tensor)
        previous, self.reading = self.reading, values.read_sample(tensor)
        differs = Readout(_differs, previous, self.reading)
        # Once the sample has shown a change, it is known to catch this tensor's changes.
        is_settled = self.ever_moved or (differs.is_ready and differs.get() is not False)
        return Readout(self._has_moved, differs, None if is_settled else values.read_checksum(tensor))

    def _has_moved(self, differs: bool | None, checksum: int | None) -> bool | None:
        previous_checksum, self._checksum = self._checksum, None
        self.ever_moved |= bool(differs)
        if differs is not False or self.ever_moved or checksum is None:
            return differs
        self._checksum = checksum
        return None if previous_checksum is None else previous_checksum != checksum

    def note_update(self, before: Tensor) -> None:
        """Remember that an optimizer has moved the weights from the sample `before`."""
        if self._before_update is None:
            self._before_update = before

    def was_restored(self, sample: Tensor | None) -> bool:
        """Return whether a sample equals the weights before an optimizer moved them, and forget those."""
        before, self._before_update = self._before_update, None
        return before is not None and sample is not None and values.same(before, sample)


def _differs(previous: Tensor | None, sample: Tensor | None) -> bool | None:
    if previous is None or sample is None or previous.dtype != sample.dtype:
        return None
    return not values.same(previous, sample)


class Mask:
    """Finds the elements whose gradient the program zeroes on every step, as people do to freeze part of a tensor."""

    def __init__(self) -> None:
        self._computed: Tensor | None = None
        self._zeroed: Tensor | None = None
        self._passed: Tensor | None = None
        self._start: Tensor | None = None
        self._updates = 0

    def note_computed(self, sample: Tensor | None) -> None:
        """Note the elements of a gradient's sample for which the backward pass has computed something but zero."""
        if sample is not None:
            earlier = self._computed
            self._computed = sample if earlier is None or earlier.shape != sample.shape else earlier.logical_or(sample)

    def note_cleared(self) -> None:
        self._computed = None

    def note_applied(self, gradient: Tensor, weights: Tensor, *, has_zeros: bool) -> None:
        """Compare the computed gradient with the sample that the optimizer got, when the weights were `weights`."""
        computed, self._computed = self._computed, None
        if computed is None or computed.shape != gradient.shape or not (has_zeros or self._zeroed is not None):
            return
        passed = gradient != 0
        zeroed = computed.logical_and(~passed)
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
