"""How the program has put its models together. These facts are published before the first backward pass afterwards."""

from dataclasses import dataclass

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Parameter, Site


@dataclass(slots=True)
class LayerRepeated(Fact):
    """One module with parameters fills several slots of a `Sequential`, `ModuleList` or `ModuleDict`."""

    kind: str
    built_at: Site | None
    repeated_at: Site
    slots: int
    parameters: list[Parameter]
    has_running_statistics: bool
    in_dict: bool
    """Whether the slots are those of a `ModuleDict`, which usually holds branches and not depths."""


@dataclass(slots=True)
class LayerDiscarded(Fact):
    """A module with parameters was freed before any model was called, and a later one has its place in the model."""

    kind: str
    built_at: Site
    count: int
    """How many modules from that line were freed."""
    successor_built_at: Site
    parameters: list[Parameter]
    """The parameters of the module that has its place."""
