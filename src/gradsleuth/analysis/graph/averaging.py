"""Find the line that keeps a moving average of the weights, on a tape."""

from typing import NamedTuple

from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase

_BLENDS = frozenset({"add", "add_", "lerp", "lerp_", "sub_"})  # An out-of-place `sub` also measures an update's size.
_ELEMENTWISE = _BLENDS | {"sub", "mul", "mul_", "div", "copy_", "clone", "_to_copy"}


class Averaging(NamedTuple):
    site: Site | None
    feeds_loss: bool
    """Whether the loss is computed from the average, as it is from a teacher or a target network."""


def find(flow: Flow) -> Averaging | None:
    """Look between the model calls for most of the weights being blended, without gradients, into other tensors."""
    inputs = (value for operator in flow.operators for value in operator.inputs)
    weights = {v.storage for v in inputs if v.parameter is not None and v.parameter.optimizers and v.requires_grad}
    weights.discard(None)
    derived, site = set(weights), None
    averages: set[int | None] = set()
    for operator in filter(_is_elementwise_outside_training, flow.operators):
        given = [value.storage for value in operator.inputs if value.shape]
        if derived.isdisjoint(given):
            continue
        name = operator.name.removeprefix("_foreach_")
        written = given[: len(given) // 2 if name != operator.name else 1] if name.endswith("_") else []
        results = {*written, *(value.storage for value in operator.outputs)}
        if not weights.isdisjoint(results):
            averages.difference_update(given)  # The program is updating the weights themselves.
        elif name in _BLENDS and not derived.issuperset(given):
            averages, site = averages | results, operator.site
        elif name == "copy_" and not averages.isdisjoint(given):
            averages = averages.difference(given) | results
        derived |= results
    if not averages or 2 * len(averages) < len(weights):
        return None
    read = (value.storage for index in flow.feeding for value in flow.operators[index].inputs)
    return Averaging(site, not averages.isdisjoint(read))


def _is_elementwise_outside_training(operator: Operator) -> bool:
    is_outside = operator.phase is Phase.FORWARD and operator.within is None and operator.sequence is None
    return is_outside and operator.name.removeprefix("_foreach_") in _ELEMENTWISE
