"""The program raised, because memory ran out.

The traceback shows the last request, which is seldom the cause. This finding adds the phase, the lines that
hold most, and whether memory had been rising from step to step. If it had not, one step needs more than there
is, and `gradsleuth memory` ranks the ways to cut it. An error that the program catches is left alone.

Bad:

    for x, y in batches:
        train_on(x, y)
    axis = torch.linspace(-1, 1, 100)
    model(torch.cartesian_prod(*[axis] * 8))

Good:

    for x, y in batches:
        train_on(x, y)
    axis = torch.linspace(-1, 1, 3)
    model(torch.cartesian_prod(*[axis] * 8))
"""

from __future__ import annotations

from gradsleuth.facts import units
from gradsleuth.facts.base import on
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.memory_profile import Allocation, OutOfMemory
from gradsleuth.facts.subjects import Site
from gradsleuth.rules.base import Rule

MAX_HOLDERS = 3
LEAST_SHARE = 0.05  # Of the request or of the largest holder, for a holder to have had a part in it.


class AllocationFailed(Rule):
    name = "memory/out-of-memory"
    uses = (Component.MEMORY_MONITOR,)
    plots = (PlotKind.MEMORY_BY_STEP, PlotKind.MEMORY_WITHIN_STEP)

    @on(OutOfMemory)
    def failed(self, fact: OutOfMemory) -> None:
        state, requested = fact.state, fact.requested or 0
        held = sum(holder.bytes for holder in state.holders)
        least = LEAST_SHARE * max(holder.bytes for holder in state.holders) if state.holders else 0
        holders = [holder for holder in state.holders[:MAX_HOLDERS] if holder.bytes >= least]
        if state.bytes_per_step:
            fix = (
                "stop keeping tensors from step to step: store loss.item() or tensor.detach().cpu(), or bound the store"
            )
        elif requested > 4 * held:
            fix = "this one request dwarfs all that is held, so check the shapes on this line, or work in pieces"
        else:
            fix = "run `gradsleuth memory` on this program, which ranks checkpointing, chunks and smaller batches"
        held_here = [
            f"{'this line holds' if each.place else 'also held:'} {_holding(each)}"
            for each in holders
            if _site(each) in (None, fact.site)
        ]
        asked = f", asking for {units.size(requested)}" if requested else ""
        self.report(
            Severity.ERROR,
            f"memory ran out on {state.device} {state.when}{asked}",
            at=fact.site,
            fix=fix,
            related=[(_site(each), f"holds {_holding(each)}") for each in holders],
            details=[*filter(None, [_usage(fact)]), state.trend, *held_here],
            evidence={
                "phase": state.phase,
                "device": state.device,
                "requested_bytes": fact.requested,
                "resident_bytes": state.resident,
                "allocated_bytes": state.allocated,
                "bytes_per_step": state.bytes_per_step,
                "largest_holder_bytes": holders[0].bytes if holders else None,
            },
        )


def _site(holder: Allocation) -> Site | None:
    return None if holder.place is None else Site(holder.place.file, holder.place.line)


def _holding(holder: Allocation) -> str:
    return f"{units.size(holder.bytes)} in {holder.what}"


def _usage(fact: OutOfMemory) -> str:
    state = fact.state
    if state.device != "cpu":
        return f"{units.size(state.allocated)} is still allocated there" if state.allocated else ""
    cap = f"; its address space is capped at {units.size(fact.address_limit)}" if fact.address_limit else ""
    return f"the process has {units.size(state.resident)} resident{cap}" if state.resident else ""
