"""Reduce a tensor to a few plain numbers. Call everything here inside `values.unobserved`."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.tape import Extent

MAX_COLUMNS = 512  # At most this many elements of one sample go into its digest.
MAX_NAMED = 4  # A message lists at most this many columns or rows by index.
SATURATION = 0.99  # A tanh is saturated beyond this output, where its slope is down to 2%.
MIN_SAMPLES = 8  # With fewer samples than this, a ReLU unit may be off for all of them by chance.

_ORDERED = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor holds at least one real number, and is safe to read."""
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
    """Return whether every element is finite. A tensor that cannot be read counts as finite."""
    part = values.readable(tensor)
    found = None if part is None else extent(part)
    return found is None or found.finite


def describe_non_finite(tensor: Tensor) -> str:
    """Return where a tensor's non-finite elements are, in words, such as "every value of columns 0, 32"."""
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
    """Return the elements in order, or nothing if there are more than `most` or they cannot be read."""
    return tuple(tensor.reshape(-1).tolist()) if is_plain(tensor) and tensor.numel() <= most else ()


def inactive_share(activation: str, output: Tensor) -> float | None:
    """Return the share of a ReLU's units that are off for every sample, or of a tanh or sigmoid that is saturated."""
    if not is_plain(output) or output.dim() < 2:
        return None
    if activation != "relu":
        low, high = (-SATURATION, SATURATION) if activation == "tanh" else ((1 - SATURATION) / 2, (1 + SATURATION) / 2)
        return int(((output < low) | (output > high)).count_nonzero()) / output.numel()
    shares = []
    for axis in (1, 2) if output.dim() == 3 else (1,):  # A sequence may have its units on either axis.
        if output.numel() < MIN_SAMPLES * output.shape[axis]:
            return None
        peaks = output.amax([other for other in range(output.dim()) if other != axis])
        shares.append(int((peaks == 0).count_nonzero()) / peaks.numel())
    return max(shares) if output.dim() == 3 and not min(shares) else min(shares)


def rows(tensor: Tensor) -> Tensor:
    """Return a table on the CPU with one row for each slice along the first axis, thinned to `MAX_COLUMNS`."""
    table = tensor.detach().reshape(len(tensor), -1)
    if table.shape[1] > MAX_COLUMNS:
        # The stride is odd, so that it does not line up with the width of an image.
        table = table[:, :: -(-table.shape[1] // MAX_COLUMNS) | 1]
    return table.to("cpu", torch.float32 if table.is_floating_point() else torch.int32, copy=True)


def digests(table: Tensor) -> tuple[int, ...]:
    """Return a hash of each row. Integer arithmetic gives a row the same hash in any batch."""
    return tuple((table.view(torch.int32) * _multipliers()[: table.shape[1]]).sum(1).tolist())


def digest_of_state(state: Tensor) -> int:
    """Return a hash of a generator's state, or of any other small tensor of bytes on the CPU."""
    return hash(tuple(state[: len(state) // 8 * 8].view(torch.int64).tolist()))


@functools.cache
def _multipliers() -> Tensor:
    odd = [pow(6364136223846793005, power + 1, 1 << 63) for power in range(MAX_COLUMNS)]
    return torch.tensor(odd, dtype=torch.int64, device="cpu")
