"""The figures that a run records for plots: by step, by parameter, and within one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact

ABSENT = -1.0
"""Stands for the gradient norm of a parameter that got no gradient, or the update of one that no optimizer stepped."""
FROZEN = -2.0
"""Stands for either figure of a parameter that does not require a gradient and has not moved."""


@dataclass(slots=True)
class MemoryLevel(Fact):
    """Published when the memory monitor has read the memory in use after a step."""

    step: int
    device: str | None
    """It is None for the resident memory of the process."""
    bytes: int


@dataclass(slots=True)
class MemoryTimeline(Fact):
    """The bytes of one device's tensors at some operators of one step. `gradsleuth memory` publishes it."""

    step: int
    device: str
    ticks: list[int]
    """The numbers of those operators."""
    labels: list[str]
    """For each tick, the operator and the line that ran last."""
    kinds: dict[str, list[int]]
    """For each `TensorRole`, the bytes at each tick."""
    phases: list[tuple[str, int]]
    """The name of each phase, with the number of its first operator."""


@dataclass(slots=True)
class LayerReadings:
    """The figures of one measured step, by row. A row stands for one parameter, and is missing if nothing was read."""

    step: int
    line: int | None
    """The line of the backward call."""
    gradients: dict[int, float] = field(default_factory=dict)
    """The gradient norms, without any GradScaler factor."""
    updates: dict[int, float] = field(default_factory=dict)
    """How far the optimizer moved the weights, as a share of their norm. It is empty if no optimizer stepped."""


class Rate(NamedTuple):
    """An optimizer's lowest and highest learning rates at one step. They hold until its next entry."""

    step: int
    lowest: float
    highest: float


@dataclass
class PlotSeries:
    """All the figures for the plots of one process."""

    rank: int | None = None
    steps: int = 0
    losses: dict[int, dict[int, float]] = field(default_factory=dict)
    """The losses by the line that calls backward (0 if that is not known), and then by step."""
    rates: dict[str, list[Rate]] = field(default_factory=dict)
    """The learning rates, by the optimizer's name."""
    names: dict[int, str] = field(default_factory=dict)
    """The name of the parameter that each row of `layers` stands for."""
    layers: list[LayerReadings] = field(default_factory=list)
    levels: list[MemoryLevel] = field(default_factory=list)
    memory_timeline: MemoryTimeline | None = None
