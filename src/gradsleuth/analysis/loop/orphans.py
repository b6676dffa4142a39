"""Find parameters that get gradients from a training loss, and that no optimizer holds."""

from gradsleuth.analysis.loop.histories import Histories
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.subjects import Parameter


def orphans(fact: GradientsApplied, histories: Histories, *, inputs_too: bool = False) -> list[Parameter]:
    """Return the parameters outside all optimizers that the backward passes just before this update reached.

    A plain tensor counts only if it is a module's attribute, unless `inputs_too` is set.
    """
    passes = (origin for origin in fact.passes if fact.update.optimizer in origin.owners)
    found = [
        parameter
        for parameter in dict.fromkeys(parameter for origin in passes for parameter in origin.reached)
        if (parameter.declared or parameter.unregistered or inputs_too)
        and not parameter.optimizers
        and histories.has_had_gradient(parameter)
    ]
    parts = {part for parameter in found for part in parameter.parts}
    # A shard that is empty on this rank cannot show whether it is updated by hand, so it counts only beside others.
    confirmed = any(histories[parameter].nonzero and not histories[parameter].moved for parameter in found)
    return [parameter for parameter in found if histories[parameter].nonzero or (confirmed and parameter not in parts)]
