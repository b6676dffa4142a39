"""Track storages from the operator that allocates them to their release, without keeping any alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.tape.recorder import short_name
from gradsleuth.facts.blocks import Block, TensorRole

MAX_ALIVE = 500_000  # Tracking this many storages takes about 200 MB. Any further ones are not tracked.


class Storages:
    """The live storages, on a clock that ticks once for each operator."""

    def __init__(self) -> None:
        self.tick = 0
        self.overwritten: Block | None = None
        """If this block is freed before the next tick, the latest result counts as having taken its place."""
        self.overflowed = False
        self._alive: dict[int, tuple[Block, weakref.ref[Any]]] = {}
        self._dead: dict[int, object] = {}
        """The addresses of freed storages. They are noted later, since a callback in Python could lose a Ctrl-C."""
        self._total = 0
        self._log: list[Block] | None = None
        self._just_freed: list[Block] = []

    @property
    def total(self) -> int:
        """The bytes of all live storages, on all devices."""
        self._note_freed()
        return self._total

    @property
    def log(self) -> list[Block] | None:
        """Unless this is None, each new block is appended to it."""
        self._note_freed()
        return self._log

    @log.setter
    def log(self, blocks: list[Block] | None) -> None:
        self._log = blocks

    @property
    def just_freed(self) -> list[Block]:
        """The blocks freed since the latest tick. If that tick's operator failed, they were alive at the time."""
        self._note_freed()
        return self._just_freed

    def advance(self) -> int:
        self.just_freed.clear()
        self.tick += 1
        self.overwritten = None
        return self.tick

    def alive(self) -> list[Block]:
        self._note_freed()
        return [block for block, _ in list(self._alive.values())]

    def find(self, tensor: Tensor) -> Block | None:
        """Return the block of a tensor that `plain` yielded, or None if its storage is not tracked."""
        self._note_freed()
        storage = tensor.untyped_storage()
        known = self._alive.get(storage._cdata)
        if known is not None and known[0].size != storage.nbytes():  # The storage was resized in place.
            self._freed(storage._cdata)
            return None
        return known[0] if known is not None else None

    def add(self, tensor: Tensor, kind: TensorRole = TensorRole.TEMPORARIES) -> Block:
        self._note_freed()
        storage, block = tensor.untyped_storage(), describe(tensor, self.tick, kind)
        if len(self._alive) >= MAX_ALIVE:
            self.overflowed = True
            return block
        link = weakref.ref(storage, functools.partial(self._dead.__setitem__, storage._cdata))
        self._alive[storage._cdata] = (block, link)
        self._total += block.size
        if self._log is not None:
            self._log.append(block)
        return block

    def forget(self) -> None:
        self._alive.clear()
        self._dead.clear()
        self._total, self._log = 0, None

    def _note_freed(self) -> None:
        while self._dead:
            self._freed(self._dead.popitem()[0])

    def _freed(self, address: int) -> None:
        if (known := self._alive.pop(address, None)) is not None:
            block = known[0]
            block.freed = self.tick + (block is not self.overwritten)
            self._total -= block.size
            self._just_freed.append(block)


def describe(tensor: Tensor, tick: int, kind: TensorRole) -> Block:
    size = tensor.untyped_storage().nbytes()
    return Block(size, short_name(tensor.device), tuple(tensor.shape), short_name(tensor.dtype), tick, kind)


def is_stand_in(tensor: Tensor) -> bool:
    """Return whether this is a fake tensor of `gradsleuth memory --estimate`. Those of `torch.compile` are not."""
    return type(tensor).__name__ == "FakeTensor" and hasattr(vars(tensor).get("fake_mode"), "stand_in_for")


def plain(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the plain tensors that hold the memory of `tensors`. Call this inside `values.unobserved`."""
    for tensor in tensors:
        if type(tensor).__name__ == "DTensor":
            tensor = tensor._local_tensor  # type: ignore[attr-defined]
        if values.has_plain_storage(tensor) or is_stand_in(tensor):
            yield tensor
        elif type(tensor) is Tensor and tensor.layout is torch.sparse_coo:
            yield from plain((tensor._indices(), tensor._values()))
