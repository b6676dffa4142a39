"""What a run leaves behind to be plotted: figures by step, by parameter, and through one step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.facts.base import Fact

ABSENT = -1.0
"""In place of a norm, where the pass gave no gradient, and of a ratio, where no optimizer stepped the parameter."""
FROZEN = -2.0
"""Likewise, for a parameter that does not require a gradient and has not moved."""


@dataclass(slots=True)
class MemoryLevel(Fact):
    """The memory in use after a step."""

    step: int
    device: str | None
    """None for the resident memory of the process."""
    bytes: int


@dataclass(slots=True)
class MemoryTimeline(Fact):
    """The bytes of the tensors on one device, at some of the operators of one step."""

    step: int
    device: str
    ticks: list[int]
    """The operators' numbers."""
    labels: list[str]
    """For each of those, what ran last."""
    kinds: dict[str, list[int]]
    """For each kind of tensor, its bytes at each of those."""
    phases: list[tuple[str, int]]
    """Each with its first operator."""


@dataclass(slots=True)
class LayerReadings:
    """One measured step, by row. A row stands for one parameter, and is missing where nothing was read."""

    step: int
    line: int | None
    """Of the backward call."""
    gradients: dict[int, float] = field(default_factory=dict)
    """Norms, without any GradScaler factor."""
    updates: dict[int, float] = field(default_factory=dict)
    """How far the optimizer moved the weights, as a share of their norm. Empty if none stepped."""


class Rate(NamedTuple):
    """An optimizer's learning rates at one step. They hold until its next entry."""

    step: int
    lowest: float
    highest: float


@dataclass
class PlotSeries:
    """Of one process."""

    rank: int | None = None
    steps: int = 0
    losses: dict[int, dict[int, float]] = field(default_factory=dict)
    """By the line that calls backward, or 0 if that is not known, and then by step."""
    rates: dict[str, list[Rate]] = field(default_factory=dict)
    """By optimizer."""
    names: dict[int, str] = field(default_factory=dict)
    """By row."""
    layers: list[LayerReadings] = field(default_factory=list)
    levels: list[MemoryLevel] = field(default_factory=list)
    memory_timeline: MemoryTimeline | None = None
