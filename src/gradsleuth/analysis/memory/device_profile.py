"""Build the memory profile of one metered step on one device."""

import dataclasses

from gradsleuth.analysis.memory import loss, occupancy, remedies, scaling
from gradsleuth.facts.blocks import NEVER, Block, MeteredStep
from gradsleuth.facts.memory.profile import Allocation, DeviceProfile, LeakVerdict, LossMemory, MemoryBreakdown
from gradsleuth.facts.tape import Phase


def on_device(step: MeteredStep, device: str) -> MeteredStep:
    return dataclasses.replace(step, blocks=[block for block in step.blocks if block.device == device])


def build_profile(
    step: MeteredStep, device: str, updated: MemoryBreakdown | None, verdict: LeakVerdict, budget: int | None
) -> DeviceProfile:
    """Return the profile. `step` holds only blocks on `device`, and `updated` is the memory after the last update."""
    start, blocks = step.start, step.blocks
    levels = occupancy.levels(step, map(occupancy.lifetime, blocks))

    def highest_tick(first: int, last: int) -> int:
        return max(range(first, min(last, step.end) + 1), key=lambda tick: (levels[tick - start], tick))

    ticks = {}
    if step.forward_end < NEVER:
        ticks["after_forward"] = step.forward_end
        ticks["backward_peak"] = highest_tick(step.forward_end, step.backward_end)
    tick = highest_tick(start, step.end)
    if ticks and levels[tick - start] == levels[ticks["backward_peak"] - start]:
        tick = ticks["backward_peak"]
    phase = _phase(step, tick)
    ticks.setdefault(f"{phase}_peak", tick)
    names = sorted(ticks, key=ticks.__getitem__)
    moments = [occupancy.breakdown_at(name, blocks, ticks[name], start) for name in names]
    peak, alive, batch = round(levels[tick - start]), occupancy.alive_at(blocks, tick), scaling.batch(step)
    held = loss.memory(alive)
    return DeviceProfile(
        device,
        step.step,
        occupancy.place(step.site),
        peak,
        phase,
        (*moments, *filter(None, [updated])),
        occupancy.holders_by_line(alive),
        _modules(step, alive, held),
        verdict,
        scaling.growth(step),
        None if batch is None else scaling.scaling(step, batch, budget),
        remedies.remedies(step, peak, batch),
        loss=held,
    )


def _modules(step: MeteredStep, alive: list[Block], held: LossMemory | None) -> tuple[Allocation, ...]:
    """Return the modules that hold most. The loss counts as one, whichever module happens to compute it."""
    if held is None:
        return occupancy.holders_by_module(alive, step.calls)
    others = [block for block in alive if not loss.holds(block)]
    holders = (
        Allocation(held.bytes, len(alive) - len(others), "the loss"),
        *occupancy.holders_by_module(others, step.calls),
    )
    shown = (holder for holder in holders if holder.bytes >= occupancy.MIN_SHARE * occupancy.total_size(alive))
    return tuple(sorted(shown, key=lambda holder: -holder.bytes)[: occupancy.MAX_HOLDERS])


def _phase(step: MeteredStep, tick: int) -> str:
    if tick >= step.forward_end:
        return "backward" if tick <= step.backward_end else "optimizer"
    latest = max((b for b in step.blocks if b.allocated <= tick), key=lambda block: block.allocated, default=None)
    if latest is not None and latest.phase is Phase.OPTIMIZER:
        return "optimizer"
    models = (call for call in step.calls if call.parent is None and call.start <= tick <= call.end)
    return "evaluation" if any(not call.grad_enabled for call in models) else "forward"
