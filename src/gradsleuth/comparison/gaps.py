"""Estimate from their sketches how far apart two tensors are, and how far apart rounding alone would put them.

A gap is a distance as a fraction of the larger norm.
"""

import math
from collections.abc import Iterable

from gradsleuth.facts.run_trace import Plain, RunTrace, Sketch, TracedTensor

EPSILON = 2.0**-23  # This is the epsilon of float32, in which sketches are computed.
SKETCH_ERROR = 1e-4  # The order of summation moves a sketch's sums by less than this fraction of the norm.
NORM_ERROR = 1e-3  # The norm itself may be off by this fraction, since some devices add its terms one by one.
TINY = 1e-30  # A norm below this is zero on a device that flushes denormals.

_EPSILONS = {"bfloat16": 2.0**-7, "bf16": 2.0**-7, "float16": 2.0**-10, "tf32": 2.0**-10}


def epsilon(dtypes: Iterable[Plain]) -> float:
    """Return the epsilon of the least precise of these dtypes."""
    return max((_EPSILONS.get(str(dtype), EPSILON) for dtype in dtypes), default=EPSILON)


def product_epsilon(*traces: RunTrace) -> float:
    """Return the epsilon of the runs' float32 matrix products, which TF32 makes less precise."""
    return epsilon(value for trace in traces for name, value in trace.environment.items() if "float32" in name)


def run_epsilon(*traces: RunTrace) -> float:
    """Return the epsilon of the least precise arithmetic that either run was seen to use."""
    dtypes: set[Plain] = set()
    for trace in traces:
        dtypes |= {each.dtype for weights in trace.weights.values() for each in weights}
        dtypes |= {each.dtype for tape in trace.tapes.values() for operation in tape for each in operation.outputs}
        dtypes.add(trace.settings.get("autocast", (0, None))[1])
    return max(epsilon(dtypes), product_epsilon(*traces))


def is_floating(operand: TracedTensor) -> bool:
    return "float" in operand.dtype or "complex" in operand.dtype


def norm(*operands: TracedTensor) -> float:
    """Return the largest finite norm among these tensors."""
    return max((each.sketch.norm for each in operands if each.sketch and _is_finite(each.sketch)), default=0.0)


def scale(operand: TracedTensor) -> float:
    """Return the root mean square of a floating-point tensor's elements, or 0 if it is unknown."""
    return norm(operand) / math.sqrt(max(math.prod(operand.shape), 1)) if is_floating(operand) else 0.0


def distance(first: TracedTensor, second: TracedTensor) -> float | None:
    """Estimate the distance. It is 0 only for identical bits, infinite if only one is finite, and None if unknown."""
    a, b = first.sketch, second.sketch
    if a is None or b is None or first.shape != second.shape:
        return None
    if not (_is_finite(a) and _is_finite(b)):
        return 0.0 if a.digest == b.digest else math.inf if _is_finite(a) or _is_finite(b) else None
    size = max(a.norm, b.norm)
    apart = max(_sums_distance(a.sums, b.sums), abs(a.norm - b.norm) - NORM_ERROR * size)
    if a.digest == b.digest and apart <= SKETCH_ERROR * size:
        return 0.0
    return max(apart, size * EPSILON / 100) if is_floating(first) else size  # Integers match or they do not.


def gap(first: TracedTensor, second: TracedTensor) -> float | None:
    """Return the distance between two tensors as a fraction of the larger norm."""
    apart = distance(first, second)
    return apart and apart / max(norm(first, second), TINY)


def overall_gap(pairs: Iterable[tuple[TracedTensor, TracedTensor]]) -> float:
    """Return the gap between several pairs of tensors, as if each side were a single tensor."""
    known = [(apart, norm(a, b)) for a, b in pairs if (apart := distance(a, b)) is not None]
    return math.hypot(*(apart for apart, _ in known)) / (math.hypot(*(size for _, size in known)) or 1.0)


def change(before: TracedTensor, after: TracedTensor) -> tuple[float, ...] | None:
    """Return the sums of a sketch of `after - before`, or None if they are unknown."""
    a, b = before.sketch, after.sketch
    if a is None or b is None or not (_is_finite(a) and _is_finite(b)) or not 0 < len(a.sums) == len(b.sums):
        return None
    return tuple(0.0 if distance(before, after) == 0 else y - x for x, y in zip(a.sums, b.sums, strict=True))


def number_gap(first: float, second: float, floor: float = 0.0) -> float:
    """Return the difference between two numbers as a fraction of the larger one, or of `floor` if that is larger."""
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    if not (math.isfinite(first) and math.isfinite(second)):
        return math.inf
    return abs(first - second) / max(abs(first), abs(second), floor)


def _sums_distance(first: tuple[float, ...], second: tuple[float, ...]) -> float:
    """Return the distance between two sketches' sums. The longer list is first folded to the shorter one's length."""
    few, many = sorted((first, second), key=len)
    if not few or len(many) % len(few):
        return 0.0
    return math.dist(few, many if len(many) == len(few) else [sum(many[k :: len(few)]) for k in range(len(few))])


def _is_finite(sketch: Sketch) -> bool:
    return math.isfinite(sketch.norm + sum(sketch.sums))
