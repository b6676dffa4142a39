"""Work out which parameters share an FSDP1 unit, and choose units that keep different kinds of parameter apart."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradsleuth.facts.fsdp import FsdpLayer, FsdpWeight


class WeightKind(NamedTuple):
    """What FSDP wants all parameters of a unit to have in common."""

    trainable: bool
    dtype: str


@dataclass
class Unit:
    """A layer that FSDP wraps, and the parameters that FSDP joins into its flat tensor."""

    layer: FsdpLayer
    weights: list[FsdpWeight]

    @property
    def frozen(self) -> list[FsdpWeight]:
        return [weight for weight in self.weights if not weight.trainable]

    @property
    def trainable(self) -> list[FsdpWeight]:
        return [weight for weight in self.weights if weight.trainable]

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(weight.dtype for weight in self.weights))

    @property
    def mixes_freezing(self) -> bool:
        return bool(self.frozen and self.trainable)

    @property
    def mixes_dtypes(self) -> bool:
        return len(self.dtypes) > 1


def units(model: FsdpLayer, chosen: Collection[FsdpLayer]) -> list[Unit]:
    """Return the units that have parameters if the `chosen` layers are wrapped, with the root unit first."""

    def weights(layer: FsdpLayer) -> list[FsdpWeight]:
        return [*layer.weights, *(each for child in layer.children if child not in chosen for each in weights(child))]

    tops = (layer for layer in model.walk() if layer is model or layer in chosen)
    return [Unit(top, own) for top in tops if (own := list(dict.fromkeys(weights(top))))]


def chosen_by_user(model: FsdpLayer) -> set[FsdpLayer]:
    return {layer for layer in model.walk() if layer.chosen and layer is not model}


def repeated_blocks(model: FsdpLayer) -> Iterator[FsdpLayer]:
    """Yield the outermost layers that have children and share a numbered list with other layers of their class."""
    kinds = [child.kind for child in model.children if child.path.rpartition(".")[2].isdigit()]
    for child in model.children:
        if child.children and not child.container and kinds.count(child.kind) > 1:
            yield child
        else:
            yield from repeated_blocks(child)


def ties(model: FsdpLayer) -> dict[FsdpLayer, str]:
    """Return the layers that would split a tied parameter if they were wrapped, each with the reason in words."""
    holders: dict[FsdpWeight, list[list[FsdpLayer]]] = {}
    stack = [[model]]
    while stack:
        path = stack.pop()
        stack += [[*path, child] for child in reversed(path[-1].children)]
        for weight in path[-1].weights:
            holders.setdefault(weight, []).append(path)
    found = {}
    for weight, paths in holders.items():
        common = sum(len(set(level)) == 1 for level in zip(*paths, strict=False))
        tie = f"{weight.name} is shared with {paths[-1][-1].name}, and tied weights must be in one unit"
        found.update(dict.fromkeys((layer for path in paths for layer in path[common:]), tie))
    return found


class _Cost(NamedTuple):
    """The cost of a choice of units. Costs are compared field by field, in this order."""

    refused: int = 0
    """The number of parameters that FSDP would refuse even with `use_orig_params`, or that train in a frozen unit."""
    wasted: int = 0
    """The bytes of frozen parameters in trainable units."""
    units: int = 0
    frozen_units: int = 0
    """This count breaks ties in favour of wrapping the trainable adapter, as people do in a hand-written policy."""


class UnitPlan:
    """The choice of units that mixes parameters least, and adds the fewest units to the `wanted` and the user's."""

    def __init__(self, model: FsdpLayer, wanted: Collection[FsdpLayer] = (), *, only_dtypes: bool = False) -> None:
        self.model, self._only_dtypes = model, only_dtypes
        self.barred = {layer: layer.uncalled for layer in model.walk() if layer.uncalled and not layer.chosen}
        """The reason why each layer cannot be a unit. A layer that the user chose is assumed to be called."""
        for layer in model.walk():
            if layer.container:
                self.barred[layer] = f"{layer.name} is a {layer.kind}, which has no forward()"
        self.barred |= ties(model)
        self._wanted = {*wanted, *chosen_by_user(model)}.difference(self.barred)
        self.dropped = [layer for layer in model.walk() if layer.chosen and layer in self.barred and layer is not model]
        """The layers that the user chose, and that must not be wrapped."""
        self._kinds = list(dict.fromkeys(self._kind(weight) for layer in model.walk() for weight in layer.weights))
        self._inside: dict[FsdpLayer, dict[WeightKind, _Cost]] = {}
        for layer in reversed(list(model.walk())):
            self._inside[layer] = {kind: self._cost_within(layer, kind) for kind in self._kinds}
        self.units = units(model, set(self._choose(model, self._as_unit(model)[1])))
        self.chosen = {unit.layer for unit in self.units} - {model} | self._wanted

    @property
    def mixed(self) -> list[Unit]:
        return [unit for unit in self.units if unit.mixes_dtypes or (unit.mixes_freezing and not self._only_dtypes)]

    def obstacles(self) -> list[str]:
        """Return the reasons why the units that are still mixed could not be split."""
        return list(dict.fromkeys(text for unit in self.mixed for text in self._obstacles(unit.layer, unit)))

    def cautions(self) -> list[str]:
        """Return what the user must take care of in the layers that have a unit inside them."""
        inner = (layer for layer in self.model.walk() if layer.caution)
        split = (layer for layer in inner if not self.chosen.isdisjoint(itertools.islice(layer.walk(), 1, None)))
        return list(dict.fromkeys(layer.caution for layer in split))

    def _obstacles(self, layer: FsdpLayer, unit: Unit) -> Iterator[str]:
        own = {self._kind(weight): weight for weight in layer.weights}.values()
        described = " and ".join(f"{weight.name} ({describe(weight, by_dtype=unit.mixes_dtypes)})" for weight in own)
        if len(own) > 1:
            yield f"{described} belong to one layer, and FSDP wraps whole layers"
        elif own and layer is unit.layer:
            yield f"{described} belongs to the {layer.kind} itself, and so to its unit"
        elif own and layer in self.barred:
            yield f"{described} cannot be wrapped apart: {self.barred[layer]}"
        for child in layer.children:
            if child not in self.chosen:
                yield from self._obstacles(child, unit)

    def _kind(self, weight: FsdpWeight) -> WeightKind:
        return WeightKind(weight.trainable or self._only_dtypes, weight.dtype)

    def _cost_within(self, layer: FsdpLayer, kind: WeightKind) -> _Cost:
        """Return the cost of `layer` and all below it, if its own parameters go into a unit of this kind."""
        kinds = [(self._kind(weight), weight) for weight in layer.weights]
        refused = sum(own.dtype != kind.dtype or own.trainable > kind.trainable for own, _ in kinds)
        wasted = sum(weight.size for own, weight in kinds if own.trainable < kind.trainable)
        costs = [_Cost(refused, wasted), *(self._best(child, kind)[0] for child in layer.children)]
        return _Cost(*map(sum, zip(*costs, strict=True)))

    def _as_unit(self, layer: FsdpLayer) -> tuple[_Cost, WeightKind]:
        """Return the lowest cost of making `layer` a unit, and the kind of that unit."""
        costs = (
            (cost._replace(units=cost.units + 1, frozen_units=cost.frozen_units + (not kind.trainable)), kind)
            for kind, cost in self._inside[layer].items()
        )
        return min(costs, key=lambda pair: pair[0])

    def _best(self, layer: FsdpLayer, around: WeightKind) -> tuple[_Cost, WeightKind | None]:
        """Return the lowest cost of `layer` inside a unit of kind `around`, and the kind of its own unit, if any."""
        as_unit, inside = self._as_unit(layer), self._inside[layer][around]
        wrap = layer in self._wanted or (layer not in self.barred and as_unit[0] < inside)
        return as_unit if wrap else (inside, None)

    def _choose(self, layer: FsdpLayer, kind: WeightKind) -> Iterator[FsdpLayer]:
        for child in layer.children:
            if own := self._best(child, kind)[1]:
                yield child
            yield from self._choose(child, own or kind)


def describe(weight: FsdpWeight, *, by_dtype: bool) -> str:
    return weight.dtype if by_dtype else "trainable" if weight.trainable else "frozen"
