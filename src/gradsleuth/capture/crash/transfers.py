"""Time the copies between devices in deep steps."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.core.patches import Leave
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase, Transfer

MAX_TIMED_BYTES = 4 << 20  # An upload is timed by copying at most this many bytes, and scaling the time up.
MAX_TIMED_UPLOADS = 64

_SYNCHRONISING = frozenset({"_local_scalar_dense", "nonzero", "masked_select", "equal"})


class Transfers:
    def __init__(self) -> None:
        self._uploads: dict[tuple[Site | None, int], float] = {}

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
                transfer.digest, transfer.seconds = _digest(tensor), self._time_upload(entry, tensor, target, size)
            return None
        start = time.perf_counter()

        def leave(_: object) -> None:
            transfer.seconds = time.perf_counter() - start

        return leave

    def _time_upload(self, entry: Operator, tensor: Tensor, target: torch.device, size: int) -> float:
        """Return the seconds for a separate upload, as the operator's own time includes the tape reading its result."""
        key = (entry.site, size)
        if key not in self._uploads and size and len(self._uploads) < MAX_TIMED_UPLOADS:
            sample = torch.zeros(min(size, MAX_TIMED_BYTES), dtype=torch.uint8, device="cpu")
            start = time.perf_counter()
            try:
                sample.to(target)
            # The device is full or absent, which the program's copy will report.
            except (RuntimeError, AssertionError):
                return 0.0
            self._uploads[key] = (time.perf_counter() - start) * size / len(sample)
        return self._uploads.get(key, 0.0)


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
