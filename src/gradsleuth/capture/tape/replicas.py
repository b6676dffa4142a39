"""Number the graph nodes that the replicas of `nn.DataParallel` make, and look through the nodes that join them.

Each replica runs on a new thread, whose nodes PyTorch numbers from 0. On a tape they get negative numbers, which no
other node has, and corresponding nodes of all replicas get the same one. PyTorch's own numbers stay as they are.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch

from gradsleuth.capture.core import values

NUMBERS_PER_CALL = 1 << 24  # No replica makes this many nodes in one call.
MAX_NODES = 6_000  # Python may see this many nodes of a chain without a risk to the stack when they are freed.

_KEY = "gradsleuth"
_BROADCAST = "BroadcastBackward"
_BORDERS = (_BROADCAST, "ScatterBackward", "AccumulateGrad")


class _Offsets(threading.local):
    offset = 0


_thread = _Offsets()
_latest = [0]
"""The offset of the latest call, which is 0 until a replica has been taped."""


def new_offset() -> int:
    _latest[0] = (_latest[0] or -(1 << 62)) + NUMBERS_PER_CALL
    return _latest[0]


def set_offset(offset: int) -> None:
    """Add this offset to the numbers of the nodes that the calling thread makes from now on."""
    _thread.offset = offset


def latest_number() -> int:
    """Return the number of the node that this thread has made last."""
    return values.next_sequence_number() - 1 + _thread.offset


def mark(results: Iterable[torch.Tensor], offset: int, *, is_first: bool) -> bool:
    """Mark the nodes that this thread has made for a replica's results. Return False if there are too many."""
    end = values.next_sequence_number()
    nodes: list[Any] = [each.grad_fn for each in results if each.requires_grad]
    count = 0
    while nodes and count < MAX_NODES:
        node = nodes.pop()
        if node is None or type(node).__name__ in _BORDERS or node._sequence_nr() >= end or _KEY in node.metadata:
            continue
        node.metadata[_KEY], count = (offset, is_first), count + 1
        nodes += [parent for parent, _ in node.next_functions]
    return count < MAX_NODES


def number_of(node: Any) -> int:
    return int(node._sequence_nr() + _mark_of(node)[0])


def is_of_other_replica(node: Any) -> bool:
    """Return whether a replica other than the first has made this node. Their operators are left off the tape."""
    return not _mark_of(node)[1]


def _mark_of(node: Any) -> tuple[int, bool]:
    return node.metadata.get(_KEY, (0, True)) if _latest[0] and node is not None else (0, True)


def is_broadcast(node: Any) -> bool:
    return type(node).__name__ == _BROADCAST and node._forward_cls.__module__.startswith("torch.nn.parallel")


def is_gather(node: Any) -> bool:
    return type(node).__name__ == "GatherBackward" and node._forward_cls.__module__.startswith("torch.nn.parallel")


def pass_on_owner(node: Any, owners: dict[Any, int]) -> None:
    """In a walk from the loss, note which replica has made each of this node's parents, if one has."""
    if node in owners or is_gather(node):
        for index, (parent, _) in enumerate(node.next_functions):
            owners.setdefault(parent, owners.get(node, index))


def parents(node: Any) -> list[Any]:
    """Return the nodes that get this node's gradients. Those of a parameter's copy go straight to the parameter."""
    if is_broadcast(node):
        return []
    return [
        parent.next_functions[output % parent.num_inputs][0] if is_broadcast(parent) else parent
        for parent, output in node.next_functions
    ]
