"""The law for one operator: given the same inputs in both runs, it gives the same result but for rounding."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from gradsleuth.comparison import gaps
from gradsleuth.comparison.gaps import EPSILON
from gradsleuth.facts.run_trace import TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase

AGREEMENT = 1e-3  # Inputs that are further apart than this, and than a few epsilons, excuse any result.
LEAST_GAP = 1e-3  # Of a result of identical inputs. A float32 sum of a million terms in one chain is off by less.
LEAST_INEXACT_GAP = 1e-2  # Of a result of inputs that differ by rounding.
EPSILONS = 16  # Of a coarse dtype, that a result may be off. As in the kernel audit.
AMPLIFICATION = 64  # Of the inputs' gap, by an operator that is smooth.
IN_PLACE_EPSILONS = 8  # Of the changed tensor, that its two roundings and its sketches may add to a change.
LEAST_MOVES = 16  # Elements that one run must round to a new value, before it counts that the other moves none.
GAIN = 100  # The most that a product's terms are taken to exceed its smaller factor.

# A last bit of an input can change their result at will: they compare, or divide by what may be nearly zero.
_STEEP = re.compile(
    r"\.|div|recip|sqrt|pow|^(_foreach_)?(log|log2|log10|log1p|logit|tan|sin|cos)_?$|atan|acos|asin|angle|erfinv|sign"
    r"|sgn|round|floor|ceil|trunc|frac|heaviside|threshold|shrink|^(eq|ne|lt|le|gt|ge)_?$|_fused_|grid_sampler|dist"
    r"|(relu|relu_with_noise|hardtanh|hardswish|hardsigmoid|loss|entropy|prelu_kernel)_backward"
)
# More than one result is right, or the result depends on other processes.
_FREE = re.compile(
    r"linalg_(?!vector_norm)|svd|eig|qr|cholesky|solve|topk|unique|index_put|index_copy|^put|^scatter_?$|unpool"
    r"|remainder|fmod|floor_divide|quantize|hist|nearest|argsort|argmax|argmin|c10d"
)
_PRODUCT = re.compile(r"mm$|mv$|dot$|conv|attention|rnn|linear|\.step$")
_SCALED = re.compile(r"^(mm|bmm|mv|dot|mul|mul_)$|backward")


class OperatorMismatch(NamedTuple):
    inputs: float
    """The largest gap among them."""
    gap: float
    """Of the result or, in place, of the change."""
    output: int
    idle: int | None = None
    """The run in which it changed nothing."""


def is_steep(operation: TracedOperation) -> bool:
    return bool(_STEEP.search(operation.name) or _FREE.search(operation.name))


def input_gap(first: TracedOperation, second: TracedOperation) -> float:
    """The largest among the tensors. Infinite if any is unknown."""
    found = [gaps.gap(a, b) for a, b in zip(first.inputs, second.inputs, strict=False)]
    if len(first.inputs) != len(second.inputs):
        return math.inf
    return max((math.inf if each is None else each for each in found), default=0.0)


def argument_gap(first: TracedOperation, second: TracedOperation) -> float:
    """A number may have been computed from a tensor, and differ by rounding."""
    if len(first.arguments) != len(second.arguments):
        return math.inf
    unequal = [(a, b) for a, b in zip(first.arguments, second.arguments, strict=True) if a != b]
    found = (gaps.number_gap(a, b) if type(a) is float and type(b) is float else math.inf for a, b in unequal)
    return max(found, default=0.0)


def scale(*operations: TracedOperation) -> float:
    """The size of the terms that a result is made of. It can be far smaller, and then it is mostly rounding."""
    floats = [[each for each in operation.inputs if gaps.is_floating(each)] for operation in operations]
    largest = gaps.norm(*(each for inputs in floats for each in inputs))
    factors = [gaps.norm(each) for each in floats[0][:2]] if _SCALED.search(operations[0].name) else []
    return min([largest, *(GAIN * factor for factor in factors if factor)])


def mismatch(first: TracedOperation, second: TracedOperation, product_epsilon: float) -> OperatorMismatch | None:
    """None unless the results differ by more than the inputs and rounding can explain."""
    name, operands = first.name, [*first.inputs, *first.outputs]
    if first.random or second.random or _FREE.search(name) or len(first.outputs) != len(second.outputs):
        return None
    if [each.dtype for each in operands] != [each.dtype for each in (*second.inputs, *second.outputs)]:
        return None
    epsilon = gaps.epsilon(each.dtype for each in operands)
    epsilon = max(epsilon, product_epsilon) if _PRODUCT.search(name) and first.phase is not Phase.OPTIMIZER else epsilon
    given = max(input_gap(first, second), argument_gap(first, second))
    if given > max(AGREEMENT, 4 * epsilon):
        return None
    least = max(LEAST_INEXACT_GAP if given else LEAST_GAP, EPSILONS * epsilon, AMPLIFICATION * given)
    noise = (AMPLIFICATION * (EPSILON + given) + epsilon) * scale(first, second)
    for index, (a, b) in enumerate(zip(first.outputs, second.outputs, strict=True)):
        apart, size = gaps.distance(a, b), gaps.norm(a, b)
        if not apart or (not gaps.is_floating(a) and any(map(gaps.is_floating, first.inputs))):
            continue
        changes = _changes(first, second) if index == 0 else None
        if changes is not None:
            sizes = [math.hypot(*each) for each in changes]
            if not min(sizes) and max(sizes) > _few_moves(a, size, epsilon):
                return OperatorMismatch(given, 1.0, 0, sizes.index(0))
            apart, size, rounding = math.dist(*changes), max(sizes), IN_PLACE_EPSILONS * epsilon * size
            noise = rounding if first.phase is Phase.OPTIMIZER else max(noise, rounding)
        if apart > max(least * size, noise) and not (given and is_steep(first)):
            return OperatorMismatch(given, apart / (size or 1.0), index)
    return None


def _changes(first: TracedOperation, second: TracedOperation) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """An update is small beside its weights, so an operator that works in place is judged by what it changes."""
    if not (first.in_place and first.inputs):
        return None
    a, b = (gaps.change(each.inputs[0], each.outputs[0]) for each in (first, second))
    return (a, b) if a is not None and b is not None and len(a) == len(b) else None


def _few_moves(target: TracedTensor, size: float, epsilon: float) -> float:
    rounding = epsilon * size * math.sqrt(LEAST_MOVES / max(math.prod(target.shape), 1))
    return max(rounding, IN_PLACE_EPSILONS * EPSILON * size)
