"""The gradients and weights around each call of the training loop. These facts are published only on measured steps."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Site


@dataclass(slots=True)
class Gradient:
    norm: float | None
    """The L2 norm. It is None for a type of tensor that cannot be read safely."""
    replaced: bool
    """Whether `.grad` is another tensor than at the previous snapshot."""


@dataclass(slots=True)
class ParameterSnapshot:
    """The gradients of the parameters in `scope` at one moment, and what has happened since the previous snapshot."""

    scope: list[Parameter]
    gradients: dict[Parameter, Gradient]
    """A parameter in `scope` is missing here if its `.grad` is None."""
    read: set[Parameter] = field(default_factory=set)
    """The parameters whose `.grad` code outside PyTorch has read, or may have read unseen."""
    moved: dict[Parameter, bool] = field(default_factory=dict)
    """Whether each parameter's weights have changed. A parameter is missing here if that is not certain."""


@dataclass(slots=True)
class ParameterUse:
    """The sequence numbers of the first and last graph nodes that use a parameter, and the name of the last."""

    first: int
    last: int
    node: str


@dataclass(slots=True)
class EarlyRead:
    """A backward hook's read of `.grad` before this pass had added to it, with no later read during the pass."""

    site: Site
    parameter: Parameter
    norm: float | None


@dataclass(slots=True)
class MeasuredBackward(Fact):
    """Published after `Backward` on a measured step, with snapshots from before and after the backward pass."""

    step: int
    site: Site | None
    loss: float | None
    before: ParameterSnapshot
    after: ParameterSnapshot
    reached: dict[Parameter, ParameterUse]
    """The parameters that are part of the loss's graph."""
    written: set[Parameter]
    """The parameters to which this pass gave a gradient."""
    scale: float | None
    """The GradScaler factor in the loss. It is 1 without a scaler, and None if it is not known."""
    nodes: set[int]
    """The sequence numbers of the nodes behind this loss, or behind a `torch.autograd.grad` since the previous step."""
    differentiated: bool
    """Whether `torch.autograd.grad` has run since the previous step."""
    in_closure: bool
    """Whether the backward pass ran inside an optimizer's step."""
    seeded_by_itself: bool
    """Whether a scalar loss was passed as its own upstream gradient, as in `loss.backward(loss)`."""
    has_gradient_hooks: bool
    """Whether hooks of the program's see this pass's gradients, so that the pass may have run only for their sake."""
    early_reads: list[EarlyRead]
    restored: set[Parameter]
    """The parameters that an optimizer has moved since the previous pass, and that are now back at their old values."""
    masked_drift: dict[Parameter, MaskedDrift]


@dataclass(slots=True)
class MaskedDrift:
    """The elements of a parameter that have moved although the program zeroes their gradient before every update."""

    updates: int
    share: float
    """Their share of the parameter's elements."""
    relative_change: float
    """How far they have moved during the `updates`, relative to their norm."""


@dataclass(slots=True)
class MeasuredZeroGrad(Fact):
    """Published on a measured step when `zero_grad()` has returned."""

    site: Site | None
    after: ParameterSnapshot


@dataclass(slots=True)
class MeasuredClip(Fact):
    """Published on a measured step when gradients are about to be clipped to the norm or value `limit`."""

    site: Site | None
    limit: float
    before: ParameterSnapshot
    """A snapshot of the tensors that were passed."""
    by_local_norm: bool = False
    """Whether the norm is computed from plain tensors that hold only this rank's shard of the gradients."""


@dataclass(slots=True)
class Unscale(Fact):
    """Published on a measured step when a GradScaler has divided an optimizer's gradients by its factor, `scale`."""

    site: Site | None
    scale: float
    before: ParameterSnapshot
    after: ParameterSnapshot


@dataclass(slots=True)
class Change:
    """What one update did to one parameter. The figures come from a sample of its elements."""

    rate: float | None
    """The learning rate of the parameter's group."""
    trainable: bool
    moved: bool | None
    size: float = 0.0
    """The root mean square of the weights before the update."""
    distance: float = 0.0
    """The root mean square of the change in the weights."""
    intended: float | None = None
    """The mean size of the change that the optimizer's formula asks for. It is None if the formula is not known."""
    rounded_away: float = 0.0
    """The share of the intended change that was lost because it is too small for the weights' dtype."""
    ignored: float = 0.0
    """The share of the intended change that was large enough, and was lost all the same."""
    may_compensate: bool = False
    """Whether the optimizer has state for a 16-bit parameter that may hold master weights or rounding errors."""
    has_moments: bool = False
    """Whether the optimizer keeps Adam's two moments for the parameter. The next two fields describe them."""
    impossible_state: float = 0.0
    """The share of the elements with a first moment whose second moment is zero or negative."""
    blank_state: bool = False
    """Whether both moments are all zeros after the update, although the gradient is not."""


@dataclass(slots=True)
class MeasuredUpdate(Fact):
    """Published after `Update` on a measured step, with snapshots from before and after the update."""

    optimizer: Optimizer
    site: Site | None
    before: ParameterSnapshot
    after: ParameterSnapshot
    changes: dict[Parameter, Change]
    forward_ran: bool
    """Whether a forward pass has built a graph since this optimizer's previous update."""
    through_scaler: bool
    """Whether `GradScaler.step()` made the update."""
    sharing_memory: dict[Parameter, Parameter]
    """On a deep step, the parameters that no optimizer holds, each with the held parameter whose memory it shares."""


@dataclass(slots=True)
class SkippedUpdate(Fact):
    """Published on a measured step when a GradScaler has withheld an update because the gradients overflowed."""

    optimizer: Optimizer


@dataclass(slots=True)
class SamplingGap(Fact):
    """Published when measuring starts or stops, or a backward pass raises. Earlier snapshots are then out of date."""


@dataclass(slots=True)
class FinalSnapshot(Fact):
    """Published when the run ends. It says whether the weights of each parameter that is still alive have changed."""

    moved: dict[Parameter, bool]
