"""What is known when one of a few familiar errors has ended the program."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import LayerCall, Phase


class VariableKind(enum.Enum):
    TENSOR = enum.auto()
    MODULE = enum.auto()
    LOADER = enum.auto()
    NUMBER = enum.auto()


@dataclass(slots=True)
class Variable:
    """What a name, or a path such as `self.mask`, stood for."""

    kind: VariableKind
    identity: int = 0
    device: str = ""
    shape: tuple[int, ...] = ()
    requires_grad: bool = False
    """For a module, that any of its parameters does."""
    storage: int | None = None
    node: int | None = None
    node_name: str = ""
    parameter: Parameter | None = None
    made_at: Site | None = None
    is_buffer: bool = False
    pinned: bool = False
    """For a loader, that it has `pin_memory`."""
    integers: tuple[int, ...] = ()
    """For a tensor of integers that can be read: its two lowest values, its median and its two highest."""


@dataclass(slots=True)
class Frame:
    site: Site
    function: str
    by_user: bool
    variables: dict[str, Variable]


@dataclass(slots=True)
class Crash(Fact):
    message: str
    frames: list[Frame]
    """Innermost first: the user's, and the last few of PyTorch's."""

    @property
    def user_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.by_user]

    @property
    def site(self) -> Site | None:
        return next((frame.site for frame in self.frames if frame.by_user), None)


@dataclass(slots=True)
class MixedDevices(Fact):
    crash: Crash
    moved_at: Site | None
    """The latest call that moved a module to another device."""


@dataclass(slots=True)
class StateLeftBehind(Fact):
    crash: Crash
    kind: str
    parameters: list[Parameter]
    entry: str
    """Such as "exp_avg"."""
    state_device: str
    device: str
    moved_at: Site | None
    built_at: Site | None


@dataclass(slots=True)
class FailedNode:
    """The graph node that refused to run."""

    name: str
    step: int
    site: Site | None
    inferred: bool
    """Its step was not taped, so the line is that of its like on another."""


@dataclass(slots=True)
class FreedGraph(Fact):
    crash: Crash
    failed_node: FailedNode
    freed_at: Site | None
    same_loss: bool
    """The pass that freed it started from the very same tensor."""
    older: set[int]
    """The nodes that were there by then."""
    entries: list[tuple[int, str, tuple[int, ...]]]
    """Those of them that newer nodes read, each with its name and its result's shape."""


class InPlaceWrite(NamedTuple):
    operator: str
    site: Site | None
    phase: Phase
    within: LayerCall | None


@dataclass(slots=True)
class SavedTensorChanged(Fact):
    crash: Crash
    failed_node: FailedNode
    shape: tuple[int, ...]
    storage: int | None
    parameter: Parameter | None
    write: InPlaceWrite | None
    """If a tape saw it."""
    taped_sites: frozenset[Site | None]
    """The lines that ran on earlier taped steps, where nothing went wrong."""


@dataclass(slots=True)
class NoGraph(Fact):
    crash: Crash
    grad_enabled: bool
    parameters: list[Parameter]
    """Those that optimizers hold or, with no optimizer, that modules do."""
    all_frozen: bool
    taped_sites: frozenset[Site | None]


@dataclass(slots=True)
class Lookup:
    """An operator that takes indices or classes."""

    operator: str
    site: Site | None
    limit: int
    lowest: int = 0
    ignored: int | None = None
    shape: tuple[int, ...] = ()
    highest_seen: int = 0
    on_host: bool = True

    def offender(self, integers: tuple[int, ...]) -> int | None:
        outside = [each for each in integers if not self.lowest <= each < self.limit and each != self.ignored]
        return max(outside, key=abs, default=None)


@dataclass(slots=True)
class OutOfRange(Fact):
    crash: Crash
    on_device: bool
    """It is a device-side assert: the traceback shows a later line, and the device cannot be read."""
    seen: tuple[Lookup, int] | None
    """The operator and the value, if a tape saw them."""
    lookups: list[Lookup]
    """Those of the taped steps."""
    layers: dict[int, Parameter]
    """For each number of rows, the last weight that has so many."""
    delivered: list[Variable] = field(default_factory=list)
    """The integer tensors of the latest batches from loaders, latest first."""
