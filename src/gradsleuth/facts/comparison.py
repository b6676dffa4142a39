"""The results of `gradsleuth compare`. A *gap* is the distance between two runs' values, relative to their size."""

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.facts.findings import Place
from gradsleuth.facts.run_trace import Plain


class ComparisonVerdict(str, enum.Enum):
    """Whether two runs differ and, if they do, the cause."""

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
    """A point at which two runs differ by more than rounding, and the reason."""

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
    """The line in each of the two runs."""
    gap: float | None = None
    deep_at: str | None = None
    """The value of `--deep-at` with which both runs would record the operator at fault."""


@dataclass(frozen=True)
class Difference:
    """A setting, or a property of the environment, that has a different value in each run from `step` on."""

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
    """How far each run has moved the weights from their starting values, as a share of their norm."""


@dataclass
class Comparison:
    """The comparison of one process of each run."""

    rank: int | None
    steps: tuple[int, int]
    verdict: ComparisonVerdict = ComparisonVerdict.IDENTICAL
    parting: Divergence | None = None
    """The first divergence, if there is one."""
    settings: list[Difference] = field(default_factory=list)
    environment: list[Difference] = field(default_factory=list)
    changed_lines: tuple[list[Place], list[Place]] = field(default_factory=lambda: ([], []))
    """For each run, the lines that ran operators only in that run."""
    losses: int = 0
    """The number of losses that were compared."""
    first_loss_gap: tuple[int, float] | None = None
    largest_loss_gap: tuple[int, float] | None = None
    """This field and `first_loss_gap` each hold a step and the gap between the losses at that step."""
    taped_steps: list[int] = field(default_factory=list)
    operators: int = 0
    """The number of operators that were compared, on the `taped_steps`."""
    weight_steps: list[int] = field(default_factory=list)
    drift: list[WeightDrift] = field(default_factory=list)
    """The gaps between the weights at the last of the `weight_steps`, largest first."""
    not_checked: list[str] = field(default_factory=list)


@dataclass
class Comparisons:
    """The comparison of two whole runs."""

    runs: tuple[str, str]
    directories: tuple[str | None, str | None]
    processes: list[Comparison]
    """The process that diverges first is listed first."""
    not_checked: list[str]

    @property
    def diverged(self) -> bool:
        return self.processes[0].parting is not None


def format_gap(gap: float) -> str:
    """Return a gap as text: a percentage, or a power of ten if it is very small."""
    if math.isinf(gap):
        return "not finite"
    return f"{gap:.0%}" if gap >= 0.1 else f"{gap:.1%}" if gap >= 0.001 else f"{gap:.0e}" if gap else "0"
