"""Notice when the default process group is created or destroyed, and use our own keys in its store."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.patches import FAILED, Leave, Patches

T = TypeVar("T")

READ_TIMEOUT = datetime.timedelta(seconds=5)  # Only keys that exist are read, so no read should wait at all.

_DIRECTORY_MARK = '"<directory>'
_dist: Any = torch.distributed


def install(patches: Patches, on_join: Callable[[StoreClient], None], on_leave: Callable[[], None]) -> None:
    if not (_dist.is_available() and internals.is_available("ranks", patches.boundary)):
        return

    def join(result: object) -> None:
        group = _dist.group.WORLD
        if result is not FAILED and group is not None and _dist.get_backend() not in ("fake", "threaded"):
            on_join(StoreClient(_dist.distributed_c10d._get_default_store(), group.rank(), group.size()))

    def on_group_change(args: list[Any], _: dict[str, Any]) -> Leave:
        on_leave()
        return join

    patches.observe(_dist.distributed_c10d, "_update_default_pg", on_group_change)
    if _dist.is_initialized():
        join(None)


def members(group: Any) -> tuple[int, ...]:
    """Return the global ranks of a group (None is the default group), or () if it is gone or excludes this rank."""
    world = _dist.distributed_c10d._world
    return tuple(sorted(world.pg_group_ranks.get(world.default_pg if group is None else group, ())))


class StoreClient:
    """Any call may block, so the training thread must make none. Once the store has failed, calls do nothing.

    Values are JSON. Paths in the writer's directory are mapped to the reader's, which may be on another machine.
    """

    def __init__(self, store: Any, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.lost = False
        self.outlives_peers = False
        """No other rank hosts the store, so it is still there when they have all left."""
        self._store = store
        self._directory = json.dumps(os.path.join(os.getcwd(), ""))[:-1]

    def open(self) -> None:
        """Open a separate connection, since a thread that waits on the program's would block all others that share it.

        Keys outlast a group if the launcher hosts the store, so the rank uses a new prefix each time that it joins.
        """

        def connect() -> None:
            self._store = base = self._store.clone()
            while isinstance(base, _dist.PrefixStore):
                base = base.underlying_store
            by_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            self.outlives_peers = by_launcher or self.rank == 0 or not isinstance(base, _dist.TCPStore)
            self._store.set_timeout(READ_TIMEOUT)
            attempt = f"gradsleuth/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            joinings = self._store.add(f"{attempt}/joinings/{self.rank}", 1)
            self._store = _dist.PrefixStore(f"{attempt}/{joinings}", self._store)

        self._attempt(connect)

    def close(self) -> None:
        self._store = None

    def put(self, key: str, text: str) -> None:
        self._attempt(lambda: self._store.set(key, text.replace(self._directory, _DIRECTORY_MARK)))

    def discard(self, key: str) -> None:
        self._attempt(lambda: self._store.delete_key(key))

    def is_first(self, key: str) -> bool:
        """Return True for only the first rank that asks with this key, or for every rank if the store is lost."""
        return self._attempt(lambda: self._store.add(key, 1)) in (1, None)

    def fetch(self, keys: Sequence[str]) -> dict[str, str]:
        """Return the values of those keys that exist now."""

        def read() -> dict[str, bytes]:
            store = self._store
            present = keys if store.check(keys) else [key for key in keys if len(keys) > 1 and store.check([key])]
            return dict(zip(present, store.multi_get(present), strict=True)) if present else {}

        found = self._attempt(read) or {}
        return {key: value.decode().replace(_DIRECTORY_MARK, self._directory) for key, value in found.items()}

    def _attempt(self, call: Callable[[], T]) -> T | None:
        try:
            return None if self.lost else call()
        except RuntimeError:  # The store's host has gone, or this kind of store does not support the call.
            self.lost, self._store = True, None
            return None
