"""A model as FSDP1 sees it: a tree of layers, of which some are wrapped as units."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Site


@dataclass(eq=False)
class FsdpWeight:
    """A parameter that FSDP is to manage. A tied one is in several layers."""

    name: str
    count: int
    """Of its elements."""
    width: int
    """Bytes for each element."""
    dtype: str
    trainable: bool
    made_at: Site | None = None
    frozen_at: Site | None = None
    cast_at: Site | None = None
    attached_at: Site | None = None
    aliases: list[str] = field(default_factory=list)
    """Its names in other modules, if it is tied."""

    @property
    def size(self) -> int:
        return self.count * self.width


@dataclass(eq=False)
class FsdpLayer:
    """A module, at one of its places in the model."""

    path: str
    """As `named_modules()` of the model that is passed to FSDP gives it, less any FSDP wrappers."""
    name: str
    """What the user calls it."""
    kind: str
    """The name of its class."""
    weights: list[FsdpWeight] = field(default_factory=list)
    children: list[FsdpLayer] = field(default_factory=list)
    chosen: bool = False
    """The user's policy, or the user's own call of FSDP, makes it a unit."""
    wrapped: bool = False
    """It was a unit before this call."""
    uncalled: str = ""
    """Why its parameters are used without a call of it, which is what makes FSDP gather them."""
    container: bool = False
    """It has no `forward` at all."""
    caution: str = ""
    """What to take care of if anything inside it is a unit."""

    def walk(self) -> Iterator[FsdpLayer]:
        stack = [self]
        while stack:
            yield (layer := stack.pop())
            stack += reversed(layer.children)


@dataclass(slots=True)
class Wrapped(Fact):
    """`FullyShardedDataParallel(...)` returned."""

    site: Site | None
    model: FsdpLayer | None
    """None unless its parameters are of more than one sort, or some are tied."""
    variable: str
    """The program's name for that model, if it has one."""
    ranks: int
    """Over which each gradient is sharded."""
    use_orig_params: bool


@dataclass(slots=True)
class WrapRefused(Fact):
    """`FullyShardedDataParallel(...)` raised, because a unit would hold parameters of more than one sort."""

    site: Site | None
    model: FsdpLayer
    variable: str
    over_dtypes: bool
    """Or else over `requires_grad`."""
    use_orig_params: bool
