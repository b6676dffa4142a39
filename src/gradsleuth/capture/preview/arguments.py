"""Find the tensors in a call's arguments or in a dataloader's batch, and name them."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import module_inspection, values

MAX_TENSORS = 16  # At most this many tensors of one batch are shown.
MAX_ITEMS = 64  # At most this many items of a container are searched.
MAX_DEPTH = 3

_WRAPPED = ("module", "_orig_mod", "_fsdp_wrapped_module", "_forward_module")


def named(value: Any, name: str = "", depth: int = MAX_DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that can be read, with its path."""
    if isinstance(value, Tensor):
        if values.has_plain_storage(value):
            yield name, value
        return
    items: Iterable[tuple[str, Any]] = ()
    geometric = sys.modules.get("torch_geometric.data")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        items = ((f".{key}", each) for key, each in zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple):
        items = ((f"[{index}]", each) for index, each in enumerate(value))
    elif isinstance(value, Mapping):
        items = ((f"[{key!r}]", each) for key, each in value.items())
    elif geometric is not None and isinstance(value, geometric.Data):
        items = ((f".{key}", each) for key, each in value.to_dict().items())
    elif dataclasses.is_dataclass(type(value)) and not isinstance(value, nn.Module):
        items = ((f".{key}", each) for key, each in getattr(value, "__dict__", {}).items())
    for step, item in itertools.islice(items, MAX_ITEMS if depth else 0):
        yield from named(item, name + step, depth - 1)


def plain(*containers: object) -> list[Tensor]:
    return [tensor for each in containers for _, tensor in named(each)]


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DDP, FSDP or `torch.compile`."""
    children = [each for name, each in model._modules.items() if name in _WRAPPED and each is not None]
    return unwrapped(children[0]) if children and len(model._modules) <= 2 else model


def of_call(model: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors that a model is called with, by the names of the parameters of its `forward`."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError, AttributeError):  # TorchScript has no signature.
        parameters = inspect.signature(unwrapped(model).forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += (f"argument {index + 1}" for index in range(len(names), len(args)))
    given = dict(zip(names, args, strict=False)) | kwargs
    own = {id(each) for each in module_inspection.parameters(model)}
    found = (pair for name, value in given.items() for pair in named(value, name) if id(pair[1]) not in own)
    return dict(itertools.islice(found, MAX_TENSORS))


def same(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same elements in the same order, as after a cast or a reshape."""
    return first.numel() == second.numel() and torch.equal(first.reshape(-1), second.to(first).reshape(-1))


def loaded_with(
    inputs: dict[str, Tensor], loaded: Iterable[tuple[object, object]]
) -> tuple[object, dict[str, Tensor]] | None:
    """Return the dataset of the batch that has the model's first input, and the tensors of it that are no inputs."""
    for dataset, batch in reversed(list(loaded)) if inputs else ():
        tensors = dict(itertools.islice(named(batch, "batch"), MAX_TENSORS))
        if any(same(next(iter(inputs.values())), each) for each in tensors.values()):
            rest = (name for name, each in tensors.items() if not any(same(other, each) for other in inputs.values()))
            return dataset, {name: tensors[name].detach().to("cpu", copy=True) for name in rest}
    return None
