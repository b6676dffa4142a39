"""Find the nodes of a graph whose gradient can fail while the loss is finite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsleuth.capture.core import values
from gradsleuth.capture.tape import device_names, graph, saved_tensors
from gradsleuth.facts.subjects import Site

MAX_HOOKS = 32  # At most this many nodes of one graph are hooked, those nearest to the loss first.
MAX_SITES = 64  # The graphs of at most this many lines that call backward are remembered.
SELECTION_REACH = 3  # This many nodes behind a selection, such as `torch.where`, count as affected by it.

_SINGULAR = (
    *("Sqrt", "Rsqrt", "LogBackward", "Log2", "Log10", "Log1P", "Logit", "Reciprocal", "Div", "Pow", "ExpBackward"),
    *("Acos", "Asin", "Atanh", "Atan2", "Angle", "Hypot", "Std", "Xlogy", "Logsumexp", "Logcumsumexp", "Erfinv"),
    *("LinalgSvd", "LinalgEig", "LinalgQr", "LinalgCholesky", "LinalgSlogdet", "LinalgDet", "CtcLoss"),
)
_AWAY_FROM_ZERO = ("AddBackward", "ClampMin", "ClampBackward")
_MASKING = ("MaskedFill", "Where", "Add", "Baddbmm", "IndexPut")
_SELECTIONS = ("Where", "Nansum", "NanToNum", "MaskedSelect", "IndexBackward")


@dataclass(slots=True)
class _Layout:
    """The positions of the singular nodes in the walk of one line's graph, and the node types up to the last."""

    types: list[type]
    positions: list[int]


class Singularities:
    """A line's graph seldom changes, so it is walked only as far as its last singular node was the time before."""

    def __init__(self) -> None:
        self._layouts: dict[Site | None, _Layout] = {}

    def expected(self, site: Site | None) -> bool:
        """Return whether the graph of this line had any singular node when it was last walked."""
        return site in self._layouts and bool(self._layouts[site].positions)

    def find(self, roots: Sequence[Any], site: Site | None, *, afresh: bool) -> list[Any]:
        layout = None if afresh else self._layouts.get(site)
        if layout is not None:
            nodes = graph.walk(roots, most=len(layout.types))
            if [type(node) for node in nodes[: len(layout.types)]] == layout.types:
                return [nodes[position] for position in layout.positions]
        nodes = graph.walk(roots)
        with values.unobserved():
            positions = _singular_positions(nodes)
        if site in self._layouts or len(self._layouts) < MAX_SITES:
            self._layouts[site] = _Layout([type(node) for node in nodes[: max(positions, default=-1) + 1]], positions)
        return [nodes[position] for position in positions]


def _singular_positions(nodes: list[Any]) -> list[int]:
    """Include the nodes just behind a selection, which multiply its zero gradients by the values that it left out."""
    found, masked, behind = [], [], dict[Any, int]()
    for position, node in enumerate(nodes):
        name, parents = device_names.of_node(node), [parent for parent, _ in node.next_functions]
        if name.startswith("Softmax") and type(parents[0]).__name__.startswith(_MASKING):
            masked.append(position)
        reach = SELECTION_REACH if name.startswith(_SELECTIONS) else behind.get(node, 0) - 1
        behind.update((parent, reach) for parent in parents if reach > 0)
        if _is_singular(node, name, parents) or (node in behind and name.startswith(("Mul", "Pow", "MseLoss"))):
            found.append(position)
    # The softmax of a fully masked row is NaN, and a loss that ignores padding does not show that.
    return sorted(found[:MAX_HOOKS] + masked[:1])


def _is_singular(node: Any, name: str, parents: list[Any]) -> bool:
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        return not node._forward_cls.__module__.startswith("torch.")  # type: ignore[attr-defined]
    if not name.startswith(_SINGULAR):
        return False
    if name == "PowBackward0" and getattr(node, "_saved_exponent", 0).real >= 1:
        return False
    if name.startswith("Div"):
        divisor = saved_tensors.saved(node, "other")
        if len(parents) < 2 or parents[1] is None:
            return divisor is not None and divisor.numel() > 1
        parents = parents[1:]
    is_offset = type(parents[0]).__name__.startswith(_AWAY_FROM_ZERO)
    is_safe = is_offset and sum(parent is not None for parent, _ in parents[0].next_functions) == 1
    return not (is_safe and name.startswith(("Rsqrt", "Div", "Reciprocal")))
