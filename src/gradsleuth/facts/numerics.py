"""The facts that the NaN guard publishes, on any step, when it finds a value that is not finite."""

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import Extent


@dataclass(slots=True)
class SavedTensor:
    """A tensor that a graph node saved for the backward pass."""

    name: str
    extent: Extent | None
    shape: tuple[int, ...]
    dtype: str
    source_node: int | None
    """The index of the node that computed the tensor. It is None for data and constants."""
    flaws: str = ""
    """Where its non-finite elements are, in words, if the tensor does not require a gradient."""


@dataclass(slots=True)
class NodeRecord:
    """What can be read from a graph node without a tape."""

    name: str
    sequence: int
    edges: list[int | None]
    """The node's `next_functions`, as indices into the same list of records."""
    parameter: Parameter | None = None
    saved: list[SavedTensor] = field(default_factory=list)
    result: Extent | None = None
    """The range of the node's result, if that was saved or could be recomputed from what was saved."""
    empty: bool = False
    """Whether the node's input had no elements."""


@dataclass(slots=True)
class LateGraph:
    """The graph of an ordinary step on an accelerator, of which only a few nodes were read."""

    step: int
    site: Site | None
    node_records: list[NodeRecord]
    failed_node: int | None = None
    """The node whose gradient was not finite although this step's loss was. Later losses failed because of it."""


@dataclass(slots=True)
class NonFiniteLoss(Fact):
    """Published before a backward pass from a loss that is not finite, or after a crash with such a value in hand."""

    step: int
    site: Site | None
    node_records: list[NodeRecord]
    """The graph, starting with the value's own node. It is usually empty once several losses have been examined."""
    parameters: list[Parameter]
    """The parameters that the graph reaches."""
    fatal: bool = False
    """Whether the value was found in the traceback of a crash."""


@dataclass(slots=True)
class NonFiniteGradients(Fact):
    """Published when a backward pass has given these parameters gradients that are not finite."""

    step: int
    site: Site | None
    parameters: list[Parameter]
    node_records: list[NodeRecord]
    origin_node: int | None
    """The index in `node_records` of the node in which the non-finite gradient first appeared, if that was seen."""
    scaled: bool
    """Whether the loss includes a GradScaler's factor."""


@dataclass(slots=True)
class NonFiniteWeights(Fact):
    """Published when the weights of these parameters are found to be no longer finite."""

    step: int
    site: Site | None
    parameters: list[Parameter]
    optimizer: Optimizer | None
    gradients_finite: bool | None
    """Whether the gradients of the latest update were finite. It is None if they can no longer be read."""
    epsilon: float | None = None
    """The `eps` of the optimizer's first parameter group."""
