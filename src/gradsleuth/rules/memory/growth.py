"""The tensors that one variable holds take more memory with every step.

A replay buffer, a feature bank or a cache is meant to grow, so the finding is a note once the variable has grown by 8
MB. It is a warning from 32 MB if the memory can be of no use. That is so if the source code reads the last items and no
others, or if the keys of a cache are tensors that are new on every step.

Bad:

    seen = []
    for x, y in batches:
        train_on(x, y)
        seen.append(x.repeat(4096, 1))
    print(seen[-1].mean())

Good:

    for x, y in batches:
        train_on(x, y)
        seen = x.repeat(4096, 1)
    print(seen.mean())
"""

from gradsleuth.analysis.code import stores
from gradsleuth.analysis.memory.growth import HolderTrend
from gradsleuth.facts import units
from gradsleuth.rules.base import Severity, on
from gradsleuth.rules.memory import holders

MIN_RISES = 3  # The holder must grow at this many consecutive heap scans, which takes at least 19 steps.
NOTE_BYTES = 8 * holders.MEGABYTE  # Less growth is lost in what the allocator keeps anyway.
WARNING_BYTES = 32 * holders.MEGABYTE


class MemoryGrowth(holders.HolderRule):
    name = "memory/growth"
    counts_epochs = True
    needs_scans = MIN_RISES + 1

    @on(HolderTrend)
    def on_holder_trend(self, trend: HolderTrend) -> None:
        holder, files = trend.latest, trend.scan.files
        if holder is None or trend.rises < MIN_RISES or holder.size - trend.start[1] < NOTE_BYTES or holder.capacity:
            self.withdraw_finding(trend.holder)
            return
        holder.made_at = holder.made_at or trend.holder.made_at
        at, related = holders.lines(holder, files)
        steps = trend.latest_step - trend.start[0]
        per_step = (holder.size - trend.start[1]) / max(steps, 1)
        details = [f"{holder.tensors:,} tensors such as {holder.example} hold {units.size(holder.size)}"]
        waste, fix = "", "if the growth is not intended, clear it, limit its size, or keep only the figures you need"
        if holder.keyed_by_tensors and holder.tensors >= steps:
            waste = "its keys are tensors, and a tensor as a key matches only itself"
            fix = "use an index or a shape as the key"
        elif at is not None and stores.find_store(holder, files) and stores.reads_only_the_tail(holder, files):
            waste, fix = "the program never reads more than its last items", "keep only the latest items"
        self.move_finding(holder, at)
        self.report(
            Severity.WARNING if waste and holder.size >= WARNING_BYTES else Severity.NOTE,
            f"{holders.name(holder)} grows by {units.size(per_step)} a step",
            at=at,
            fix=fix,
            related=related,
            subjects=[holders.name(holder)],
            details=[*details, waste] if waste else details,
            evidence={"holder": holder.example, "bytes": holder.size, "bytes_a_step": round(per_step)},
        )
