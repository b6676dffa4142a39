"""The tape: every operator of one deep step, and the graph that its backward pass ran through.

Operators are referred to by their index in `Tape.operators`, and graph nodes by autograd's sequence numbers.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.subjects import Parameter, Site

KERNEL = "custom_kernel"
"""The name of an operator whose result a kernel has overwritten through a pointer, as Triton's kernels do."""
EMPTY = "empty"
"""If an operator of this name has inputs, its result was read unwritten, so a kernel has presumably filled it."""


class Phase(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()


class Extent(NamedTuple):
    """The least and the greatest element of a tensor. Both are NaN if any element is."""

    low: float
    high: float

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass(slots=True)
class Storage:
    """The memory of one or more tensors."""

    size: int
    """The size in bytes."""
    allocated_by: int | None
    """The operator that allocated the storage. It is None if the storage is older than the tape."""
    freed_before: int | None = None
    """The first operator after the storage was freed."""
    lasting: bool = False
    """Whether the storage is also older than the previous tape."""


@dataclass(slots=True)
class Value:
    """A tensor as one operator saw it."""

    storage: int | None
    """An index into `Tape.storages`. It is None for layouts and subclasses that have no plain storage."""
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: str
    device: str
    requires_grad: bool
    leaf: bool
    source: int | None = None
    """The operator that returned this tensor."""
    writer: int | None = None
    """The latest operator that wrote to its storage."""
    parameter: Parameter | None = None
    node: int | None = None
    """For a tensor older than the tape, the sequence number of its graph node."""
    extent: Extent | None = None
    """Its range, which is known if the operator computes with it or returns it outside the backward pass."""
    contents: tuple[float, ...] = ()
    """Its elements in order, for a small tensor that is a model's input, an embedding's indices or a target."""
    flaws: str = ""
    """Where its non-finite elements are, in words, if the tensor is older than the tape."""


@dataclass(slots=True, eq=False)
class LayerCall:
    """One call of a module."""

    name: str
    kind: str
    """The name of the class from `torch.nn` that the module derives from, if it is `builtin`, or else of its own."""
    builtin: bool
    training: bool
    attached_at: Site | None
    """Where the module became part of another module."""
    registered: bool
    """Whether `train()` and `eval()` reach the module from a parent, or it is called from outside any module."""
    batch_first: bool | None
    parent: LayerCall | None


@dataclass(slots=True, eq=False)
class FunctionCall:
    """One call of a loss or a dropout from `torch.nn.functional`, which ran the operators `first` to `last`."""

    name: str
    site: Site | None
    within: LayerCall | None
    first: int
    last: int
    input: Value
    target: Value | None
    options: dict[str, float | str]
    """Its arguments such as `reduction` and `ignore_index`, and whether it is "weighted"."""


@dataclass(slots=True, eq=False)
class CustomCall:
    """One application of a `torch.autograd.Function`."""

    name: str
    site: Site | None
    sequence: int
    checkpoint: bool
    """Whether the Function's name shows it to be an activation checkpoint."""
    any_input_requires_grad: bool
    backward_at: Site | None
    """The Function's `backward`, if the user wrote it."""
    returns_at: Site | None = None
    """The last line of that `backward`."""


@dataclass(slots=True)
class Transfer:
    """A copy from one device to another, or a read that makes the host wait for a device."""

    source: str
    target: str
    size: int
    """The bytes that are copied, which is 0 for a read."""
    seconds: float = 0.0
    digest: int | None = None
    """A hash of the data, for an upload from the host outside the backward pass."""


class Selection(NamedTuple):
    """The rows of its first input that an operator takes, as in `x[indices]` or `x[mask]`, or that it adds to."""

    rows: Sequence[int] | None
    """This is None if there were too many to read."""
    size: int
    writes: bool
    stack: tuple[Site, ...]
    """The user's lines that led to the operator, innermost first."""


@dataclass(slots=True)
class Operator:
    """One call of an operator."""

    index: int
    name: str
    """The name, such as "addmm". `.numpy()` and `.tolist()` count as operators too."""
    site: Site | None
    module: str
    phase: Phase
    inputs: list[Value]
    outputs: list[Value]
    numbers: tuple[float, ...]
    """Its positional arguments that are Python numbers."""
    grad_enabled: bool
    sequence: int | None = None
    """The graph node that the operator created or, in the backward pass, the node that it runs for."""
    values: tuple[float, ...] = ()
    """Its result, if that is one number, or the first few numbers of a tensor that is built from Python data."""
    disabled_at: Site | None = None
    """Where gradients were switched off, if they are off."""
    call: CustomCall | None = None
    within: LayerCall | None = None
    function: FunctionCall | None = None
    """`call`, `within` and `function` are the custom Function, module and functional call around the operator."""
    is_view: bool = False
    draw: int | None = None
    """If the operator drew random numbers, a hash of its generator's state beforehand."""
    inactive_share: float | None = None
    """The share of a ReLU's units that are off for every sample, or of a tanh or sigmoid that is saturated."""
    transfer: Transfer | None = None
    selections: tuple[Selection, ...] = ()
    """There are two if the indices are a list of pairs."""
    gathers: bool = False
    """Whether it joins the results of `nn.DataParallel`'s replicas. Only the first replica is on the tape."""


@dataclass(slots=True)
class CustomBackward:
    """What went into and came out of a custom Function's backward."""

    call: CustomCall
    operators: range
    incoming: list[Value]
    returned: list[Value]
    incoming_all_ones: bool


@dataclass(slots=True)
class Node:
    """A node of the autograd graph."""

    name: str
    sequence: int
    edges: list[int | None] = field(default_factory=list)
    """The node's `next_functions`, as indices into `Tape.nodes`."""
    parameter: Parameter | None = None
    site: Site | None = None
    module: str = ""
    incoming: float | None = None
    """The norm of the gradients that the node received. It is None if the node did not run."""
    outgoing: list[float] = field(default_factory=list)
    """The norm of the gradient that the node passed along each edge, which is 0 where it passed none."""
    incoming_shape: tuple[int, ...] = ()
    call: CustomCall | None = None


@dataclass(slots=True)
class ModelCall:
    """A call of a module that has parameters, made from outside any module or directly by an outermost module."""

    module: int
    """The `serial` of the module's first parameter, which identifies the module."""
    site: Site | None
    grad_enabled: bool
    operators: range
    batch: Batch | None = None
    """The batch, for a call from outside any module."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    replica: ModelCall | None = None
    """For a call of `nn.DataParallel`, the call of its first replica on that one's part of the batch."""


@dataclass(slots=True)
class Tape(Fact):
    """Published after a deep step's backward pass, with the operators since the previous backward pass returned."""

    step: int
    site: Site | None
    operators: list[Operator]
    storages: list[Storage]
    roots: list[Value]
    """The tensors that the backward pass started from, which is usually just the loss."""
    nodes: list[Node]
    custom_backwards: list[CustomBackward]
    model_calls: list[ModelCall]
    refused: bool
    """Whether the backward pass raised because the loss does not require a gradient."""
    functions: list[FunctionCall]
    replayable: bool
    """Whether the forward pass was kept, so that a rule can send a `Replay` while it handles this fact."""
    compiled: bool
    """Whether the step ran code under `torch.compile`, whose operators are not on the tape."""
    compiled_at: Site | None
    """The line that first called such code."""


@dataclass(slots=True)
class Evaluation(Fact):
    """Published in answer to `TapeEvaluation`, with the model call and the operators from its start onwards."""

    call: ModelCall
    operators: list[Operator]
    later_calls: list[ModelCall]
