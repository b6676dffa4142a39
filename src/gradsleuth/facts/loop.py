"""The calls of the training loop, with their lines. These facts are published on every step, in order."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.numerics import LateGraph
from gradsleuth.facts.subjects import Optimizer, Parameter, Scheduler, Site


@dataclass(slots=True)
class Backward(Fact):
    """Published when an outermost backward pass has returned. Each such pass is one step, counted from 1."""

    step: int
    site: Site | None
    loss: float | None
    """The loss without any GradScaler factor. It is None unless the loss is one number that could be read cheaply."""
    modes: tuple[bool, ...]
    """The `training` flag of each top-level module seen so far."""
    layout: tuple[int, int]
    """How many lines have made parameters, and how many parameters that were frozen are now trainable."""
    on_device: bool = False
    """Whether the loss is on an accelerator. If it has not been read, it arrives later in a `LateLosses`."""


class LateLoss(NamedTuple):
    step: int
    site: Site | None
    loss: float


@dataclass(slots=True)
class LateLosses(Fact):
    """Published when the losses on an accelerator have arrived. Those of the latest few steps may still be to come."""

    losses: list[LateLoss]
    graph: LateGraph | None = None
    """What is known of the step that made the first of these losses, or else the next, stop being finite."""


@dataclass(slots=True)
class Update(Fact):
    """Published when `optimizer.step()` has returned."""

    optimizer: Optimizer
    site: Site | None
    rates: tuple[float, ...]
    """The learning rate of each parameter group whose learning rate could be read."""
    with_gradient: int
    """The number of the optimizer's parameter tensors whose `.grad` is not None."""
    trainable: int
    """The number of its parameter tensors that require a gradient."""
    state_was_empty: bool
    keeps_state: bool
    """Whether the optimizer has any state after the update. `state_was_empty` describes it before the update."""


@dataclass(slots=True)
class ZeroGrad(Fact):
    """Published when `zero_grad()` is called on an optimizer or a module. The fast path leaves out repeated calls."""

    site: Site | None


@dataclass(slots=True)
class Clip(Fact):
    """Published when gradients are about to be clipped, by norm or by value."""

    site: Site | None


@dataclass(slots=True)
class OptimizerBuilt(Fact):
    """Published when `Optimizer.__init__` has returned."""

    optimizer: Optimizer


@dataclass(slots=True)
class StateLoaded(Fact):
    """Published when `optimizer.load_state_dict()` has returned."""

    optimizer: Optimizer
    site: Site | None
    entries: int
    """The number of parameter tensors for which the optimizer now has state."""
    rates: tuple[float, ...]


@dataclass(slots=True)
class StateRead(Fact):
    """Published when `torch.load()` has returned a checkpoint that holds an optimizer's state."""

    site: Site | None
    parameters: int
    """The number of parameter tensors in the saved optimizer's groups, whose learning rates are `rates`."""
    rates: tuple[float, ...]


@dataclass(slots=True)
class WeightsLoaded(Fact):
    """Published when `module.load_state_dict()` is called."""

    site: Site | None
    parameters: tuple[Parameter, ...]
    onto_itself: bool
    """Whether every tensor that was passed lies in the module's own memory, so that the call changes nothing."""
    taken_at: Site | None
    """The `state_dict()` call that returned the tensors, or else the module's latest one."""
    updates_since_taken: int
    duplicates: bool = False
    """Whether the tensors are another module's own, or have been loaded into a module before."""


@dataclass(slots=True)
class StateTaken(Fact):
    """Published when `module.state_dict()` is called after the first step."""

    site: Site | None
    parameters: tuple[Parameter, ...]
    left_out: tuple[Parameter, ...]
    """The parameters that are not saved, because the module keeps them in plain attributes, lists or dicts."""


@dataclass(slots=True)
class KeysMatched(Fact):
    """Published when the user's own call of `module.load_state_dict()` has returned."""

    site: Site | None
    entries: int
    """The number of entries in the checkpoint."""
    loaded: dict[str, Parameter]
    missing: dict[str, Parameter]
    """The module's parameters for which the checkpoint has no entry, by key."""
    unused: dict[str, tuple[int, ...] | None]
    """The shapes of the checkpoint's entries that match nothing in the module, by key."""


@dataclass(slots=True)
class SchedulerBuilt(Fact):
    """Published when a learning-rate scheduler has been built."""

    scheduler: Scheduler
    position: int
    """The scheduler's `last_epoch`."""


@dataclass(slots=True)
class SchedulerRestored(Fact):
    """Published when `scheduler.load_state_dict()` has returned. `position` is the scheduler's `last_epoch`."""

    scheduler: Scheduler
    site: Site | None
    position: int


@dataclass(slots=True)
class SchedulerStep(Fact):
    """Published when an outermost `scheduler.step()` has returned. `rates` are the new learning rates."""

    scheduler: Scheduler
    site: Site | None
    argument: float | None
    """The metric or epoch that was passed."""
    rates: tuple[float, ...]
    drives: Optimizer
    """The optimizer whose groups the scheduler writes to: its own optimizer, or the optimizer that its own wraps."""


@dataclass(slots=True)
class ScalerStep(Fact):
    """Published when `GradScaler.step()` has returned."""

    site: Site | None
    optimizer: Optimizer
    skipped: bool
    """Whether the scaler withheld the update because the gradients overflowed."""
    scale: float | None
    scaler_built_at: Site | None
    first_use: bool
    """Whether this is the scaler's first step."""


class Ending(enum.Enum):
    COMPLETED = "completed"
    STOPPED = "stopped"
    CRASHED = "crashed"


@dataclass(slots=True)
class End(Fact):
    """Published last, when the watched program or the `watch()` block is over."""

    ending: Ending
