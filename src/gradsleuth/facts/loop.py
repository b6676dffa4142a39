"""What is known on every step: the calls of the training loop, in order, with their lines."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Scheduler, Site


@dataclass(slots=True)
class Backward(Fact):
    """An outermost backward pass returned. These are the clock: the first is step 1."""

    step: int
    site: Site | None
    loss: float | None
    """Without any GradScaler factor. None unless it is one number that could be read cheaply."""
    modes: tuple[bool, ...]
    """`training` of each top-level module seen so far."""
    layout: tuple[int, int]
    """How many lines have made parameters, and how many once-frozen parameters are now trainable."""
    on_device: bool = False
    """The loss is on an accelerator. If it has not been read, `LateLosses` will tell it."""


class LateLoss(NamedTuple):
    step: int
    site: Site | None
    loss: float


@dataclass(slots=True)
class LateLosses(Fact):
    """Of the passes since an accelerator was last waited for."""

    losses: list[LateLoss]


@dataclass(slots=True)
class Update(Fact):
    """`optimizer.step()` returned."""

    optimizer: Optimizer
    site: Site | None
    rates: tuple[float, ...]
    """One for each group whose rate could be read."""
    with_gradient: int
    trainable: int
    state_was_empty: bool
    keeps_state: bool


@dataclass(slots=True)
class ZeroGrad(Fact):
    """`zero_grad()` was called on an optimizer or a module."""

    site: Site | None


@dataclass(slots=True)
class Clip(Fact):
    """Gradients were clipped by norm or by value."""

    site: Site | None


@dataclass(slots=True)
class OptimizerBuilt(Fact):
    optimizer: Optimizer


@dataclass(slots=True)
class StateLoaded(Fact):
    """`optimizer.load_state_dict()` returned."""

    optimizer: Optimizer
    site: Site | None
    entries: int
    rates: tuple[float, ...]


@dataclass(slots=True)
class StateRead(Fact):
    """`torch.load()` returned a checkpoint that holds an optimizer's state."""

    site: Site | None
    parameters: int
    rates: tuple[float, ...]


@dataclass(slots=True)
class WeightsLoaded(Fact):
    """`module.load_state_dict()` was called."""

    site: Site | None
    parameters: tuple[Parameter, ...]
    onto_itself: bool
    """Every tensor given was the module's own memory."""
    taken_at: Site | None
    """The module's latest `state_dict()` call."""
    updates_since_taken: int


@dataclass(slots=True)
class StateTaken(Fact):
    """`module.state_dict()` was called, after training began."""

    site: Site | None
    parameters: tuple[Parameter, ...]
    left_out: tuple[Parameter, ...]
    """Those that the module keeps in plain attributes, lists and dicts."""


@dataclass(slots=True)
class KeysMatched(Fact):
    """The user's own call of `module.load_state_dict()` returned."""

    site: Site | None
    entries: int
    loaded: tuple[Parameter, ...]
    missing: dict[str, Parameter]
    """The module's parameters that got nothing, by key."""
    unused: dict[str, tuple[int, ...] | None]
    """The checkpoint's entries that went nowhere, with their shapes."""


@dataclass(slots=True)
class SchedulerBuilt(Fact):
    scheduler: Scheduler
    position: int
    """Its `last_epoch`."""


@dataclass(slots=True)
class SchedulerRestored(Fact):
    scheduler: Scheduler
    site: Site | None
    position: int


@dataclass(slots=True)
class SchedulerStep(Fact):
    scheduler: Scheduler
    site: Site | None
    argument: float | None
    """The metric or epoch that was passed."""
    rates: tuple[float, ...]
    drives: Optimizer
    """The optimizer whose groups it writes to: its own, or the one that its own wraps."""


@dataclass(slots=True)
class ScalerStep(Fact):
    """`GradScaler.step()` returned."""

    site: Site | None
    optimizer: Optimizer
    skipped: bool
    scale: float | None
    scaler_built_at: Site | None
    first_use: bool


class Ending(enum.Enum):
    COMPLETED = "completed"
    STOPPED = "stopped"
    CRASHED = "crashed"


@dataclass(slots=True)
class End(Fact):
    """The watched program, or the `watch()` block, is over."""

    ending: Ending
