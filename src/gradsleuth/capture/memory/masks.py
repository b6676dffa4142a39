"""Tell whether a hook can get at a mask, as the hooks do that pruning adds on each round."""

from __future__ import annotations

import collections
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import values

MAX_OBJECTS = 400  # A mask is a few references away: in a closure, a default, a dict of masks or a layer's buffers.
MAX_REFERENCES = 64  # This many references are followed from one object.
MAX_TENSORS = 16  # Reading a tensor waits for its device, so only the nearest are read.
MIN_PRUNED_SHARE = 0.05  # A weight with this share of exact zeros has been pruned. A padding row is a smaller share.

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)


def has_mask(hook: object, owner: object) -> bool:
    """Return whether the hook, or the module or tensor that it is on, leads to a mask or to a pruned weight."""
    own = [owner._parameters, owner._buffers] if isinstance(owner, nn.Module) else [owner]
    with values.unobserved():
        return any(map(_is_mask, itertools.islice(_tensors([hook, *own]), MAX_TENSORS)))


def _tensors(roots: list[Any]) -> Iterator[Tensor]:
    """Yield the tensors that these objects refer to, nearest first, without running any of the program's code."""
    queue, seen = collections.deque(roots), set[int]()
    while queue and len(seen) < MAX_OBJECTS:
        thing = queue.popleft()
        if id(thing) in seen or issubclass(type(thing), type | types.ModuleType):
            continue
        seen.add(id(thing))
        if issubclass(type(thing), Tensor):
            yield thing
        elif type(thing) is types.FunctionType:
            named = (thing.__globals__.get(name) for name in thing.__code__.co_names)
            queue.extend([thing.__defaults__, thing.__kwdefaults__, *(thing.__closure__ or ()), *named])
        else:
            queue.extend(gc.get_referents(thing)[:MAX_REFERENCES])


def _is_mask(tensor: Tensor) -> bool:
    if values.has_plain_storage(tensor) and tensor.dtype in _INTEGERS:
        tensor = tensor.flatten()[: values.SAMPLE_SIZE].float()
    sample = values.sample(tensor)
    if sample is None:
        return False
    zeros, ones, count = int((sample == 0).sum()), int((sample == 1).sum()), len(sample)
    is_pruned = issubclass(type(tensor), nn.Parameter) and zeros >= MIN_PRUNED_SHARE * count
    return 0 < zeros < count and (zeros + ones == count or is_pruned)
