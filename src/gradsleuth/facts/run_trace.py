"""The run trace, which `gradsleuth compare` reads: losses, and sketches of weights and of operators' tensors."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.findings import Place
from gradsleuth.facts.tape import Phase

Plain = str | int | float | bool | None


class Sketch(NamedTuple):
    """A few numbers that stand for a tensor, whatever its layout and device."""

    digest: int
    """A hash of the tensor's bits."""
    norm: float
    sums: tuple[float, ...]
    """Sums of the elements with fixed signs. The sums of two tensors lie about as far apart as the tensors do."""


@dataclass(slots=True)
class TracedTensor:
    shape: tuple[int, ...]
    dtype: str
    name: str = ""
    """The name of the parameter, if the tensor is one."""
    origin: int | None = None
    """The index of the operation that last wrote the tensor's memory. It is None if that was before the tape."""
    sketch: Sketch | None = None
    """It is None if the tensor could not be read."""


@dataclass(slots=True)
class TracedOperation:
    """An operator that computes. A foreach or fused operator, or a whole optimizer step, gives one for each tensor."""

    name: str
    phase: Phase
    arguments: tuple[Plain, ...]
    inputs: list[TracedTensor]
    outputs: list[TracedTensor] = field(default_factory=list)
    in_place: bool = False
    """Whether its first output is its first input, changed in place."""
    random: bool = False
    differentiated: bool = False
    """Whether the operator is part of the autograd graph."""
    root: bool = False
    """Whether the backward pass starts from its result."""
    module: str = ""
    place: Place | None = None


class StepReading(NamedTuple):
    """What the run trace keeps of an ordinary step. A field is None if it was not read."""

    loss: float | None
    rate: float | None
    """The sum of the learning rates of the updates since the previous step."""
    batch: float | None
    """A hash of the model's inputs."""


class TracedScore(NamedTuple):
    kind: str
    value: float
    samples: int


@dataclass
class TracedCalls:
    """The calls of a model that one line makes between two steps, such as those of one evaluation."""

    step: int
    """The number of steps that came before them."""
    line: int
    """The number of the line, in the order in which lines first call a model."""
    places: list[Place]
    """The line and its callers."""
    inputs: list[TracedTensor]
    outputs: list[TracedTensor] = field(default_factory=list)
    """This field and `inputs` describe the first call."""
    evaluates: bool = False
    """Whether the calls lead to no backward pass."""
    layers: int = 0
    training_layers: int = 0
    """How many of the model's dropout and normalisation `layers` are in train mode."""
    samples: int = 0
    digest: int | None = 0
    """A hash of all samples, whatever their order and the size of their batches."""
    whole: bool = True
    """Whether every call was seen."""


@dataclass
class RunTrace:
    """The run trace of one process. The readings and the tapes are keyed by step."""

    time: float = 0.0
    rank: int | None = None
    environment: dict[str, Plain] = field(default_factory=dict)
    settings: dict[str, tuple[int, Plain]] = field(default_factory=dict)
    """For each setting, the step at which it first has an effect, and its value."""
    generator: int | None = None
    """A hash of the state of torch's random generator when the model is first called."""
    readings: dict[int, StepReading] = field(default_factory=dict)
    weights: dict[int, list[TracedTensor]] = field(default_factory=dict)
    """The weights, by the number of steps that came before them."""
    tapes: dict[int, list[TracedOperation]] = field(default_factory=dict)
    truncated_tapes: set[int] = field(default_factory=set)
    """The steps of which only the first operators were kept."""
    updates: dict[int, list[TracedOperation]] = field(default_factory=dict)
    """The optimizers' updates, by the step that they follow."""
    calls: list[TracedCalls] = field(default_factory=list)
    scores: dict[tuple[int, int], TracedScore] = field(default_factory=dict)
    """The scores of evaluations, by the `step` and the `line` of their calls."""
    code: dict[str, str] = field(default_factory=dict)
    """The user's modules without their strings and comments, by file. One that did not fit has no text."""
    steps: int = 0
    ended: bool = False
