"""Small views are collected, and each keeps a large tensor alive.

A slice shares the memory of the tensor that it is taken from. `.detach()`, `.numpy()` and, on the CPU, `.cpu()` copy
nothing. The finding is a note from 1 MB of wasted memory, and a warning from 8 MB.

Bad:

    firsts = []
    for x, y in batches:
        train_on(x, y)
        with torch.no_grad():
            hidden = model[0](inputs.repeat(8, 1))
        firsts.append(hidden[0])

Good:

    firsts = []
    for x, y in batches:
        train_on(x, y)
        with torch.no_grad():
            hidden = model[0](inputs.repeat(8, 1))
        firsts.append(hidden[0].clone())
"""

from gradsleuth.facts import units
from gradsleuth.facts.memory.retention import HeapScan
from gradsleuth.rules.base import BoundedDict, Severity, on
from gradsleuth.rules.memory import holders

MIN_VIEWS = 8  # Each view has its own storage. Fewer views are likely the parts of one dataset or one step.


class ViewPinsStorage(holders.HolderRule):
    name = "memory/view-pins-storage"
    explains = ("memory/growth",)
    needs_scans = 1

    def start(self) -> None:
        super().start()
        self._largest_waste: BoundedDict[str, int] = BoundedDict(int)

    @on(HeapScan)
    def on_heap_scan(self, scan: HeapScan) -> None:
        for holder in scan.holders:
            waste = holder.pinned_size - holder.viewed_size
            if holder.pinned < MIN_VIEWS or waste < max(holders.MEGABYTE, self._largest_waste.get(holder.pattern, 0)):
                continue
            self._largest_waste[holder.pattern] = waste
            at, related = holders.lines(holder, scan.files)
            viewed, pinned = units.size(holder.viewed_size), units.size(holder.pinned_size)
            self.move_finding(holder, at)
            self.report(
                Severity.WARNING if waste >= holders.HEAVY_BYTES else Severity.NOTE,
                f"{holders.name(holder)} holds {viewed} of views, which keep {pinned} alive",
                at=at,
                fix="store a copy of the slice, made with .clone()",
                related=related,
                subjects=[holders.name(holder)],
                details=[
                    f"each of {holder.pinned:,} views such as {holder.example} is all that is left of a tensor of "
                    f"{units.size(holder.pinned_size / holder.pinned)}"
                ],
                evidence={"holder": holder.example, "views": holder.pinned, "wasted_bytes": waste},
            )
