"""Note on the tape which rows an operator selects or adds to, which shows the nodes and the edges of a graph."""

from __future__ import annotations

import functools
from array import array
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, statistics, values
from gradsleuth.capture.core.frames import user_stack
from gradsleuth.capture.core.readings import Backlog, Readout
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Selection

MAX_INDICES = 1 << 17  # A longer list of indices is not read. Reading this many takes about 5 ms.
MAX_ON_TAPE = 1 << 20  # At most this many indices are read for one tape.

_WRITES = frozenset({"scatter_add", "scatter_reduce", "index_add", "index_reduce"})
_NAMES = frozenset({"index", "index_select", "embedding", *_WRITES, *(f"{name}_" for name in _WRITES)})


class Selections:
    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._copied = self._read = 0

    def note(self, entry: Operator, args: tuple[Any, ...]) -> None:
        if entry.name not in _NAMES:
            return
        writes = entry.name.rstrip("_") in _WRITES
        with values.unobserved():
            index = _index_of_rows(entry.name, args)
            if index is None or not statistics.is_plain(index) or index.is_floating_point():
                return
            if writes and index.dim() > 1 and not any(index.stride()[1:]):  # It is broadcast over the features.
                index = index.as_strided(index.shape[:1], index.stride()[:1])
            is_mask = index.dtype in (torch.bool, torch.uint8)
            if index.dim() == 2 and 2 in index.shape and not writes and not is_mask:
                index = index if len(index) == 2 else index.t()
            elif index.dim() == 1:
                index = index[None]
            else:
                return
            note = functools.partial(self._note, entry, writes, user_stack())
            if is_mask:  # The number of indices is not known yet, and `nonzero` would wait for the device.
                self._backlog.add(Readout(_positions, readings.copy_of(index[0])), note)
            elif index.shape[1] <= MAX_INDICES and self._copied + index.numel() <= MAX_ON_TAPE:
                self._copied += index.numel()
                self._backlog.add(readings.copy_of(index), note)
            else:
                entry.selections = (Selection(None, index.shape[1], writes, user_stack()),) * len(index)

    def _note(self, entry: Operator, writes: bool, stack: tuple[Site, ...], index: Tensor) -> None:
        fits = index.shape[1] <= MAX_INDICES and self._read + index.numel() <= MAX_ON_TAPE
        self._read += index.numel() if fits else 0
        lists = [array("q", each) for each in index.tolist()] if fits else [None] * len(index)
        entry.selections = tuple(Selection(each, index.shape[1], writes, stack) for each in lists)


def _positions(mask: Tensor) -> Tensor:
    return mask.nonzero().t()


def _index_of_rows(name: str, args: tuple[Any, ...]) -> Tensor | None:
    """Return the indices that the operator applies to the first axis of its first argument."""
    if not values.has_plain_storage(args[0]) or not args[0].dim():
        return None
    if name == "embedding":
        return args[1]  # type: ignore[no-any-return]
    if name == "index":
        return args[1][0] if len(args[1]) == 1 else None
    return args[2] if args[1] % args[0].dim() == 0 else None
