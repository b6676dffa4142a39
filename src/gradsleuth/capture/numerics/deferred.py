"""Keep the losses of ordinary steps on the accelerator and fetch them together, so that those steps never sync."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.loop import LateLoss
from gradsleuth.facts.subjects import Site

INTERVAL = 2048  # Losses are fetched at each power of two up to this step, and then once in this many steps.

_NOT_EAGER = ("cpu", "xla", "lazy")  # XLA and lazy tensors would compile a graph for each index of the buffer.


def is_on_device(loss: object) -> bool:
    """Return whether `loss` is a single number on an accelerator, which `DeferredLosses` can keep."""
    if type(loss) is not Tensor:
        return False
    with torch._C.DisableTorchFunction():
        if loss.is_cpu or loss.device.type in _NOT_EAGER:
            return False
        return values.has_plain_storage(loss) and loss.numel() == 1 and loss.is_floating_point()


def next_fetch(step: int) -> int:
    """Return the first step after `step` that begins with a fetch."""
    return 1 << step.bit_length() if step < INTERVAL else (step // INTERVAL + 1) * INTERVAL


class DeferredLosses:
    def __init__(self) -> None:
        self.passes: list[tuple[int, Site | None, bool]] = []
        """For each kept loss: its step, its line, and whether a loss scale was kept with it."""
        self._buffer: Tensor | None = None

    def keep(self, step: int, site: Site | None, loss: Tensor, scale: Tensor | None) -> None:
        """Copy `loss` into the buffer on its device. `scale` is the factor by which a `GradScaler` multiplied it."""
        if self.passes and self.passes[-1][0] == step:
            self.passes.pop()  # The earlier backward pass of this step raised an exception.
        with values.unobserved():
            if self._buffer is None or (self._buffer.device != loss.device and not self.passes):
                self._buffer = torch.empty(2, INTERVAL, dtype=torch.float32, device=loss.device)
            buffer, index = self._buffer, len(self.passes)
            if index < INTERVAL and loss.device == buffer.device and (scale is None or scale.device == buffer.device):
                buffer[0, index].copy_(loss.view(()))
                if scale is not None:
                    buffer[1, index].copy_(scale.view(()))
                self.passes.append((step, site, scale is not None))

    def fetch(self) -> list[LateLoss]:
        passes, self.passes = self.passes, []
        if not passes or self._buffer is None:
            return []
        with values.unobserved():
            losses, scales = self._buffer.cpu()[:, : len(passes)].tolist()
        return [
            LateLoss(step, site, loss / scale if scaled else loss)
            for (step, site, scaled), loss, scale in zip(passes, losses, scales, strict=True)
            if scale or not scaled
        ]
