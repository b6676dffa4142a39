"""Time the copies between devices in deep steps."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import statistics, timer, values
from gradsleuth.capture.core.patches import Leave
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase, Transfer

TIMED_BYTES = 4 << 20  # The speed of uploads is measured once, on this many bytes.
MIN_TIMED_BYTES = 1 << 12  # That waits for the device, so it is left until such an upload is seen a third time.
MAX_REMEMBERED = 1024

_SYNCHRONISING = frozenset({"_local_scalar_dense", "nonzero", "masked_select", "equal"})


class Transfers:
    def __init__(self) -> None:
        self._uploaded: Counter[int | None] = Counter()
        self._seconds_a_byte: dict[torch.device, float] = {}
        self._quickest: dict[tuple[Site | None, int], float] = {}
        """The time of a line's download also holds the device's queued work, of which the quickest has the least."""

    def inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        if entry.name in ("_to_copy", "copy_") and isinstance(tensor := args[entry.name == "copy_"], Tensor):
            target = torch.device(kwargs.get("device") or args[0].device)
        elif entry.name in _SYNCHRONISING:
            tensor, target = args[0], torch.device("cpu")
        else:
            return None
        origin = tensor.device
        same = origin.type == target.type and target.index in (None, origin.index)
        if same or "meta" in (origin.type, target.type) or not values.has_plain_storage(tensor):
            return None
        size = 0 if entry.name in _SYNCHRONISING else tensor.numel() * tensor.element_size()
        transfer = entry.transfer = Transfer(str(origin), str(target), size)
        if tensor.is_cpu and entry.phase is not Phase.BACKWARD:
            with values.unobserved():
                transfer.digest = _digest(tensor)
                transfer.seconds = size * self._upload_speed(transfer, target)
            return None
        start = time.perf_counter()

        def leave(_: object) -> None:
            key, seconds = (entry.site, size), time.perf_counter() - start
            transfer.seconds = min(seconds, self._quickest.get(key, seconds))
            if key in self._quickest or len(self._quickest) < MAX_REMEMBERED:
                self._quickest[key] = transfer.seconds

        return leave

    def _upload_speed(self, transfer: Transfer, target: torch.device) -> float:
        """Return the seconds for a byte, from a separate upload, since the program's own may wait for queued work."""
        is_repeated = self._uploaded[transfer.digest] > 1 and transfer.size >= MIN_TIMED_BYTES
        if len(self._uploaded) >= MAX_REMEMBERED:
            self._uploaded.clear()
        self._uploaded[transfer.digest] += 1
        if is_repeated and target not in self._seconds_a_byte:
            sample = torch.zeros(TIMED_BYTES, dtype=torch.uint8, device="cpu")
            try:
                with timer.waiting():
                    sample[:1].to(target)  # This empties the queue.
                start = time.perf_counter()
                sample.to(target)
            # The device is full or absent, which the program's copy will report.
            except (RuntimeError, AssertionError):
                return 0.0
            self._seconds_a_byte[target] = (time.perf_counter() - start) / TIMED_BYTES
        return self._seconds_a_byte.get(target, 0.0)


def _digest(tensor: Tensor) -> int | None:
    """Return a hash of all of the tensor's bytes. It sums rows and columns, so that the position of a value matters."""
    if not statistics.is_plain(tensor):
        return None
    flat = tensor.detach().contiguous().view(-1)
    flat = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    width = max(int(len(flat) ** 0.5), 1)
    table, rest = flat[: len(flat) // width * width].view(-1, width), flat[len(flat) // width * width :]
    dtype = torch.int32  # The sums wrap around, and need no copy in a wider dtype.
    columns, rows = table.sum(0, dtype=dtype).tolist(), table.sum(1, dtype=dtype).tolist()
    return hash((tensor.shape, *columns, *rows, *rest.tolist()))
