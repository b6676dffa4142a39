"""The tensors, graphs and hooks that outlive their step, and how the program holds them. Sizes are in bytes."""

import enum
from dataclasses import dataclass

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Site

NODE_BYTES = 750  # The resident memory of one graph node, measured on a chain of linear layers.


@dataclass(slots=True)
class Graphs:
    """The graphs behind one holder's tensors. For a long list or chain, the figures are scaled up from a sample."""

    steps: int
    """How many different steps built the graphs."""
    oldest: int | None
    """The first of those steps. It is None if that is too long ago to be known."""
    updates: int
    """The number of updates since the first of those steps."""
    nodes: int
    saved: int
    """The size of the saved activations that no backward pass has freed."""
    chained: bool
    """Whether each step's graph is built on the previous step's. `chained_at` is the line that joins them."""
    chained_at: Site | None
    backpropagated: bool
    """Whether the latest backward pass went through the graphs of earlier steps."""
    evaluations: int
    """The number of model calls in these graphs that no backward pass has reached."""

    @property
    def size(self) -> int:
        return self.saved + self.nodes * NODE_BYTES


@dataclass(slots=True)
class Holder:
    """All the tensors that one place in the program's variables holds."""

    pattern: str
    """The path to all of the tensors, such as "trainer.history[*]"."""
    example: str
    """The path to one of the tensors, such as "trainer.history[3]"."""
    aliases: tuple[str, ...]
    """Other names that the program has for the container."""
    scope: Site | None
    """The line that is running in the function or module whose variable the path starts from."""
    capacity: int | None
    """The `maxlen` of a deque on the path."""
    keyed_by_tensors: bool
    tensors: int
    size: int
    """The size of the tensors' storages."""
    made_at: Site | None
    graphs: Graphs | None
    pinned: int = 0
    """The number of storages that only a small view keeps alive. Their size is `pinned_size`."""
    pinned_size: int = 0
    viewed_size: int = 0
    """The part of `pinned_size` that the views cover."""


class ScanMoment(enum.Enum):
    """When a heap scan ran: after a backward pass, among model calls without one, or at the end of the run."""

    AFTER_PASS = enum.auto()
    BETWEEN_PASSES = enum.auto()
    END = enum.auto()


@dataclass(slots=True)
class HeapScan(Fact):
    """Published after a search of the program's variables for tensors. Scans get rarer as the run goes on."""

    step: int
    moment: ScanMoment
    site: Site | None
    """The line of the latest backward pass."""
    retained: bool
    """Whether the scan follows a backward pass that had `retain_graph`."""
    holders: list[Holder]
    files: tuple[str, ...]
    """The files of the user's code that the scan came across."""
    complete: bool
    """Whether the scan ended before it reached its limit."""


@dataclass(slots=True)
class GraphsAwaited(Fact):
    """Published when a backward pass from a line that seldom runs has gone through old graphs, as a meta-gradient's."""

    patterns: frozenset[str]
    """The `Holder.pattern` of each place that holds those graphs."""


@dataclass(slots=True)
class UnusedGraphs(Fact):
    """Published when a model's calls from one line build graphs that are never used, and as the figures change."""

    model: str
    stack: tuple[Site, ...]
    training: bool
    calls: int
    alive: int
    """The greatest number of those graphs that were alive at once."""
    size: int
    """The size of one such graph."""
    training_size: int
    """The size of the largest graph of a model call that is trained on."""
    used: bool
    """Whether a backward pass has reached one of the graphs after all."""
    holder: Holder | None
    files: tuple[str, ...]


@dataclass(slots=True)
class RepeatedHooks(Fact):
    """Published when one line keeps registering hooks on the same object, `owner`, and none has been removed."""

    stack: tuple[Site, ...]
    method: str
    owner: str
    hooks: int
    occasions: int
    """The number of registrations that a step or a model call separates from each other."""
    hook_at: Site | None
    masks_by_round: bool
    """Whether the hooks are added several steps apart and can get at a mask, as in rounds of pruning."""


class CycleKind(enum.Enum):
    GRADIENT = enum.auto()
    """A leaf's `.grad` has a graph that leads back to the leaf."""
    CONTEXT = enum.auto()
    """A custom Function keeps its own output as an attribute of `ctx`."""
    OBJECTS = enum.auto()
    """Python objects refer to each other, so that only the garbage collector can free them."""


@dataclass(slots=True)
class Cycles(Fact):
    """Published, at a heap scan, when reference cycles keep tensors from several steps alive."""

    kind: CycleKind
    site: Site | None
    """Depending on `kind`, the backward call, the Function's `forward`, or the line that made the tensor."""
    made_at: Site | None
    names: tuple[str, ...]
    """The names of the Function and the attribute, or of the types of the objects in the cycle."""
    alive: int
    """How many steps have left a cycle that is still alive."""
    size: int
    """The memory that each step leaves behind."""


@dataclass(slots=True)
class UnreachedGraphs(Fact):
    """Published when the graphs of past losses are alive and no variable leads to them, and again if one is freed."""

    site: Site | None
    """The line that makes the loss, or else the backward call."""
    sampled: int
    """The number of losses that were sampled, all of which are still alive. It is 0 once one has been freed."""
    nodes: int
    """The number of nodes in the graph of one loss."""
