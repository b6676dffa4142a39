"""The requests that a rule can send, and the facts that are published in answer."""

import enum
from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.batches import Model
from gradsleuth.facts.tape import CustomCall, Value


@dataclass(frozen=True, slots=True)
class MeasureMore:
    """Measure the next steps and, if `deep` is set, record their tapes too."""

    deep: bool = False


@dataclass(frozen=True, slots=True)
class AuditKernels:
    """Check every kind of operator call again at once, because a rule has seen what a faulty kernel could cause."""


@dataclass(frozen=True, slots=True)
class AuditBackward:
    """Compare what a custom backward returned with the derivative of its forward."""

    call: CustomCall


class Technique(enum.Enum):
    """A deliberate departure from the true gradient, which fits what was measured of a custom backward."""

    APPROXIMATION = enum.auto()
    STRAIGHT_THROUGH = enum.auto()
    QUANTISER = enum.auto()  # The forward has jumps, and the gradient passes straight through them.
    SURROGATE = enum.auto()  # The forward has jumps, and the gradient is something else.
    ROW_WEIGHTS = enum.auto()
    LIMITED_SLOPE = enum.auto()
    NORMALISATION = enum.auto()  # The backward normalises or rounds the gradient, or takes its sign.
    SPARE_ARGUMENT = enum.auto()  # The forward takes an argument that only the backward uses.
    UNKNOWN = enum.auto()  # The backward could not be replayed, so it may clip or add noise.


@dataclass(slots=True)
class GradientMismatch:
    """How a custom backward's gradient for one argument differs from the true gradient, where that is not zero."""

    argument: int
    error: float
    """The distance between the two gradients, relative to the norm of the true gradient."""
    cosine: float
    ratio: float
    """The norm of the returned gradient, divided by the norm of the true gradient."""
    technique: Technique | None = None


@dataclass(slots=True)
class BackwardAudit(Fact):
    """Published in answer to `AuditBackward`."""

    call: CustomCall
    skip_reason: str = ""
    """Why no comparison was possible."""
    worst: GradientMismatch | None = None


@dataclass(frozen=True, slots=True)
class TapeEvaluation:
    """Record the model call that is about to run, and what is done with its result. An `Evaluation` is the answer."""


@dataclass(frozen=True, slots=True, eq=False)
class Alteration:
    """A change for a replay: some elements of `value` take the values of others, just before the operator `before`."""

    value: Value
    before: int
    axis: int
    places: tuple[tuple[int | None, int], ...]
    """The slices to change, each as an index on the other leading axis (None for all of it) and an index on `axis`."""
    transient: bool = False
    """Whether only that one operator sees the change. This matters if the targets share the tensor's storage."""


@dataclass(frozen=True, slots=True, eq=False)
class Replay:
    """Run the tape's forward pass again with each alteration in turn, and find which elements of `goal` change."""

    alterations: tuple[Alteration, ...]
    goal: Value
    before: int
    """The index of the operator before which `goal` is read."""
    feature_axis: int | None = None
    """If this is given, the answer lists the changed positions along all the other axes."""
    trace: bool = False
    """Whether to find also what changes in the result of each operator on the way."""


@dataclass(slots=True)
class ChangedElements:
    """The elements of a tensor that an alteration changed."""

    shape: tuple[int, ...]
    spans: tuple[int, ...]
    """For each axis, how many of its indices hold a change."""
    starts: tuple[int, ...]
    """For each axis, the first index that holds a change."""
    share: float
    largest: float
    positions: dict[int, float] = field(default_factory=dict)
    """The largest change at each changed position."""


@dataclass(slots=True)
class ReplayEffect:
    """What one alteration changed."""

    goal: ChangedElements | None = None
    """It is None if the alteration changed a shape, or left its own tensor as it was."""
    trace: dict[int, ChangedElements] = field(default_factory=dict)
    """The changes in each operator's result, by the operator's index, if the request asked for them."""


@dataclass(slots=True)
class Replayed(Fact):
    """Published in answer to `Replay`, with one effect for each alteration, or with the reason why there are none."""

    request: Replay
    effects: list[ReplayEffect]
    skip_reason: str = ""


@dataclass(frozen=True, slots=True)
class ProbeLabels:
    """Test whether the labels that a model has been trained on can be predicted from their inputs."""

    model: Model
    term: int = 0
    """The index of the term of the loss that has these labels."""


@dataclass(slots=True)
class LabelProbe(Fact):
    """Published in answer to `ProbeLabels`."""

    model: Model
    samples: int
    evidence: float
    """The score of the best of several simple predictors, in standard deviations above chance."""
    clustering: float
    """The distance between neighbouring inputs, as a share of what it is with each feature shuffled."""
    correlation: float
    """The inputs' spread along their main axis, divided by what it is with each feature shuffled."""
    term: int = 0


Request = MeasureMore | AuditKernels | AuditBackward | TapeEvaluation | Replay | ProbeLabels
