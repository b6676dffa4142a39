"""Follow a dataset's indices through `Subset`, `ConcatDataset` and wrappers to the datasets that hold the samples."""

from __future__ import annotations

import bisect
import contextlib
import dis
import functools
import itertools
import sys
import zlib
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.data.datasets import is_array
from gradsleuth.facts.data.epochs import DatasetIdentity
from gradsleuth.facts.data.ledger import INDEX_BITS

MAX_DEPTH = 6  # Datasets that are followed, one inside the other.
MAX_NAMED = 256  # Underlying datasets that are recognised by their contents.
ITEMS = 16  # This many items, evenly spread, stand for a list or an array,
ELEMENTS = 64  # and this many elements for each of them.

_PURE_NAMES = frozenset({"len", "int", "min", "max", "shape", "size"})
_SCALARS = (str, bytes, int, float, bool, type(None))


def own_attributes(item: object) -> dict[str, Any]:
    return object.__getattribute__(item, "__dict__") if type(item).__dictoffset__ else {}


def length(item: object, depth: int = MAX_DEPTH) -> int | None:
    """Return `len(item)`, or None if there is none, or if code of the user's would do more than read attributes."""
    kind, state = type(item), own_attributes(item)
    method = getattr(kind, "__len__", None)
    if method is None or not depth:
        return None
    if (code := getattr(method, "__code__", None)) is not None and kind is not Tensor:
        read = [state[name] for name in code.co_names if name in state]
        only_reads = _PURE_NAMES.issuperset(code.co_names - state.keys()) and not any(map(callable, read))
        if is_users(kind) and (_stores(code) or not only_reads):
            return None
        if any(hasattr(type(each), "__len__") and length(each, depth - 1) is None for each in read):
            return None
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError), values.unobserved():
        return len(item)  # type: ignore[arg-type]
    return None


def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__file__")
    return kind.__module__ != "builtins" and (file is None or authors[file] is Author.USER)


@functools.lru_cache(maxsize=64)
def _stores(code: CodeType) -> bool:
    names = {instruction.opname for instruction in dis.get_instructions(code)}
    return bool(names & {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF", "RAISE_VARARGS"})


def integers(indices: object) -> list[int] | None:
    """Return a copy of what a sampler has yielded, or None if that is not one or more indices."""
    if type(indices) is list or type(indices) is range:
        kinds = set(map(type, indices))
        tensors: Any = indices
        if kinds <= {int}:
            return list(indices)
        if all(kind is int or (kind.__module__ == "numpy" and "int" in kind.__name__) for kind in kinds):
            return list(map(int, indices))
        with values.unobserved():
            readable = kinds == {Tensor} and all(each.is_cpu and not each.dim() for each in tensors)
            return integers([each.item() for each in tensors]) if readable else None
    if type(indices) is Tensor:
        with values.unobserved():
            readable = statistics.is_plain(indices) and indices.is_cpu and indices.dim() < 2
            return integers(indices.reshape(-1).tolist()) if readable else None
    if is_array(indices):
        return integers(indices.tolist())  # type: ignore[attr-defined]
    return integers([indices])


class SampleOrigins:
    """Gives a sample the same number in every dataloader, whichever subset or wrapper it is reached through."""

    def __init__(self) -> None:
        self._numbers: IdentityMap[Any, tuple[int | None, int]] = IdentityMap()
        self._by_contents: dict[object, int] = {}
        self._next_number = itertools.count(1)

    def of(self, dataset: object, indices: list[int], depth: int = MAX_DEPTH) -> list[int]:
        """Return the origins of these samples, in any order. Those that cannot be followed are left out."""
        state = own_attributes(dataset)
        if not indices or not depth or min(indices) < 0:
            return []
        if _fetches_as(dataset, data.Subset):
            return self.of(state["dataset"], _pick(state["indices"], indices), depth - 1)
        if _fetches_as(dataset, data.ConcatDataset):
            parts, ends = state["datasets"], state["cumulative_sizes"]
            by_part: dict[int, list[int]] = {}
            for index in (each for each in indices if each < ends[-1]):
                part = bisect.bisect_right(ends, index)
                by_part.setdefault(part, []).append(index - (ends[part - 1] if part else 0))
            return [origin for part, inner in by_part.items() for origin in self.of(parts[part], inner, depth - 1)]
        if (wrapped := _wrapped(dataset)) is not None:
            return self.of(wrapped, indices, depth - 1)
        if not type(dataset).__weakrefoffset__:
            return []
        start = self._number(dataset) << INDEX_BITS
        return [start + index for index in indices]

    def _number(self, dataset: object) -> int:
        """Two objects are one dataset if they differ only in their transforms. One that changes its length is new."""
        size, known = length(dataset), self._numbers.get(dataset)
        if known is None or known[0] != size:
            number, state = next(self._next_number), own_attributes(dataset)
            contents = _contents(dataset, size)
            if contents and len(self._by_contents) < MAX_NAMED:
                others = (each for name, each in state.items() if not (callable(each) or "transform" in name))
                settings = tuple(each if type(each) in _SCALARS else length(each) or id(each) for each in others)
                number = self._by_contents.setdefault((id(type(dataset)), size, contents, settings), number)
            known = self._numbers.set(dataset, (size, number))
        return known[1]


def underlying_size(dataset: object, depth: int = MAX_DEPTH) -> int:
    """Return the number of samples in the datasets that hold this one's, or 0 if that is unknown."""
    state = own_attributes(dataset)
    if depth and _fetches_as(dataset, data.ConcatDataset):
        return sum(underlying_size(each, depth - 1) for each in state["datasets"])
    inner = state["dataset"] if _fetches_as(dataset, data.Subset) else _wrapped(dataset)
    return underlying_size(inner, depth - 1) if depth and inner is not None else length(dataset) or 0


def identity(dataset: object) -> DatasetIdentity:
    """Describe a dataset in a way that is the same on all ranks which hold the same samples."""
    size, state = length(dataset), own_attributes(dataset)
    if _fetches_as(dataset, data.Subset) and size:
        selection = hash(tuple(_pick(state["indices"], _spread(size))))
        return DatasetIdentity(selection, underlying_size(dataset), identity(state["dataset"]).contents)
    first = next((each for each in _stores_of(dataset, size) if type(each) is Tensor), None)
    with values.unobserved():
        if first is not None and statistics.is_plain(first) and first.stride(0):
            whole = first.untyped_storage().nbytes() * len(first) // first.nbytes
            return DatasetIdentity(int(first.storage_offset()), whole, _contents(dataset, size))
    return DatasetIdentity(0, size or 0, _contents(dataset, size))


def _fetches_as(dataset: object, kind: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__


def _wrapped(dataset: object) -> object:
    """Return the one dataset that this one holds, if both are equally long, as when it only applies a transform."""
    held = [each for each in own_attributes(dataset).values() if issubclass(type(each), data.Dataset)]
    size = length(dataset) if len(held) == 1 else None
    # A wrapper with a list or an array of its own may look its indices up in that.
    return held[0] if size and size == length(held[0]) and len(_stores_of(dataset, size)) == 1 else None


def _pick(table: Any, positions: Sequence[int]) -> list[int]:
    """Return the indices that a `Subset` has at these positions, or none if they cannot be read."""
    plain = type(table) in (list, tuple, range, Tensor) or is_array(table)
    if not plain or max(positions) >= (length(table) or 0):
        return []
    if type(table) is not Tensor:
        return integers(table[list(positions)] if is_array(table) else [table[each] for each in positions]) or []
    with values.unobserved():
        readable = statistics.is_plain(table) and table.is_cpu
        return integers(table[torch.tensor(positions, device="cpu")] if readable else None) or []


def _stores_of(dataset: object, size: int | None) -> list[Any]:
    """Return the dataset's lists, arrays and datasets that have one item for each sample."""
    held = [dataset] if type(dataset) is list else list(own_attributes(dataset).values())
    held += [item for each in held if type(each) is tuple for item in each[:ITEMS]]
    sized = (e for e in held if type(e) in (list, tuple, Tensor) or is_array(e) or issubclass(type(e), data.Dataset))
    return [each for each in sized if size and length(each) == size]


def _contents(dataset: object, size: int | None) -> int:
    """Return a hash of a few samples, or 0 if none can be read. Hugging Face's datasets carry such a hash."""
    stores = (each for each in _stores_of(dataset, size) if not issubclass(type(each), data.Dataset))
    with values.unobserved():
        readable = (each for each in stores if type(each) is not Tensor or statistics.is_plain(each))
        texts = [_text(each[index]) for each in readable for index in _spread(size or 0)]
    text = "".join([*texts, _text(own_attributes(dataset).get("_fingerprint", ""))])
    return zlib.crc32(text.encode(errors="replace"))


def _spread(size: int) -> range:
    return range(0, size, size // ITEMS + 1)


def _text(item: Any, depth: int = 2) -> str:
    if type(item) in _SCALARS or (type(item).__module__ == "pathlib"):
        return str(item[-ELEMENTS:] if type(item) in (str, bytes) else item)
    if type(item) in (list, tuple, dict) and depth:
        parts = itertools.islice(item.values() if type(item) is dict else item, ITEMS)
        return "".join(_text(each, depth - 1) for each in parts)
    if type(item) is Tensor and statistics.is_plain(item) and item.is_cpu:
        return str(item.reshape(-1)[:: item.numel() // ELEMENTS + 1].tolist())
    if type(item).__module__ == "numpy" and hasattr(item, "flat") and item.dtype.kind in "biufUS":
        return str(item.flat[:: item.size // ELEMENTS + 1].tolist())
    return ""
