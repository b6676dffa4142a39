"""What the always-on guard finds when a number is not finite."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import Extent


@dataclass(slots=True)
class SavedTensor:
    """A tensor that a graph node kept for backward."""

    name: str
    extent: Extent | None
    shape: tuple[int, ...]
    dtype: str
    maker: int | None
    """The node that it came from. None for data and constants."""
    flaws: str = ""


@dataclass(slots=True)
class NodeRecord:
    """A graph node of a step that was not taped."""

    name: str
    sequence: int
    edges: list[int | None]
    parameter: Parameter | None = None
    saved: list[SavedTensor] = field(default_factory=list)
    result: Extent | None = None
    """Where it was kept, or could be worked out from what was."""
    empty: bool = False
    """Its input had no elements."""


@dataclass(slots=True)
class NonFiniteLoss(Fact):
    """A value that is not finite is about to be backpropagated, or was in hand when the program raised."""

    step: int
    site: Site | None
    node_records: list[NodeRecord]
    """The first is the value's own node. Empty once enough have been examined."""
    fatal: bool = False


@dataclass(slots=True)
class NonFiniteGradients(Fact):
    """A finite loss gave these parameters gradients that are not finite."""

    step: int
    site: Site | None
    parameters: list[Parameter]
    node_records: list[NodeRecord]
    born_at: int | None
    scaled: bool
    """A GradScaler's factor is in the loss."""


@dataclass(slots=True)
class NonFiniteWeights(Fact):
    """These weights are no longer finite."""

    step: int
    site: Site | None
    parameters: list[Parameter]
    optimizer: Optimizer | None
    gradients_finite: bool | None
    """Of the latest update. None where nothing is left to tell by."""
    epsilon: float | None = None
