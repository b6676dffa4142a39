"""The facts that are published when one of a few familiar PyTorch errors has ended the program."""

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
    """The value that a name, or a path such as `self.mask`, had when the program crashed."""

    kind: VariableKind
    identity: int = 0
    """The object's `id`."""
    device: str = ""
    shape: tuple[int, ...] = ()
    requires_grad: bool = False
    """For a module, whether any of its parameters requires a gradient."""
    storage: int | None = None
    """The address of a tensor's storage."""
    node: int | None = None
    """The sequence number of a tensor's graph node."""
    node_name: str = ""
    parameter: Parameter | None = None
    made_at: Site | None = None
    is_buffer: bool = False
    pinned: bool = False
    """Whether a dataloader has `pin_memory`."""
    integers: tuple[int, ...] = ()
    """The value of an `int`, or the two lowest values, the median and the two highest values of an integer tensor."""


@dataclass(slots=True)
class Frame:
    """One frame of a traceback, with its variables by name or path."""

    site: Site
    function: str
    by_user: bool
    variables: dict[str, Variable]


@dataclass(slots=True)
class Crash(Fact):
    """The error and its traceback. It is not published on its own: each of the facts below carries it."""

    message: str
    frames: list[Frame]
    """The user's frames and the last few of PyTorch's, innermost first."""

    @property
    def user_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.by_user]

    @property
    def site(self) -> Site | None:
        return next((frame.site for frame in self.frames if frame.by_user), None)


@dataclass(slots=True)
class UnexplainedCrash(Fact):
    """Published when the program has crashed with an error that a rule explains, and the evidence for that is gone."""

    crash: Crash


@dataclass(slots=True)
class DeviceFault(Fact):
    """Published when an accelerator has stopped for good, whether the program or gradsleuth noticed it first."""

    kind: str
    """The error's own words, such as "an illegal memory access"."""
    step: int
    """The number of backward passes that had returned."""
    site: Site | None


@dataclass(slots=True)
class MixedDevices(Fact):
    """Published when the program has crashed because an operator got tensors on different devices."""

    crash: Crash
    moved_at: Site | None
    """The latest call that moved a module to another device."""


@dataclass(slots=True)
class StateLeftBehind(Fact):
    """Published when an optimizer's step has crashed because its state is on another device than its parameters."""

    crash: Crash
    kind: str
    """The name of the optimizer's class."""
    parameters: list[Parameter]
    entry: str
    """The key of the state that is on the wrong device, such as "exp_avg"."""
    state_device: str
    device: str
    moved_at: Site | None
    built_at: Site | None


@dataclass(slots=True)
class FailedNode:
    """The graph node that raised the error. `step` and `site` say where it was created."""

    name: str
    step: int
    site: Site | None
    inferred: bool
    """Whether its step has no tape, so that `site` comes from the matching node of another step."""


@dataclass(slots=True)
class FreedGraph(Fact):
    """Published when the program has crashed on a backward pass through a graph that an earlier pass had freed."""

    crash: Crash
    failed_node: FailedNode
    freed_at: Site | None
    same_loss: bool
    """Whether the pass that freed the graph started from the very same tensor."""
    older: set[int]
    """The sequence numbers of the nodes that already existed at the earlier pass."""
    entries: list[tuple[int, str, tuple[int, ...]]]
    """The older nodes that newer nodes read, each as its sequence number, its name and the shape of its result."""


class InPlaceWrite(NamedTuple):
    operator: str
    site: Site | None
    phase: Phase
    within: LayerCall | None


@dataclass(slots=True)
class SavedTensorChanged(Fact):
    """Published when a backward pass has crashed because a tensor that the graph saved was changed in place."""

    crash: Crash
    failed_node: FailedNode
    shape: tuple[int, ...]
    storage: int | None
    parameter: Parameter | None
    write: InPlaceWrite | None
    """The operator that changed the tensor, if it is on a tape."""
    taped_sites: frozenset[Site | None]
    """The lines that ran on earlier deep steps, on which nothing went wrong."""


@dataclass(slots=True)
class NoGraph(Fact):
    """Published when a backward pass has crashed because the loss does not require a gradient."""

    crash: Crash
    grad_enabled: bool
    parameters: list[Parameter]
    """The parameters that optimizers hold or, if there is no optimizer, the parameters of modules."""
    all_frozen: bool
    taped_sites: frozenset[Site | None]


@dataclass(slots=True)
class Lookup:
    """An operator that takes indices or classes. They must be `ignored`, or at least `lowest` and below `limit`."""

    operator: str
    site: Site | None
    limit: int
    lowest: int = 0
    ignored: int | None = None
    shape: tuple[int, ...] = ()
    highest_seen: int = 0
    """The highest valid index that the operator got on a deep step."""
    on_host: bool = True

    def invalid_index(self, integers: tuple[int, ...]) -> int | None:
        """Return the invalid index of the largest magnitude, or None if all are valid."""
        outside = [each for each in integers if not self.lowest <= each < self.limit and each != self.ignored]
        return max(outside, key=abs, default=None)


@dataclass(slots=True)
class OutOfRange(Fact):
    """Published when the program has crashed on an index or class that is out of range, or a device-side assert."""

    crash: Crash
    on_device: bool
    """Whether it is a device-side assert. The traceback then shows a later line, and the device cannot be read."""
    seen: tuple[Lookup, int] | None
    """The operator and the invalid index, if they are on a tape."""
    lookups: list[Lookup]
    """The operators that took indices on deep steps."""
    layers: dict[int, Parameter]
    """For each number of rows, the most recently created weight that has that many."""
    delivered: list[Variable] = field(default_factory=list)
    """The integer tensors of the dataloaders' latest batches, latest first."""
