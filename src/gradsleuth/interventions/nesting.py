"""Find and replace the tensors in a batch or a model's output, however they are nested."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

MAX_ITEMS = 1024  # A longer container is a dataset or a history, and not a part of one batch.
MAX_DEPTH = 5
MAX_NAMED_KEYS = 32  # The keys of a larger mapping are data, which a finding may not quote.

Replace = Callable[[Tensor, str, object], Tensor]
"""A function that gets a tensor, its path, and the object that it stands for, such as a NumPy array."""


def replaced(value: Any, replace: Replace, path: str = "", depth: int = 0) -> Any:
    """Return `value` with its tensors replaced. Containers that hold any are copied, and all else is shared.

    NumPy arrays and lists of integers, such as lengths, are passed as tensors and converted back.
    """
    if isinstance(value, Tensor):
        is_data = value.layout is torch.strided and not (value.is_nested or isinstance(value, nn.Parameter))
        return replace(value, path, value) if is_data else value
    numpy = sys.modules.get("numpy")
    if numpy is not None and type(value) is numpy.ndarray and value.dtype.kind in "fib" and value.dtype.isnative:
        is_shareable = value.flags.writeable and value.flags.c_contiguous
        tensor = torch.from_numpy(value if is_shareable else value.copy())
        return value if (new := replace(tensor, path, value)) is tensor else new.numpy()
    if type(value) is list and 1 < len(value) <= MAX_ITEMS and all(type(n) is int and abs(n) < 1 << 62 for n in value):
        return value if (new := replace(tensor := torch.tensor(value), path, value)) is tensor else new.tolist()
    items = _items(value) if depth < MAX_DEPTH else {}
    inner = {
        key: replaced(each, replace, path + _step(value, key, len(items)), depth + 1) for key, each in items.items()
    }
    return value if all(inner[key] is each for key, each in items.items()) else _rebuilt(value, inner)


def tensors_in(value: object, path: str = "") -> list[tuple[Tensor, str, object]]:
    found: list[tuple[Tensor, str, object]] = []

    def note(tensor: Tensor, path: str, original: object) -> Tensor:
        found.append((tensor, path, original))
        return tensor

    replaced(value, note, path)
    return found


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= MAX_ITEMS else {}
    if isinstance(value, dict | MutableMapping) and hasattr(value, "copy"):
        return dict(value.items()) if len(value) <= MAX_ITEMS else {}
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
        return dict(vars(value))
    return dict(value.to_dict()) if _is_graph(value) else {}


def _is_graph(value: object) -> bool:
    geometric = sys.modules.get("torch_geometric.data")
    return geometric is not None and isinstance(value, geometric.Data)


def _step(container: object, key: object, count: int) -> str:
    if isinstance(key, int) and isinstance(container, list | tuple):
        return f"[{key}]"
    if not (isinstance(key, str) and key.isidentifier() and count <= MAX_NAMED_KEYS):
        return "[...]"
    return f"[{key!r}]" if isinstance(container, dict | MutableMapping) else f".{key}"


def _rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return value._make(items.values()) if hasattr(value, "_make") else type(value)(items.values())
    new = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, list | dict | MutableMapping) or _is_graph(value):
            new[key] = item
        else:
            vars(new)[key] = item
    return new
