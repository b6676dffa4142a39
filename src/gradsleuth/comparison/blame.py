"""Decide whether an operator is at fault. Given equal inputs in both runs, its results may differ only by rounding."""

import math
import re
from typing import NamedTuple

from gradsleuth.comparison import gaps
from gradsleuth.comparison.gaps import EPSILON
from gradsleuth.facts.run_trace import TracedOperation
from gradsleuth.facts.tape import Phase

MAX_INPUT_GAP = 1e-3  # Inputs that differ by more than this, and by more than a few epsilons, excuse any result.
MIN_GAP = 1e-3  # With identical inputs, results may have this gap. A serial sum of a million float32s has less.
MIN_INEXACT_GAP = 1e-2  # With inputs that differ by rounding, results may have this gap.
EPSILONS = 16  # A result may be off by this many epsilons of a low-precision dtype, as in the kernel audit.
AMPLIFICATION = 64  # A smooth operator may multiply the gap between its inputs by this factor.
IN_PLACE_EPSILONS = 8  # Rounding and sketching may distort a change by this many epsilons of the changed tensor.
MIN_MOVES = 16  # One run must change about this many elements before it matters that the other changes none.
MAX_GAIN = 100  # The terms of a product are assumed to be at most this many times its smaller factor.

# These operators compare, or divide by nearly zero, so an input's last bit can change the result by any amount.
_SENSITIVE = re.compile(
    r"\.|div|recip|sqrt|pow|^(_foreach_)?(log|log2|log10|log1p|logit|tan|sin|cos)_?$|atan|acos|asin|angle|erfinv|sign"
    r"|sgn|round|floor|ceil|trunc|frac|heaviside|threshold|shrink|^(eq|ne|lt|le|gt|ge)_?$|_fused_|grid_sampler|dist"
    r"|(relu|relu_with_noise|hardtanh|hardswish|hardsigmoid|loss|entropy|prelu_kernel)_backward"
)
# These operators have several right results, or a result that depends on other processes.
_AMBIGUOUS = re.compile(
    r"linalg_(?!vector_norm)|svd|eig|qr|cholesky|solve|topk|unique|index_put|index_copy|^put|^scatter_?$|unpool"
    r"|remainder|fmod|floor_divide|quantize|hist|nearest|argsort|argmax|argmin|c10d"
)
_PRODUCT = re.compile(r"mm$|mv$|dot$|conv|attention|rnn|linear|\.step$")
_SCALED = re.compile(r"^(mm|bmm|mv|dot|mul|mul_)$|backward")


class OperatorMismatch(NamedTuple):
    input_gap: float  # This is the largest gap among the inputs.
    gap: float  # This is the gap between the results or, for an in-place operator, between the changes.
    output: int
    unchanged_in: int | None = None  # In this run, 0 or 1, the in-place operator changed nothing.


def input_gap(first: TracedOperation, second: TracedOperation) -> float:
    """Return the largest gap among the input tensors, or infinity if any gap is unknown."""
    if len(first.inputs) != len(second.inputs):
        return math.inf
    return max((math.inf if gap is None else gap for gap in map(gaps.gap, first.inputs, second.inputs)), default=0.0)


def argument_gap(first: TracedOperation, second: TracedOperation) -> float:
    """Return the largest gap among the other arguments. A number that came from a tensor may differ by rounding."""
    if len(first.arguments) != len(second.arguments):
        return math.inf
    unequal = [(a, b) for a, b in zip(first.arguments, second.arguments, strict=True) if a != b]
    found = (gaps.number_gap(a, b) if type(a) is float and type(b) is float else math.inf for a, b in unequal)
    return max(found, default=0.0)


def scale(*operations: TracedOperation) -> float:
    """Return the size of the terms that make up a result. A result that is far smaller is mostly rounding."""
    floats = [[each for each in operation.inputs if gaps.is_floating(each)] for operation in operations]
    largest = gaps.norm(*(each for inputs in floats for each in inputs))
    factors = [gaps.norm(each) for each in floats[0][:2]] if _SCALED.search(operations[0].name) else []
    return min([largest, *(MAX_GAIN * factor for factor in factors if factor)])


def mismatch(first: TracedOperation, second: TracedOperation, product_epsilon: float) -> OperatorMismatch | None:
    """Return the mismatch if the results differ by more than the inputs and rounding can explain, or else None."""
    name, operands = first.name, [*first.inputs, *first.outputs]
    if first.random or second.random or _AMBIGUOUS.search(name) or len(first.outputs) != len(second.outputs):
        return None
    if [each.dtype for each in operands] != [each.dtype for each in (*second.inputs, *second.outputs)]:
        return None
    epsilon = gaps.epsilon(each.dtype for each in operands)
    epsilon = max(epsilon, product_epsilon) if _PRODUCT.search(name) and first.phase is not Phase.OPTIMIZER else epsilon
    inputs_apart = max(input_gap(first, second), argument_gap(first, second))
    if inputs_apart > max(MAX_INPUT_GAP, 4 * epsilon):
        return None
    min_gap = max(MIN_INEXACT_GAP if inputs_apart else MIN_GAP, EPSILONS * epsilon, AMPLIFICATION * inputs_apart)
    noise = (AMPLIFICATION * (EPSILON + inputs_apart) + epsilon) * scale(first, second)
    for index, (a, b) in enumerate(zip(first.outputs, second.outputs, strict=True)):
        distance, size = gaps.distance(a, b), gaps.norm(a, b)
        if not distance or (not gaps.is_floating(a) and any(map(gaps.is_floating, first.inputs))):
            continue
        changes = _changes(first, second) if index == 0 else None
        if changes is not None:
            sizes = [math.hypot(*each) for each in changes]
            visible = epsilon * size * math.sqrt(MIN_MOVES / max(math.prod(a.shape), 1))
            if not min(sizes) and max(sizes) > max(visible, IN_PLACE_EPSILONS * EPSILON * size):
                return OperatorMismatch(inputs_apart, 1.0, 0, sizes.index(0))
            distance, size, rounding = math.dist(*changes), max(sizes), IN_PLACE_EPSILONS * epsilon * size
            noise = rounding if first.phase is Phase.OPTIMIZER else max(noise, rounding)
        if distance > max(min_gap * size, noise) and not (inputs_apart and _SENSITIVE.search(name)):
            return OperatorMismatch(inputs_apart, distance / (size or 1.0), index)
    return None


def _changes(first: TracedOperation, second: TracedOperation) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return what an in-place operator changed in each run. A wrong update would vanish beside the weights."""
    if not (first.in_place and first.inputs):
        return None
    a, b = (gaps.change(each.inputs[0], each.outputs[0]) for each in (first, second))
    return (a, b) if a is not None and b is not None and len(a) == len(b) else None
