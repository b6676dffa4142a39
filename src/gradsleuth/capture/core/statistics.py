"""Reduce a tensor to a few plain numbers. Call everything here inside `values.unobserved`."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.tape import Extent

MAX_COLUMNS = 512  # Of one sample, for its digest.
MAX_NAMED = 4  # Columns or rows that are listed by index.
SATURATION = 0.99  # Of tanh, where its slope is down to 2%.
MIN_SAMPLES = 8  # Below this, a unit is off for all of them by chance.

_ORDERED = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def is_plain(tensor: Tensor) -> bool:
    """It has real numbers, at least one, that are safe to read."""
    return values.has_plain_storage(tensor) and tensor.dtype in _ORDERED and tensor.numel() > 0


def extent(tensor: Tensor) -> Extent | None:
    if not is_plain(tensor):
        return None
    if tensor.numel() == 1:
        number = float(tensor)
        return Extent(number, number)
    if not tensor.is_contiguous():  # `aminmax` would copy it.
        axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
        tensor = tensor.as_strided([size if step else 1 for step, size in axes], [step for step, _ in axes])
    low, high = map(float, torch.aminmax(tensor) if tensor.is_contiguous() else (tensor.amin(), tensor.amax()))
    return Extent(math.nan, math.nan) if math.isnan(low) or math.isnan(high) else Extent(low, high)


def is_finite(tensor: Tensor) -> bool:
    """True also for one that cannot be read."""
    part = values.readable(tensor)
    found = None if part is None else extent(part)
    return found is None or found.finite


def flaws(tensor: Tensor) -> str:
    """Such as "every value of columns 0 and 32", for a tensor that has elements which are not finite."""
    bad = ~tensor.isfinite()
    count = int(bad.sum())
    if count == bad.numel():
        return "its one value" if count == 1 else f"all {count:,} values"
    for noun, axis in (("column", -1), ("row", 0)) if bad.dim() > 1 else ():
        whole = bad.movedim(axis, 0).flatten(1).all(1).nonzero().flatten().tolist()
        if len(whole) * bad.numel() == count * bad.shape[axis] and bad.numel() > bad.shape[axis]:
            listed = ", ".join(map(str, whole[:MAX_NAMED])) + (", ..." if len(whole) > MAX_NAMED else "")
            return f"every value of {noun}{'s' if len(whole) > 1 else ''} {listed}"
    first = [int(index) for index in torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)]
    return f"{count:,} of {bad.numel():,} values, the first at {first}"


def contents(tensor: Tensor, most: int) -> tuple[float, ...]:
    return tuple(tensor.reshape(-1).tolist()) if is_plain(tensor) and tensor.numel() <= most else ()


def flat_share(activation: str, output: Tensor) -> float | None:
    """See `Operator.flat`."""
    if not is_plain(output) or output.dim() < 2:
        return None
    if activation != "relu":
        low, high = (-SATURATION, SATURATION) if activation == "tanh" else ((1 - SATURATION) / 2, (1 + SATURATION) / 2)
        return int(((output < low) | (output > high)).count_nonzero()) / output.numel()
    shares = []
    for axis in (1, 2) if output.dim() == 3 else (1,):  # Sequences keep their units on either axis.
        if output.numel() < MIN_SAMPLES * output.shape[axis]:
            return None
        peaks = output.amax([other for other in range(output.dim()) if other != axis])
        shares.append(int((peaks == 0).count_nonzero()) / peaks.numel())
    return max(shares) if output.dim() == 3 and not min(shares) else min(shares)


def rows(tensor: Tensor) -> Tensor:
    """One row on the CPU for each slice along the first axis, thinned to `MOST_COLUMNS`."""
    table = tensor.detach().reshape(len(tensor), -1)
    if table.shape[1] > MAX_COLUMNS:
        table = table[:, :: -(-table.shape[1] // MAX_COLUMNS) | 1]  # Odd, so out of step with an image's width.
    return table.to("cpu", torch.float32 if table.is_floating_point() else torch.int32, copy=True)


def digests(table: Tensor) -> tuple[int, ...]:
    """Integer arithmetic gives a row the same digest in any batch."""
    return tuple((table.view(torch.int32) * _multipliers()[: table.shape[1]]).sum(1).tolist())


def digest_of_state(state: Tensor) -> int:
    """Of a generator's state, or any other small tensor of bytes on the CPU."""
    whole = state[: len(state) // 8 * 8].view(torch.int64)
    return hash(tuple(whole.tolist()))


@functools.cache
def _multipliers() -> Tensor:
    odd = [pow(6364136223846793005, power + 1, 1 << 63) for power in range(MAX_COLUMNS)]
    return torch.tensor(odd, dtype=torch.int64, device="cpu")
