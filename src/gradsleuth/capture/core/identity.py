"""A mapping with weak keys that are compared by identity, since tensors and users' classes redefine `==` and `hash`."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

from gradsleuth._weak import removed_with

K = TypeVar("K")
V = TypeVar("V")


class IdentityMap(Generic[K, V]):
    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None else None

    def set(self, key: K, value: V) -> V:
        self._entries[id(key)] = (removed_with(key, self._entries, id(key)), value)
        return value

    def pop(self, key: K) -> V | None:
        entry = self._entries.pop(id(key), None)
        return entry[1] if entry is not None else None

    def items(self) -> Iterator[tuple[K, V]]:
        for reference, value in list(self._entries.values()):
            if (key := reference()) is not None:
                yield key, value

    def clear(self) -> None:
        self._entries.clear()
