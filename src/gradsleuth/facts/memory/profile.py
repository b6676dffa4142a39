"""What gradsleuth reports about memory. Sizes are in bytes, and docs/memory.md describes the fields."""

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.findings import Place
from gradsleuth.facts.subjects import Site

ESTIMATE_NOTES = "estimate-notes.txt"
"""The file in which the copy that runs on fake tensors writes its caveats, one on each line."""


@dataclass(frozen=True)
class Allocation:
    """A line or a module, with the total of the tensors that it made and that are still alive."""

    bytes: int
    tensors: int
    what: str
    place: Place | None = None
    inner: Place | None = None
    """The innermost line of an installed package that `place` called."""


@dataclass(frozen=True)
class MemoryBreakdown:
    """The bytes that are alive at one named moment of a step, in all and for each `TensorRole`."""

    name: str
    bytes: int
    kinds: dict[str, int]


@dataclass(frozen=True)
class LeakVerdict:
    """Whether memory piles up from step to step."""

    kind: str
    """One of "honest" (steady), "leak" (tensors pile up with their graphs), "growth" (without graphs) and "unknown"."""
    reason: str
    levels: tuple[int, ...] = ()
    """The bytes that are alive at the same point of each step."""
    bytes_per_step: int = 0
    holders: tuple[Allocation, ...] = ()
    """The lines whose tensors pile up, each with the bytes that it adds in one step."""


@dataclass(frozen=True)
class QuadraticGrowth:
    """A line whose saved tensors grow with the square of some `length`."""

    place: Place | None
    bytes: int
    length: int
    reason: str
    loop: Place | None = None


@dataclass(frozen=True)
class Remedy:
    """A change to the program, with the bytes that it `saves` and the `peak` that would be left."""

    kind: str
    action: str
    saves: int
    peak: int
    changes_gradients: bool
    effect: str


@dataclass(frozen=True)
class Scaling:
    """How the peak depends on the batch size, which is now `size`."""

    size: int
    basis: str
    """Where the batch size was read from, in words."""
    bytes_per_sample: int
    fixed_bytes: int
    """The part of the peak that does not depend on the batch size."""
    fits: int | None = None
    """The largest batch size that fits the budget."""


@dataclass(frozen=True)
class LossMemory:
    """What the loss holds at the peak: the model's output, all that is computed from it, and the gradients of those."""

    bytes: int
    what: str
    """The model's output, in words."""
    parts: tuple[Allocation, ...]


@dataclass(frozen=True)
class DeviceProfile:
    """The step that took the most memory on one device."""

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
    """The peak that the device's allocator reports, if it keeps count."""
    loss: LossMemory | None = None


@dataclass(frozen=True)
class MemoryProfile:
    """What `gradsleuth memory` found in one process."""

    steps: int
    updates: int
    devices: tuple[DeviceProfile, ...]
    """The most important device comes first."""
    budget: int | None = None
    unfinished: bool = False
    """Whether the profile shows a step that had not ended, so that the peak is a lower bound."""
    caveats: tuple[str, ...] = ()
    estimated: bool = False
    """Whether the steps ran on fake tensors. If that failed, there are no devices, and `caveats` says why."""
    lacks_cuda: bool = False
    """Whether the program failed before its first step, because it asks for CUDA and the machine has none."""


@dataclass(frozen=True)
class MemoryState:
    """The memory that a process held at one moment of a run."""

    step: int
    phase: str
    device: str
    resident: int | None
    limit: int | None = None
    """The most memory that the machine, or the process's control group, has for the process."""
    allocated: int | None = None
    """The bytes allocated on `device`, if that is an accelerator whose allocator keeps count."""
    holders: tuple[Allocation, ...] = ()
    holders_step: int = 0
    """The step at which `holders` was listed."""
    trend: str = ""
    bytes_per_step: int = 0
    levels: dict[str, int] = field(default_factory=dict)
    """The bytes in use after each step: the allocated bytes if they are known, or else the resident bytes."""

    @property
    def when(self) -> str:
        """Return the moment in words, such as "in the backward pass of step 3"."""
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
    """Published when a failed allocation has ended the program."""

    site: Site | None
    requested: int | None
    address_limit: int | None
    """The process's limit on its address space, if it has one and the allocation was on the host."""
    state: MemoryState
    is_profiled: bool = False
    """Whether the program runs under `gradsleuth memory`."""
