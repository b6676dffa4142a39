"""Work out how the memory of a step scales with the length of its loops and the size of its batch."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsleuth.analysis.code import source
from gradsleuth.analysis.memory import occupancy
from gradsleuth.facts import units
from gradsleuth.facts.blocks import WEIGHT_KINDS, Block, MeteredStep, ModuleCall, TensorRole, WeightUse
from gradsleuth.facts.memory.profile import QuadraticGrowth, Scaling
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase

MIN_ITERATIONS = 8  # Fewer repeats are as likely to be the stages of a model as a loop over a sequence.
MIN_GROWING_LENGTHS = 4  # An axis that has this many lengths within one step is time, and not the batch.
MIN_RISE = 1.5  # The ratio of a loop's last size to its first. Below this, the linear term is over four fifths.
MIN_CORRELATION = 0.97  # The correlation of size with iteration that counts as linear. Eight doublings give 0.85.
MIN_POSITIONS = 16  # A square matrix with fewer rows is as likely to be a coincidence as attention scores.
MIN_SHARE = 0.05  # A line must hold this share of the saved bytes for its growth to be reported.
MAX_LINES = 3
SHORT_LIVED = (TensorRole.ACTIVATIONS, TensorRole.TEMPORARIES)


class BatchMemory(NamedTuple):
    size: int
    basis: str
    blocks: set[Block]
    """The blocks whose size is proportional to the batch size."""


def saved(step: MeteredStep) -> list[Block]:
    """Return the activations that the step's graph holds at the end of the forward pass."""
    alive = occupancy.alive_at(step.blocks, min(step.forward_end, step.end))
    return [block for block in alive if block.kind is TensorRole.ACTIVATIONS and block.allocated >= step.start]


def growth(step: MeteredStep) -> tuple[QuadraticGrowth, ...]:
    """Return the lines whose saved activations are quadratic in a sequence length, largest first."""
    blocks = saved(step)
    min_bytes = MIN_SHARE * occupancy.total_size(blocks)
    found = [each for each in (*_rising(blocks), *_pairwise_scores(blocks)) if each.bytes >= min_bytes]
    # Of two lines that save as much, the later wins, since it uses what the earlier gathered.
    found.sort(key=lambda each: (each.bytes, each.place.line if each.place else 0), reverse=True)
    return tuple(found[:MAX_LINES])


def _rising(blocks: Sequence[Block]) -> Iterator[QuadraticGrowth]:
    """Yield the lines in a loop that save more on each iteration than on the one before."""
    series = occupancy.grouped(blocks, lambda block: (block.allocated_at, block.operator, block.module, block.dtype))
    lines: dict[Site | None, list[list[Block]]] = defaultdict(list)
    for (maker, *_), members in series.items():
        lines[maker.inner or maker.site] += filter(_rises_steadily, _runs(members))
    for site, runs in lines.items():
        if runs:
            run = max(runs, key=lambda run: run[-1].size)
            sizes = f"from {units.size(run[0].size)} to {units.size(run[-1].size)}"
            reason = f"what this line saves grows with each of {len(run)} iterations, {sizes}"
            total = sum(map(occupancy.total_size, runs))
            loop_at = occupancy.place(_loop_around(run[0], run[-1]))
            yield QuadraticGrowth(occupancy.place(site), total, len(run), reason, loop_at)


def _runs(members: list[Block]) -> Iterator[list[Block]]:
    """Split the blocks wherever the size drops, because that is where the loop starts again."""
    starts = [0, *(at for at in range(1, len(members)) if members[at].size < members[at - 1].size), len(members)]
    return (members[first:last] for first, last in itertools.pairwise(starts))


def _rises_steadily(run: list[Block]) -> bool:
    sizes = [block.size for block in run]
    if len(set(sizes)) < MIN_ITERATIONS or sizes[-1] < MIN_RISE * sizes[0]:
        return False
    return statistics.correlation(range(len(sizes)), sizes) >= MIN_CORRELATION


def _pairwise_scores(blocks: Sequence[Block]) -> Iterator[QuadraticGrowth]:
    """Yield the lines of attention that save a score for each pair of positions."""
    squares = (b for b in blocks if len(b.shape) > 2 and b.shape[-1] == b.shape[-2] >= MIN_POSITIONS)
    lines = occupancy.grouped(squares, lambda b: (b.allocated_at.inner or b.allocated_at.site, b.shape[-1]))
    for (site, length), group in lines.items():
        if any(block.operator.endswith("_softmax") and "log" not in block.operator for block in group):
            reason = f"this line saves a score for each pair of {length} positions"
            yield QuadraticGrowth(occupancy.place(site), occupancy.total_size(group), length, reason)


def unrolled_loop(step: MeteredStep) -> tuple[Site | None, list[int]]:
    """Return the line of a loop that reuses the same weights within one graph, and one tick for each iteration."""
    weights = occupancy.grouped(step.uses, lambda use: use.weight)
    repeated = [uses for uses in weights.values() if len(uses) >= MIN_ITERATIONS]
    if not repeated:
        return None, []
    iterations = statistics.mode(map(len, repeated))
    uses = next(uses for uses in repeated if len(uses) == iterations)
    return _loop_around(uses[0], uses[-1]), [use.tick for use in uses]


def _loop_around(first: Block | WeightUse, last: Block | WeightUse) -> Site | None:
    """Return the line of the loop around both uses, which lies outside any module call that has only the first."""
    shared = set(_ancestry(last.call))
    apart = [call for call in _ancestry(first.call) if call not in shared]
    site = (first.allocated_at if isinstance(first, Block) else first.called_at).site
    return source.loop(apart[-1].stack if apart else [site] if site else [])


def _ancestry(call: ModuleCall | None) -> Iterator[ModuleCall]:
    while call is not None:
        yield call
        call = call.parent


def batch(step: MeteredStep) -> BatchMemory | None:
    """Return the batch size, read from the input of the model that allocates most, and the blocks that it scales."""
    allocated: Counter[ModuleCall] = Counter()
    for block in step.blocks:
        if block.call is not None and block.allocated >= step.start:
            allocated[[*_ancestry(block.call)][-1]] += block.size
    known = set(step.calls)
    candidates = [call for call in allocated if call.shape and call in known]
    model = max(candidates, key=lambda call: (call.grad_enabled, allocated[call]), default=None)
    if model is None:
        return None
    time_first = any(call.time_first and call.shape[:2] == model.shape[:2] for call in step.calls)
    lengths = {call.shape[0] for call in candidates if call.name == model.name and call.shape[1:] == model.shape[1:]}
    time_first |= len(model.shape) > 2 and len(lengths) >= MIN_GROWING_LENGTHS
    size = model.shape[time_first]
    if not size:
        return None
    basis = f"the {'second' if time_first else 'first'} dimension of {model.name}'s input {list(model.shape)}"
    made = [b for b in step.blocks if b.kind in SHORT_LIVED and not b.from_weights]
    forward = {b.shape for b in made if b.phase is Phase.FORWARD}
    weights = {tuple(sorted(b.shape)) for b in step.blocks if b.kind in WEIGHT_KINDS}

    def scales_with_batch(block: Block) -> bool:
        if block.phase is Phase.OPTIMIZER or not block.shape or math.prod(block.shape) % size:
            return False
        if block.shape == model.shape and block in model.inputs:
            return True
        if block.freed > step.end and (block.allocated < step.start or not (block.call or size in block.shape[:2])):
            return False  # The block is a dataset, or was left by earlier steps.
        # Any other block with the shape of a weight is that weight's gradient.
        return block.shape in forward or tuple(sorted(block.shape)) not in weights

    return BatchMemory(size, basis, set(filter(scales_with_batch, made)))


def scaling(step: MeteredStep, found: BatchMemory, budget: int | None) -> Scaling | None:
    """Return the bytes per sample, the bytes that no batch size changes, and the largest batch within `budget`."""
    fixed = occupancy.levels(step, (occupancy.lifetime(b) for b in step.blocks if b not in found.blocks))
    each = occupancy.levels(step, (occupancy.lifetime(b, 1 / found.size) for b in found.blocks))
    if max(each) < 1:
        return None
    fits = None
    if budget is not None:
        limits = ((budget - level) / slope for level, slope in zip(fixed, each, strict=True) if slope >= 1)
        fits = math.floor(min(limits) + 1e-6) if budget >= max(fixed) else 0
    return Scaling(found.size, found.basis, round(max(each)), round(max(fixed)), fits)
