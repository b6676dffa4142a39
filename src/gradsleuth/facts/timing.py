"""Where the time of an ordinary step goes. Times are in seconds."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from gradsleuth.facts.base import Fact
from gradsleuth.facts.batches import Loader


class StepPart(enum.Enum):
    DATA = "data_loading"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    TRANSFERS = "transfers"
    OTHER = "other"
    OURS = "gradsleuth"
    """Left out of every figure."""


@dataclass(frozen=True)
class Span:
    name: str
    track: str
    start: float
    seconds: float


@dataclass(frozen=True)
class StepTimeline:
    step: int
    spans: tuple[Span, ...]


@dataclass(slots=True)
class TimedStep(Fact):
    """One timed step, from the return of a backward pass to the return of the next."""

    step: int
    clock: str
    seconds: dict[StepPart, float]
    waits: dict[Loader, float]
    """The host's time in each loader, without the first batch of a pass, which starts its workers."""


@dataclass(frozen=True)
class Timing:
    """The mean of the timed steps."""

    steps: int
    clock: str
    """It is "cpu"; "device" for a device's own events; "host" for an accelerator that has none."""
    seconds: float
    parts: dict[str, float]
