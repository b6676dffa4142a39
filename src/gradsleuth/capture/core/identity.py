"""A mapping with weak keys that are compared by identity, since tensors and users' classes redefine `==` and `hash`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class IdentityMap(Generic[K, V]):
    def __init__(self, on_collected: Callable[[V], None] | None = None) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}
        self._on_collected = on_collected

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry is not None else None

    def set(self, key: K, value: V) -> V:
        address = id(key)

        def forget(_: object) -> None:
            entry = self._entries.pop(address, None)
            if entry is not None and self._on_collected is not None:
                self._on_collected(entry[1])

        self._entries[address] = (weakref.ref(key, forget), value)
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
