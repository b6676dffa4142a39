"""What `gradsleuth compare` tells the user."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.facts.findings import Place
from gradsleuth.facts.run_trace import Plain


class ComparisonVerdict(str, enum.Enum):
    IDENTICAL = "identical"
    ROUNDING = "rounding"
    SETTINGS = "settings"
    SEEDS = "seeds"
    WEIGHTS = "weights"
    DATA = "data"
    CODE = "code"
    ARITHMETIC = "arithmetic"
    UNEXPLAINED = "unexplained"


class Stage(enum.IntEnum):
    """The parts of one step, in order."""

    START = 0
    FORWARD = 1
    LOSS = 2
    BACKWARD = 3
    OPTIMIZER = 4
    UPDATE = 5
    """The optimizer's step, seen as a whole."""


@dataclass
class Divergence:
    """A place where two runs differ by more than rounding, and why."""

    verdict: ComparisonVerdict
    step: int
    stage: Stage
    message: str
    advice: str = ""
    details: list[str] = field(default_factory=list)
    operator: str | None = None
    module: str | None = None
    parameter: str | None = None
    places: tuple[Place | None, Place | None] = (None, None)
    """In each run."""
    gap: float | None = None
    deep_at: str | None = None


@dataclass(frozen=True)
class Difference:
    name: str
    first: Plain
    second: Plain
    step: int = 1


@dataclass(frozen=True)
class WeightDrift:
    parameter: str
    gap: float
    """The distance between the two runs' weights, as a share of their norm."""
    moved: tuple[float | None, float | None]
    """How far each run has taken it from where it started, likewise."""


@dataclass
class Comparison:
    """Of one process of each run."""

    rank: int | None
    steps: tuple[int, int]
    verdict: ComparisonVerdict = ComparisonVerdict.IDENTICAL
    parting: Divergence | None = None
    settings: list[Difference] = field(default_factory=list)
    environment: list[Difference] = field(default_factory=list)
    changed_lines: tuple[list[Place], list[Place]] = field(default_factory=lambda: ([], []))
    """The lines that computed in only one of the runs."""
    losses: int = 0
    """How many were compared."""
    first_loss_gap: tuple[int, float] | None = None
    largest_loss_gap: tuple[int, float] | None = None
    """Each is a step, and the gap there."""
    taped_steps: list[int] = field(default_factory=list)
    operators: int = 0
    weight_steps: list[int] = field(default_factory=list)
    drift: list[WeightDrift] = field(default_factory=list)
    """At the last of those steps, the largest first."""
    not_checked: list[str] = field(default_factory=list)


@dataclass
class Comparisons:
    """Of two whole runs."""

    runs: tuple[str, str]
    directories: tuple[str | None, str | None]
    processes: list[Comparison]
    """The one that parts first comes first."""
    not_checked: list[str]

    @property
    def parted(self) -> bool:
        return self.processes[0].parting is not None


def share(gap: float) -> str:
    if math.isinf(gap):
        return "not finite"
    return f"{gap:.0%}" if gap >= 0.1 else f"{gap:.1%}" if gap >= 0.001 else f"{gap:.0e}" if gap else "0"
