"""FSDP1's units: which parameters a choice of layers puts together, and the choice that keeps sorts apart."""

from __future__ import annotations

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
    """Those that have parameters, the root's first."""
    found = []
    for top in (layer for layer in model.walk() if layer is model or layer in chosen):
        weights: list[FsdpWeight] = []
        stack = [top]
        while stack:
            layer = stack.pop()
            weights += layer.weights
            stack += [child for child in reversed(layer.children) if child not in chosen]
        if weights:
            found.append(Unit(top, list(dict.fromkeys(weights))))
    return found


def chosen_by_user(model: FsdpLayer) -> set[FsdpLayer]:
    return {layer for layer in model.walk() if layer.chosen and layer is not model}


def repeated_blocks(model: FsdpLayer) -> Iterator[FsdpLayer]:
    """The outermost layers that have parts, and siblings of their own class in a numbered list."""
    kinds = [child.kind for child in model.children if child.path.rpartition(".")[2].isdigit()]
    for child in model.children:
        if child.children and not child.container and kinds.count(child.kind) > 1:
            yield child
        else:
            yield from repeated_blocks(child)


def ties(model: FsdpLayer) -> dict[FsdpLayer, str]:
    """The layers that hold a tied parameter while another of its holders is outside them, each with the tie."""
    holders: dict[FsdpWeight, list[list[FsdpLayer]]] = {}
    stack = [[model]]
    while stack:
        trail = stack.pop()
        stack += [[*trail, child] for child in reversed(trail[-1].children)]
        for weight in trail[-1].weights:
            holders.setdefault(weight, []).append(trail)
    found = {}
    for weight, trails in holders.items():
        common = sum(len(set(level)) == 1 for level in zip(*trails, strict=False))
        tie = f"{weight.name} is shared with {trails[-1][-1].name}, and tied weights must be in one unit"
        found.update(dict.fromkeys((layer for trail in trails for layer in trail[common:]), tie))
    return found


class _Cost(NamedTuple):
    """Compared in this order."""

    refused: int = 0
    """Parameters that FSDP would refuse even with `use_orig_params`, or that are trainable in a frozen unit."""
    wasted: int = 0
    """Frozen bytes in trainable units."""
    units: int = 0
    frozen_units: int = 0
    """Between equals, it is the adapter that gets a unit, as people write it by hand."""


class UnitPlan:
    """The fewest units, beside those that are wanted anyway, that mix as little as can be."""

    def __init__(self, model: FsdpLayer, wanted: Collection[FsdpLayer] = (), *, only_dtypes: bool = False) -> None:
        self.model, self._only_dtypes = model, only_dtypes
        self.barred = {layer: layer.uncalled for layer in model.walk() if layer.uncalled and not layer.chosen}
        """Why each cannot be a unit. The user knows better than our reading of the code what is called."""
        self.barred |= {
            layer: f"{layer.name} is a {layer.kind}, which has no forward()"
            for layer in model.walk()
            if layer.container
        }
        self.barred |= ties(model)
        self._wanted = {*wanted, *chosen_by_user(model)}.difference(self.barred)
        self.dropped = [layer for layer in model.walk() if layer.chosen and layer in self.barred and layer is not model]
        self._sorts = list(dict.fromkeys(self._sort(weight) for layer in model.walk() for weight in layer.weights))
        self._inside: dict[FsdpLayer, dict[WeightKind, _Cost]] = {}
        for layer in reversed(list(model.walk())):
            self._inside[layer] = {sort: self._cost_within(layer, sort) for sort in self._sorts}
        self.chosen: set[FsdpLayer] = set()
        self._choose(model, self._alone(model)[1])
        self.units = units(model, self.chosen)
        self.chosen = {unit.layer for unit in self.units} - {model} | self._wanted

    @property
    def mixed(self) -> list[Unit]:
        return [unit for unit in self.units if unit.mixes_dtypes or (unit.mixes_freezing and not self._only_dtypes)]

    def obstacles(self) -> list[str]:
        """Why the units that are still mixed could not be taken apart."""
        return list(dict.fromkeys(text for unit in self.mixed for text in self._obstacles(unit.layer, unit)))

    def cautions(self) -> list[str]:
        inner = (layer for layer in self.model.walk() if layer.caution)
        split = (layer for layer in inner if not self.chosen.isdisjoint(itertools.islice(layer.walk(), 1, None)))
        return list(dict.fromkeys(layer.caution for layer in split))

    def _obstacles(self, layer: FsdpLayer, unit: Unit) -> Iterator[str]:
        own = {self._sort(weight): weight for weight in layer.weights}.values()
        described = " and ".join(f"{weight.name} ({_describe(weight, unit)})" for weight in own)
        if len(own) > 1:
            yield f"{described} belong to one layer, and FSDP wraps whole layers"
        elif own and layer is unit.layer:
            yield f"{described} belongs to the {layer.kind} itself, and so to its unit"
        elif own and layer in self.barred:
            yield f"{described} cannot be wrapped apart: {self.barred[layer]}"
        for child in layer.children:
            if child not in self.chosen:
                yield from self._obstacles(child, unit)

    def _sort(self, weight: FsdpWeight) -> WeightKind:
        return WeightKind(weight.trainable or self._only_dtypes, weight.dtype)

    def _cost_within(self, layer: FsdpLayer, sort: WeightKind) -> _Cost:
        """Of all at and below `layer`, if its own parameters go into a unit of this sort."""
        sorts = [(self._sort(weight), weight) for weight in layer.weights]
        refused = sum(own.dtype != sort.dtype or own.trainable > sort.trainable for own, _ in sorts)
        wasted = sum(weight.size for own, weight in sorts if own.trainable < sort.trainable)
        costs = [_Cost(refused, wasted), *(self._best(child, sort)[0] for child in layer.children)]
        return _Cost(*map(sum, zip(*costs, strict=True)))

    def _alone(self, layer: FsdpLayer) -> tuple[_Cost, WeightKind]:
        costs = (
            (cost._replace(units=cost.units + 1, frozen_units=cost.frozen_units + (not sort.trainable)), sort)
            for sort, cost in self._inside[layer].items()
        )
        return min(costs, key=lambda pair: pair[0])

    def _best(self, layer: FsdpLayer, around: WeightKind) -> tuple[_Cost, WeightKind | None]:
        """With the sort of its own unit, if it is to have one."""
        alone, inside = self._alone(layer), self._inside[layer][around]
        return alone if layer in self._wanted or (layer not in self.barred and alone[0] < inside) else (inside, None)

    def _choose(self, layer: FsdpLayer, sort: WeightKind) -> None:
        for child in layer.children:
            own = self._best(child, sort)[1]
            if own is not None:
                self.chosen.add(child)
            self._choose(child, own or sort)


def _describe(weight: FsdpWeight, unit: Unit) -> str:
    return weight.dtype if unit.mixes_dtypes else "trainable" if weight.trainable else "frozen"
