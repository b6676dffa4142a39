"""The things that findings are about: a line of the user's code, a parameter, an optimizer, a scheduler.

Each live object has one description, which is compared by identity. Capture keeps the description up to date.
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
    """Whether it is an `nn.Parameter`, and not a plain tensor."""
    name: str = ""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    model: int | None = None
    """A number that all parameters of one top-level module share."""
    layer: str = ""
    training: bool = True
    """Whether its layer is in train mode."""
    origin: ParameterOrigin = ParameterOrigin.UNKNOWN
    made_at: Site | None = None
    made_in_forward: bool = False
    cast_at: Site | None = None
    """Where its module was last converted to another dtype."""
    laid_out_at: Site | None = None
    """Where it was made, or converted, with a layout that is not contiguous."""
    attached_at: Site | None = None
    """Where it, or its layer, replaced another parameter or layer."""
    replaced_at: Site | None = None
    """Where another parameter replaced it."""
    unregistered: bool = False
    """Whether a module keeps it in a plain attribute, list or dict, where `parameters()` does not find it."""
    frozen_when_optimizer_built: bool = False
    ineffective_freeze: str = ""
    """The name of an attribute that is set to False on it or its module to freeze it, and that PyTorch ignores."""
    gradient_read: bool = False
    """Whether code outside PyTorch has read its `.grad` on a measured step."""
    frozen_at: Site | None = None
    """Where `requires_grad` was last set to False. This is recorded only in distributed runs, before the first step."""
    sharded: bool = False
    """Whether FSDP or a DTensor shards it. `shape` is then the whole shape, but other figures are the shard's."""
    share: float = 1.0
    """The share of its elements that this process can measure."""
    parts: list[Parameter] = field(default_factory=list, repr=False)
    """The user's parameters inside a flat FSDP parameter. Graphs reach the parts, but only the whole is measured."""
    optimizers: list[Optimizer] = field(default_factory=list, repr=False)
    """The live optimizers that hold it."""

    def as_written(self) -> list[Parameter]:
        """Return the parameters that the user knows: the parts of a flat parameter, or else this parameter itself."""
        return self.parts or [self]


@dataclass(eq=False)
class Optimizer:
    """A `torch.optim.Optimizer`. `kind` is the name of its class."""

    serial: int
    kind: str
    built_at: Site | None
    parameters: list[Parameter] = field(default_factory=list, repr=False)
    """Its parameters in the order of its groups, including any that are listed twice."""
    updates: int = 0
    step_at: Site | None = None
    """Its `step` method, if the user wrote it."""
    decays: bool = False
    """Whether any of its groups has weight decay."""


@dataclass(eq=False)
class Scheduler:
    """A learning-rate scheduler. `kind` is the name of its class."""

    kind: str
    built_at: Site | None
    optimizer: Optimizer
    horizon: int | None = None
    """How many calls of `step()` the schedule is laid out for."""
    horizon_argument: str = ""
    """The name of the argument that sets `horizon`, such as "T_max"."""
    mode: str | None = None
    """The `mode` of a `ReduceLROnPlateau`, which is "min" or "max"."""
    patience: int | None = None
    base_rate: float | None = None
    """The highest learning rate that the optimizer's groups were given."""
    nested: bool = False
    """Whether another scheduler holds it or steps it, as `SequentialLR` does."""
    lowers_rate: bool = False
    """Whether building it lowered the learning rate, as a warm-up does."""
