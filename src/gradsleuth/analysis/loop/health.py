"""A few figures about the latest measured update, for a dashboard."""

from __future__ import annotations

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.facts.subjects import Optimizer


@dataclass
class _Sums:
    """Over the trainable parameters of one optimizer. The last three are sums of squares."""

    parameters: int = 0
    with_gradient: int = 0
    moving: int = 0
    gradients: float = 0.0
    distances: float = 0.0
    weights: float = 0.0


class Health:
    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Optimizer, _Sums] = WeakKeyDictionary()

    @on(MeasuredUpdate)
    def update(self, fact: MeasuredUpdate) -> None:
        sums = self._latest[fact.optimizer] = _Sums()
        for parameter, change in fact.changes.items():
            if change.trainable:
                gradient, elements = fact.before.gradients.get(parameter), math.prod(parameter.shape)
                norm = 0.0 if gradient is None else gradient.norm or 0.0
                sums.parameters += 1
                sums.with_gradient += gradient is not None and gradient.norm != 0
                sums.moving += bool(change.moved)
                sums.gradients += norm * norm  # Where a power would raise, a product is infinite.
                sums.distances += elements * change.distance * change.distance
                sums.weights += elements * change.size * change.size

    def take(self) -> dict[str, float]:
        """Of the optimizers that have been measured since the last call, together."""
        every, self._latest = list(self._latest.values()), WeakKeyDictionary()
        parameters, weights = sum(s.parameters for s in every), sum(s.weights for s in every)
        if not parameters:
            return {}
        return {
            "gradient_norm": math.sqrt(sum(s.gradients for s in every)),
            "update_to_weight": math.sqrt(sum(s.distances for s in every) / weights) if weights else 0.0,
            "share_with_gradient": sum(s.with_gradient for s in every) / parameters,
            "share_moving": sum(s.moving for s in every) / parameters,
        }
