"""Find and replace the tensors in a batch or a model's output, however they are nested."""

from __future__ import annotations

import copy
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.redaction import source_files

MAX_ITEMS = 1024  # A longer container is a dataset or a history, and not a part of one batch.
MAX_DEPTH = 5

# A key may be the user's data. It is quoted if it is in their code, or is one of these, which libraries choose.
_USUAL_KEY = re.compile(
    r"((decoder|encoder|chosen|rejected|prompt|completion|pixel|edge|seq|shift|token_type|cu_seq)_)*"
    r"(x|y|pos|batch|ptr|index|attr|ids|values|boxes|lengths|(input|position|label)_ids|input_(features|values)"
    r"|(attention_|loss_|assistant_)?masks?|(image|input|label|target|text)s?|(start|end)_positions)"
)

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
    inner = {key: replaced(each, replace, path and path + _step(value, key), depth + 1) for key, each in items.items()}
    return value if all(inner[key] is each for key, each in items.items()) else _rebuilt(value, inner)


def tensors_in(value: object, path: str = "") -> list[tuple[Tensor, str, object]]:
    found: list[tuple[Tensor, str, object]] = []

    def note(tensor: Tensor, path: str, original: object) -> Tensor:
        found.append((tensor, path, original))
        return tensor

    replaced(value, note, path)
    return found


def containers_in(value: object, path: str, depth: int = 0) -> Iterator[tuple[Any, str]]:
    """Yield `value` and the containers inside it, outermost first, each with its path."""
    if items := _items(value) if depth < MAX_DEPTH else {}:
        yield value, path
        for key, each in items.items():
            yield from containers_in(each, path + _step(value, key), depth + 1)


def exchanged(value: Any, new: dict[int, object], depth: int = 0) -> Any:
    """Return `value` with other objects in the place of those whose `id` is in `new`."""
    if id(value) in new:
        return new[id(value)]
    items = _items(value) if depth < MAX_DEPTH else {}
    inner = {key: exchanged(each, new, depth + 1) for key, each in items.items()}
    return value if all(inner[key] is each for key, each in items.items()) else _rebuilt(value, inner)


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= MAX_ITEMS else {}
    if isinstance(value, dict | MutableMapping) and hasattr(value, "copy"):
        return dict(value.items()) if len(value) <= MAX_ITEMS else {}
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and not isinstance(value, nn.Module):
        return dict(vars(value))
    return dict(value.to_dict()) if is_graph(value) else {}


def is_graph(value: object) -> bool:
    geometric = sys.modules.get("torch_geometric.data")
    return geometric is not None and isinstance(value, geometric.Data)


def _step(container: object, key: object) -> str:
    if isinstance(container, list | tuple):
        return f"[{key}]"
    is_mapping = isinstance(container, dict | MutableMapping)
    if not (is_mapping or is_graph(container)):
        return f".{key}"
    if isinstance(key, str) and _USUAL_KEY.fullmatch(key):
        return f"[{key!r}]" if is_mapping else f".{key}"
    files = [file for file, author in list(authors.items()) if author is Author.USER]
    return source_files.subscript(key, list(_items(container)).index(key), files[::-1])


def _rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return value._make(items.values()) if hasattr(value, "_make") else type(value)(items.values())
    new = copy.copy(value)
    for key, item in items.items():
        if isinstance(value, list | dict | MutableMapping) or is_graph(value):
            new[key] = item
        else:
            vars(new)[key] = item
    return new
