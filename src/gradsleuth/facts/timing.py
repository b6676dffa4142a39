"""Where the time of an ordinary step goes. Times are in seconds."""

import enum
from dataclasses import dataclass

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Loader


class StepPart(enum.Enum):
    DATA = "data_loading"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    TRANSFERS = "transfers"
    OTHER = "other"
    OURS = "gradsleuth"
    """The time that gradsleuth itself takes, which is left out of every figure."""


@dataclass(frozen=True)
class Span:
    """One bar of a timeline. Its `track` is "host", "modules" or the name of a device."""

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
    """Published for a sample of steps, each timed from the return of one backward pass to the return of the next."""

    step: int
    clock: str
    seconds: dict[StepPart, float]
    waits: dict[Loader, float]
    """The host's time in each dataloader, without the first batch of an epoch, which starts the workers."""


@dataclass(frozen=True)
class Timing:
    """The mean of the timed steps."""

    steps: int
    clock: str
    """One of "cpu", "device" (timed by a device's own events) and "host" (for an accelerator that has no events)."""
    seconds: float
    parts: dict[str, float]
