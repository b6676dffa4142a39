"""How far apart two tensors are, from their sketches, and how far rounding alone would put them."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradsleuth.facts.run_trace import Plain, RunTrace, Sketch, TracedTensor

EPSILON = 2.0**-23  # Of float32, in which sketches are made.
SKETCH_ERROR = 1e-4  # Of the norm. Two sketches of the same bits are closer, in whatever order they were summed.
NORM_ERROR = 1e-3  # Likewise for the norm itself, which some devices add up in one long chain.
TINY = 1e-30  # A norm below this is zero on a device that flushes denormals.

_EPSILONS = {"bfloat16": 2.0**-7, "bf16": 2.0**-7, "float16": 2.0**-10, "tf32": 2.0**-10}


def epsilon(dtypes: Iterable[Plain]) -> float:
    """Of the coarsest."""
    return max((_EPSILONS.get(str(dtype), EPSILON) for dtype in dtypes), default=EPSILON)


def product_epsilon(*trails: RunTrace) -> float:
    """Of float32 products, which TF32 makes coarser."""
    return epsilon(value for trail in trails for name, value in trail.environment.items() if "float32" in name)


def run_epsilon(*trails: RunTrace) -> float:
    """Of the coarsest arithmetic that either run was seen to use."""
    dtypes: set[Plain] = set()
    for trail in trails:
        dtypes |= {each.dtype for weights in trail.weights.values() for each in weights}
        dtypes |= {each.dtype for tape in trail.tapes.values() for operation in tape for each in operation.outputs}
        dtypes.add(trail.settings.get("autocast", (0, None))[1])
    return max(epsilon(dtypes), product_epsilon(*trails))


def is_floating(operand: TracedTensor) -> bool:
    return "float" in operand.dtype or "complex" in operand.dtype


def norm(*operands: TracedTensor) -> float:
    """The largest that is finite."""
    return max((each.sketch.norm for each in operands if each.sketch and _is_finite(each.sketch)), default=0.0)


def distance(first: TracedTensor, second: TracedTensor) -> float | None:
    """0 only for the same bits, infinite if only one is finite, and None if there is no telling."""
    a, b = first.sketch, second.sketch
    if a is None or b is None or first.shape != second.shape:
        return None
    if not (_is_finite(a) and _is_finite(b)):
        return 0.0 if a.digest == b.digest else math.inf if _is_finite(a) or _is_finite(b) else None
    size = max(a.norm, b.norm)
    apart = max(_between(a.sums, b.sums), abs(a.norm - b.norm) - NORM_ERROR * size)
    if a.digest == b.digest and apart <= SKETCH_ERROR * size:
        return 0.0
    return max(apart, size * EPSILON / 100) if is_floating(first) else size  # Integers are the same or not.


def gap(first: TracedTensor, second: TracedTensor) -> float | None:
    """Their distance as a share of the larger norm."""
    apart = distance(first, second)
    return apart and apart / max(norm(first, second), TINY)


def overall_gap(pairs: Iterable[tuple[TracedTensor, TracedTensor]]) -> float:
    """Of several tensors, taken as one."""
    known = [(apart, norm(a, b)) for a, b in pairs if (apart := distance(a, b)) is not None]
    return math.hypot(*(apart for apart, _ in known)) / (math.hypot(*(size for _, size in known)) or 1.0)


def change(before: TracedTensor, after: TracedTensor) -> tuple[float, ...] | None:
    """The sums of `after - before`."""
    a, b = before.sketch, after.sketch
    if a is None or b is None or not (_is_finite(a) and _is_finite(b)) or not 0 < len(a.sums) == len(b.sums):
        return None
    return tuple(0.0 if distance(before, after) == 0 else y - x for x, y in zip(a.sums, b.sums, strict=True))


def number_gap(first: float, second: float, floor: float = 0.0) -> float:
    """As a share of the larger, or of `floor`."""
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    if not (math.isfinite(first) and math.isfinite(second)):
        return math.inf
    return abs(first - second) / max(abs(first), abs(second), floor)


def _between(first: tuple[float, ...], second: tuple[float, ...]) -> float:
    """More sums fold into fewer."""
    few, many = sorted((first, second), key=len)
    if not few or len(many) % len(few):
        return 0.0
    return math.dist(few, many if len(many) == len(few) else [sum(many[k :: len(few)]) for k in range(len(few))])


def _is_finite(sketch: Sketch) -> bool:
    return math.isfinite(sketch.norm + sum(sketch.sums))
