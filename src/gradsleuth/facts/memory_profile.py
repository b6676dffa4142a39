"""What gradsleuth tells the user about memory. Sizes are in bytes. docs/memory.md describes the fields."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.findings import Place
from gradsleuth.facts.subjects import Site


@dataclass(frozen=True)
class Allocation:
    """A line or a module, and the tensors that it made which are still alive."""

    bytes: int
    tensors: int
    what: str
    place: Place | None = None
    inner: Place | None = None
    """The line of an installed package that `place` led to."""


@dataclass(frozen=True)
class MemoryBreakdown:
    name: str
    bytes: int
    kinds: dict[str, int]


@dataclass(frozen=True)
class LeakVerdict:
    kind: str
    """One of "honest", "leak", "growth" and "unknown"."""
    reason: str
    levels: tuple[int, ...] = ()
    """The bytes at the same point of each step."""
    bytes_per_step: int = 0
    holders: tuple[Allocation, ...] = ()
    """What is kept, with its bytes for one step."""


@dataclass(frozen=True)
class QuadraticGrowth:
    """A line whose saved bytes are quadratic in some length."""

    place: Place | None
    bytes: int
    length: int
    reason: str
    loop: Place | None = None


@dataclass(frozen=True)
class Remedy:
    kind: str
    action: str
    saves: int
    peak: int
    changes_gradients: bool
    effect: str


@dataclass(frozen=True)
class Scaling:
    """How the peak follows the size of the batch."""

    size: int
    basis: str
    bytes_per_sample: int
    fixed_bytes: int
    """The peak that is left as the batch shrinks to nothing."""
    fits: int | None = None
    """The largest batch within the budget."""


@dataclass(frozen=True)
class DeviceProfile:
    """The step that took most memory on one device."""

    device: str
    step: int
    backward: Place | None
    peak: int
    peak_phase: str
    moments: tuple[MemoryBreakdown, ...]
    lines: tuple[Allocation, ...]
    modules: tuple[Allocation, ...]
    verdict: LeakVerdict
    growth: tuple[QuadraticGrowth, ...]
    batch: Scaling | None
    remedies: tuple[Remedy, ...]
    allocator_peak: int | None = None
    """Where the device's allocator keeps count."""


@dataclass(frozen=True)
class MemoryProfile:
    """What `gradsleuth memory` found in one process."""

    steps: int
    updates: int
    devices: tuple[DeviceProfile, ...]
    """The one that matters most comes first."""
    budget: int | None = None
    unfinished: bool = False
    """It shows a step that had not ended, so the peak is a lower bound."""
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class MemoryState:
    """What a process held at one moment of a run."""

    step: int
    phase: str
    device: str
    resident: int | None
    limit: int | None = None
    """The most that the machine, or its control group, has for it."""
    allocated: int | None = None
    """On `device`, if that is an accelerator whose allocator keeps count."""
    holders: tuple[Allocation, ...] = ()
    holders_step: int = 0
    trend: str = ""
    bytes_per_step: int = 0
    levels: dict[str, int] = field(default_factory=dict)
    """By step, the bytes after it: allocated where that is known, or else resident."""

    @property
    def when(self) -> str:
        """Such as "in the backward pass of step 3"."""
        phrases = {
            "forward": "in the forward pass of step {:,}",
            "backward": "in the backward pass of step {:,}",
            "optimizer": "in the optimizer's step after backward pass {:,}",
            "data loading": "while loading the data for step {:,}",
            "between steps": "after the backward pass of step {:,}",
        }
        return phrases.get(self.phase, "before the backward pass of step {:,}").format(self.step)


@dataclass(slots=True)
class OutOfMemory(Fact):
    """An allocation failed, and the error ended the program."""

    site: Site | None
    requested: int | None
    address_limit: int | None
    state: MemoryState
