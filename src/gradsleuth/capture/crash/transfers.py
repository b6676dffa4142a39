"""Time the copies between devices on taped steps, and note where modules are moved."""

from __future__ import annotations

import time
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import module_inspection, statistics, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Leave, Patches
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase, Transfer

PROBE_BYTES = 4 << 20  # Uploaded again to time a copy. A larger one is scaled up from this much.
MAX_PROBES = 64

_WAITS = frozenset({"_local_scalar_dense", "nonzero", "masked_select", "equal"})


class Transfers:
    def __init__(self) -> None:
        self.moved_at: Site | None = None
        self._uploads: dict[tuple[Site | None, int], float] = {}

    def install(self, patches: Patches) -> None:
        patches.observe(nn.Module, "_apply", self._converting)

    def inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        if entry.name in ("_to_copy", "copy_") and isinstance(tensor := args[entry.name == "copy_"], Tensor):
            target = torch.device(kwargs.get("device") or args[0].device)
        elif entry.name in _WAITS:
            tensor, target = args[0], torch.device("cpu")
        else:
            return None
        origin = tensor.device
        same = origin.type == target.type and target.index in (None, origin.index)
        if same or "meta" in (origin.type, target.type) or not values.has_plain_storage(tensor):
            return None
        size = 0 if entry.name in _WAITS else tensor.numel() * tensor.element_size()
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
        """The operator's own time would include the tape's look at its result."""
        key = (entry.site, size)
        if key not in self._uploads and size and len(self._uploads) < MAX_PROBES:
            probe = torch.zeros(min(size, PROBE_BYTES), dtype=torch.uint8, device="cpu")
            start = time.perf_counter()
            try:
                probe.to(target)
            except (RuntimeError, AssertionError):  # Full or absent, which the program's own copy will report.
                return 0.0
            self._uploads[key] = (time.perf_counter() - start) * size / len(probe)
        return self._uploads.get(key, 0.0)

    def _converting(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        module = args[0]
        before = _device(module)

        def leave(_: object) -> None:
            if _device(module) != before:
                self.moved_at = user_site()

        return None if before is None else leave


def _device(module: nn.Module) -> torch.device | None:
    """Of its own parameters."""
    with torch._C.DisableTorchFunction():
        return next((tensor.device for _, tensor, plain in module_inspection.tensors(module) if not plain), None)


def _digest(tensor: Tensor) -> int | None:
    """Of every byte, by sums that tell where in the tensor each one lies."""
    if not statistics.is_plain(tensor):
        return None
    flat = tensor.detach().contiguous().view(-1)
    flat = flat.view({1: torch.uint8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    width = max(int(len(flat) ** 0.5), 1)
    table, rest = flat[: len(flat) // width * width].view(-1, width), flat[len(flat) // width * width :]
    kind = torch.int32  # Wraps round, and needs no wider copy.
    return hash((tensor.shape, *table.sum(0, dtype=kind).tolist(), *table.sum(1, dtype=kind).tolist(), *rest.tolist()))
