"""Summarise the latest measured update in a few figures, for a dashboard."""

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.facts.subjects import Optimizer


@dataclass
class _Sums:
    """Totals over the trainable parameters of one optimizer. The last three fields are sums of squares."""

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
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        sums = self._latest[fact.optimizer] = _Sums()
        for parameter, change in fact.changes.items():
            if change.trainable:
                gradient, elements = fact.before.gradients.get(parameter), math.prod(parameter.shape)
                norm = 0.0 if gradient is None else gradient.norm or 0.0
                sums.parameters += 1
                sums.with_gradient += gradient is not None and gradient.norm != 0
                sums.moving += bool(change.moved)
                sums.gradients += norm * norm  # `norm**2` would raise OverflowError; a product gives inf.
                sums.distances += elements * change.distance * change.distance
                sums.weights += elements * change.size * change.size

    def take(self) -> dict[str, float]:
        """Return the figures over all optimizers that were measured since the previous call, and reset them."""
        sums, self._latest = list(self._latest.values()), WeakKeyDictionary()
        parameters, weights = sum(s.parameters for s in sums), sum(s.weights for s in sums)
        if not parameters:
            return {}
        return {
            "gradient_norm": math.sqrt(sum(s.gradients for s in sums)),
            "update_to_weight": math.sqrt(sum(s.distances for s in sums) / weights) if weights else 0.0,
            "share_with_gradient": sum(s.with_gradient for s in sums) / parameters,
            "share_moving": sum(s.moving for s in sums) / parameters,
        }
