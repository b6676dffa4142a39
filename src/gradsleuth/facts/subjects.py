"""The things that findings are about: a line of the user's code, a parameter, an optimizer, a scheduler.

Each live object has one description, compared by identity. Capture keeps it up to date.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


class ParameterOrigin(enum.Enum):
    """Where a parameter's starting values came from."""

    INITIALISED = enum.auto()
    LOADED = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(eq=False)
class Parameter:
    """A leaf tensor that requires a gradient, or that a module or an optimizer holds."""

    serial: int
    """Its place in the order in which parameters and optimizers were first seen."""
    declared: bool
    """It is an `nn.Parameter`, not a plain tensor."""
    name: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    model: int | None = None
    """Equal for all parameters under one top-level module."""
    layer: str = ""
    training: bool = True
    """Its layer is in train mode."""
    origin: ParameterOrigin = ParameterOrigin.UNKNOWN
    made_at: Site | None = None
    made_in_forward: bool = False
    cast_at: Site | None = None
    """Where its module was last converted to another dtype."""
    laid_out_at: Site | None = None
    """Where it was made, or converted, with a layout that is not contiguous."""
    attached_at: Site | None = None
    """Where it, or its layer, took the place of another."""
    replaced_at: Site | None = None
    """Where another took its place."""
    unregistered: bool = False
    """A module keeps it in a plain attribute, list or dict, where `parameters()` does not look."""
    frozen_when_optimizer_built: bool = False
    ineffective_freeze: str = ""
    """The name of an attribute, set to False on it or its module, that PyTorch does not read."""
    gradient_read: bool = False
    """Code outside PyTorch has touched its `.grad` on a measured step."""
    frozen_at: Site | None = None
    """Where `requires_grad` was last set to False. Known only in distributed runs, before the first step."""
    sharded: bool = False
    """FSDP or a DTensor has charge of it. `shape` is that of the whole, and all figures are of this rank's part."""
    share: float = 1.0
    """How much of it can be measured in this process."""
    parts: list[Parameter] = field(default_factory=list, repr=False)
    """For a flat parameter of FSDP's, the user's parameters in it. Graphs reach them, and only it is measured."""
    optimizers: list[Optimizer] = field(default_factory=list, repr=False)
    """The live optimizers that hold it."""

    def as_written(self) -> list[Parameter]:
        """What the user knows it as."""
        return self.parts or [self]


@dataclass(eq=False)
class Optimizer:
    """A `torch.optim.Optimizer`."""

    serial: int
    kind: str
    built_at: Site | None
    parameters: list[Parameter] = field(default_factory=list, repr=False)
    """In the order of its groups, with any repeats."""
    updates: int = 0
    step_at: Site | None = None
    """Its `step` method, if the user wrote it."""
    decays: bool = False
    """Some group has weight decay."""


@dataclass(eq=False)
class Scheduler:
    """A learning-rate scheduler."""

    kind: str
    built_at: Site | None
    optimizer: Optimizer
    horizon: int | None = None
    """How many calls of `step()` its arguments plan for."""
    horizon_argument: str = ""
    mode: str | None = None
    """For a scheduler that follows a metric: "min" or "max"."""
    patience: int | None = None
    base_rate: float | None = None
    """The highest rate that its groups were given."""
