"""Summarise the latest measured update in a few figures, for a dashboard."""

import math

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.facts.base import on
from gradsleuth.facts.measurements import Change, Gradient, MeasuredUpdate
from gradsleuth.facts.subjects import Optimizer


class Health:
    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Optimizer, list[tuple[int, Change, Gradient | None]]] = WeakKeyDictionary()
        """The number of elements, the change and the gradient of each trainable parameter."""

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        trainable = ((parameter, change) for parameter, change in fact.changes.items() if change.trainable)
        self._latest[fact.optimizer] = [(math.prod(p.shape), c, fact.before.gradients.get(p)) for p, c in trainable]

    def take(self) -> dict[str, float]:
        """Return the figures over all optimizers that were measured since the previous call, and reset them."""
        rows = [row for each in self._latest.values() for row in each]
        self._latest.clear()
        if not rows:
            return {}
        norms = [gradient.norm for _, _, gradient in rows if gradient is not None]
        # Squares are written as products, which give inf where `**2` would raise OverflowError.
        distances = sum(elements * change.distance * change.distance for elements, change, _ in rows)
        weights = sum(elements * change.size * change.size for elements, change, _ in rows)
        return {
            "gradient_norm": math.sqrt(sum(norm * norm for norm in norms if norm)),
            "update_to_weight": math.sqrt(distances / weights) if weights else 0.0,
            "share_with_gradient": sum(norm != 0 for norm in norms) / len(rows),
            "share_moving": sum(bool(change.moved) for _, change, _ in rows) / len(rows),
        }
