"""What each way of cutting memory would save, found by changing the lifetimes of a step's storages."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradsleuth.analysis.memory import occupancy, scaling
from gradsleuth.analysis.memory.occupancy import Life, life
from gradsleuth.facts.blocks import NEVER, Block, MeteredStep, ModuleCall, TensorRole
from gradsleuth.facts.memory_profile import Remedy
from gradsleuth.facts.tape import Phase

LEAST_SAVING = 0.03  # Of the peak. Less is within the error of the prediction.
MAX_TRIED = 8  # Ways to checkpoint: those that free most.
LEAST_LAYERS = 4  # Of a Sequential, for segments of it to be worth trying.

_SAME = "the gradients stay the same"
_PASSING = (TensorRole.ACTIVATIONS, TensorRole.TEMPORARIES)


class _Plan(NamedTuple):
    kind: str
    action: str
    changes_gradients: bool
    effect: str
    changes: dict[Block, list[Life]]
    """The lives that take the place of a block's own."""


class _Segment(NamedTuple):
    start: int
    end: int
    inputs: list[Block]


def remedies(stretch: MeteredStep, peak: int, batch: scaling.BatchMemory | None) -> tuple[Remedy, ...]:
    """The best of each kind, and the greatest saving first."""
    plans = (
        *_checkpoints(stretch),
        *_chunks(stretch),
        *_micro_batches(stretch, batch),
        *_lower_precision(stretch),
        *_optimizer(stretch),
    )
    found = []
    for plan in plans:
        lives = (each for block in stretch.blocks for each in plan.changes.get(block, (life(block),)))
        left = occupancy.highest(stretch, lives)
        if peak - left >= LEAST_SAVING * peak:
            found.append(Remedy(plan.kind, plan.action, peak - left, left, plan.changes_gradients, plan.effect))
    best: dict[str, Remedy] = {}
    for remedy in sorted(found, key=lambda remedy: -remedy.saves):
        best.setdefault(remedy.kind, remedy)
    return tuple(best.values())


def _checkpoints(stretch: MeteredStep) -> Iterator[_Plan]:
    saved = sorted(scaling.saved(stretch), key=lambda block: block.born)
    births = [block.born for block in saved]

    def inside(segment: _Segment) -> list[Block]:
        made = saved[bisect.bisect_left(births, segment.start) : bisect.bisect_right(births, segment.end)]
        return [block for block in made if block.last_use <= segment.end]

    ways = [(action, [(each, inside(each)) for each in segments]) for action, segments in _ways(stretch.calls)]
    ways.sort(key=lambda way: -sum(block.size for _, blocks in way[1] for block in blocks))
    for action, segments in ways[:MAX_TRIED]:
        effect = f"{_SAME}, and that part of the forward pass runs twice"
        yield _Plan("checkpointing", action, False, effect, _recomputed(stretch, segments))


def _ways(calls: Sequence[ModuleCall]) -> Iterator[tuple[str, list[_Segment]]]:
    alike: dict[tuple[str, str], list[ModuleCall]] = defaultdict(list)
    layers: dict[ModuleCall, list[ModuleCall]] = defaultdict(list)
    for call in calls:
        if call.grad_enabled:
            alike[occupancy.pattern(call.name), call.kind].append(call)
            if call.parent is not None and call.parent.kind == "Sequential":
                layers[call.parent].append(call)
    for (_, kind), group in alike.items():
        names = {call.name for call in group}
        which = "each of " if len(names) > 1 else "each call of " if len(group) > 1 else ""
        action = f"checkpoint {which}{occupancy.label(names, kind)} with checkpoint(..., use_reentrant=False)"
        yield action, [_Segment(call.start, call.end, call.inputs) for call in group]
    for parent, group in layers.items():
        if len(group) >= LEAST_LAYERS:
            count = round(math.sqrt(len(group)))
            each = len(group) // count  # As `checkpoint_sequential` divides them. It leaves the last segment alone.
            ends = [(group[at], group[at + each - 1]) for at in range(0, each * (count - 1), each)]
            action = f"checkpoint {parent.name} with checkpoint_sequential(..., segments={count}, use_reentrant=False)"
            yield action, [_Segment(first.start, last.end, first.inputs) for first, last in ends]


def _recomputed(stretch: MeteredStep, segments: list[tuple[_Segment, list[Block]]]) -> dict[Block, list[Life]]:
    """What a segment saved goes as it returns, and is back from its first use in backward. Its inputs stay."""
    changes: dict[Block, list[Life]] = {}
    for segment, blocks in segments:
        deaths = [min(block.died, block.released) for block in blocks] or [NEVER]
        back = min(deaths) - 1
        if back >= stretch.end and segment is segments[-1][0]:  # Backward did not get this far.
            back = stretch.end
        for block in blocks:
            gone = stretch.forward_end if block.from_weights else segment.end + 1  # Autocast caches its casts.
            changes[block] = [(block.born, min(gone, back), block.size), (back, block.died, block.size)]
        for block in segment.inputs if blocks else ():
            changes.setdefault(block, [(block.born, max(block.died, *deaths), block.size)])
    return changes


def _chunks(stretch: MeteredStep) -> Iterator[_Plan]:
    loop = scaling.loop(stretch)
    if loop is None:
        return
    length = 2 ** int(math.log2(len(loop.ticks)) / 2)
    starts = loop.ticks[len(loop.ticks) % length or length :: length]  # So that the last, and largest, is whole.
    changes = _accumulated(stretch)
    for block in scaling.saved(stretch):
        chunk = bisect.bisect_right(starts, block.born)
        if block.born >= loop.ticks[0] and chunk < len(starts):
            changes[block] = [(block.born, max(starts[chunk], min(block.last_use + 1, starts[-1])), block.size)]
    where = f"the loop on line {loop.site.line}" if loop.site is not None else "the loop"
    action = f"call backward() in chunks of {length} of the {len(loop.ticks)} passes of {where}, and detach the state"
    yield _Plan(
        "chunking", action, True, "the gradients change: they no longer flow from one chunk to another", changes
    )


def _micro_batches(stretch: MeteredStep, batch: scaling.BatchMemory | None) -> Iterator[_Plan]:
    if batch is None or batch.size < 2:
        return
    half = math.ceil(batch.size / 2)
    changes = _accumulated(stretch) | {block: [life(block, half / batch.size)] for block in batch.blocks}
    mixes = any(call.mixes_samples for call in stretch.calls)
    effect = f"{_SAME}, unless the loss compares samples"
    effect = "the gradients change: batch normalisation sees fewer samples" if mixes else effect
    action = f"accumulate gradients over two micro-batches of {half} in place of one batch of {batch.size}"
    yield _Plan("micro-batches", action, mixes, effect, changes)


def _accumulated(stretch: MeteredStep) -> dict[Block, list[Life]]:
    """From the second pass on, the gradients are there all along, and each new one is added to its own."""
    gradients = [block for block in stretch.blocks if block.kind is TensorRole.GRADIENTS]
    changes: dict[Block, list[Life]] = {}
    for block in gradients:
        if block.born >= stretch.start:
            changes[block] = [(stretch.start, block.died, block.size), (block.born, block.born + 1, block.size)]
        elif block.died <= stretch.forward_end < NEVER:
            changes[block] = []
    return changes


def _lower_precision(stretch: MeteredStep) -> Iterator[_Plan]:
    saved = scaling.saved(stretch)
    if not saved or any(block.dtype in ("bfloat16", "float16") for block in saved):
        return
    changes = {block: [life(block, 0.5)] for block in stretch.blocks if block.lowers and block.kind in _PASSING}
    used = {use.weight[0]: use.tick for use in reversed(stretch.uses)}
    for block in stretch.blocks:
        if block.kind is TensorRole.PARAMETERS and id(block) in used:  # Its cast is saved until backward comes by.
            changes[block] = [life(block), (used[id(block)], _mirrored(stretch, used[id(block)]), block.size / 2)]
    action = "run the forward pass under torch.autocast with bfloat16"
    yield _Plan("lower-precision", action, True, "the gradients change by rounding; this saving is rough", changes)


def _mirrored(stretch: MeteredStep, tick: int) -> int:
    """About when backward reaches what forward did at `tick`."""
    if stretch.backward_end == NEVER:
        return NEVER
    share = (stretch.forward_end - tick) / max(stretch.forward_end - stretch.start, 1)
    return stretch.forward_end + 1 + round(share * (stretch.backward_end - stretch.forward_end))


def _optimizer(stretch: MeteredStep) -> Iterator[_Plan]:
    def without(blocks: Iterable[Block]) -> dict[Block, list[Life]]:
        return {block: [] for block in blocks}

    blocks = stretch.blocks
    scratch = without(b for b in blocks if b.phase is Phase.OPTIMIZER and b.kind is TensorRole.TEMPORARIES)
    action = "build the optimizer with fused=True, which needs no temporaries"
    yield _Plan("fused-optimizer", action, False, f"{_SAME}, and the updates round differently", scratch)
    state = without(b for b in blocks if b.kind is TensorRole.STATE)
    action = "use an optimizer that keeps little state, such as Adafactor or plain SGD"
    yield _Plan("less-state", action, False, f"{_SAME}, but the updates change", state)
    stale = without(b for b in blocks if b.kind is TensorRole.GRADIENTS and b.died <= stretch.forward_end < NEVER)
    yield _Plan("clear-early", "call zero_grad() before the forward pass", False, _SAME, stale)
