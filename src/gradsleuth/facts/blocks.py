"""The storages that `gradsleuth memory` records, and their lifetimes. The clock ticks once for each operator."""

from __future__ import annotations

import enum
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import Phase

NEVER = sys.maxsize
"""The tick of an event that has not happened."""
REFUSED = "refused"
"""The `dtype` of a block that was requested and could not be allocated."""


class TensorRole(enum.Enum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    STATE = "optimizer_state"
    ACTIVATIONS = "saved_activations"
    TEMPORARIES = "temporaries"
    OTHER = "other"
    """Data, buffers, and anything else that is older than the step."""


WEIGHT_KINDS = (TensorRole.PARAMETERS, TensorRole.GRADIENTS, TensorRole.STATE)


class AllocationSite(NamedTuple):
    """Where an operator was called. For an operator of the backward pass, it is where the forward operator was."""

    site: Site | None = None
    inner: Site | None = None
    """The innermost line of an installed package that `site` called."""
    instruction: int = 0
    """The bytecode offset, which tells two calls on one line apart."""


@dataclass(slots=True, eq=False)
class ModuleCall:
    """One call of a module in a forward pass, which lasted from the tick `start` to the tick `end`."""

    name: str
    kind: str
    """The name of the module's class."""
    parent: ModuleCall | None
    stack: tuple[Site, ...]
    grad_enabled: bool
    start: int
    end: int = NEVER
    shape: tuple[int, ...] = ()
    """The shape of its first input."""
    time_first: bool = False
    """Whether the module has `batch_first=False` and got a sequence."""
    mixes_samples: bool = False
    """Whether the module is a batch normalisation in train mode."""
    inputs: list[Block] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class LayerOutput:
    """The result of a product with weights. If it is scored and not hidden, it is an input of the loss."""

    shape: tuple[int, ...]
    dtype: str
    call: ModuleCall | None
    weight_bytes: int
    """The size of the gradient of the weights. It is 0 if they are frozen."""
    widens: bool
    """Whether it has more elements than the layer's input, as the logits over a vocabulary do."""
    is_scored: bool = False
    """Whether a scalar with a graph was computed from it."""
    is_hidden: bool = False
    """Whether a later product with weights depends on it."""


@dataclass(slots=True, eq=False)
class Block:
    """One storage of `size` bytes. It is alive from the tick `allocated` up to, but not including, the tick `freed`."""

    size: int
    device: str
    shape: tuple[int, ...]
    dtype: str
    allocated: int
    kind: TensorRole = TensorRole.TEMPORARIES
    freed: int = NEVER
    phase: Phase = Phase.FORWARD
    operator: str = ""
    allocated_at: AllocationSite = field(default_factory=AllocationSite)
    module: str = ""
    call: ModuleCall | None = None
    parameter: Parameter | None = None
    """The parameter whose weights, gradient or optimizer state the block holds."""
    last_use: int = 0
    """The latest tick of a forward pass at which the block was read or returned."""
    released: int = NEVER
    """The tick at which the graph let go of the block, if something else kept it alive."""
    attached: bool = False
    """Whether, when it was last examined, the block held a tensor with a graph or a tensor that a graph had saved."""
    from_weights: bool = False
    """Whether the block was computed from parameters alone."""
    autocast_lowers: bool = False
    """Whether autocast would have made the block in half precision."""
    sources: tuple[LayerOutput, ...] = ()
    """The latest results of layers that the block was computed from, or that its gradient leads to."""


class WeightUse(NamedTuple):
    """An operator of a forward pass, such as a matrix product, for which autocast would cast a weight."""

    tick: int
    weight: tuple[int, int]
    """The `id` of the weight's block, and the weight's offset in it."""
    called_at: AllocationSite
    call: ModuleCall | None


@dataclass(slots=True)
class MeteredStep:
    """One backward pass, with everything since the previous step and the optimizer steps that follow it."""

    step: int
    start: int
    site: Site | None = None
    forward_end: int = NEVER
    backward_end: int = NEVER
    end: int = NEVER
    """The last tick of the step."""
    blocks: list[Block] = field(default_factory=list)
    calls: list[ModuleCall] = field(default_factory=list)
    uses: list[WeightUse] = field(default_factory=list)
