"""Weak references and containers whose callbacks run no Python code.

Python runs a signal's handler in the next Python frame, and drops any exception that leaves a weak reference's
callback. With one written in Python, as those of `weakref.WeakKeyDictionary` are, a Ctrl-C can therefore be lost.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator, MutableMapping, MutableSet
from typing import TYPE_CHECKING, Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def removed_with(target: K, mapping: dict[Any, Any], key: object) -> weakref.ref[K]:
    """Return a weak reference to `target`, which removes `key` from `mapping` when `target` is freed."""
    return weakref.ref(target, functools.partial(mapping.pop, key))


def when_freed(target: K, *calls: Iterator[object]) -> weakref.ref[K]:
    """Return a weak reference to `target`, which exhausts `calls` when `target` is freed.

    Each is a lazy `map` of a built-in function, such as `map(setattr, [record], ["freed"], [True])`.
    """
    exhausting = itertools.islice(itertools.chain(*calls), sys.maxsize, None)
    # `next` gets the reference as its default, and must not return that, because the calls may have freed it.
    return weakref.ref(target, functools.partial(next, itertools.chain(exhausting, [None])))


class WeakKeyDictionary(MutableMapping[K, V]):
    """A mapping whose entries go when their keys do."""

    def __init__(self) -> None:
        self._entries: dict[weakref.ref[K], tuple[weakref.ref[K], V]] = {}

    def __getitem__(self, key: K) -> V:
        return self._entries[weakref.ref(key)][1]

    def __setitem__(self, key: K, value: V) -> None:
        link = weakref.ref(key)
        known = self._entries.get(link)
        self._entries[link] = (known[0] if known else removed_with(key, self._entries, link), value)

    def __delitem__(self, key: K) -> None:
        del self._entries[weakref.ref(key)]

    def __contains__(self, key: object) -> bool:
        return key is not None and weakref.ref(key) in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter([key for link in list(self._entries) if (key := link()) is not None])

    def __len__(self) -> int:
        return len(self._entries)

    def keyrefs(self) -> list[weakref.ref[K]]:
        return list(self._entries)

    if not TYPE_CHECKING:  # This is only faster than the inherited method, whose types are kept.

        def get(self, key: K, default: Any = None) -> Any:
            entry = self._entries.get(weakref.ref(key))
            return default if entry is None else entry[1]


class WeakSet(MutableSet[K]):
    """A set whose members go when nothing else holds them."""

    def __init__(self) -> None:
        self._members: WeakKeyDictionary[K, None] = WeakKeyDictionary()

    def __contains__(self, member: object) -> bool:
        return member in self._members

    def __iter__(self) -> Iterator[K]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def add(self, value: K) -> None:
        self._members[value] = None

    def update(self, values: Iterable[K]) -> None:
        for value in values:
            self.add(value)

    def difference_update(self, values: Iterable[K]) -> None:
        for value in values:
            self.discard(value)

    def discard(self, value: K) -> None:
        self._members.pop(value, None)
