"""Send the losses of ordinary steps from an accelerator to the host, without ever waiting for them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.capture.core import timer, values
from gradsleuth.capture.numerics.weak_points import PassReadings
from gradsleuth.facts.subjects import Site

MAX_IN_FLIGHT = 2048  # A device's queue is far shorter than this, so the limit only bounds our memory.

_NOT_EAGER = ("cpu", "xla", "lazy")  # XLA and lazy tensors would compile a graph for each copy.


def is_on_device(loss: object) -> bool:
    """Return whether `loss` is a single number on an accelerator, which `DeferredLosses` can send."""
    if type(loss) is not Tensor:
        return False
    with torch._C.DisableTorchFunction():
        if loss.is_cpu or loss.device.type in _NOT_EAGER:
            return False
        return values.has_plain_storage(loss) and loss.numel() == 1 and loss.is_floating_point()


@dataclass(slots=True)
class DeferredPass:
    """One backward pass. Its `loss` and the numbers of its `readings` are filled in when they have arrived."""

    step: int
    site: Site | None
    updates: int
    """The number of optimizer steps before this pass."""
    scaled: bool
    readings: PassReadings
    is_read: bool
    """The loss was read before the pass, and has been published with it."""
    loss: float = 0.0


class DeferredLosses:
    def __init__(self) -> None:
        self._in_flight: deque[tuple[DeferredPass, Tensor, torch.Event]] = deque()

    def send(self, sent: DeferredPass, loss: Tensor, scale: Tensor | None) -> None:
        """Queue one copy of the loss and the readings. `scale` is the factor by which a `GradScaler` multiplied it."""
        queued, device = sent.readings.take_queued(), loss.device
        if len(self._in_flight) >= MAX_IN_FLIGHT or (scale is not None and scale.device != device):
            return
        with values.unobserved():
            true_loss = (loss.detach() if scale is None else loss.detach() / scale).view(())
            # The copy is queued before anything that the program may later do to the loss in place.
            row = torch.stack([true_loss.float(), *queued]) if queued else true_loss
            on_host, event = row.to("cpu", non_blocking=True), torch.Event(device)
            event.record(torch.accelerator.current_stream(device))
        self._in_flight.append((sent, on_host, event))

    def receive(self, *, wait: bool) -> Iterator[DeferredPass]:
        """Yield the passes that have arrived, in order, or with `wait` all of them."""
        in_flight = self._in_flight
        for _, _, event in reversed(in_flight) if wait else ():
            if not event.query():
                with timer.waiting():
                    event.synchronize()
        while in_flight and in_flight[0][2].query():
            arrived, on_host, _ = in_flight.popleft()
            with values.unobserved():
                arrived.loss, *arrived.readings.numbers = on_host.reshape(-1).tolist()
            yield arrived
