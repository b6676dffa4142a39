"""Check indices and class labels in deep steps, because an accelerator cannot be read after it meets a bad one."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import dataloader

from gradsleuth.capture.core import internals, module_inspection, statistics, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.crash import variables
from gradsleuth.facts.crashes import Lookup, Variable, VariableKind
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase

MAX_LOOKUPS = 64
# Indices on an accelerator must be waited for before their operator runs, so only so many are checked on one tape.
FIRST_WAITS, LATER_WAITS = {"loss": 1, "other": 2}, {"loss": 1, "other": 1}
MAX_DELIVERED = 8  # This many tensors cover the last two or three batches, since the device runs behind the host.

_ALONG_AN_AXIS = ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy")


class Lookups:
    def __init__(self, boundary: ErrorBoundary) -> None:
        self.known: dict[tuple[Site | None, str, int], Lookup] = {}
        self.violation: tuple[Lookup, int] | None = None
        """A lookup that had an index out of range, and that index."""
        self.delivered: collections.deque[Variable] = collections.deque(maxlen=MAX_DELIVERED)
        self.patches = Patches(boundary)
        """These are installed only once a lookup has been seen on an accelerator."""
        self._checks: collections.Counter[tuple[Site | None, str, int]] = collections.Counter()
        """How often the indices of each lookup on an accelerator have been checked."""
        self._waits_left = dict(FIRST_WAITS)
        self._latest_operator = -1

    def inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if entry.index < self._latest_operator:  # Another tape has begun.
            self._waits_left = dict(LATER_WAITS)
        self._latest_operator = entry.index
        if entry.phase is not Phase.FORWARD:
            return
        for indices, lookup in _lookups(entry, args):
            key = (entry.site, lookup.operator, lookup.limit)
            with values.unobserved():
                if not statistics.is_plain(indices):
                    continue
                if key in self.known or len(self.known) < MAX_LOOKUPS:
                    lookup = self.known.setdefault(key, lookup)
                lookup.shape, lookup.on_host = tuple(indices.shape), entry.inputs[0].device == "cpu"
                if indices.is_cpu or self._may_wait(key, "other" if lookup.ignored is None else "loss"):
                    self._check(indices, lookup)
            if not (lookup.on_host or self.patches or internals.missing_api("loaders")):
                self.patches.observe(dataloader._BaseDataLoaderIter, "__next__", lambda args, kwargs: self._on_batch)

    def _may_wait(self, key: tuple[Site | None, str, int], kind: str) -> bool:
        """The lookups take turns, so that each is checked on some tape."""
        if key not in self.known:
            return False
        checks = self._checks.setdefault(key, 0)
        is_turn = kind == "loss" or checks <= min(
            n for each, n in self._checks.items() if self.known[each].ignored is None
        )
        if not is_turn or not self._waits_left[kind]:
            return False
        self._checks[key] += 1
        self._waits_left[kind] -= 1
        return True

    def _check(self, indices: Tensor, lookup: Lookup) -> None:
        first = Readout(lambda fetched: fetched, indices.reshape(-1)[: variables.MAX_INTEGERS])
        low, high = map(int, statistics.read_extent(indices).get())
        lookup.highest_seen = max(lookup.highest_seen, min(high, lookup.limit - 1))
        value = (
            None
            if lookup.lowest <= low and high < lookup.limit
            else lookup.invalid_index(variables.integers(first.get()))
        )
        if value is not None and (lookup.on_host or self.violation is None):
            self.violation = (lookup, value)

    def _on_batch(self, batch: object) -> None:
        """Note the range of each integer tensor in a batch. The batch is still on the host, so nothing synchronises."""
        with values.unobserved():
            for tensor in module_inspection.tensors_of(batch):
                if tensor.dtype is torch.int64 and tensor.is_cpu and (ends := _ends(tensor)) is not None:
                    self.delivered.appendleft(Variable(VariableKind.TENSOR, shape=tuple(tensor.shape), integers=ends))


def _ends(indices: Tensor) -> tuple[int, int] | None:
    extent = statistics.extent(indices)
    return None if extent is None else (int(extent.low), int(extent.high))


def _lookups(entry: Operator, args: tuple[Any, ...]) -> Iterator[tuple[Tensor, Lookup]]:
    """Yield each tensor of indices that the operator takes, with the range that the indices must lie in."""
    name, sizes = entry.name.strip("_"), entry.inputs[0].shape if entry.inputs else ()
    if not sizes:
        return
    if name.startswith("embedding") and "renorm" not in name:
        yield args[1], Lookup("embedding", entry.site, sizes[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        function = entry.function.name if entry.function is not None else "nll_loss"
        yield args[1], Lookup(function, entry.site, sizes[min(len(sizes) - 1, 1)], ignored=args[4])
    elif name in _ALONG_AN_AXIS and -len(sizes) <= args[1] < len(sizes):
        yield args[2], Lookup(name, entry.site, sizes[args[1]])
    elif name in ("index", "index_put"):
        for size, indices in zip(sizes, args[1], strict=False):
            if indices is not None and indices.dtype in (torch.bool, torch.uint8):
                return  # A mask indexes as many axes as it has, so the later sizes no longer line up.
            if indices is not None:
                yield indices, Lookup("indexing", entry.site, size, lowest=-size)
