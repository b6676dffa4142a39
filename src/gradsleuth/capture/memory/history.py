"""Remember the step that made each graph node and, for deep steps, the line that made each node and storage."""

from __future__ import annotations

import bisect
import collections
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradsleuth._weak import removed_with
from gradsleuth.capture.core import values
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.crashes import InPlaceWrite
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase

MAX_STEPS = 2048  # At least this many recent steps are told apart. All older nodes count as one step.
FIRST_TAPES = 4  # The lines of the first tapes are kept for good, since a leak's oldest objects come from them.
LATEST_TAPES = 3
MAX_STORAGES = 4096  # The line is remembered for at most this many live storages.
MAX_PASSES = 32  # A graph's first use is found only if it lies within this many backward passes of its second.


@dataclass(slots=True)
class PassRecord:
    """A backward pass, or a call of `torch.autograd.grad`, that has returned."""

    site: Site | None
    root: int
    """The sequence number of the pass's latest node."""
    retained: bool
    nodes: set[int] | None = None
    """The sequence numbers of all of its nodes. They are known only for the first passes."""

    def went_through(self, sequence: int) -> bool:
        return sequence <= self.root if self.nodes is None else sequence in self.nodes


@dataclass(slots=True)
class StorageRecord:
    storage: weakref.ref[Any]
    site: Site | None
    step: int
    size: int


@dataclass(slots=True)
class _TapeSummary:
    start: int
    """The sequence number at which the tape's step began."""
    nodes: dict[int, tuple[str, Site | None]] = field(default_factory=dict)
    """The operator and the line that made each node, by sequence number."""
    writes: dict[int, InPlaceWrite] = field(default_factory=dict)
    """The latest in-place operator on each storage, by address."""
    sites: set[Site | None] = field(default_factory=set)


class GraphHistory:
    def __init__(self) -> None:
        self.passes: collections.deque[PassRecord] = collections.deque(maxlen=MAX_PASSES)
        self.storages: dict[int, StorageRecord] = {}
        """The live storages that were allocated in deep steps, by address."""
        self.first = 0
        """The oldest step whose end is still remembered."""
        self._step_ends, self._updates = [values.next_sequence_number()], [0]
        self._tapes: dict[int, _TapeSummary] = {}

    @property
    def step(self) -> int:
        """The step that is under way."""
        return self.first + len(self._step_ends)

    def end_step(self, nodes: int, updates: int) -> None:
        """Note the end of a step, with the numbers of graph nodes and of updates so far."""
        self._step_ends.append(nodes)
        self._updates.append(updates)
        if len(self._step_ends) > 2 * MAX_STEPS:
            del self._step_ends[:MAX_STEPS], self._updates[:MAX_STEPS]
            self.first += MAX_STEPS

    def step_of(self, sequence: int) -> int:
        return self.first + bisect.bisect_right(self._step_ends, sequence)

    def updates_by(self, step: int) -> int:
        return self._updates[min(max(step - self.first, 0), len(self._updates) - 1)]

    def site_of(self, node: Any) -> Site | None:
        """Return the line that made a node, if its step has a tape."""
        sequence = node._sequence_nr()
        tape = self._tapes.get(self.step_of(sequence))
        # An in-place operator on a view makes several nodes, and the tape has the number of only one of them.
        near = (sequence + each for each in (0, 1, -1, 2, -2))
        return next((tape.nodes[each][1] for each in near if each in tape.nodes), None) if tape else None

    def likely_site_of(self, node: Any) -> Site | None:
        """Return the line that made this kind of node at the same point of a deep step, or else the only such line."""
        sequence, kind = node._sequence_nr(), _normalised(type(node).__name__.partition("Backward")[0])
        position = self.step_of(sequence) - self.first
        offset = sequence - self._step_ends[max(position - 1, 0)]
        sites = set()
        for tape in reversed(self._tapes.values()):
            name, site = tape.nodes.get(tape.start + offset, ("", None))
            if _normalised(name) == kind:
                return site
            sites |= {site for name, site in tape.nodes.values() if _normalised(name) == kind}
        return sites.pop() if len(sites) == 1 else None

    def writer_of(self, address: int) -> InPlaceWrite | None:
        """Return the latest in-place operator on a storage, in this step or the one before."""
        tapes = (self._tapes.get(step) for step in (self.step, self.step - 1))
        return next((tape.writes[address] for tape in tapes if tape and address in tape.writes), None)

    def taped_sites(self) -> frozenset[Site | None]:
        """Return the lines that ran in the deep steps before this one."""
        return frozenset().union(*(tape.sites for step, tape in self._tapes.items() if step != self.step))

    def inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        tape = self._tapes.get(self.step) or self._open_tape()
        tape.sites.add(entry.site)
        if entry.phase is Phase.FORWARD and entry.sequence is not None:
            site = entry.site if entry.call is None else entry.call.site
            tape.nodes.setdefault(entry.sequence, (entry.name, site))
        if entry.name.endswith("_") and args:
            for address in map(address_of, tensors_in(args[0])):
                if address is not None:
                    tape.writes[address] = InPlaceWrite(entry.name, entry.site, entry.phase, entry.within)
            return None
        if entry.is_view and entry.name != "lift_fresh":
            return None
        return lambda result: self._note_storages(entry, result)

    def _open_tape(self) -> _TapeSummary:
        for step in list(self._tapes)[FIRST_TAPES : 1 - LATEST_TAPES]:
            del self._tapes[step]
        tape = self._tapes[self.step] = _TapeSummary(self._step_ends[-1])
        return tape

    def _note_storages(self, entry: Operator, result: Any) -> None:
        storages = self.storages
        for tensor, value in zip(tensors_in(result), entry.outputs, strict=False):
            if value.storage is not None and len(storages) < MAX_STORAGES:
                storage = tensor.untyped_storage()
                address = storage._cdata
                if address not in storages:
                    # Earlier writes at this address were to a storage that has been freed.
                    for tape in self._tapes.values():
                        tape.writes.pop(address, None)
                    ref = removed_with(storage, storages, address)
                    storages[address] = StorageRecord(ref, entry.site, self.step, storage.nbytes())


def address_of(tensor: Tensor) -> int | None:
    """Return a number that identifies the tensor's storage for as long as the storage lives."""
    return tensor.untyped_storage()._cdata if values.has_plain_storage(tensor) else None


def node_of(tensor: Tensor) -> Any:
    """Return the tensor's graph node, or its base's for a view, because reading a stale view's node rebuilds it."""
    if not tensor.requires_grad:
        return None
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _normalised(name: str) -> str:
    """Return a form of the name in which an operator and its backward node are spelled alike."""
    return name.removesuffix("_forward").replace("_", "").lower().removeprefix("native")
