"""The gradient of each layer of a model, from its input to its output."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.measurements import Change
from gradsleuth.facts.subjects import Parameter

SMALLEST_SHARD = 64  # Elements. Fewer do not give the order of magnitude of the whole gradient.


@dataclass(frozen=True)
class LayerGradient:
    parameter: Parameter
    norm: float
    change: Change

    @property
    def relative_step(self) -> float:
        """How far the update moved it, as a share of its size."""
        return self.change.distance / self.change.size if self.change.size else math.inf


def profile(fact: GradientsApplied) -> list[LayerGradient]:
    """Matrices and kernels only: a bias ahead of a normalisation rightly has next to no gradient."""
    if not fact.passes:
        return []
    reached, update = fact.passes[-1].reached, fact.update
    layers = []
    for parameter, change in update.changes.items():
        gradient = update.before.gradients.get(parameter)
        if parameter in reached and len(parameter.shape) > 1 and gradient is not None and gradient.norm:
            if parameter.share == 1:
                layers.append(LayerGradient(parameter, gradient.norm, change))
            elif parameter.share * math.prod(parameter.shape) >= SMALLEST_SHARD:
                layers.append(LayerGradient(parameter, gradient.norm / math.sqrt(parameter.share), change))
    if any(not math.isfinite(layer.norm) for layer in layers):
        return []
    return sorted(layers, key=lambda layer: reached[layer.parameter].last)
