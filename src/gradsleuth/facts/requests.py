"""What a rule may ask for, and the answers."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.batches import Model
from gradsleuth.facts.tape import CustomCall, Value


@dataclass(frozen=True, slots=True)
class MeasureMore:
    """A rule is suspicious: measure the next steps, and tape them too if `deep`."""

    deep: bool = False


@dataclass(frozen=True, slots=True)
class AuditKernels:
    """A rule has seen what a faulty kernel could cause: check every kind of call again, at once."""


@dataclass(frozen=True, slots=True)
class AuditBackward:
    """Compare what a custom backward returned with the derivative of its forward."""

    call: CustomCall


@dataclass(slots=True)
class GradientMismatch:
    """A returned gradient against the true one, over the elements where that is not zero."""

    argument: int
    error: float
    """Relative to the norm of the true gradient."""
    cosine: float
    ratio: float
    """Of the returned norm to the true norm."""


@dataclass(slots=True)
class BackwardAudit(Fact):
    call: CustomCall
    skip_reason: str = ""
    """Why no comparison was possible."""
    worst: GradientMismatch | None = None
    forward_operators: frozenset[str] = frozenset()
    identity: bool = False
    """Forward returned its input's values, or backward returned the incoming gradient's."""
    spare_argument: bool = False
    """Forward takes a tensor that only backward uses, so backward is meant to differ."""
    epsilon: float = 0.0
    """Of the coarsest dtype involved."""


@dataclass(frozen=True, slots=True)
class TapeEvaluation:
    """Tape the model call that is about to run, and what is then done with its result."""


@dataclass(frozen=True, slots=True, eq=False)
class Alteration:
    """Give some elements of a tensor the values of others, just before an operator runs."""

    value: Value
    before: int
    axis: int
    places: tuple[tuple[int | None, int], ...]
    """Each is an index along `axis`, after one along the other leading axis, or None for all of that."""
    transient: bool = False
    """Only that one operator sees it. Targets may share the tensor's storage."""


@dataclass(frozen=True, slots=True, eq=False)
class Replay:
    """Run the tape again with each alteration in turn, and see which elements of `goal` change."""

    alterations: tuple[Alteration, ...]
    goal: Value
    before: int
    """The operator ahead of which `goal` is read."""
    feature_axis: int | None = None
    """If given, list the changed positions along all the other axes."""
    trace: bool = False
    """Also see what changes in each operator on the way."""


@dataclass(slots=True)
class ChangedElements:
    """The elements of a tensor that an alteration changed."""

    shape: tuple[int, ...]
    spans: tuple[int, ...]
    """For each axis, how many of its indices hold a change."""
    starts: tuple[int, ...]
    """For each axis, the first of those."""
    share: float
    largest: float
    positions: dict[int, float] = field(default_factory=dict)
    """The largest change at each changed position."""


@dataclass(slots=True)
class ReplayEffect:
    goal: ChangedElements | None = None
    """None if the alteration changed a shape, or was no change."""
    trace: dict[int, ChangedElements] = field(default_factory=dict)


@dataclass(slots=True)
class Replayed(Fact):
    request: Replay
    effects: list[ReplayEffect]
    skip_reason: str = ""


@dataclass(frozen=True, slots=True)
class ProbeLabels:
    """Test whether the labels that a model has been trained on can be told from their inputs."""

    model: Model


@dataclass(slots=True)
class LabelProbe(Fact):
    model: Model
    samples: int
    evidence: float
    """Of the best of several simple predictors, in standard deviations above chance."""
    clustering: float
    """The distance between neighbouring inputs, as a share of what it is with each feature shuffled."""
    correlation: float
    """The inputs' spread along their main axis, over what it is with each feature shuffled."""


Request = MeasureMore | AuditKernels | AuditBackward | TapeEvaluation | Replay | ProbeLabels
