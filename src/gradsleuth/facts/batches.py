"""What is known while model calls are followed: each batch, where it came from, and its labels."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Parameter, Site


@dataclass(eq=False)
class Model:
    """A module with parameters that the program calls from outside any module."""

    name: str
    parameters: list[Parameter] = field(default_factory=list, repr=False)


@dataclass(eq=False)
class Loader:
    """A `DataLoader`."""

    built_at: Site | None
    workers: int
    shuffles: bool
    own_generator: bool
    iterable: bool
    dataset: str
    fetches_at: Site | None
    """The dataset's `__getitem__` or `__iter__`, if the user wrote it."""
    seeds_workers_at: Site | None
    """Its `worker_init_fn`, likewise."""
    batches: int | None = None
    """In one pass. It is asked only of a loader that keeps starting over."""
    passes: int = 0
    finished_passes: int = 0
    delivered: int = 0
    iterated_at: Site | None = None
    trains: bool = False
    """One of its batches has led to a backward pass."""


@dataclass(frozen=True, slots=True)
class LayerMode:
    """A layer that computes differently in train and in eval mode, as it was during one call."""

    name: str
    dropout: bool
    """Otherwise it is a normalisation with running statistics."""
    training: bool
    set_at: Site | None
    """The `train()` or `eval()` call that last reached it."""
    set_alone: bool
    """That call was on this very layer, or its flag was assigned."""
    set_by_library: bool
    evaluated_at: tuple[Site, ...] | None
    """The stack of the first call since then that led to no backward pass."""
    fresh: bool
    """No backward pass has run since that call."""
    trained: bool
    """The nearest parameters around it require gradients."""


@dataclass(slots=True, eq=False)
class Batch(Fact):
    """A model is about to be called."""

    model: Model
    step: int
    """The backward passes so far."""
    stack: tuple[Site, ...]
    """The user's lines, innermost first."""
    grad_enabled: bool
    mode: LayerMode
    """Of the called module itself."""
    layers: tuple[LayerMode, ...]
    loader: Loader | None
    companion: Loader | None
    """Another that has delivered during this step, before that one."""
    digest: int | None = None
    """Of all its tensors."""
    tensors: int = 0
    shape: tuple[int, ...] = ()
    """This and the rest are of the first tensor."""
    floating: bool = False
    rows: tuple[int, ...] = ()
    """A digest of each slice along the first axis, with those of the other tensors that are as long."""
    shaped_as_delivered: bool = False
    """The loader's batch holds a tensor with as many rows and elements."""
    graphs: int = 0
    """If the loader's batch is so many graphs, joined into one whose rows are their nodes."""

    @property
    def site(self) -> Site | None:
        return self.stack[0] if self.stack else None


class Task(enum.Enum):
    CLASSES = enum.auto()
    NUMBERS = enum.auto()


@dataclass(slots=True)
class LossTargets:
    """The one built-in loss behind a backward pass."""

    task: Task
    loss: float
    baseline: float
    """What the best constant prediction for this batch would score. NaN for a weighted or an unreduced loss."""
    targets: int
    """Along their first axis."""
    spread: float
    """The standard deviation of the predictions across the batch."""
    labels: tuple[float, ...]
    """Empty unless there is exactly one for each sample."""
    alone: bool
    """It is the whole loss, but for a constant factor."""


@dataclass(slots=True)
class TrainingBatch(Fact):
    """A backward pass is about to run on these batches."""

    step: int
    site: Site | None
    batches: list[Batch]
    loss_targets: LossTargets | None


class GeneratorStates(NamedTuple):
    """Digests of a random generator's state, around a worker's first batch."""

    before: int
    after: int


@dataclass(slots=True)
class WorkersStarted(Fact):
    loader: Loader
    streams: list[dict[str, GeneratorStates]]
    """For each worker, by the generator's name."""
    made_at: dict[str, Site | None]


@dataclass(slots=True)
class DatasetChanged(Fact):
    """Fetching a batch changed an array that the dataset keeps."""

    loader: Loader
    attribute: str


@dataclass(slots=True)
class Reseeded(Fact):
    """A global generator was seeded, and a backward pass has followed."""

    site: Site | None
    callers: tuple[Site, ...]
    library: str
    seed: int
    state: int
    """A digest of its state at that pass."""
    drawn_for_training: bool
    """It has been drawn from since, by something other than an evaluation."""
