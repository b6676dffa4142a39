"""Find the tensors that are alive and the role of each. Call everything here inside `values.unobserved`."""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsleuth.capture.core import internals, values
from gradsleuth.capture.memory.history import node_of
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.capture.tape.storages import Storages, is_stand_in, plain
from gradsleuth.facts.blocks import TensorRole
from gradsleuth.facts.subjects import Parameter

MAX_TENSORS = 200_000  # Going through this many tensors, or through `MAX_NODES` nodes, takes about a second.
MAX_NODES = 500_000

_FAKE_TENSOR = internals.find("torch._subclasses.fake_tensor.FakeTensor") or Tensor
_CONTAINERS = {list, tuple, dict, collections.deque, collections.defaultdict, types.MethodType, functools.partial}
_PACKAGES_WITHOUT_TENSORS = ("facts", "analysis", "rules", "record")


class LiveTensor(NamedTuple):
    tensor: Tensor
    kind: TensorRole
    parameter: Parameter | None = None
    node: str = ""
    """The type of the graph node that saved the tensor."""


def weights(registry: ParameterRegistry) -> Iterator[LiveTensor]:
    """Yield the parameters, their gradients and the optimizers' state."""
    for tensor, tracked in registry.alive():
        parameter = tracked.parameter
        if (parameter.declared or parameter.optimizers or not registry.optimizers) and tensor.is_leaf:
            yield from (LiveTensor(part, TensorRole.PARAMETERS, parameter) for part in plain([tensor]))
            gradient = tensors_in(values.gradient_of(tensor))
            yield from (LiveTensor(part, TensorRole.GRADIENTS, parameter) for part in plain(gradient))
    for optimizer, _ in registry.optimizers.items():
        state = vars(optimizer).get("state")
        for key, entry in list(state.items()) if isinstance(state, dict) else ():
            owner = registry.find(key)
            for part in plain(tensors_in(list(entry.values()) if isinstance(entry, dict) else entry)):
                yield LiveTensor(part, TensorRole.STATE, None if owner is None else owner.parameter)


def saved(roots: Iterable[Any]) -> Iterator[LiveTensor]:
    """Yield the tensors that the graphs behind `roots` have saved."""
    for node in graph.walk(roots, MAX_NODES):
        for part in plain(saved_tensors.saved_with_lists(node)):
            yield LiveTensor(part, TensorRole.ACTIVATIONS, None, type(node).__name__)


def all_tensors(registry: ParameterRegistry, ours: object, *, graphs: bool = True) -> Iterator[LiveTensor]:
    """Yield the weights, then the tensors that graphs have saved, then all others. A storage may come several times.

    `ours` is any object that leads to the watcher, whose own copies of tensors are left out.
    """
    yield from weights(registry)
    # Instances refer to their class. Unlike `get_objects`, this takes no object that another thread is still building.
    kinds = (Tensor, torch.nn.Parameter)
    found = gc.get_referrers(*kinds, _FAKE_TENSOR)
    tensors = [t for t in found if type(t) in kinds or (type(t) is _FAKE_TENSOR and is_stand_in(t))][:MAX_TENSORS]
    yield from saved([graph.Edge(node_of(tensor)) for tensor in tensors if graphs and tensor.requires_grad])
    copies = _our_copies(ours)
    for part in plain(tensor for tensor in tensors if id(tensor) not in copies):
        yield LiveTensor(part, TensorRole.PARAMETERS if isinstance(part, torch.nn.Parameter) else TensorRole.OTHER)


def _our_copies(root: object) -> set[int]:
    """Return the identities of the tensors that gradsleuth's own objects hold, such as samples and replay inputs."""
    found: set[int] = set()
    seen, frontier = {id(root)}, [root]
    while frontier:
        reached = {id(each): each for each in gc.get_referents(*frontier) if id(each) not in seen}
        found.update(key for key, each in reached.items() if type(each) is Tensor)
        frontier = [each for each in reached.values() if type(each) in _CONTAINERS or _is_ours(each)]
        seen.update(map(id, frontier))
    return found


def _is_ours(thing: object) -> bool:
    package, _, rest = str(type(thing).__module__).partition(".")
    return package == "gradsleuth" and not rest.startswith(_PACKAGES_WITHOUT_TENSORS) and type(thing) is not Storages
