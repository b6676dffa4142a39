"""The default process group's coming and going, and our corner of its store."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.patches import FAILED, Leave, Patches

T = TypeVar("T")

READ_TIMEOUT = datetime.timedelta(seconds=5)  # Only keys that are there are read, so none should be needed.

_HERE = '"<directory>'
_dist: Any = torch.distributed


@dataclass(frozen=True)
class Membership:
    rank: int
    world: int


def install(patches: Patches, joined: Callable[[Membership, StoreClient], None], left: Callable[[], None]) -> None:
    if not (_dist.is_available() and internals.offered("ranks", patches.boundary)):
        return

    def join(result: object) -> None:
        group = _dist.group.WORLD
        if result is not FAILED and group is not None and _dist.get_backend() not in ("fake", "threaded"):
            joined(Membership(group.rank(), group.size()), StoreClient(_dist.distributed_c10d._get_default_store()))

    def changing(args: list[Any], _: dict[str, Any]) -> Leave:
        left()
        return join

    patches.observe(_dist.distributed_c10d, "_update_default_pg", changing)
    if _dist.is_initialized():
        join(None)


def members(group: Any) -> tuple[int, ...]:
    """The global ranks of a group, or of the default one. Empty for a group that is gone, or is not this rank's."""
    world = _dist.distributed_c10d._world
    return tuple(sorted(world.pg_group_ranks.get(world.default_pg if group is None else group, ())))


class StoreClient:
    """Any call may block, so none is for the training thread. Once the store has failed, all do nothing.

    Values are JSON. Paths in the writer's directory are read as in the reader's, which may be on another machine.
    """

    def __init__(self, store: Any) -> None:
        self.lost = False
        self.lasts = False
        """No other rank hosts the store, so it is still there when they have all left."""
        self._store = store
        self._directory = json.dumps(os.path.join(os.getcwd(), ""))[:-1]

    def open(self, rank: int) -> None:
        """A connection of our own: a thread that waits on the program's would hold up all others that share it.

        Keys outlast a group where the launcher hosts the store, so each joining gets a prefix of its own.
        """

        def connect() -> None:
            self._store = base = self._store.clone()
            while isinstance(base, _dist.PrefixStore):
                base = base.underlying_store
            by_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            self.lasts = by_launcher or rank == 0 or not isinstance(base, _dist.TCPStore)
            self._store.set_timeout(READ_TIMEOUT)
            attempt = f"gradsleuth/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            joinings = self._store.add(f"{attempt}/joinings/{rank}", 1)
            self._store = _dist.PrefixStore(f"{attempt}/{joinings}", self._store)

        self._attempt(connect)

    def close(self) -> None:
        self._store = None

    def put(self, key: str, text: str) -> None:
        self._attempt(lambda: self._store.set(key, text.replace(self._directory, _HERE)))

    def discard(self, key: str) -> None:
        self._attempt(lambda: self._store.delete_key(key))

    def is_first(self, key: str) -> bool:
        """True for one of the ranks that ask, and for all if the store is lost."""
        return self._attempt(lambda: self._store.add(key, 1)) in (1, None)

    def fetch(self, keys: Sequence[str]) -> dict[str, str]:
        """Those that are there now."""

        def read() -> dict[str, bytes]:
            store = self._store
            there = keys if store.check(keys) else [key for key in keys if len(keys) > 1 and store.check([key])]
            return dict(zip(there, store.multi_get(there), strict=True)) if there else {}

        found = self._attempt(read) or {}
        return {key: value.decode().replace(_HERE, self._directory) for key, value in found.items()}

    def _attempt(self, call: Callable[[], T]) -> T | None:
        try:
            return None if self.lost else call()
        except RuntimeError:  # Its host has gone, or it is a store that cannot do this.
            self.lost, self._store = True, None
            return None
