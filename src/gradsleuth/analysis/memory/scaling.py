"""How the memory of a step follows the length of its loops and the size of its batch."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsleuth.analysis.code import source
from gradsleuth.analysis.memory import occupancy
from gradsleuth.facts import units
from gradsleuth.facts.blocks import WEIGHT_KINDS, AllocationSite, Block, MeteredStep, ModuleCall, TensorRole, WeightUse
from gradsleuth.facts.memory_profile import QuadraticGrowth, Scaling
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase

LEAST_PASSES = 8  # Fewer are as likely the stages of a model as a loop over a sequence.
LEAST_RISE = 1.5  # From a loop's first pass to its last. Below it, the linear term is over four fifths.
STRAIGHTNESS = 0.97  # The correlation of size with pass. Eight doublings give 0.85.
LEAST_SQUARE = 16  # Positions. A smaller square is as likely a coincidence.
LEAST_SHARE = 0.05  # Of the saved bytes, for a line's growth to matter.
MAX_LINES = 3


class UnrolledLoop(NamedTuple):
    """A loop in one graph that uses the same weights on each pass."""

    site: Site | None
    ticks: list[int]


class BatchMemory(NamedTuple):
    size: int
    basis: str
    blocks: set[Block]
    """Those whose size is in proportion to it."""


def saved(stretch: MeteredStep) -> list[Block]:
    """What the graph of this step holds as its forward pass ends."""
    alive = occupancy.alive_at(stretch.blocks, min(stretch.forward_end, stretch.end))
    return [block for block in alive if block.kind is TensorRole.ACTIVATIONS and block.born >= stretch.start]


def growth(stretch: MeteredStep) -> tuple[QuadraticGrowth, ...]:
    blocks = saved(stretch)
    least = LEAST_SHARE * sum(block.size for block in blocks)
    found = sorted((*_rising(blocks), *_squares(blocks)), key=lambda each: (each.bytes, _line(each)), reverse=True)
    return tuple(each for each in found if each.bytes >= least)[:MAX_LINES]


def _line(growth: QuadraticGrowth) -> int:
    """Of two lines that save as much, the later is the one that uses what the earlier gathered."""
    return growth.place.line if growth.place is not None else 0


def _rising(blocks: Sequence[Block]) -> Iterator[QuadraticGrowth]:
    series: dict[tuple[AllocationSite, str, str, str], list[Block]] = defaultdict(list)
    for block in blocks:
        series[block.maker, block.operator, block.module, block.dtype].append(block)
    lines: dict[Site | None, list[list[Block]]] = defaultdict(list)
    for (maker, *_), members in series.items():
        lines[maker.inner or maker.site] += filter(_rises_steadily, _runs(members))
    for site, runs in lines.items():
        if runs:
            run = max(runs, key=lambda run: run[-1].size)
            passes = len(run)
            reason = (
                f"what it saves grows with each of {passes} passes, "
                f"from {units.size(run[0].size)} to {units.size(run[-1].size)}"
            )
            total = sum(block.size for each in runs for block in each)
            yield QuadraticGrowth(
                occupancy.place(site), total, passes, reason, occupancy.place(_loop_around(run[0], run[-1]))
            )


def _runs(members: list[Block]) -> Iterator[list[Block]]:
    """A loop that starts again starts small."""
    starts = [0, *(at for at in range(1, len(members)) if members[at].size < members[at - 1].size), len(members)]
    return (members[first:last] for first, last in itertools.pairwise(starts))


def _rises_steadily(run: list[Block]) -> bool:
    sizes = [block.size for block in run]
    if len(set(sizes)) < LEAST_PASSES or sizes[-1] < LEAST_RISE * sizes[0]:
        return False
    return statistics.correlation(range(len(sizes)), sizes) >= STRAIGHTNESS


def _squares(blocks: Sequence[Block]) -> Iterator[QuadraticGrowth]:
    """Attention that keeps a score for each pair of positions."""

    def side(block: Block) -> int:
        return block.shape[-1] if len(block.shape) > 2 and block.shape[-1] == block.shape[-2] else 0

    softmaxes = (b for b in blocks if side(b) >= LEAST_SQUARE and b.operator.endswith(("_safe_softmax", "_softmax")))
    for site, length in {(b.maker.inner or b.maker.site, side(b)) for b in softmaxes if "log" not in b.operator}:
        total = sum(b.size for b in blocks if side(b) == length and (b.maker.inner or b.maker.site) == site)
        yield QuadraticGrowth(
            occupancy.place(site), total, length, f"it saves a score for each pair of {length} positions"
        )


def loop(stretch: MeteredStep) -> UnrolledLoop | None:
    weights: dict[tuple[int, int], list[WeightUse]] = defaultdict(list)
    for use in stretch.uses:
        weights[use.weight].append(use)
    repeated = [uses for uses in weights.values() if len(uses) >= LEAST_PASSES]
    if not repeated:
        return None
    passes = statistics.mode(map(len, repeated))
    uses = next(uses for uses in repeated if len(uses) == passes)
    return UnrolledLoop(_loop_around(uses[0], uses[-1]), [use.tick for use in uses])


def _loop_around(first: Block | WeightUse, last: Block | WeightUse) -> Site | None:
    """A loop inside a module's call cannot span two such calls."""
    shared = set(_ancestry(last.call))
    apart = [call for call in _ancestry(first.call) if call not in shared]
    own = (first.maker.site,) if first.maker.site is not None else ()
    return source.loop(apart[-1].stack if apart else own)


def _ancestry(call: ModuleCall | None) -> Iterator[ModuleCall]:
    while call is not None:
        yield call
        call = call.parent


def batch(stretch: MeteredStep) -> BatchMemory | None:
    """Its size is read from the input of the model that allocates most."""
    allocated: Counter[ModuleCall] = Counter()
    for block in stretch.blocks:
        if block.call is not None and block.born >= stretch.start:
            allocated[[*_ancestry(block.call)][-1]] += block.size
    known = set(stretch.calls)
    candidates = [call for call in allocated if call.shape and call in known]
    model = max(candidates, key=lambda call: (call.grad_enabled, allocated[call]), default=None)
    if model is None:
        return None
    second = any(call.time_first and call.shape[:2] == model.shape[:2] for call in stretch.calls)
    size = model.shape[second]
    if not size:
        return None
    basis = f"the {'second' if second else 'first'} dimension of {model.name}'s input {list(model.shape)}"
    made = [
        b for b in stretch.blocks if b.kind in (TensorRole.ACTIVATIONS, TensorRole.TEMPORARIES) and not b.from_weights
    ]
    forward = {b.shape for b in made if b.phase is Phase.FORWARD}
    weights = {tuple(sorted(b.shape)) for b in stretch.blocks if b.kind in WEIGHT_KINDS}

    def follows(block: Block) -> bool:
        if block.phase is Phase.OPTIMIZER or not block.shape or math.prod(block.shape) % size:
            return False
        if block.shape == model.shape and block in model.inputs:
            return True
        if block.died > stretch.end and (block.born < stretch.start or not (block.call or size in block.shape[:2])):
            return False  # A dataset, or what earlier steps have left.
        return block.shape in forward or tuple(sorted(block.shape)) not in weights  # Or else a weight's gradient.

    return BatchMemory(size, basis, set(filter(follows, made)))


def scaling(stretch: MeteredStep, found: BatchMemory, budget: int | None) -> Scaling | None:
    fixed = occupancy.levels(stretch, (occupancy.life(b) for b in stretch.blocks if b not in found.blocks))
    each = occupancy.levels(stretch, (occupancy.life(b, 1 / found.size) for b in found.blocks))
    if max(each) < 1:
        return None
    fits = None
    if budget is not None:
        limits = ((budget - level) / slope for level, slope in zip(fixed, each, strict=True) if slope >= 1)
        fits = math.floor(min(limits) + 1e-6) if budget >= max(fixed) else 0
    return Scaling(found.size, found.basis, round(max(each)), round(max(fixed)), fits)
