"""What a run leaves behind for `gradsleuth compare`: losses, and sketches of weights and of operators' tensors."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.findings import Place
from gradsleuth.facts.tape import Phase

Plain = str | int | float | bool | None


class Sketch(NamedTuple):
    """A few numbers that stand for a tensor, whatever its layout and device."""

    digest: int
    """Of its bits."""
    norm: float
    sums: tuple[float, ...]
    """Of its elements under fixed signs. Two tensors' sums lie about as far apart as the tensors do."""


@dataclass(slots=True)
class TracedTensor:
    shape: tuple[int, ...]
    dtype: str
    name: str = ""
    """If it is a parameter."""
    origin: int | None = None
    """The operation that last wrote its memory. None if that was before the tape."""
    sketch: Sketch | None = None
    """None if it could not be read."""


@dataclass(slots=True)
class TracedOperation:
    """One operator that computes. A foreach or fused one, or an optimizer's whole step, is one for each tensor."""

    name: str
    phase: Phase
    arguments: tuple[Plain, ...]
    inputs: list[TracedTensor]
    outputs: list[TracedTensor] = field(default_factory=list)
    in_place: bool = False
    """Its first output is its first input, changed."""
    random: bool = False
    differentiated: bool = False
    """It is a part of the autograd graph."""
    root: bool = False
    """Backward starts from its result."""
    module: str = ""
    place: Place | None = None


class StepReading(NamedTuple):
    """What is kept of an ordinary step. Each is None where it was not read."""

    loss: float | None
    rate: float | None
    """The sum of the learning rates of the updates since the step before."""
    batch: float | None
    """A digest of the model's inputs."""


@dataclass
class RunTrace:
    """Of one process."""

    time: float = 0.0
    rank: int | None = None
    environment: dict[str, Plain] = field(default_factory=dict)
    settings: dict[str, tuple[int, Plain]] = field(default_factory=dict)
    """Each with the step at which it first counts."""
    generator: int | None = None
    """A digest of the state of torch's generator when the model is first called."""
    readings: dict[int, StepReading] = field(default_factory=dict)
    weights: dict[int, list[TracedTensor]] = field(default_factory=dict)
    """By the number of steps that lie behind them."""
    tapes: dict[int, list[TracedOperation]] = field(default_factory=dict)
    cut_tapes: set[int] = field(default_factory=set)
    updates: dict[int, list[TracedOperation]] = field(default_factory=dict)
    """By the step that they follow."""
    steps: int = 0
    ended: bool = False
