"""When and where graph nodes and storages were made: the step for all of them, the line for those on a tape."""

from __future__ import annotations

import bisect
import collections
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.crashes import InPlaceWrite
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase

MAX_STEPS = 2048  # Told apart. Older nodes count as one step.
FIRST_TAPES = 4  # Whose lines are kept for good, since a leak's oldest objects come from them.
LATEST_TAPES = 3
MAX_BIRTHS = 4096  # Living storages whose line is remembered.
MAX_PASSES = 32  # Between a graph's first use and its second.


@dataclass(slots=True)
class PassRecord:
    """A backward pass or a `torch.autograd.grad` that returned."""

    site: Site | None
    root: int
    """The sequence number of its latest node."""
    retained: bool
    nodes: set[int] | None = None
    """Known for the first passes only."""


@dataclass(slots=True)
class StorageRecord:
    storage: weakref.ref[Any]
    site: Site | None
    step: int
    size: int


@dataclass(slots=True)
class _Taped:
    start: int
    """The sequence number at which its step began."""
    nodes: dict[int, tuple[str, Site | None]] = field(default_factory=dict)
    writes: dict[int, InPlaceWrite] = field(default_factory=dict)
    """The latest in-place operator on each storage."""
    sites: set[Site | None] = field(default_factory=set)


class GraphHistory:
    def __init__(self) -> None:
        self.passes: collections.deque[PassRecord] = collections.deque(maxlen=MAX_PASSES)
        self.births: dict[int, StorageRecord] = {}
        """By the storage's address."""
        self.first = 0
        """The step that ended at the first of the marks."""
        self._marks, self._updates = [values.nodes_made()], [0]
        self._tapes: dict[int, _Taped] = {}

    @property
    def step(self) -> int:
        """The one under way."""
        return self.first + len(self._marks)

    def mark(self, nodes: int, updates: int) -> None:
        """A step has ended, with so many made so far."""
        self._marks.append(nodes)
        self._updates.append(updates)
        if len(self._marks) > 2 * MAX_STEPS:
            del self._marks[:MAX_STEPS], self._updates[:MAX_STEPS]
            self.first += MAX_STEPS

    def step_of(self, sequence: int) -> int:
        return self.first + bisect.bisect_right(self._marks, sequence)

    def updates_by(self, step: int) -> int:
        return self._updates[min(max(step - self.first, 0), len(self._updates) - 1)]

    def site_of(self, node: Any) -> Site | None:
        """The line that made a node, if its step was taped."""
        sequence = node._sequence_nr()
        tape = self._tapes.get(self.step_of(sequence))
        # An in-place operator on a view makes several nodes, and the tape has the number of one.
        near = (sequence + each for each in (0, 1, -1, 2, -2))
        return next((tape.nodes[each][1] for each in near if each in tape.nodes), None) if tape else None

    def likely_site_of(self, node: Any) -> Site | None:
        """The line that made the same kind of node at the same point of a taped step, or the only such line."""
        sequence, kind = node._sequence_nr(), _spelling(type(node).__name__.partition("Backward")[0])
        position = self.step_of(sequence) - self.first
        offset = sequence - self._marks[max(position - 1, 0)]
        sites = set()
        for tape in reversed(self._tapes.values()):
            name, site = tape.nodes.get(tape.start + offset, ("", None))
            if _spelling(name) == kind:
                return site
            sites |= {site for name, site in tape.nodes.values() if _spelling(name) == kind}
        return sites.pop() if len(sites) == 1 else None

    def writer_of(self, address: int) -> InPlaceWrite | None:
        """The latest in-place operator on a storage, in this step or the one before."""
        tapes = (self._tapes.get(step) for step in (self.step, self.step - 1))
        return next((tape.writes[address] for tape in tapes if tape and address in tape.writes), None)

    def taped_sites(self) -> frozenset[Site | None]:
        """The lines that ran in the taped steps before this one."""
        return frozenset().union(*(tape.sites for step, tape in self._tapes.items() if step != self.step))

    def inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        tape = self._tapes.get(self.step) or self._open()
        tape.sites.add(entry.site)
        if entry.phase is Phase.FORWARD and entry.sequence is not None:
            site = entry.site if entry.call is None else entry.call.site
            tape.nodes.setdefault(entry.sequence, (entry.name, site))
        if entry.name.endswith("_") and args:
            for address in map(address_of, tensors_in(args[0])):
                if address is not None:
                    tape.writes[address] = InPlaceWrite(entry.name, entry.site, entry.phase, entry.within)
            return None
        return None if entry.is_view and entry.name != "lift_fresh" else lambda result: self._born(entry, result)

    def _open(self) -> _Taped:
        for step in list(self._tapes)[FIRST_TAPES : 1 - LATEST_TAPES]:
            del self._tapes[step]
        tape = self._tapes[self.step] = _Taped(self._marks[-1])
        return tape

    def _born(self, entry: Operator, result: Any) -> None:
        births = self.births
        for tensor, value in zip(tensors_in(result), entry.outputs, strict=False):
            if value.storage is not None and len(births) < MAX_BIRTHS:
                storage = tensor.untyped_storage()
                address = storage._cdata
                if address not in births:
                    for tape in self._tapes.values():  # Those writes were to a storage that has died.
                        tape.writes.pop(address, None)
                    link = weakref.ref(storage, lambda _, address=address: births.pop(address, None))  # type: ignore[misc]
                    births[address] = StorageRecord(link, entry.site, self.step, storage.nbytes())


def address_of(tensor: Tensor) -> int | None:
    """Tells storages apart for as long as they live."""
    return tensor.untyped_storage()._cdata if values.has_plain_storage(tensor) else None


def node_of(tensor: Tensor) -> Any:
    """Its graph node, or its base's: asking a stale view for its own would rebuild it."""
    if not tensor.requires_grad:
        return None
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _spelling(name: str) -> str:
    return name.removesuffix("_forward").replace("_", "").lower().removeprefix("native")
