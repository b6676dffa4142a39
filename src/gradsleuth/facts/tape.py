"""What is known on deep steps: every operator, and the graph that backward walked."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.subjects import Parameter, Site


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
    size: int
    """In bytes."""
    born: int | None
    """The operator that allocated it. None if it is older than the tape."""
    died: int | None = None
    """The first operator after it was freed."""
    lasting: bool = False
    """It was older than the tape before this one, too."""


@dataclass(slots=True)
class Value:
    """A tensor as one operator saw it."""

    storage: int | None
    """An index into `Tape.storages`. None for layouts and subclasses without plain storage."""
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
    """Known where an operator outside backward computes with it or returns it. Views only pass it on."""
    contents: tuple[float, ...] = ()
    """Its elements in order, for a small tensor that is a model's input, an embedding's indices or a target."""
    flaws: str = ""
    """Where its non-finite elements lie, in words, if it is older than the tape."""


@dataclass(slots=True, eq=False)
class LayerCall:
    """One call of a module."""

    name: str
    kind: str
    """Its class, or the class from `torch.nn` that it derives from."""
    builtin: bool
    training: bool
    attached_at: Site | None
    """Where it became a part of another module."""
    registered: bool
    """It is called from outside any module, or `train()` and `eval()` reach it from a parent."""
    batch_first: bool | None
    parent: LayerCall | None


@dataclass(slots=True, eq=False)
class FunctionCall:
    """One call of a loss or a dropout from `torch.nn.functional`."""

    name: str
    site: Site | None
    within: LayerCall | None
    first: int
    last: int
    """Its first and its last operator."""
    input: Value
    target: Value | None
    options: dict[str, float | str]


@dataclass(slots=True, eq=False)
class CustomCall:
    """One application of a `torch.autograd.Function`."""

    name: str
    site: Site | None
    sequence: int
    checkpoint: bool
    any_input_requires_grad: bool
    backward_at: Site | None
    """Its `backward`, if the user wrote it."""
    returns_at: Site | None = None
    """The last line of that."""


@dataclass(slots=True)
class Transfer:
    """A copy from one device to another, or a read that makes the host wait for one."""

    source: str
    target: str
    size: int
    """In bytes. 0 for a read."""
    seconds: float = 0.0
    digest: int | None = None
    """Of what is uploaded from the host, outside backward."""


@dataclass(slots=True)
class Operator:
    index: int
    name: str
    """Such as "addmm". `.numpy()` and `.tolist()` are operators too."""
    site: Site | None
    module: str
    phase: Phase
    inputs: list[Value]
    outputs: list[Value]
    numbers: tuple[float, ...]
    """Its positional arguments that are Python numbers."""
    grad_enabled: bool
    sequence: int | None = None
    """The graph node that it created or, in backward, that it runs for."""
    values: tuple[float, ...] = ()
    """Its result if that is one number; the first few numbers of a tensor built from Python data."""
    disabled_at: Site | None = None
    """Where gradients were switched off."""
    call: CustomCall | None = None
    within: LayerCall | None = None
    function: FunctionCall | None = None
    is_view: bool = False
    draw: int | None = None
    """If it drew random numbers, a digest of its generator's state before."""
    flat: float | None = None
    """For a ReLU, the share of units that are off for every sample. For tanh and sigmoid, the share saturated."""
    transfer: Transfer | None = None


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
    """A node of the autograd graph. Norms are None for a node that did not run."""

    name: str
    sequence: int
    edges: list[int | None] = field(default_factory=list)
    parameter: Parameter | None = None
    site: Site | None = None
    module: str = ""
    incoming: float | None = None
    outgoing: list[float] = field(default_factory=list)
    """One for each edge; 0 where it passed nothing on."""
    incoming_shape: tuple[int, ...] = ()
    call: CustomCall | None = None


@dataclass(slots=True)
class ModelCall:
    """A call of a module that has parameters, from outside any such module's own layers."""

    module: int
    site: Site | None
    grad_enabled: bool
    operators: range
    batch: Batch | None = None
    """For a call from outside any module."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)


@dataclass(slots=True)
class Tape(Fact):
    """The operators from the return of one backward pass to the return of the next."""

    step: int
    site: Site | None
    operators: list[Operator]
    storages: list[Storage]
    roots: list[Value]
    nodes: list[Node]
    custom_backwards: list[CustomBackward]
    model_calls: list[ModelCall]
    refused: bool
    """Backward raised, because the loss does not require a gradient."""
    functions: list[FunctionCall]
    replayable: bool
    """Its forward pass was kept, so rules may ask for a replay."""


@dataclass(slots=True)
class Evaluation(Fact):
    """A model's call that a rule asked to see, and the operators from its start."""

    call: ModelCall
    operators: list[Operator]
    later_calls: list[ModelCall]
