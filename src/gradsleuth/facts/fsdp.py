"""A model as FSDP1 sees it: a tree of layers, some of which are wrapped as units."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Site


@dataclass(eq=False)
class FsdpWeight:
    """A parameter that FSDP is to manage. A tied parameter is listed in several layers."""

    name: str
    count: int
    """The number of its elements."""
    width: int
    """The bytes of one element."""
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
    """Its name in `named_modules()` of the model that is passed to FSDP, without any FSDP wrappers."""
    name: str
    """Its name in messages to the user."""
    kind: str
    """The name of its class."""
    weights: list[FsdpWeight] = field(default_factory=list)
    children: list[FsdpLayer] = field(default_factory=list)
    chosen: bool = False
    """Whether the user's policy, or the user's own call of FSDP, makes the module a unit."""
    wrapped: bool = False
    """Whether the module was already a unit before this call of FSDP."""
    uncalled: str = ""
    """In words, how its parameters are used without a call of the module. Only such a call makes FSDP gather them."""
    container: bool = False
    """Whether the module has no `forward` at all."""
    caution: str = ""
    """A warning for the user that applies if any layer inside the module is a unit."""

    def walk(self) -> Iterator[FsdpLayer]:
        """Yield this layer and every layer inside it, depth first."""
        stack = [self]
        while stack:
            yield (layer := stack.pop())
            stack += reversed(layer.children)


@dataclass(slots=True)
class Wrapped(Fact):
    """Published when `FullyShardedDataParallel(...)` has returned."""

    site: Site | None
    model: FsdpLayer | None
    """The model. It is None unless its parameters differ in `requires_grad` or dtype, or some of them are tied."""
    variable: str
    """The program's name for the model, if it has one."""
    ranks: int
    """The number of ranks over which each gradient is sharded."""
    use_orig_params: bool


@dataclass(slots=True)
class WrapRefused(Fact):
    """Published when `FullyShardedDataParallel(...)` has raised because a unit would hold unlike parameters."""

    site: Site | None
    model: FsdpLayer
    variable: str
    over_dtypes: bool
    """True if the parameters differ in dtype, and False if they differ in `requires_grad`."""
    use_orig_params: bool
