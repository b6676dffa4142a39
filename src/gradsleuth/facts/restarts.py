"""What the copies note when `gradsleuth check` stops a program after a save and starts it again.

These notes hold digests and a few values of the user's tensors. They stay in the scratch space, out of the record.
"""

import enum
import math
from dataclasses import dataclass, field

from gradsleuth.facts.findings import InternalError
from gradsleuth.facts.subjects import Site

ROUNDING = 3e-7  # A few roundings of float32, as when an optimizer swaps its weights for a save and back.
ROUNDING_TO_16_BITS = 2**-8


class StartKind(str, enum.Enum):
    FIRST = "first"
    """The program trains, saves, and goes on."""
    RESUMED = "resumed"
    """It is started on the files of a save, and is killed in the middle of its own next save."""
    AFTER_KILL = "after-kill"
    """It is started on the files that the kill has left."""


@dataclass(frozen=True)
class StartPlan:
    kind: StartKind
    hastens: bool = False
    """Whether saves are brought near, through the framework's setting or by short epochs."""
    earlier: tuple[str, ...] = ()
    """The file with the notes of each rank of the first start."""
    files: tuple[str, ...] = ()
    """The files that the first start wrote after its first step."""
    is_finished: bool = False
    """Whether those are the files of a program that has come to its end."""


class StateKind(str, enum.Enum):
    WEIGHT = "weight"
    """A parameter that is trained."""
    UNTRAINED = "untrained"
    """Any other parameter, or a tensor outside a module that is close to a trained one."""
    BUFFER = "buffer"
    """Any other tensor of a module, registered or not."""
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    SCALER = "scaler"
    NUMBER = "number"
    OTHER = "other"


@dataclass(frozen=True)
class StateItem:
    """One tensor, number, optimizer, scheduler or scaler."""

    kind: StateKind
    key: str
    """This is the same in every start. It may hold a dict's key, so it is never shown."""
    name: str
    digest: int
    holder: str = ""
    """The variable or the submodule that the item is a part of."""
    values: tuple[float, ...] = ()
    """A few elements of a tensor, a number itself, an optimizer's count of steps, or a scheduler's coming rates."""
    is_16_bit: bool = False
    """Whether the tensor's values are exactly those of a 16-bit type."""
    built_at: Site | None = None
    type_name: str = ""

    def is_like(self, saved: "StateItem") -> bool:
        """Return whether this is the saved item, up to rounding. A tensor may have been saved in 16 bits."""
        if self.digest == saved.digest:
            return True
        if self.type_name or len(self.values) != len(saved.values) or self.values == saved.values:
            return False
        tolerance = ROUNDING_TO_16_BITS if self.is_16_bit and not saved.is_16_bit else ROUNDING
        return math.dist(self.values, saved.values) <= tolerance * math.hypot(*saved.values)


@dataclass(frozen=True)
class EvalOutput:
    """What a module gives in eval mode, for inputs that are the same in every start."""

    name: str
    values: tuple[float, ...] = ()
    rounding: float = 0.0
    """The relative precision of the least precise type in the computation."""
    carried: tuple[str, ...] = ()
    """The keys of the tensors that the call itself changes, such as a recurrent state."""
    obstacle: str = ""


@dataclass(frozen=True)
class ProgramState:
    steps: int
    updates: int
    items: tuple[StateItem, ...]
    outputs: tuple[EvalOutput, ...]
    random: int
    is_sharded: bool
    modules: tuple[str, ...]
    """The key of each module."""

    def of_kind(self, *kinds: StateKind) -> dict[str, StateItem]:
        return {each.key: each for each in self.items if each.kind in kinds}

    def has_weights_of(self, other: "ProgramState") -> bool:
        """Return whether the trained weights that both states have are the same."""
        own, theirs = self.of_kind(StateKind.WEIGHT), other.of_kind(StateKind.WEIGHT)
        shared = own.keys() & theirs.keys()
        return bool(shared) and all(own[key].is_like(theirs[key]) for key in shared)


@dataclass
class SaveNotes:
    """The calls that save between one step and the next."""

    stack: tuple[Site, ...]
    at_save: ProgramState | None = None
    at_next_step: ProgramState | None = None
    ended_pass: bool | None = None
    """Whether a dataloader had given all of the training data by then. None if there is no dataloader."""

    @property
    def states(self) -> list[ProgramState]:
        return [each for each in (self.at_save, self.at_next_step) if each is not None]

    @property
    def starts_another_model(self) -> bool:
        """Whether other weights are trained after the save, as in the next fold of a cross-validation."""
        before, after = self.at_save, self.at_next_step
        return (
            before is not None
            and after is not None
            and before.updates == after.updates
            and not after.has_weights_of(before)
        )


@dataclass(frozen=True)
class StepNotes:
    batch: int
    """A digest of the model's inputs, or 0 if none was seen."""
    samples: tuple[int, ...]
    loss: float | None
    random: int
    """A digest of the random state as the step began, or 0 if the step drew no random number."""


@dataclass(frozen=True)
class UpdateNotes:
    optimizer: str
    rates: tuple[float, ...]
    weight: int
    """The digest of one weight after the update, by which a copy of earlier weights is recognised."""


@dataclass(frozen=True)
class LoadNotes:
    path: str
    site: Site | None


@dataclass
class StartNotes:
    """All that one process has noted in one start."""

    rank: int = 0
    initial: ProgramState | None = None
    """The state as the first step began."""
    saves: list[SaveNotes] = field(default_factory=list)
    steps: list[StepNotes] = field(default_factory=list)
    updates: list[UpdateNotes] = field(default_factory=list)
    held_out: list[int] = field(default_factory=list)
    """The digests of samples that were evaluated through a dataloader, or more than once."""
    loads: list[LoadNotes] = field(default_factory=list)
    """The loads, before the first update, of files that the first start wrote."""
    reloaded: ProgramState | None = None
    """The state once gradsleuth has loaded the files into the model of a program that does not do so itself."""
    step_at: Site | None = None
    loader_at: Site | None = None
    split_at: Site | None = None
    first_step_time: float = 0.0
    is_altered: bool = False
    """Whether an epoch or an evaluation was cut short, a save was brought near, or a save ran on another thread."""
    has_ended: bool = False
    """Whether the program came to its own end."""
    has_tokens: bool = False
    """Whether the model is trained on integers, to which no noise can have been added."""
    last_save_at: Site | None = None
    is_to_be_killed: bool = False
    """Whether a save has begun in which the process is to be killed, and no step has followed."""
    error: InternalError | None = None

    @property
    def copied_save(self) -> SaveNotes | None:
        """The save whose files a later start finds: the latest that a step followed, or else the program's last."""
        followed = [save for save in self.saves if save.at_next_step is not None]
        return next(reversed(followed or self.saves), None)

    @property
    def saved_states(self) -> list[ProgramState]:
        return [state for save in self.saves for state in save.states]

    def save_with_weights_of(self, resumed: ProgramState) -> SaveNotes | None:
        """Return the save from which a later start has its weights. Weights that never moved prove nothing."""
        if self.initial is None or resumed.has_weights_of(self.initial):
            return None
        return next((save for save in reversed(self.saves) if any(map(resumed.has_weights_of, save.states))), None)


@dataclass
class SavesSeen:
    """What the watched copy has shown about the program's saves."""

    steps: list[int] = field(default_factory=list)
    """The first few steps after which it saved tensors."""
    files: list[str] = field(default_factory=list)
    """The user's source files."""
