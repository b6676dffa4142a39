"""Tell which tensors an operator computes with, and which it only views, overwrites or takes a shape from."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradsleuth.capture.tape.custom_kernels import operands
from gradsleuth.facts.tape import Operator, Phase

_COPIES = ("clone", "_to_copy")
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")  # These copy every tensor.


def tensors_read(entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors whose values an operator of a forward pass uses."""
    # Outside any module, as in a `training_step`, only an operator that builds the graph is a part of the model.
    if entry.within is None and (entry.sequence is None or entry.name in _COPIES):
        return []
    if entry.phase is not Phase.FORWARD or (entry.within is not None and entry.within.kind in _WRAPPERS):
        return []
    return [] if entry.is_view else operands(entry.name, operator, args, kwargs)
