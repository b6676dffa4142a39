"""Build the timeline of memory use through one step, from a tape or from the meter of `gradsleuth memory`."""

import bisect
import itertools
import os
from collections import Counter
from collections.abc import Callable

from gradsleuth.analysis.memory import occupancy
from gradsleuth.analysis.memory.occupancy import Lifetime
from gradsleuth.facts.blocks import NEVER, MeteredStep, TensorRole
from gradsleuth.facts.series import MemoryTimeline
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase, Tape

MAX_POINTS = 400  # This gives about one point for every two pixels of a plot.

_KIND_BY_PHASE = {
    None: "older_than_the_step",
    Phase.OPTIMIZER: "made_by_the_optimizer",
    Phase.FORWARD: "made_in_forward",
    Phase.BACKWARD: "made_in_backward",
}


def of_tape(tape: Tape) -> MemoryTimeline | None:
    """Return the timeline for the device that holds most. It covers only tensors that the tape's operators touch."""
    operators = tape.operators
    touched = (value for operator in operators for value in (*operator.inputs, *operator.outputs))
    known = {value.storage: value for value in touched if value.storage is not None}
    sizes = Counter[str]()
    for index, value in known.items():
        sizes[value.device] += tape.storages[index].size
    if not sizes:
        return None
    device = max(sizes, key=lambda device: (device not in ("cpu", "meta"), sizes[device]))
    lifetimes: dict[str, list[Lifetime]] = {kind: [] for kind in _KIND_BY_PHASE.values()}
    for storage in (tape.storages[index] for index, value in known.items() if value.device == device):
        phase = None if storage.allocated_by is None else operators[storage.allocated_by].phase
        freed = NEVER if storage.freed_before is None else storage.freed_before
        lifetimes[_KIND_BY_PHASE[phase]].append((storage.allocated_by or 0, freed, storage.size))
    runs = itertools.groupby(range(len(operators)), key=lambda at: operators[at].phase)
    phases = [(phase.name.lower(), next(run)) for phase, run in runs]
    step = MeteredStep(tape.step, 0, end=len(operators) - 1)
    return _downsampled(step, device, lifetimes, phases, lambda at: _label(operators[at].name, operators[at].site))


def of_metered_step(step: MeteredStep, device: str) -> MemoryTimeline:
    """Return the timeline of a step that holds only the blocks on `device`."""
    lifetimes: dict[str, list[Lifetime]] = {kind.value: [] for kind in TensorRole}
    for block in step.blocks:
        released = min(max(block.released, block.allocated), block.freed)
        for first, last in ((block.allocated, released), (released, block.freed)):
            lifetimes[occupancy.kind_at(block, first, step.start).value].append((first, last, block.size))
    starts = (("forward", step.start), ("backward", step.forward_end), ("optimizer", step.backward_end))
    phases = [(name, tick - step.start) for name, tick in starts if tick < step.end]
    made = sorted((block for block in step.blocks if block.allocated >= step.start), key=lambda block: block.allocated)

    def label(at: int) -> str:
        count = bisect.bisect_right(made, step.start + at, key=lambda block: block.allocated)
        return _label(made[count - 1].operator, made[count - 1].allocated_at.site) if count else ""

    return _downsampled(step, device, lifetimes, phases, label)


def _downsampled(
    step: MeteredStep,
    device: str,
    lifetimes: dict[str, list[Lifetime]],
    phases: list[tuple[str, int]],
    label: Callable[[int], str],
) -> MemoryTimeline:
    """Return a timeline that keeps the highest tick of each run of ticks, so that the peak stays exact."""
    levels = {kind: occupancy.levels(step, each) for kind, each in lifetimes.items() if each}
    totals = [*map(sum, zip(*levels.values(), strict=True))]
    count = len(totals)
    width = count // MAX_POINTS + 1
    ticks = [max(range(at, min(at + width, count)), key=totals.__getitem__) for at in range(0, count, width)]
    kinds = {kind: [round(each[at]) for at in ticks] for kind, each in levels.items()}
    return MemoryTimeline(step.step, device, ticks, [*map(label, ticks)], kinds, phases[:MAX_POINTS])


def _label(operator: str, site: Site | None) -> str:
    return operator.strip("_") + ("" if site is None else f" at {os.path.basename(site.file)}:{site.line}")
