"""Formulas for convolutions and pooling, written as sums over the offsets within a window."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsleuth.probes.kernels.formulas.borrowed import derivative
from gradsleuth.probes.kernels.formulas.indexing import add_at, flat_positions

Sizes = Sequence[int]


def per_axis(sizes: Sizes, axes: int) -> list[int]:
    return list(sizes) * (axes if len(sizes) == 1 else 1)


def taps(kernel: Sizes, stride: Sizes, dilation: Sizes, counts: Sizes) -> Iterator[tuple[Any, Any]]:
    """Yield the index of each offset in the window, and the slice of the input that it covers in `counts` windows."""
    if math.prod(kernel) > 128:
        raise NotImplementedError
    steps = list(zip(per_axis(stride, len(kernel)), per_axis(dilation, len(kernel)), counts, strict=True))
    for tap in itertools.product(*map(range, kernel)):
        covered = (slice(p * d, p * d + (n - 1) * s + 1, s) for p, (s, d, n) in zip(tap, steps, strict=True))
        yield (..., *tap), (..., *covered)


def padded(x: Tensor, before: Sizes, after: Sizes, value: float = 0) -> Tensor:
    pairs = list(zip(before, after, strict=True))
    return torch.constant_pad_nd(x, [side for pair in pairs[::-1] for side in pair], value)


def window_counts(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> list[int]:
    counts = []
    for size, k, s, p, d in zip(x.shape[-len(kernel) :], kernel, stride, padding, dilation, strict=True):
        count = (size + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil) // s + 1
        counts.append(count - (ceil and (count - 1) * s >= size + p))
    return counts


def convolution(
    operator: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    kernel = weight.shape[2:]
    stride, padding, dilation, extra = (per_axis(s, len(kernel)) for s in (stride, padding, dilation, output_padding))
    if x.numel() * math.prod(kernel) > 1 << 22:
        raise NotImplementedError
    weight = weight.unflatten(0, (groups, -1))
    if transposed:
        axes = zip(x.shape[2:], kernel, stride, dilation, extra, strict=True)
        sizes = [(n - 1) * s + d * (k - 1) + 1 + e for n, k, s, d, e in axes]
        result = x.new_zeros(len(x), groups, weight.shape[2], *sizes)
        for tap, covered in taps(kernel, stride, dilation, x.shape[2:]):
            result[covered] += torch.einsum("ngi...,gio->ngo...", x.unflatten(1, (groups, -1)), weight[tap])
        result = padded(result, [-p for p in padding], [-p for p in padding])
    else:
        counts = window_counts(x, kernel, stride, padding, dilation, False)
        x = padded(x, padding, padding).unflatten(1, (groups, -1))
        result = x.new_zeros(())
        for tap, covered in taps(kernel, stride, dilation, counts):
            result = result + torch.einsum("ngi...,goi->ngo...", x[covered], weight[tap])
    result = result.flatten(1, 2)
    return result if bias is None else result + bias.view(-1, *[1] * len(kernel))


def convolution_backward(operator: Any, gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    _, *options, wanted = rest
    found = derivative(lambda x, weight: convolution(operator, x, weight, None, *options), [x, weight], gradient)
    grad_bias = gradient.transpose(0, 1).flatten(1).sum(1)
    return tuple(each if asked else None for each, asked in zip((*found, grad_bias), wanted, strict=True))


def pooled_axes(operator: Any) -> int:
    return int(operator._opname.partition("pool")[2][0])


def average_pool(
    operator: Any,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    axes = pooled_axes(operator)
    kernel, stride, padding, one = (per_axis(s, axes) for s in (kernel, stride or kernel, padding, [1]))
    counts = window_counts(x, kernel, stride, padding, one, ceil)
    windows = [covered for _, covered in taps(kernel, stride, one, counts)]

    def sums(tensor: Tensor, value: float) -> Any:
        tensor = padded(padded(tensor, padding, padding, value), [0] * len(kernel), stride)
        return sum(tensor[covered] for covered in windows)

    result: Tensor = sums(x, 0) / (divisor or sums(x.new_ones(x.shape[-len(kernel) :]), count_padding))
    return result


def average_pool_backward(operator: Any, gradient: Tensor, x: Tensor, *options: Any) -> Any:
    return derivative(lambda x: average_pool(operator, x, *options), [x], gradient)


def adaptive_average_pool(operator: Any, x: Tensor, sizes: Sizes) -> Tensor:
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        edges = [(i * x.shape[axis] // count, -(-(i + 1) * x.shape[axis] // count)) for i in range(count)]
        x = torch.stack([x.narrow(axis, start, stop - start).mean(axis) for start, stop in edges], axis)
    return x


def adaptive_average_pool_backward(operator: Any, gradient: Tensor, x: Tensor) -> Any:
    sizes = gradient.shape[-pooled_axes(operator) :]
    return derivative(lambda x: adaptive_average_pool(operator, x, sizes), [x], gradient)


def max_pool(
    operator: Any,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> tuple[Tensor, Tensor]:
    axes = pooled_axes(operator)
    kernel, stride, padding, dilation = (per_axis(s, axes) for s in (kernel, stride or kernel, padding, dilation))
    counts = window_counts(x, kernel, stride, padding, dilation, ceil)
    beyond = [p + s for p, s in zip(padding, stride, strict=True)]
    positions = padded(flat_positions(x.new_empty(x.shape[-axes:])), padding, beyond)
    x = padded(x, padding, beyond, -math.inf)
    best, where = x.new_full((), -math.inf), positions.new_zeros(())
    for _, covered in taps(kernel, stride, dilation, counts):
        best, where = torch.maximum(best, x[covered]), torch.where(x[covered] > best, positions[covered], where)
    return best, where


def max_pool_backward(operator: Any, gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
    axes = pooled_axes(operator)
    positions = flat_positions(x).flatten(-axes).gather(-1, rest[-1].flatten(-axes))
    return add_at(torch.zeros_like(x), positions, gradient.flatten(-axes))


def antialiased(operator: Any, x: Tensor, sizes: Sizes, align_corners: bool, *factors: float | None) -> Tensor:
    """Compute each output as a weighted mean of the inputs, with a filter as wide as the spacing of the outputs."""
    if align_corners or any(factors) or not x.is_floating_point():
        raise NotImplementedError
    for axis, count in enumerate(sizes, 2):
        step = x.shape[axis] / count
        centres = [torch.arange(n, dtype=x.dtype, device=x.device) + 0.5 for n in (x.shape[axis], count)]
        d = (centres[0].unsqueeze(1) - centres[1] * step).abs() / max(step, 1)
        cubic = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2) * (d < 2)
        weights = cubic if "cubic" in operator._opname else (1 - d).clamp(min=0)
        x = (x.movedim(axis, -1) @ (weights / weights.sum(0))).movedim(-1, axis)
    return x


def antialiased_backward(operator: Any, gradient: Tensor, sizes: Sizes, shape: Sizes, *options: Any) -> Any:
    return derivative(lambda x: antialiased(operator, x, sizes, *options), [gradient.new_zeros(shape)], gradient)
