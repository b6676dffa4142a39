"""What is known on measured steps: the gradients and weights around each call of the loop."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Site


@dataclass(slots=True)
class Gradient:
    norm: float | None
    """None where the tensor's type cannot be read safely."""
    replaced: bool
    """It is another tensor than at the previous look."""


@dataclass(slots=True)
class ParameterSnapshot:
    """The gradients at one moment, and what became of them since the previous look."""

    scope: list[Parameter]
    gradients: dict[Parameter, Gradient]
    """A parameter in scope that is missing here has `.grad` None."""
    read: set[Parameter] = field(default_factory=set)
    """Code outside PyTorch touched their `.grad`, or may have done so unseen."""
    moved: dict[Parameter, bool] = field(default_factory=dict)
    """Whether the weights changed, where that is certain."""


@dataclass(slots=True)
class ParameterUse:
    """The graph nodes that consume a parameter, by autograd's sequence numbers."""

    first: int
    last: int
    node: str


@dataclass(slots=True)
class EarlyRead:
    """A backward hook read `.grad` before this pass had been added to it, and never again."""

    site: Site
    parameter: Parameter
    norm: float | None


@dataclass(slots=True)
class MeasuredBackward(Fact):
    step: int
    site: Site | None
    loss: float | None
    before: ParameterSnapshot
    after: ParameterSnapshot
    reached: dict[Parameter, ParameterUse]
    written: set[Parameter]
    scale: float | None
    """The GradScaler factor in the loss: 1 for none, None if that cannot be told."""
    nodes: set[int]
    """Sequence numbers of the nodes behind this loss, or behind a `torch.autograd.grad` since the last."""
    differentiated: bool
    """`torch.autograd.grad` ran since the previous step."""
    in_closure: bool
    """It ran inside an optimizer's step."""
    seeded_by_itself: bool
    """A scalar loss was also passed as its own upstream gradient."""
    tapped: bool
    """The program has hooks that see this pass's gradients, so it may have run for their sake."""
    early_reads: list[EarlyRead]
    restored: set[Parameter]
    """Moved by an optimizer since the previous pass, and now exactly as they were before that."""
    masked_drift: dict[Parameter, MaskedDrift]


@dataclass(slots=True)
class MaskedDrift:
    """Elements whose gradient is always wiped before the step, and that have moved all the same."""

    updates: int
    share: float
    relative_change: float


@dataclass(slots=True)
class MeasuredZeroGrad(Fact):
    site: Site | None
    after: ParameterSnapshot


@dataclass(slots=True)
class MeasuredClip(Fact):
    site: Site | None
    limit: float
    before: ParameterSnapshot
    """Its scope is the tensors that were passed."""
    by_local_norm: bool = False
    """The norm is taken of plain tensors that are only this rank's part of the gradients."""


@dataclass(slots=True)
class Unscale(Fact):
    """A GradScaler divided an optimizer's gradients by its factor."""

    site: Site | None
    scale: float
    before: ParameterSnapshot
    after: ParameterSnapshot


@dataclass(slots=True)
class Change:
    """What one optimizer step did to one parameter. Figures come from a sample of its elements."""

    rate: float | None
    trainable: bool
    moved: bool | None
    size: float = 0.0
    """Root mean square of the weights."""
    distance: float = 0.0
    """Root mean square of their change."""
    intended: float | None = None
    """Mean size of the step that the optimizer's formula asks for. None for an unknown formula."""
    rounded_away: float = 0.0
    """The share of that which is too small for the weights' dtype."""
    ignored: float = 0.0
    """The share of it which was large enough, and still changed nothing."""
    impossible_state: float = 0.0
    """The share of elements whose first moment is not zero while their second is zero or negative."""
    blank_state: bool = False
    """Both moments are all zeros after the step, although the gradient is not."""


@dataclass(slots=True)
class MeasuredUpdate(Fact):
    optimizer: Optimizer
    site: Site | None
    before: ParameterSnapshot
    after: ParameterSnapshot
    changes: dict[Parameter, Change]
    forward_ran: bool
    """A forward pass built a graph since this optimizer's previous step."""
    through_scaler: bool
    bystanders: dict[Parameter, Parameter]
    """Frozen parameters that it does not hold, each with the held one whose memory it shares."""


@dataclass(slots=True)
class SkippedUpdate(Fact):
    """A GradScaler withheld a step because the gradients overflowed."""

    optimizer: Optimizer


@dataclass(slots=True)
class SamplingGap(Fact):
    """Measuring starts or stops here, so nothing known about the gradients carries over."""


@dataclass(slots=True)
class FinalSnapshot(Fact):
    """The weights that are still alive when the run ends."""

    moved: dict[Parameter, bool]
