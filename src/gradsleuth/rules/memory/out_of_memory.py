"""The program raised an error because memory ran out.

The traceback shows the last request for memory, which is seldom the cause. The finding adds the phase of the step, the
lines that hold most memory, and whether memory had been rising from step to step. If it had not, then one step needs
more memory than there is. `gradsleuth memory --estimate` then sizes the step on fake tensors, which take no memory, and
ranks the ways to reduce it. An error that the program catches is not reported.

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

from gradsleuth.facts import units
from gradsleuth.facts.memory.profile import Allocation, OutOfMemory
from gradsleuth.rules.base import Component, PlotKind, Rule, Severity, Site, on

MAX_HOLDERS = 3
MIN_SHARE = 0.05  # A holder is listed if it has at least this share of the largest holder's bytes.


class AllocationFailed(Rule):
    name = "memory/out-of-memory"
    uses = (Component.MEMORY_MONITOR,)
    plots = (PlotKind.MEMORY_BY_STEP, PlotKind.MEMORY_WITHIN_STEP)

    def why_passed(self) -> str | None:
        return "no failed allocation ended the program"

    @on(OutOfMemory)
    def on_out_of_memory(self, fact: OutOfMemory) -> None:
        state, requested = fact.state, fact.requested or 0
        held = sum(holder.bytes for holder in state.holders)
        min_bytes = MIN_SHARE * max((holder.bytes for holder in state.holders), default=0)
        holders = [holder for holder in state.holders[:MAX_HOLDERS] if holder.bytes >= min_bytes]
        # While the model is being built, its first large layer is bound to be larger than all that is held.
        is_set_up = state.step <= 1 and state.phase not in ("forward", "backward", "optimizer", "between steps")
        if state.bytes_per_step:
            fix = "stop keeping tensors from every step: store loss.item() or tensor.detach().cpu(), or keep fewer"
        elif requested > 4 * held and not is_set_up:
            fix = (
                "this one request is far larger than all that is held: check the shapes on this line, or work in chunks"
            )
        elif fact.is_profiled:
            fix = "one step needs more memory than there is: use a smaller model or batch, or a remedy from below"
        else:
            fix = "run `gradsleuth memory --estimate` on this program, which ranks remedies on fake tensors"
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
            related=[(_site(each), f"this line holds {_holding(each)}") for each in holders],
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
        return f"{units.size(state.allocated)} is still allocated on {state.device}" if state.allocated else ""
    cap = f"; its address space is capped at {units.size(fact.address_limit)}" if fact.address_limit else ""
    return f"the process has {units.size(state.resident)} resident{cap}" if state.resident else ""
