"""The rise and fall of memory through one step, from a tape or from the meter of `gradsleuth memory`."""

from __future__ import annotations

import bisect
import itertools
import os
from collections import Counter
from collections.abc import Callable

from gradsleuth.analysis.memory import occupancy
from gradsleuth.analysis.memory.occupancy import Life
from gradsleuth.facts.blocks import NEVER, MeteredStep, TensorRole
from gradsleuth.facts.series import MemoryTimeline
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase, Tape

MAX_POINTS = 400  # About one for every two pixels of a plot.

_MADE = {Phase.OPTIMIZER: "made_by_the_optimizer", Phase.FORWARD: "made_in_forward", Phase.BACKWARD: "made_in_backward"}


def of_tape(tape: Tape) -> MemoryTimeline | None:
    """On the device that holds most. A tape knows only the tensors that its operators touch."""
    operators = tape.operators
    touched = (value for operator in operators for value in (*operator.inputs, *operator.outputs))
    known = {value.storage: value for value in touched if value.storage is not None}
    sizes = Counter[str]()
    for index, value in known.items():
        sizes[value.device] += tape.storages[index].size
    if not sizes:
        return None
    device = max(sizes, key=lambda device: (device not in ("cpu", "meta"), sizes[device]))
    lives: dict[str, list[Life]] = {kind: [] for kind in ("older_than_the_step", *_MADE.values())}
    for index, value in known.items():
        storage = tape.storages[index]
        if value.device == device:
            kind = "older_than_the_step" if storage.born is None else _MADE[operators[storage.born].phase]
            lives[kind].append((storage.born or 0, NEVER if storage.died is None else storage.died, storage.size))
    runs = itertools.groupby(range(len(operators)), key=lambda at: operators[at].phase)
    phases = [(phase.name.lower(), next(run)) for phase, run in runs]
    stretch = MeteredStep(tape.step, 0, end=len(operators) - 1)
    return _thinned(stretch, device, lives, phases, lambda at: _label(operators[at].name, operators[at].site))


def of_stretch(stretch: MeteredStep, device: str) -> MemoryTimeline:
    """`stretch` holds only the blocks of `device`."""
    lives: dict[str, list[Life]] = {kind.value: [] for kind in TensorRole}
    for block in stretch.blocks:
        turn = min(max(block.released, block.born), block.died)
        for first, last in ((block.born, turn), (turn, block.died)):
            lives[occupancy.kind_at(block, first, stretch.start).value].append((first, last, block.size))
    starts = (("forward", stretch.start), ("backward", stretch.forward_end), ("optimizer", stretch.backward_end))
    phases = [(name, tick - stretch.start) for name, tick in starts if tick < stretch.end]
    made = sorted((block for block in stretch.blocks if block.born >= stretch.start), key=lambda block: block.born)

    def label(at: int) -> str:
        count = bisect.bisect_right(made, stretch.start + at, key=lambda block: block.born)
        return _label(made[count - 1].operator, made[count - 1].maker.site) if count else ""

    return _thinned(stretch, device, lives, phases, label)


def _thinned(
    stretch: MeteredStep,
    device: str,
    lives: dict[str, list[Life]],
    phases: list[tuple[str, int]],
    label: Callable[[int], str],
) -> MemoryTimeline:
    """Of each stretch of operators the highest is kept, so the peak is exact."""
    levels = {kind: occupancy.levels(stretch, each) for kind, each in lives.items() if each}
    totals = [*map(sum, zip(*levels.values(), strict=True))]
    count = len(totals)
    width = count // MAX_POINTS + 1
    ticks = [max(range(at, min(at + width, count)), key=totals.__getitem__) for at in range(0, count, width)]
    kinds = {kind: [round(each[at]) for at in ticks] for kind, each in levels.items()}
    return MemoryTimeline(stretch.step, device, ticks, [*map(label, ticks)], kinds, phases[:MAX_POINTS])


def _label(operator: str, site: Site | None) -> str:
    return operator.strip("_") + ("" if site is None else f" at {os.path.basename(site.file)}:{site.line}")
