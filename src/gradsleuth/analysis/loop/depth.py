"""List the gradient norm of each layer of a model, from its input to its output."""

import math
from dataclasses import dataclass

from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.measurements import Change
from gradsleuth.facts.subjects import Parameter

MIN_SHARD_ELEMENTS = 64  # A smaller shard does not show the order of magnitude of the whole gradient.


@dataclass(frozen=True)
class LayerGradient:
    parameter: Parameter
    norm: float
    change: Change

    @property
    def relative_step(self) -> float:
        """How far the update moved the weights, as a fraction of their size."""
        return self.change.distance / self.change.size if self.change.size else math.inf


def profile(fact: GradientsApplied) -> list[LayerGradient]:
    """Return the layers' gradients in the order of the forward pass, or nothing if any is not finite.

    Only matrices and kernels count, because a bias before a normalisation layer rightly has almost no gradient.
    """
    if not fact.passes:
        return []
    reached, update = fact.passes[-1].reached, fact.update
    layers = []
    for parameter, change in update.changes.items():
        gradient = update.before.gradients.get(parameter)
        representative = parameter.share == 1 or parameter.share * math.prod(parameter.shape) >= MIN_SHARD_ELEMENTS
        if parameter in reached and len(parameter.shape) > 1 and representative and gradient and gradient.norm:
            layers.append(LayerGradient(parameter, gradient.norm / math.sqrt(parameter.share), change))
    if any(not math.isfinite(layer.norm) for layer in layers):
        return []
    return sorted(layers, key=lambda layer: reached[layer.parameter].last)
