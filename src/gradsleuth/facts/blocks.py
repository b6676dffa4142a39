"""Storages and their lifetimes, on a clock that ticks once for each operator."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Phase

NEVER = sys.maxsize
REFUSED = "refused"
"""In place of a dtype, for a block that was asked for and never given."""


class TensorRole(enum.Enum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    STATE = "optimizer_state"
    ACTIVATIONS = "saved_activations"
    TEMPORARIES = "temporaries"
    OTHER = "other"
    """Data, buffers, and whatever else is older than the step."""


WEIGHT_KINDS = (TensorRole.PARAMETERS, TensorRole.GRADIENTS, TensorRole.STATE)


class AllocationSite(NamedTuple):
    """Where an operator was called. In backward, where its forward twin was."""

    site: Site | None = None
    inner: Site | None = None
    """The line of an installed package that `site` led to."""
    instruction: int = 0
    """Tells two calls on one line apart."""


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module in a forward pass."""

    name: str
    kind: str
    parent: ModuleCall | None
    stack: tuple[Site, ...]
    grad_enabled: bool
    start: int
    end: int = NEVER
    shape: tuple[int, ...] = ()
    """Of its first input."""
    time_first: bool = False
    mixes_samples: bool = False
    inputs: list[Block] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Block:
    """One storage. It is alive from the tick `born` up to, and without, the tick `died`."""

    size: int
    device: str
    shape: tuple[int, ...]
    dtype: str
    born: int
    kind: TensorRole = TensorRole.TEMPORARIES
    died: int = NEVER
    phase: Phase = Phase.FORWARD
    operator: str = ""
    maker: AllocationSite = field(default_factory=AllocationSite)
    module: str = ""
    call: ModuleCall | None = None
    parameter: Parameter | None = None
    """The one that it is, or is the gradient or the optimizer's state of."""
    last_use: int = 0
    """The latest tick of a forward pass at which it was read or returned."""
    released: int = NEVER
    """When the graph let go of it, if something else held on."""
    attached: bool = False
    """At the latest look, it was a tensor with a graph behind it, or was saved by a graph."""
    from_weights: bool = False
    """It was computed from parameters alone."""
    lowers: bool = False
    """Autocast would have made it in half precision."""


class WeightUse(NamedTuple):
    """An operator of a forward pass computed with a weight."""

    tick: int
    weight: tuple[int, int]
    maker: AllocationSite
    call: ModuleCall | None


@dataclass(slots=True)
class MeteredStep:
    """One backward pass, with all since the step before it, and the optimizer steps that follow it."""

    step: int
    start: int
    site: Site | None = None
    forward_end: int = NEVER
    backward_end: int = NEVER
    end: int = NEVER
    """Its last tick."""
    blocks: list[Block] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    uses: list[WeightUse] = field(default_factory=list)
