"""Find the nodes of a graph whose gradient can fail while the loss is finite."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsleuth.capture.core import values
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.subjects import Site

MAX_HOOKS = 32  # On one graph, nearest the loss first.
MAX_SITES = 64
REACH = 3  # Nodes behind a selection.

_SINGULAR = (
    *("Sqrt", "Rsqrt", "LogBackward", "Log2", "Log10", "Log1P", "Logit", "Reciprocal", "Div", "Pow", "ExpBackward"),
    *("Acos", "Asin", "Atanh", "Atan2", "Angle", "Hypot", "Std", "Xlogy", "Logsumexp", "Logcumsumexp", "Erfinv"),
    *("LinalgSvd", "LinalgEig", "LinalgQr", "LinalgCholesky", "LinalgSlogdet", "LinalgDet", "CtcLoss"),
)
_GUARDS = ("AddBackward", "ClampMin", "ClampBackward")
_SELECTIONS = ("Where", "Nansum", "NanToNum", "MaskedSelect", "IndexBackward")


@dataclass(slots=True)
class _Plan:
    """Where the singular nodes of a line's graph were, in the order of the walk."""

    names: list[type]
    positions: list[int]


class Singularities:
    """A line's graph is seldom new, so it is walked only as far as the last such node was before."""

    def __init__(self) -> None:
        self._plans: dict[Site | None, _Plan] = {}

    def expected(self, site: Site | None) -> bool:
        return site in self._plans and bool(self._plans[site].positions)

    def find(self, roots: Sequence[Any], site: Site | None, *, afresh: bool) -> list[Any]:
        plan = None if afresh else self._plans.get(site)
        if plan is not None:
            nodes = graph.walk(roots, most=len(plan.names))
            if [type(node) for node in nodes[: len(plan.names)]] == plan.names:
                return [nodes[position] for position in plan.positions]
        nodes = graph.walk(roots)
        with values.unobserved():
            positions = _singular_positions(nodes)
        if site in self._plans or len(self._plans) < MAX_SITES:
            self._plans[site] = _Plan([type(node) for node in nodes[: max(positions, default=-1) + 1]], positions)
        return [nodes[position] for position in positions]


def _singular_positions(nodes: list[Any]) -> list[int]:
    """With the nodes just behind a selection, which multiply its zeros by whatever was left out."""
    found, behind = [], dict[Any, int]()
    for position, node in enumerate(nodes):
        name, parents = type(node).__name__, [parent for parent, _ in node.next_functions]
        reach = REACH if name.startswith(_SELECTIONS) else behind.get(node, 0) - 1
        behind.update((parent, reach) for parent in parents if reach > 0)
        if _is_singular(node, name, parents) or (node in behind and name.startswith(("Mul", "Pow", "MseLoss"))):
            found.append(position)
    # A row that is masked everywhere is NaN, which a loss that ignores padding does not show.
    return sorted([*found[:MAX_HOOKS], *itertools.islice((p for p, n in enumerate(nodes) if _is_masked(n)), 1)])


def _is_masked(node: Any) -> bool:
    parent = node.next_functions[0][0] if type(node).__name__.startswith("Softmax") else None
    return type(parent).__name__.startswith(("MaskedFill", "Where", "Add", "Baddbmm", "IndexPut"))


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
    guarded = type(parents[0]).__name__.startswith(_GUARDS) and sum(p is not None for p, _ in parents[0].next_functions)
    return not (guarded == 1 and name.startswith(("Rsqrt", "Div", "Reciprocal")))
