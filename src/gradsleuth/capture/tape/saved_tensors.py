"""Read what a graph's nodes have saved, without running any hook or checkpoint to get at it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import internals, statistics
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.numerics import NodeRecord, SavedTensor
from gradsleuth.facts.tape import Extent

_PREFIX = "_raw_saved_"
_FORMULAS: dict[str, Callable[..., Tensor]] = {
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
"""For singular nodes that save their input and not their result."""


_SHOWS_HOOKS = internals.find("torch._C._autograd.SavedTensor.unpack_hook") and not internals.lacks("saved tensors")
_hooks_used = False


def install(patches: Patches) -> None:
    """torch 2.9 does not say whether a saved tensor has a hook, so there nothing is read once any has been set."""

    def enter(args: list[Any], kwargs: dict[str, Any]) -> None:
        global _hooks_used
        _hooks_used = True

    global _hooks_used
    if not internals.offered("saved tensors", patches.boundary):
        _hooks_used = True
    elif not _SHOWS_HOOKS:
        _hooks_used = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        patches.observe(torch.autograd.graph.saved_tensors_hooks, "__enter__", enter)


def saved(node: Any, name: str) -> Tensor | None:
    try:
        raw: Any = getattr(node, _PREFIX + name, None)
    except RuntimeError:  # A list of them that has been freed.
        return None
    if type(raw).__name__ != "SavedTensor":  # A list of them comes as a tuple.
        return None
    tensor = None
    if _SHOWS_HOOKS:
        tensor = raw.data if raw.unpack_hook is None else None
    elif not _hooks_used:
        with contextlib.suppress(RuntimeError):  # Freed or overwritten, which backward itself will report.
            tensor = getattr(node, f"_saved_{name}")
    return tensor if isinstance(tensor, Tensor) else None


def saved_by_function(context: Any) -> tuple[Tensor | None, ...] | None:
    """A custom Function's `saved_tensors`. None where reading them would run a hook, or fail."""
    with contextlib.suppress(RuntimeError):  # Freed or overwritten, which backward itself will report.
        hooked = any(raw.unpack_hook for raw in context._raw_saved_tensors) if _SHOWS_HOOKS else _hooks_used
        return None if hooked else tuple(context.saved_tensors)
    return None


def everything_saved(node: Any) -> list[Tensor]:
    """What it still holds for its backward."""
    kind: Any = type(node)
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return [tensor for name in _saved_names(kind) if (tensor := saved(node, name)) is not None]
    return saved_list(node, "tensors")


def saved_list(node: Any, name: str) -> list[Tensor]:
    """Of several that were saved under one name, as a custom Function's are."""
    found = []
    with contextlib.suppress(RuntimeError):  # Freed or overwritten.
        if _SHOWS_HOOKS:
            found = [raw.data for raw in getattr(node, _PREFIX + name) if raw.unpack_hook is None]
        elif not _hooks_used:
            custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            found = getattr(node, "saved_tensors" if custom else f"_saved_{name}")
    return [tensor for tensor in found if tensor is not None]


def refusal(node: Any) -> tuple[str, Tensor | None] | None:
    """The error that running this node would raise over what it saved, with the tensor if that is still there."""
    kind: Any = type(node)
    custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    for name in ("tensors",) if custom else _saved_names(kind):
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
    index = {node: position for position, node in enumerate(nodes)}
    found = []
    for node in nodes:
        node_records = NodeRecord(
            type(node).__name__, node._sequence_nr(), [index.get(p) for p, _ in node.next_functions]
        )
        if node_records.name == "AccumulateGrad":
            node_records.parameter = registry.track(node.variable).parameter
        found.append(node_records)
    return found


def examine(node: Any, node_records: NodeRecord) -> None:
    """Call it inside `values.unobserved`, before the node has run or from its hook."""
    if node_records.parameter is not None:
        node_records.result = statistics.extent(node.variable)
        return
    kind: Any = type(node)
    tensors = {name: tensor for name in _saved_names(kind) if (tensor := saved(node, name)) is not None}
    for name, tensor in tensors.items():
        extent = statistics.extent(tensor)
        if name in ("result", "result0", "output"):
            node_records.result = extent
        elif not name.startswith("result") and (extent is not None or not tensor.numel()):
            flaws = statistics.flaws(tensor) if extent and not (extent.finite or tensor.requires_grad) else ""
            dtype = str(tensor.dtype).removeprefix("torch.")
            node_records.saved.append(
                SavedTensor(name, extent, tuple(tensor.shape), dtype, _maker(node, node_records, tensor), flaws)
            )
    node_records.empty = getattr(node, "_saved_self_sym_numel", None) == 0
    node_records.empty |= "self" in tensors and not tensors["self"].numel()
    if node_records.result is None and all(map(statistics.is_plain, tensors.values())):
        node_records.result = _recompute(node, node_records.name, tensors)


def _maker(node: Any, node_records: NodeRecord, tensor: Tensor) -> int | None:
    if not tensor.requires_grad:
        return None
    # Asking a stale view for its node would rebuild it, but then backward is about to raise anyway.
    maker = tensor.grad_fn
    for edge, (parent, _) in zip(node_records.edges, node.next_functions, strict=True):
        if parent is not None and (parent is maker or getattr(parent, "variable", None) is tensor):
            return edge
    return next((edge for edge in node_records.edges if edge is not None), None)


def _recompute(node: Any, name: str, tensors: dict[str, Tensor]) -> Extent | None:
    first, other = tensors.get("self"), tensors.get("other")
    if name in _FORMULAS and first is not None:
        return statistics.extent(_FORMULAS[name](first))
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


@functools.lru_cache(maxsize=512)
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(_PREFIX) for name in vars(kind) if name.startswith(_PREFIX))
