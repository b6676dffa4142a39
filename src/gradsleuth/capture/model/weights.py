"""Follow one parameter's values from look to look, through a small sample."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.measurements import MaskedDrift


class Weights:
    """Tells whether a tensor has changed. "No" is said only when the whole tensor has been compared."""

    def __init__(self) -> None:
        self.sample: Tensor | None = None
        self._checksum: int | None = None
        self._ever_moved = False
        self._before_update: Tensor | None = None

    def look(self, tensor: Tensor) -> bool | None:
        """Whether it moved since the previous look. None if that is not known."""
        tensor = values.shard(tensor)
        previous, self.sample = self.sample, values.sample(tensor)
        previous_checksum, self._checksum = self._checksum, None
        if previous is None or self.sample is None or previous.dtype != self.sample.dtype:
            return None
        if not values.same(previous, self.sample):
            self._ever_moved = True
            return True
        if self._ever_moved and self.sample.numel() == values.SAMPLE_SIZE:
            return False  # The sample has shown that it catches this tensor's moves.
        self._checksum = values.checksum(tensor)
        if self._checksum is None:
            return False
        return None if previous_checksum is None else previous_checksum != self._checksum

    def note_update(self, before: Tensor) -> None:
        """An optimizer has moved it from `before`."""
        if self._before_update is None:
            self._before_update = before

    def was_restored(self) -> bool:
        """Whether the latest look found it back where it was before the optimizer moved it."""
        before, self._before_update = self._before_update, None
        return before is not None and self.sample is not None and values.same(before, self.sample)


class Mask:
    """Finds elements whose gradient the program wipes on every step, as people do to freeze part of one."""

    def __init__(self) -> None:
        self._computed: Tensor | None = None
        self._wiped: Tensor | None = None
        self._passed: Tensor | None = None
        self._start: Tensor | None = None
        self._updates = 0

    def note_computed(self, gradient: Tensor) -> None:
        """Backward produced this gradient."""
        sample = values.sample(gradient)
        if sample is not None:
            nonzero = sample != 0
            fits = self._computed is not None and self._computed.shape == nonzero.shape
            self._computed = self._computed | nonzero if self._computed is not None and fits else nonzero

    def note_cleared(self) -> None:
        self._computed = None

    def note_applied(self, gradient: Tensor, weights: Tensor) -> None:
        """The optimizer was given this sample of the gradient, with the weights at `weights`."""
        computed, self._computed = self._computed, None
        if computed is None or computed.shape != gradient.shape:
            return
        passed = gradient != 0
        wiped = computed & ~passed
        if self._wiped is None or self._passed is None or self._wiped.shape != wiped.shape:
            if not wiped.any():
                return
            self._wiped, self._passed, self._start, self._updates = wiped, passed, weights, 0
        self._wiped, self._passed = self._wiped | wiped, self._passed | passed
        self._updates += 1
        if (self._wiped & self._passed).any():  # Not a fixed mask, but dropout or top-k of the gradient.
            self._wiped = self._passed = self._start = None

    def drift(self, weights: Tensor | None) -> MaskedDrift | None:
        if self._wiped is None or self._start is None or weights is None:
            return None
        if weights.shape != self._start.shape:
            return None
        start, now = self._start[self._wiped].double(), weights[self._wiped].double()
        if (start != now).sum() * 2 <= start.numel() or not now.any():
            return None  # Mostly in place, or put to zero as pruning does.
        change = float(torch.dist(start, now) / start.norm().clamp_min(1e-30))
        return MaskedDrift(self._updates, start.numel() / weights.numel(), change)
