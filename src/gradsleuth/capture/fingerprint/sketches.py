"""Reduce tensors to sketches on their own device, and fetch many at once. Call it all inside `values.unobserved`.

A sketch holds a digest, a norm, and a few sums with random signs, which estimate the distance between two tensors.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, statistics, timer, values
from gradsleuth.capture.core.readings import Backlog, Readout
from gradsleuth.facts.run_trace import Sketch, TracedTensor

SUMS = 32  # This many sums estimate a distance to within a quarter, 19 times in 20.
FEW_SUMS = 8  # An operator's tensor keeps this many. They estimate it to within a factor of two, 49 times in 50.
CHUNK = 1 << 18  # Elements are reduced this many at a time, which takes 2 MB of patterns and at most 3 MB of copies.
SMALL_CHUNK = 1 << 15  # A model with no larger tensor gets only the start of the patterns.
LARGEST = 1 << 26  # A tensor with more elements is a dataset or a table, of which a step uses little.
ELEMENTS_PER_SUM = 4  # A sum covers at least this many elements of what may be data, so the sums do not reveal it.
SMALLEST_NORM = 1e-17  # Below this norm, the squares of the elements underflow.


class Sketcher:
    def __init__(self) -> None:
        self.elements = 0
        """The number of elements read so far."""
        self._backlog = Backlog()

    def take(self, tensor: Tensor, *, sums: int = FEW_SUMS, data: bool = False, largest: int = LARGEST) -> TracedTensor:
        """Return a description of `tensor`. On an accelerator, its sketch is filled in later, by `fetch`."""
        part = _readable(tensor)
        operand = TracedTensor(() if part is None else tuple(part.shape), str(tensor.dtype).removeprefix("torch."))
        if part is None or part.numel() > largest:
            return operand
        if not part.numel():
            operand.sketch = Sketch(0, 0.0, ())
            return operand
        self.elements += part.numel()
        width = min(sums, max(part.numel() // ELEMENTS_PER_SUM, 1)) if data else sums
        width = width if part.is_floating_point() else 0
        # On the CPU each result becomes numbers at once. Small tensors that wait would fragment the heap.
        chunks = readings.together([Readout(_as_numbers, *_reduce(chunk)) for chunk in _chunks(part)])
        self._backlog.add(chunks, lambda found: setattr(operand, "sketch", _combine(found, width)))
        return operand

    def take_weight(self, tensor: Tensor, sums: int) -> TracedTensor:
        """Like `take`, but a very large tensor is represented by evenly spaced rows."""
        part = _readable(tensor)
        if part is None or part.numel() <= LARGEST:
            return self.take(tensor, sums=sums)
        operand = self.take(part[:: -(-2 * part.numel() // LARGEST)], sums=sums)
        operand.shape = tuple(part.shape)
        return operand

    def fetch(self) -> None:
        self._backlog.finish()


def _readable(tensor: Tensor) -> Tensor | None:
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    if values.has_plain_storage(tensor) and (statistics.is_plain(tensor) or not tensor.numel()):
        return tensor
    return values.readable(tensor)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield views of at most `CHUNK` elements, in index order. The split depends only on the shape."""
    if tensor.numel() <= CHUNK:
        yield tensor
        return
    rows = CHUNK // (tensor.numel() // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from _chunks(part)


def _reduce(chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the chunk's digest, norm and sums. This uses no matrix product, since TF32 would round it."""
    floating = chunk.is_floating_point()
    flat = chunk.to(torch.float32 if floating else torch.int32).contiguous()
    if flat.numel() % SUMS:
        flat = torch.constant_pad_nd(flat.view(-1), (0, -flat.numel() % SUMS))
    table = flat.view(-1, SUMS)
    multipliers, signs = _patterns(table.device, len(table))
    digest = (table.view(torch.int32) * multipliers).sum(dtype=torch.int32)
    table = table if floating else table.float()
    return digest, torch.linalg.vector_norm(table), (table * signs).sum(0)


def _as_numbers(digest: Tensor, norm: Tensor, sums: Tensor) -> tuple[int, float, list[float]]:
    return int(digest), float(norm), sums.tolist()


def _combine(chunks: list[tuple[int, float, list[float]]], width: int) -> Sketch:
    """Merge the chunks into one sketch. They share their patterns, so each is rotated and signed by its index."""
    digest, norm, sums = chunks[0]
    for index, (chunk_digest, chunk_norm, chunk_sums) in enumerate(chunks[1:]):
        digest, norm = (digest * 1_000_003 + chunk_digest) % (1 << 32), math.hypot(norm, chunk_norm)
        rotation, *flips = _shuffle(index)
        sums = [sums[k] + chunk_sums[(k + rotation) % SUMS] * (1 if flips[k] & 1 else -1) for k in range(SUMS)]
    norm = math.hypot(*sums) if norm < SMALLEST_NORM else norm
    return Sketch(digest % (1 << 32), norm, tuple([sum(sums[k::width]) for k in range(width)]))


@functools.lru_cache(maxsize=1024)
def _shuffle(index: int) -> bytes:
    return hashlib.shake_128(str(index).encode()).digest(SUMS + 1)


@functools.lru_cache(maxsize=256)
def _patterns(device: torch.device, rows: int) -> tuple[Tensor, Tensor]:
    is_small = rows * SUMS <= SMALL_CHUNK and device.type == "cpu"  # Each upload waits for the device.
    multipliers, signs = _first_patterns(device, SMALL_CHUNK if is_small else CHUNK)
    return multipliers[:rows], signs[:rows]


@functools.cache
def _first_patterns(device: torch.device, elements: int) -> tuple[Tensor, Tensor]:
    """Return odd multipliers and signs. They come from a hash, so they need no generator and every release agrees."""
    noise = bytearray(hashlib.shake_128(b"gradsleuth").digest(4 * elements))
    multipliers = torch.frombuffer(noise, dtype=torch.int32).bitwise_or_(1).view(-1, SUMS)
    if device.type != "cpu":
        with timer.waiting():
            multipliers = multipliers.to(device)
    return multipliers, multipliers.float().sign_()
