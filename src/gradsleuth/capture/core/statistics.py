"""Reduce a tensor to a few plain numbers. Call everything here inside `values.unobserved`."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, values
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.tape import Extent

MAX_COLUMNS = 512  # At most this many elements of one sample go into its digest.
MAX_NAMED = 4  # A message lists at most this many columns or rows by index.
SATURATION = 0.99  # A tanh is saturated beyond this output, where its slope is down to 2%.
MOSTLY_OFF = 0.9  # A ReLU with fewer of its units off than this is alive, however small the batch.
MIN_SAMPLES = 8  # With fewer samples than this, a ReLU unit may be off for all of them by chance.

_ORDERED = (
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor holds at least one real number, and is safe to read."""
    return values.has_plain_storage(tensor) and has_ordered_elements(tensor)


def has_ordered_elements(tensor: Tensor) -> bool:
    return tensor.dtype in _ORDERED and tensor.numel() > 0


def extent(tensor: Tensor) -> Extent | None:
    return read_extent(tensor).get() if is_plain(tensor) else None


def read_extent(tensor: Tensor) -> Readout[Extent]:
    """Read the least and the greatest element of a tensor that `is_plain`."""
    if not tensor.is_contiguous():  # `aminmax` would copy it.
        axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
        tensor = tensor.as_strided([size if step else 1 for step, size in axes], [step for step, _ in axes])
    ends = torch.aminmax(tensor) if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    return readings.known(_extent(*ends)) if tensor.is_cpu else Readout(_extent, *ends)


def _extent(least: Tensor, greatest: Tensor) -> Extent:
    low, high = float(least), float(greatest)
    return Extent(math.nan, math.nan) if math.isnan(low) or math.isnan(high) else Extent(low, high)


def is_finite(tensor: Tensor) -> bool:
    """Return whether every element is finite. A tensor that cannot be read counts as finite."""
    part = values.readable(tensor)
    found = None if part is None else extent(part)
    return found is None or found.finite


def describe_non_finite(tensor: Tensor) -> str:
    return read_non_finite(tensor).get()


def read_non_finite(tensor: Tensor) -> Readout[str]:
    """Read where a tensor's non-finite elements are, in words, such as "every value of columns 0, 32"."""
    bad = ~tensor.isfinite()
    lines = [bad.movedim(axis, 0).flatten(1).all(1) for axis in ((-1, 0) if bad.dim() > 1 else ())]
    first = bad.flatten().byte().argmax()
    return Readout(functools.partial(_describe_non_finite, bad.shape), bad.count_nonzero(), first, *lines)


def _describe_non_finite(shape: torch.Size, total: Tensor, first: Tensor, *lines: Tensor) -> str:
    count, size = int(total), shape.numel()
    if count in (0, size):
        return "" if not count else "its one value" if count == 1 else f"all {count:,} values"
    for noun, is_whole in zip(("column", "row"), lines, strict=False):
        whole = is_whole.nonzero().flatten().tolist()
        if len(whole) * size == count * len(is_whole) and size > len(is_whole):
            listed = ", ".join(map(str, whole[:MAX_NAMED])) + (", ..." if len(whole) > MAX_NAMED else "")
            return f"every value of {noun}{'s' if len(whole) > 1 else ''} {listed}"
    return f"{count:,} of {size:,} values, the first at {[int(index) for index in torch.unravel_index(first, shape)]}"


def read_contents(tensor: Tensor, most: int) -> Readout[tuple[float, ...]]:
    """Read the elements in order, or nothing if there are more than `most` or they cannot be read."""
    if not is_plain(tensor) or tensor.numel() > most:
        return readings.known(())
    return Readout(lambda copy: tuple(copy.view(-1).tolist()), readings.copy_of(tensor))


def read_inactive_share(activation: str, output: Tensor) -> Readout[float | None]:
    """Read the share of a ReLU's units that are off for every sample, or of a tanh or sigmoid that is saturated."""
    if not is_plain(output) or output.dim() < 2:
        return readings.known(None)
    if activation != "relu":
        low, high = (-SATURATION, SATURATION) if activation == "tanh" else ((1 - SATURATION) / 2, (1 + SATURATION) / 2)
        return _read_share((output < low) | (output > high))
    axes = (1, 2) if output.dim() == 3 else (1,)  # A sequence may have its units on either axis.
    if any(output.numel() < MIN_SAMPLES * output.shape[axis] for axis in axes):
        # In a small batch a unit may be off by chance, so the share can show only that a layer is alive.
        return Readout(lambda share: share if share < MOSTLY_OFF else None, _read_share(output.amax(0) == 0))
    peaks = (output.amax([other for other in range(output.dim()) if other != axis]) for axis in axes)
    return Readout(lambda *shares: min(shares) or max(shares), *(_read_share(each == 0) for each in peaks))


def _read_share(mask: Tensor) -> Readout[float | None]:
    size = mask.numel()
    return Readout(lambda count: int(count) / size, mask.count_nonzero())


def rows(tensor: Tensor) -> Tensor:
    return read_rows(tensor).get()


def read_rows(tensor: Tensor) -> Readout[Tensor]:
    """Read a table with one row for each slice along the first axis, thinned to `MAX_COLUMNS`."""
    table = tensor.detach().reshape(len(tensor), -1)
    if table.shape[1] > MAX_COLUMNS:
        # The stride is odd, so that it does not line up with the width of an image.
        table = table[:, :: -(-table.shape[1] // MAX_COLUMNS) | 1]
    dtype = torch.float32 if table.is_floating_point() else torch.int32
    return Readout(lambda copy: copy.to(dtype), readings.copy_of(table))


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
