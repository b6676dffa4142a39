"""Find the tensors in an object that is saved or loaded, and tell tensors apart by a few of their elements.

Call these functions inside `values.unobserved`. None of them copies a tensor or runs any of the user's code.
"""

from __future__ import annotations

import functools
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import readings, values
from gradsleuth.capture.core.object_inspection import AttributeLayout
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.checkpoints import StatePart

DIGEST_SIZE = 256  # This many elements give the distance between two tensors to about 5%.
MAX_OBJECTS = 50_000  # A model with 5,000 tensors and its optimizer's state have fewer. The rest is not looked at.
MAX_ITEMS = 20_000  # A longer container holds data, and not a model.

_SCALARS = frozenset({str, int, float, bool, type(None)})
_NOT_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_SEQUENCES = (list, tuple, deque)


@dataclass
class Contents:
    tensors: list[Tensor] = field(default_factory=list)
    """The tensors that are not part of an optimizer's state. Those that are, are `optimizer_tensors`."""
    optimizer_tensors: list[Tensor] = field(default_factory=list)
    optimizer_sizes: list[int] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    arrays: list[int] = field(default_factory=list)
    """The sizes of NumPy arrays, lists of floats and byte strings, into which tensors may have been converted."""
    parts: set[StatePart] = field(default_factory=set)
    has_empty_dict: bool = False
    numbers: set[float] = field(default_factory=set)
    """The Python floats, into which tensors of one element may have been converted."""


def contents_of(thing: object) -> Contents:
    found, seen, layout = Contents(), set[int](), functools.cache(AttributeLayout)
    queue: deque[tuple[Any, int, bool]] = deque([(thing, 0, False)])
    array = getattr(sys.modules.get("numpy"), "ndarray", None)
    while queue and len(seen) < MAX_OBJECTS:
        item, depth, in_optimizer = queue.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        kind = type(item)
        if issubclass(kind, Tensor):
            if not (nn.parameter.is_lazy(item) or item.is_nested):
                (found.optimizer_tensors if in_optimizer else found.tensors).append(item)
        elif kind is array:
            found.arrays += [item.size] if item.dtype.kind == "f" or item.ndim > 1 else []
        elif kind is bytes or (kind is list and item and type(item[0]) is float):
            found.arrays.append(len(item))
        else:
            members = _members(item, layout)
            found.modules += [item] if issubclass(kind, nn.Module) else []
            found.has_empty_dict |= depth < 2 and issubclass(kind, dict) and not members
            if type(members) is dict:
                in_optimizer |= _note_part(found, members)
                members = members.values()
            found.numbers.update(each for each in members if type(each) is float and len(found.numbers) < MAX_ITEMS)
            queue += [(each, depth + 1, in_optimizer) for each in members if type(each) not in _SCALARS]
    return found


def _members(item: Any, layout: Callable[[type], AttributeLayout]) -> Any:
    """Return a dict of an object's entries or attributes, or else a list of its items."""
    kind: Any = type(item)
    if issubclass(kind, dict):
        return dict(itertools.islice(dict.items(item), MAX_ITEMS))
    if base := next((each for each in _SEQUENCES if issubclass(kind, each)), None):
        return list(itertools.islice(base.__iter__(item), MAX_ITEMS))
    return [] if issubclass(kind, _NOT_STATE) else layout(kind).members(item)


def _note_part(found: Contents, entries: dict[Any, Any]) -> bool:
    """Recognise the `state_dict` of one of PyTorch's classes, and return whether it is an optimizer's."""
    if "last_epoch" in entries:
        found.parts.add(StatePart.SCHEDULE)
    if "scale" in entries and "growth_factor" in entries:
        found.parts.add(StatePart.SCALER)
    groups = entries.get("param_groups")
    if "state" not in entries or type(groups) is not list:
        return False
    found.parts.add(StatePart.OPTIMIZER)
    listed = (group.get("params") for group in groups if type(group) is dict)
    found.optimizer_sizes.append(sum(len(each) for each in listed if type(each) is list))
    return True


def memory_of(tensor: Tensor) -> int | None:
    """Return a number that is the same for tensors which share this process's memory."""
    part = values.shard(tensor)
    return part.untyped_storage()._cdata if values.has_plain_storage(part) and part.numel() else None


def digests(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the same choice of elements of each tensor, as float32 on the CPU, with one transfer from each device."""
    return readings.together([*map(read_digest, tensors)]).get()


def read_digest(tensor: Tensor) -> Readout[Tensor | None]:
    sample = values.read_sample(tensor, DIGEST_SIZE) if values.has_plain_storage(tensor) else None
    return Readout(lambda found: None if found is None else found.float(), sample)


def value_keys(size: int, digest: Tensor | None, dtypes: Iterable[torch.dtype]) -> list[int]:
    """Return a hash of a tensor's size and digest for each dtype to which it may have been converted."""
    return [] if digest is None else [hash((size, *digest.to(dtype).tolist())) for dtype in dtypes]


def has_changed(before: Tensor | None, now: Tensor | None) -> bool:
    """Return whether two digests differ. A tensor that cannot be read may have changed."""
    return before is None or now is None or not values.same(before, now)


def is_constant(digest: Tensor) -> bool:
    return bool((digest == digest[0]).all())
