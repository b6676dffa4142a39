"""Read what a graph's nodes have saved, without running any hook or checkpoint to get at it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import internals, statistics
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import device_names
from gradsleuth.facts.numerics import NodeRecord, SavedTensor
from gradsleuth.facts.tape import Extent

_PREFIX = "_raw_saved_"
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "LogBackward0": torch.log,
    "Log2Backward0": torch.log2,
    "Log10Backward0": torch.log10,
    "Log1PBackward0": torch.log1p,
    "AcosBackward0": torch.acos,
    "AsinBackward0": torch.asin,
    "AtanhBackward0": torch.atanh,
    "AcoshBackward0": torch.acosh,
    "LogitBackward0": torch.logit,
    "LgammaBackward0": torch.lgamma,
    "CoshBackward0": torch.cosh,
    "SinhBackward0": torch.sinh,
}
"""The forward functions of the nodes that can fail, and that save their input but not their result."""

_UNPACK_HOOK = internals.find("torch._C._autograd.SavedTensor.unpack_hook")
_SHOWS_HOOKS = _UNPACK_HOOK and not internals.missing_api("saved tensors")
_hooks_used = False


def install(patches: Patches) -> None:
    """Watch for saved-tensor hooks. torch 2.9 does not say which tensors have one, so any hook stops all reading."""

    def enter(args: list[Any], kwargs: dict[str, Any]) -> None:
        global _hooks_used
        _hooks_used = True

    global _hooks_used
    if not internals.is_available("saved tensors", patches.boundary):
        _hooks_used = True
    elif not _SHOWS_HOOKS:
        _hooks_used = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        patches.observe(torch.autograd.graph.saved_tensors_hooks, "__enter__", enter)


def saved(node: Any, name: str) -> Tensor | None:
    """Return the tensor that a node saved under `name`, or None if it cannot be read safely."""
    try:
        raw: Any = getattr(node, _PREFIX + name, None)
    except RuntimeError:  # The name is that of a list of tensors, which has been freed.
        return None
    if type(raw).__name__ != "SavedTensor":  # A list of tensors comes as a tuple.
        return None
    tensor = None
    if _SHOWS_HOOKS:
        tensor = raw.data if raw.unpack_hook is None else None
    elif not _hooks_used:
        with contextlib.suppress(RuntimeError):  # Backward itself will report a freed or overwritten tensor.
            tensor = getattr(node, f"_saved_{name}")
    return tensor if isinstance(tensor, Tensor) else None


def saved_by_function(context: Any) -> tuple[Tensor | None, ...] | None:
    """Return a custom Function's `saved_tensors`, or None if reading them would run a hook or fail."""
    with contextlib.suppress(RuntimeError):  # Backward itself will report a freed or overwritten tensor.
        hooked = any(raw.unpack_hook for raw in context._raw_saved_tensors) if _SHOWS_HOOKS else _hooks_used
        return None if hooked else tuple(context.saved_tensors)
    return None


def everything_saved(node: Any) -> list[Tensor]:
    """Return the tensors that a node still holds for its backward, apart from the lists of a built-in node."""
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return _saved_list(node, "tensors")
    return [tensor for name in _saved_names(node.__class__) if (tensor := saved(node, name)) is not None]


def saved_with_lists(node: Any) -> Iterator[Tensor]:
    """Yield all the tensors that a node still holds, including lists such as the indices of `IndexBackward`."""
    for name in sorted(_saved_names(node.__class__)):
        try:
            raw = getattr(node, _PREFIX + name)
        except RuntimeError:  # The backward pass has freed this list of saved tensors.
            continue
        if isinstance(raw, tuple):
            yield from _saved_list(node, name)
        elif (tensor := saved(node, name)) is not None:
            yield tensor


def _saved_list(node: Any, name: str) -> list[Tensor]:
    """Return the tensors that a node saved under one name, as a custom Function does."""
    found = []
    with contextlib.suppress(RuntimeError):  # The tensors may have been freed or overwritten.
        if _SHOWS_HOOKS:
            found = [raw.data for raw in getattr(node, _PREFIX + name) if raw.unpack_hook is None]
        elif not _hooks_used:
            custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            found = getattr(node, "saved_tensors" if custom else f"_saved_{name}")
    return [tensor for tensor in found if tensor is not None]


def unpack_error(node: Any) -> tuple[str, Tensor | None] | None:
    """Return the error that this node would raise about a saved tensor, and that tensor if it still exists."""
    custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    for name in _saved_names(node.__class__):
        entries: list[Any] = []
        try:
            raw = getattr(node, _PREFIX + name)
            entries = list(raw) if isinstance(raw, tuple) else [raw]
            if not (any(each.unpack_hook is not None for each in entries) if _SHOWS_HOOKS else _hooks_used):
                getattr(node, "saved_tensors" if custom else f"_saved_{name}")
        except RuntimeError as error:
            return str(error), entries[0].data if _SHOWS_HOOKS and len(entries) == 1 else None
    return None


def outline(nodes: list[Any], registry: ParameterRegistry) -> list[NodeRecord]:
    """Return a record of each node's name and edges, without reading any tensor."""
    index = {node: position for position, node in enumerate(nodes)}
    found = []
    for node in nodes:
        edges = [index.get(parent) for parent, _ in node.next_functions]
        record = NodeRecord(device_names.of_node(node), node._sequence_nr(), edges)
        if record.name == "AccumulateGrad":
            record.parameter = registry.track(node.variable).parameter
        found.append(record)
    return found


def examine(node: Any, record: NodeRecord) -> None:
    """Fill `record` from the saved tensors. Call this inside `values.unobserved`, before the node frees them."""
    if record.parameter is not None:
        record.result = statistics.extent(node.variable)
        return
    tensors = {name: tensor for name in _saved_names(node.__class__) if (tensor := saved(node, name)) is not None}
    for name, tensor in tensors.items():
        extent = statistics.extent(tensor)
        if name in ("result", "result0", "output"):
            record.result = extent
        elif not name.startswith("result") and (extent is not None or not tensor.numel()):
            is_bad_input = extent and not (extent.finite or tensor.requires_grad)
            flaws = statistics.describe_non_finite(tensor) if is_bad_input else ""
            dtype, producer = str(tensor.dtype).removeprefix("torch."), _producer(node, record, tensor)
            record.saved.append(SavedTensor(name, extent, tuple(tensor.shape), dtype, producer, flaws))
    record.empty = getattr(node, "_saved_self_sym_numel", None) == 0
    record.empty |= "self" in tensors and not tensors["self"].numel()
    if record.result is None and all(map(statistics.is_plain, tensors.values())):
        record.result = _recompute(node, record.name, tensors)


def _producer(node: Any, record: NodeRecord, tensor: Tensor) -> int | None:
    """Return the index of the node that computed a saved tensor."""
    if not tensor.requires_grad:
        return None
    # Asking a stale view for its node would rebuild it, but then backward is about to raise anyway.
    producer = tensor.grad_fn
    for edge, (parent, _) in zip(record.edges, node.next_functions, strict=True):
        if parent is not None and (parent is producer or getattr(parent, "variable", None) is tensor):
            return edge
    return next((edge for edge in record.edges if edge is not None), None)


def _recompute(node: Any, name: str, tensors: dict[str, Tensor]) -> Extent | None:
    first, other = tensors.get("self"), tensors.get("other")
    if name in FORMULAS and first is not None:
        return statistics.extent(FORMULAS[name](first))
    if name == "PowBackward0" and first is not None:
        return statistics.extent(first.pow(node._saved_exponent))
    if name == "DivBackward0" and other is not None:
        if first is not None:
            return statistics.extent(first / other)
        return Extent(math.nan, math.nan) if not other.all() else None
    weight = tensors.get("total_weight")
    if name.startswith("NllLoss") and weight is not None and node._saved_reduction == 1 and not weight.any():
        return Extent(math.nan, math.nan)
    return None


@functools.lru_cache(maxsize=1024)
def _saved_names(node_type: Any) -> tuple[str, ...]:
    """Return the names of a node type's saved tensors, including those that a custom Function's node inherits."""
    names = (name for base in node_type.__mro__ for name in vars(base))
    return tuple(name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX))
