"""Tell which tensors an operator computes with, and which it only views, overwrites or takes a shape from."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from gradsleuth.facts.tape import Operator, Phase

_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_UPDATES = frozenset({"add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addmm_"})
_COPIES = ("clone", "_to_copy")
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")  # These copy every tensor.


def tensors_read(entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors whose values an operator of a forward pass uses."""
    # Outside any module, as in a `training_step`, only an operator that builds the graph is a part of the model.
    if entry.within is None and (entry.sequence is None or entry.name in _COPIES):
        return []
    if entry.phase is not Phase.FORWARD or (entry.within is not None and entry.within.kind in _WRAPPERS):
        return []
    if entry.is_view or entry.name.endswith(_SHAPE_ONLY) or not hasattr(operator, "_schema"):
        return []
    found = []
    for position, formal in enumerate(operator._schema.arguments):
        given: Any = args[position] if position < len(args) else kwargs.get(formal.name)
        is_written = formal.alias_info is not None and formal.alias_info.is_write
        if position == 0 and kwargs.get("beta") == 0:
            continue  # `addmm` and its like then ignore their first argument.
        if not is_written or (entry.name in _UPDATES and entry.numbers != (0.0,)):
            found += [each for each in (given if type(given) in (list, tuple) else [given]) if isinstance(each, Tensor)]
    return found
