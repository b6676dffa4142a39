"""Put together what is known of the memory of one step on one device."""

from __future__ import annotations

import dataclasses

from gradsleuth.analysis.memory import occupancy, remedies, scaling
from gradsleuth.facts.blocks import NEVER, MeteredStep
from gradsleuth.facts.memory_profile import DeviceProfile, LeakVerdict, MemoryBreakdown
from gradsleuth.facts.tape import Phase


def on_device(stretch: MeteredStep, device: str) -> MeteredStep:
    return dataclasses.replace(stretch, blocks=[block for block in stretch.blocks if block.device == device])


def footprint(
    stretch: MeteredStep, device: str, updated: MemoryBreakdown | None, verdict: LeakVerdict, budget: int | None
) -> DeviceProfile:
    """`stretch` holds only the blocks of `device`. `updated` is the moment after the latest optimizer step."""
    start, blocks = stretch.start, stretch.blocks
    levels = occupancy.levels(stretch, map(occupancy.life, blocks))

    def top(first: int, last: int) -> int:
        return max(range(first, min(last, stretch.end) + 1), key=lambda tick: (levels[tick - start], tick))

    ticks = {}
    if stretch.forward_end < NEVER:
        ticks["after_forward"] = stretch.forward_end
        ticks["backward_peak"] = top(stretch.forward_end, stretch.backward_end)
    tick = top(start, stretch.end)
    if ticks and levels[tick - start] == levels[ticks["backward_peak"] - start]:
        tick = ticks["backward_peak"]
    phase = _phase(stretch, tick)
    ticks.setdefault(f"{phase}_peak", tick)
    moments = [occupancy.moment(name, blocks, at, start) for name, at in sorted(ticks.items(), key=lambda e: e[1])]
    peak, alive, batch = round(levels[tick - start]), occupancy.alive_at(blocks, tick), scaling.batch(stretch)
    return DeviceProfile(
        device,
        stretch.step,
        occupancy.place(stretch.site),
        peak,
        phase,
        (*moments, *filter(None, [updated])),
        occupancy.lines(alive),
        occupancy.modules(alive, stretch.calls),
        verdict,
        scaling.growth(stretch),
        None if batch is None else scaling.scaling(stretch, batch, budget),
        remedies.remedies(stretch, peak, batch),
    )


def _phase(stretch: MeteredStep, tick: int) -> str:
    if tick >= stretch.forward_end:
        return "backward" if tick <= stretch.backward_end else "optimizer"
    latest = max((b for b in stretch.blocks if b.born <= tick), key=lambda block: block.born, default=None)
    if latest is not None and latest.phase is Phase.OPTIMIZER:
        return "optimizer"
    models = (call for call in stretch.calls if call.parent is None and call.start <= tick <= call.end)
    return "evaluation" if any(not call.grad_enabled for call in models) else "forward"
