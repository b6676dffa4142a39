"""What each save holds, what each load gives, and the tensors of a model that a checkpoint does not reach."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Site


class StatePart(enum.Enum):
    """A part of the state of a training run. The value is its name in a message."""

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    SCHEDULE = "schedule"
    SCALER = "gradient scaler"
    AVERAGE = "weight average"


@dataclass(eq=False)
class RunningState:
    """Values other than parameters that training changes, such as normalisation statistics."""

    name: str
    kind: str
    """How it is kept, such as "a plain attribute"."""
    made_at: Site | None
    beside: tuple[Parameter, ...] = ()
    """The trained parameters that are of no use without it. For a wrapper of an environment, these are not known."""
    is_read: bool | None = None
    """Whether an evaluation reads it and leaves it as it is. This is None until an evaluation has been seen."""
    read_at: Site | None = None


class StateDictCall(NamedTuple):
    site: Site | None
    updates: int
    """The number of optimizer steps before the call."""
    serial: int


@dataclass(slots=True)
class Saved(Fact):
    """Published when a save has succeeded, once training has begun. It describes the tensors as the save began."""

    site: Site | None
    path: str | None
    """This is empty for a stream that has no name, and None for a buffer in memory."""
    tensors: int
    parts: set[StatePart]
    has_empty_dict: bool
    """Whether the object, or one of its own values, is an empty dict."""
    is_first_rank: bool
    is_empty: bool = False
    """Whether the object itself is an empty dict."""
    empty_entries: list[str] = field(default_factory=list)
    """The keys under which it has an empty dict."""
    taken: StateDictCall | None = None
    """The latest `state_dict()` of a trained model, if no optimizer has stepped since."""
    trained: list[Parameter] = field(default_factory=list)
    """All parameters that are in training, whether or not the save holds them."""
    held: set[Parameter] = field(default_factory=set)
    """The trained parameters whose memory or present values the save holds."""
    alike: set[Parameter] = field(default_factory=set)
    """Those for which it holds other values of the same size, such as an average or the gathered shards."""
    initial: set[Parameter] = field(default_factory=set)
    """Those of which it holds the values from before training."""
    frozen: set[Parameter] = field(default_factory=set)
    """The frozen parameters of trained models that it holds, if they have not changed."""
    other_elements: int = 0
    """The elements that are none of the above, which may be merged, fused or quantised weights."""
    progress: dict[Parameter, float] = field(default_factory=dict)
    """How far a saved copy is from each parameter's initial values, as a share of how far the parameter itself is."""
    optimizers: set[Optimizer] = field(default_factory=set)
    """The optimizers whose state it holds."""
    adapter_of: set[Parameter] = field(default_factory=set)
    """If it picks trained tensors from among the frozen ones of a model, all parameters of that model."""
    shares_memory_since: StateDictCall | None = None
    """An earlier `state_dict()` whose tensors it holds, and which are still the memory of trained parameters."""
    updates_since: int = 0
    running: dict[RunningState, bool] = field(default_factory=dict)
    """All running state that has changed so far, and whether the save holds it."""


@dataclass(slots=True)
class TensorsPickled(Fact):
    """Published the first time that a tensor is pickled after training has begun. We cannot tell where it goes."""


@dataclass(slots=True)
class WrapperPickled(Fact):
    """Published when a wrapper that normalises an environment's observations is pickled or copied."""


@dataclass(slots=True)
class CopyEvaluated(Fact):
    """Published when a model that is not trained, and has the shapes of one that is, is evaluated."""

    name: str
    site: Site | None
    progress: dict[Parameter, float]
    """This is measured as `Saved.progress` is."""


@dataclass(slots=True, eq=False)
class Loaded(Fact):
    """Published when a file has been loaded. Only the first loads of each line are, since a dataset may load files."""

    site: Site | None
    path: str
    step: int
    parts: set[StatePart]
    sizes: dict[int, int]
    """How many tensors of each number of elements it holds, apart from those of optimizers."""
    optimizer_sizes: list[int]
    """The number of parameter tensors of each optimizer whose state it holds."""
    parameters: tuple[Parameter, ...]
    """The parameters of the modules that it holds, as it does after `from_pretrained`."""


@dataclass(slots=True)
class ScalerRestored(Fact):
    """Published when `GradScaler.load_state_dict()` has returned."""


@dataclass(slots=True)
class FirstUpdateAfterLoad(Fact):
    """Published just before an optimizer's first update, if files have been loaded."""

    optimizer: Optimizer
    files: list[Loaded]
    equal_to: Loaded | None
    """The latest of the files that has the present values of one of the optimizer's parameters."""
    differs_from: Loaded | None
    """If there is none, a file that has other values in tensors of the same sizes."""
    scales: bool
    """Whether a GradScaler is in use."""


@dataclass(slots=True, eq=False)
class EmptyAllocation:
    """A call that gave tensors of a model memory, and no values."""

    site: Site | None
    call: str


@dataclass(slots=True)
class UnwrittenRead(Fact):
    """Published after a model has computed with one of its own tensors, to which nothing had written."""

    allocation: EmptyAllocation
    name: str
    parameter: Parameter | None
    """This is None for a buffer."""
    persistent: bool
    class_file: str | None
    """The file that defines the layer."""
    made_at: Site | None
    read_at: Site | None
    operator: str


@dataclass(slots=True)
class AllocationChecked(Fact):
    """Published when the tensors of an allocation are no longer followed."""

    allocation: EmptyAllocation
    is_known: bool
    """Whether each was written, or else its model was called and every operator of that call was seen."""
