"""What outlives its step: the tensors and graphs that the program holds, and how it holds them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Site

NODE_BYTES = 750  # Resident memory for one graph node, measured on a chain of linear layers.


@dataclass(slots=True)
class Graphs:
    """The graphs behind one holder's tensors. Figures for a long list or chain are scaled up from a part."""

    steps: int
    """How many different steps built them."""
    oldest: int | None
    """The first of those. None if it lies too far back to be told."""
    updates: int
    """Optimizer steps since then."""
    nodes: int
    saved: int
    """Bytes of the activations that no backward pass has freed."""
    chained: bool
    """Each step's graph is built on the one before."""
    chained_at: Site | None
    backpropagated: bool
    """The latest backward pass went through the graphs of earlier steps."""
    evaluations: int
    """Model calls among them that no backward pass has reached."""

    @property
    def size(self) -> int:
        return self.saved + self.nodes * NODE_BYTES


@dataclass(slots=True)
class Holder:
    """All the tensors that lie at one place in the program's variables."""

    pattern: str
    """Such as "trainer.history[*]"."""
    example: str
    """Such as "trainer.history[3]"."""
    aliases: tuple[str, ...]
    """Other names that the program has for its container."""
    scope: Site | None
    """The running line of the function or module whose variable it starts from."""
    capacity: int | None
    """The `maxlen` of a deque on the way."""
    keyed_by_tensors: bool
    tensors: int
    size: int
    """Bytes of their storages."""
    made_at: Site | None
    graphs: Graphs | None
    pinned: int = 0
    """Storages that only a small view keeps alive."""
    pinned_size: int = 0
    viewed_size: int = 0
    """The part of that which the views cover."""


class ScanMoment(enum.Enum):
    AFTER_PASS = enum.auto()
    BETWEEN_PASSES = enum.auto()
    END = enum.auto()


@dataclass(slots=True)
class HeapScan(Fact):
    step: int
    moment: ScanMoment
    site: Site | None
    """Of the backward pass that has just returned."""
    retained: bool
    """That pass had `retain_graph`."""
    holders: list[Holder]
    files: tuple[str, ...]
    """Of the user's code that was met on the way."""
    complete: bool
    """The walk ended before its limit."""


@dataclass(slots=True)
class UnusedGraphs(Fact):
    """A model's calls from one line build graphs. Sent again as the figures change."""

    model: str
    stack: tuple[Site, ...]
    training: bool
    calls: int
    alive: int
    """The most of those graphs that were alive at once."""
    size: int
    """Bytes that one of them holds."""
    training_size: int
    """The same for the largest call that is trained on."""
    used: bool
    """A backward pass has reached one after all."""
    holder: Holder | None
    files: tuple[str, ...]


@dataclass(slots=True)
class RepeatedHooks(Fact):
    """One line has registered hooks on the same object again and again, and they are all still there."""

    stack: tuple[Site, ...]
    method: str
    owner: str
    hooks: int
    occasions: int
    """Registrations with a step or a model call between them."""
    hook_at: Site | None


class CycleKind(enum.Enum):
    GRADIENT = enum.auto()
    """A leaf's `.grad` has a graph that leads back to the leaf."""
    CONTEXT = enum.auto()
    """A custom Function keeps its own output as an attribute of `ctx`."""
    OBJECTS = enum.auto()
    """Python objects that refer to each other, which only the garbage collector can free."""


@dataclass(slots=True)
class Cycles(Fact):
    kind: CycleKind
    site: Site | None
    """The backward call, the Function's `forward`, or the line that made the tensor."""
    made_at: Site | None
    names: tuple[str, ...]
    """The Function and the attribute, or the links around the cycle."""
    alive: int
    """How many steps have left one that is still there."""
    size: int
    """Bytes that each step leaves."""


@dataclass(slots=True)
class UnreachedGraphs(Fact):
    """The graphs of past losses are alive, and no variable leads to them. Sent again if they go."""

    site: Site | None
    """The line that makes the loss, or else the backward call."""
    sampled: int
    """Losses that were followed, all of which are still alive. 0 once one has gone."""
    nodes: int
    """Behind one of them."""
