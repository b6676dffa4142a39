"""Search a dataset's attributes for its arrays and its random generators."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import generators, module_inspection, statistics, values
from gradsleuth.facts.subjects import Site

MAX_OBJECTS = 400  # At most this many objects are visited in one dataset.
MAX_ITEMS = 64  # At most this many items are visited in one list, tuple or dict.
MAX_BYTES = 32 << 20  # At most this many bytes are checksummed for one comparison.
MAX_DEPTH = 5  # This reaches a generator held by a transform in a list, in a dataset that is wrapped in a `Subset`.


def attributes(dataset: object) -> Iterator[tuple[str, object, Any]]:
    """Yield the name, the owner and the value of each object that `dataset` leads to, breadth first."""
    queue: list[tuple[str, object, Any, int]] = [("", None, dataset, 0)]
    seen = {id(dataset)}
    for name, owner, item, depth in itertools.islice(queue, MAX_OBJECTS):
        yield name, owner, item
        for child_name, child_owner, child in _children(name, owner, item) if depth < MAX_DEPTH else ():
            if id(child) not in seen and type(child) not in (int, float, str, bool):
                seen.add(id(child))
                queue.append((child_name, child_owner, child, depth + 1))


def _children(name: str, owner: object, item: Any) -> list[tuple[str, object, Any]]:
    cls = type(item)
    if cls in (list, tuple, dict):
        return [(name, owner, each) for each in itertools.islice(item.values() if cls is dict else item, MAX_ITEMS)]
    if cls is MethodType:
        return [(name, owner, item.__func__)]
    if cls is FunctionType:
        return [(key, None, item.__globals__[key]) for key in item.__code__.co_names if key in item.__globals__]
    if issubclass(cls, Tensor | type | ModuleType | nn.Module) or not cls.__dictoffset__:
        return []
    own = [(key, item, value) for key, value in object.__getattribute__(item, "__dict__").items()]
    methods = (vars(cls).get(method) for method in ("__getitem__", "__call__"))
    return own + [(name, owner, method) for method in methods if method is not None]


def random_generators(dataset: object) -> dict[str, tuple[Any, Site | None]]:
    """Return the dataset's own generators and the global ones by name, each with the line that assigned it."""
    shared = generators.global_generators().items()
    found: dict[str, tuple[Any, Site | None]] = {f"{name}'s global generator": (each, None) for name, each in shared}
    for name, owner, item in attributes(dataset):
        if generators.digest(item) is not None:
            found.setdefault(name, (item, None if owner is None else module_inspection.assignment(owner, name)))
    return found


def lengths(dataset: object) -> dict[int, int]:
    """Return the length of the longest array for each size of a row, and that of the longest list under the size 0."""
    found: dict[int, int] = {}
    for _, _, item in attributes(dataset):
        size = length = 0
        if type(item) in (list, tuple):
            length = len(item)
        elif is_array(item) and item.ndim:
            size, length = math.prod(item.shape[1:]), len(item)
        elif type(item) is Tensor:
            with values.unobserved():
                if statistics.is_plain(item) and item.dim():
                    size, length = math.prod(item.shape[1:]), stored_rows(item)
        found[size] = max(found.get(size, 0), length)
    return found


def stored_rows(tensor: Tensor) -> int:
    """Return how many of its rows fit in a tensor's storage, which is more than its length if it is a slice."""
    return max(tensor.untyped_storage().nbytes() // (tensor.element_size() * max(tensor.stride(0), 1)), len(tensor))


def is_array(item: object) -> bool:
    return type(item).__module__ == "numpy" and type(item).__name__ == "ndarray"


def checksums(dataset: object) -> dict[tuple[str, int], int]:
    """Return a checksum of each array that may hold samples, keyed by its name and id.

    An array with one axis is taken for counters or per-sample weights, unless it is an item of a list, tuple or dict.
    """
    found, budget = {}, MAX_BYTES
    for name, owner, item in attributes(dataset):
        from_numpy = is_array(item)
        if not (from_numpy or (type(item) is Tensor and item.layout is torch.strided and not item.is_nested)):
            continue
        in_container = type(getattr(owner, "__dict__", {}).get(name)) in (list, tuple, dict)
        if item.ndim < 2 - in_container or item.nbytes > budget:
            continue
        budget -= item.nbytes
        if from_numpy and item.dtype.kind in "fiu":
            found[name, id(item)] = zlib.crc32(item.tobytes())
        elif not from_numpy:
            with values.unobserved():
                if statistics.is_plain(item) and item.is_cpu and item.is_contiguous():
                    bits = item.detach().view(values.SAME_WIDTH[item.element_size()])
                    found[name, id(item)] = int(bits.sum(dtype=torch.int64))
    return found
