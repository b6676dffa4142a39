"""Parameters that get gradients from a training loss, and that no optimizer holds."""

from __future__ import annotations

from gradsleuth.analysis.loop.histories import Histories
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.facts.subjects import Parameter


def orphans(fact: GradientsApplied, histories: Histories, *, inputs_too: bool = False) -> list[Parameter]:
    """Those that the passes just before this step reached. A plain tensor counts as a module's attribute."""
    passes = (origin for origin in fact.passes if fact.update.optimizer in origin.owners)
    found = [
        parameter
        for parameter in dict.fromkeys(parameter for origin in passes for parameter in origin.reached)
        if (parameter.declared or parameter.unregistered or inputs_too)
        and not parameter.optimizers
        and histories.is_fed(parameter)
    ]
    parts = {part for parameter in found for part in parameter.parts}
    # A shard that is empty here cannot show whether it is updated by hand, so it only goes along with others.
    proved = any(histories[parameter].nonzero and not histories[parameter].moved for parameter in found)
    return [parameter for parameter in found if histories[parameter].nonzero or (proved and parameter not in parts)]
