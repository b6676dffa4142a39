"""Keep the losses of ordinary steps on the accelerator, and fetch them together, so that no such step waits for it."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.loop import LateLoss
from gradsleuth.facts.subjects import Site

INTERVAL = 2048  # Steps between two fetches, from that step on. Before it, they come at the powers of two.

_NOT_EAGER = ("cpu", "xla", "lazy")  # The last two would compile a graph for each place in the store.


def is_on_device(loss: object) -> bool:
    """Whether it is one number that can be kept."""
    if type(loss) is not Tensor:
        return False
    with torch._C.DisableTorchFunction():
        if loss.is_cpu or loss.device.type in _NOT_EAGER:
            return False
        return values.has_plain_storage(loss) and loss.numel() == 1 and loss.is_floating_point()


def next_fetch(step: int) -> int:
    """The first step after `step` that begins with one."""
    return 1 << step.bit_length() if step < INTERVAL else (step // INTERVAL + 1) * INTERVAL


class DeferredLosses:
    def __init__(self) -> None:
        self.passes: list[tuple[int, Site | None, bool]] = []
        """The step, the line, and whether a factor was kept too."""
        self._store: Tensor | None = None

    def keep(self, step: int, site: Site | None, loss: Tensor, scale: Tensor | None) -> None:
        """`scale` is a GradScaler's factor in the loss."""
        if self.passes and self.passes[-1][0] == step:
            self.passes.pop()  # That pass failed.
        with values.unobserved():
            if self._store is None or (self._store.device != loss.device and not self.passes):
                self._store = torch.empty(2, INTERVAL, dtype=torch.float32, device=loss.device)
            store, place = self._store, len(self.passes)
            if place < INTERVAL and loss.device == store.device and (scale is None or scale.device == store.device):
                store[0, place].copy_(loss.view(()))
                if scale is not None:
                    store[1, place].copy_(scale.view(()))
                self.passes.append((step, site, scale is not None))

    def fetch(self) -> list[LateLoss]:
        passes, self.passes = self.passes, []
        if not passes or self._store is None:
            return []
        with values.unobserved():
            losses, scales = self._store.cpu()[:, : len(passes)].tolist()
        return [
            LateLoss(step, site, loss / scale if scaled else loss)
            for (step, site, scaled), loss, scale in zip(passes, losses, scales, strict=True)
            if scale or not scaled
        ]
