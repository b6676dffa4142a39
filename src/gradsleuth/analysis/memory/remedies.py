"""Predict what each way of reducing memory would save, by changing the lifetimes of a step's storages."""

import bisect
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradsleuth.analysis.memory import loss, occupancy, scaling
from gradsleuth.analysis.memory.occupancy import Lifetime, lifetime
from gradsleuth.facts.blocks import NEVER, Block, MeteredStep, ModuleCall, TensorRole
from gradsleuth.facts.memory.profile import Remedy
from gradsleuth.facts.tape import Phase

MIN_SAVING = 0.03  # A saving below this share of the peak is within the error of the prediction.
MAX_TRIED = 8  # Only this many ways to checkpoint are simulated, starting with those that free most.
MIN_LAYERS = 4  # A Sequential needs this many layers for checkpointing it in segments to be worth trying.
CHUNKS = (2, 4, 8, 16, 32, 64)  # The numbers of chunks that are tried for the loss.
NEAR_BEST = 0.9  # More chunks are not advised once this share of the greatest saving is reached.

_SAME_GRADIENTS = "the gradients stay the same"


class _Plan(NamedTuple):
    kind: str
    action: str
    changes_gradients: bool
    effect: str
    changes: dict[Block, list[Lifetime]]
    """The lifetimes that replace each block's own if the remedy is applied."""


def remedies(step: MeteredStep, peak: int, batch: scaling.BatchMemory | None) -> tuple[Remedy, ...]:
    """Return the best remedy of each kind, with the greatest saving first."""
    plans = (*_checkpoints(step), *_chunks(step), *_micro_batches(step, batch), *_autocast(step), *_optimizer(step))
    found = []
    for plan in (*plans, *_chunked_loss(step, peak)):
        new_peak = _peak_with(step, plan.changes)
        if peak - new_peak >= MIN_SAVING * peak:
            found.append(Remedy(plan.kind, plan.action, peak - new_peak, new_peak, plan.changes_gradients, plan.effect))
    best: dict[str, Remedy] = {}
    for remedy in sorted(found, key=lambda remedy: -remedy.saves):
        best.setdefault(remedy.kind, remedy)
    return tuple(best.values())


def _peak_with(step: MeteredStep, changes: dict[Block, list[Lifetime]]) -> int:
    return occupancy.peak_bytes(step, (each for b in step.blocks for each in changes.get(b, (lifetime(b),))))


def _chunked_loss(step: MeteredStep, peak: int) -> Iterator[_Plan]:
    """Yield the plan with the fewest chunks that saves nearly as much as any, since each chunk costs time."""
    blocks = [block for block in step.blocks if loss.holds(block)]
    logits = loss.largest_output(blocks)
    if logits is None or not logits.widens or loss.saves_little(step, logits):
        return
    plans = {count: loss.in_chunks(step, blocks, logits, count) for count in CHUNKS if count <= loss.rows(logits)}
    savings = {count: peak - _peak_with(step, changes) for count, changes in plans.items()}
    for count in [count for count, saving in savings.items() if saving >= NEAR_BEST * max(savings.values()) > 0][:1]:
        action = (
            f"compute the loss in {count} chunks: split the input of {loss.layer_name(logits)}, run that layer and "
        )
        action += "the loss on each part under checkpoint(..., use_reentrant=False), and add up the results"
        effect = f"{_SAME_GRADIENTS} if the loss is a sum or mean over positions or samples, and that layer runs twice"
        yield _Plan("chunked-loss", action, False, effect, plans[count])


def _checkpoints(step: MeteredStep) -> Iterator[_Plan]:
    saved = sorted(scaling.saved(step), key=lambda block: block.allocated)
    made_at = [block.allocated for block in saved]

    def inside(segment: ModuleCall) -> list[Block]:
        made = saved[bisect.bisect_left(made_at, segment.start) : bisect.bisect_right(made_at, segment.end)]
        return [block for block in made if block.last_use <= segment.end]

    choices = [(action, [(each, inside(each)) for each in parts]) for action, parts in _checkpoint_choices(step.calls)]
    choices.sort(key=lambda choice: -sum(block.size for _, blocks in choice[1] for block in blocks))
    for action, segments in choices[:MAX_TRIED]:
        effect = f"{_SAME_GRADIENTS}, and that part of the forward pass runs twice"
        yield _Plan("checkpointing", action, False, effect, _recomputed(step, segments))


def _checkpoint_choices(calls: Sequence[ModuleCall]) -> Iterator[tuple[str, list[ModuleCall]]]:
    """Yield each way to checkpoint the model, as advice for the user and the segments that would be recomputed."""
    calls = [call for call in calls if call.grad_enabled]
    for (_, kind), group in occupancy.grouped(calls, lambda call: (occupancy.pattern(call.name), call.kind)).items():
        names = {call.name for call in group}
        which = "each of " if len(names) > 1 else "each call of " if len(group) > 1 else ""
        action = f"checkpoint {which}{occupancy.label(names, kind)} with checkpoint(..., use_reentrant=False)"
        yield action, group
    for parent, group in occupancy.grouped(calls, lambda call: call.parent).items():
        if parent is not None and parent.kind == "Sequential" and len(group) >= MIN_LAYERS:
            count = round(math.sqrt(len(group)))
            each = len(group) // count  # `checkpoint_sequential` splits this way, and skips the last segment.
            ends = [(group[at], group[at + each - 1]) for at in range(0, each * (count - 1), each)]
            action = f"checkpoint {parent.name} with checkpoint_sequential(..., segments={count}, use_reentrant=False)"
            yield action, [dataclasses.replace(first, end=last.end) for first, last in ends]


def _recomputed(step: MeteredStep, segments: list[tuple[ModuleCall, list[Block]]]) -> dict[Block, list[Lifetime]]:
    """Return lifetimes in which a segment keeps its inputs, and frees what it saved until backward needs it."""
    changes: dict[Block, list[Lifetime]] = {}
    for segment, blocks in segments:
        freed_at = [min(block.freed, block.released) for block in blocks] or [NEVER]
        recomputed = min(freed_at) - 1
        if recomputed >= step.end and segment is segments[-1][0]:  # The backward pass did not get this far.
            recomputed = step.end
        for block in blocks:
            dropped = step.forward_end if block.from_weights else segment.end + 1  # Autocast caches its casts.
            spans = ((block.allocated, min(dropped, recomputed)), (recomputed, block.freed))
            changes[block] = [(first, last, block.size) for first, last in spans]
        for block in segment.inputs if blocks else ():
            changes.setdefault(block, [(block.allocated, max(block.freed, *freed_at), block.size)])
    return changes


def _chunks(step: MeteredStep) -> Iterator[_Plan]:
    loop_at, ticks = scaling.unrolled_loop(step)
    if not ticks:
        return
    length = 2 ** int(math.log2(len(ticks)) / 2)
    starts = ticks[len(ticks) % length or length :: length]  # The last chunk, the largest, is whole.
    changes = _accumulated(step)
    for block in scaling.saved(step):
        chunk = bisect.bisect_right(starts, block.allocated)
        if block.allocated >= ticks[0] and chunk < len(starts):
            changes[block] = [(block.allocated, max(starts[chunk], min(block.last_use + 1, starts[-1])), block.size)]
    site = f" at {os.path.basename(loop_at.file)}:{loop_at.line}" if loop_at is not None else ""
    where = f"the {len(ticks)} iterations of the loop{site}"
    action = f"call backward() in chunks of {length} of {where}, and detach the state"
    effect = "the gradients change: they no longer flow from one chunk to another"
    yield _Plan("chunking", action, True, effect, changes)


def _micro_batches(step: MeteredStep, batch: scaling.BatchMemory | None) -> Iterator[_Plan]:
    if batch is None or batch.size < 2:
        return
    half = math.ceil(batch.size / 2)
    changes = _accumulated(step) | {block: [lifetime(block, half / batch.size)] for block in batch.blocks}
    mixes = any(call.mixes_samples for call in step.calls)
    effect = f"{_SAME_GRADIENTS}, unless the loss compares samples"
    effect = "the gradients change: batch normalisation sees fewer samples" if mixes else effect
    action = f"accumulate gradients over two micro-batches of {half} in place of one batch of {batch.size}"
    yield _Plan("micro-batches", action, mixes, effect, changes)


def _accumulated(step: MeteredStep) -> dict[Block, list[Lifetime]]:
    """Return lifetimes under accumulation: every gradient lives all step, and each new one is briefly a copy."""
    changes: dict[Block, list[Lifetime]] = {}
    for block in (block for block in step.blocks if block.kind is TensorRole.GRADIENTS):
        if block.allocated >= step.start:
            changes[block] = [(step.start, block.freed, block.size), (block.allocated, block.allocated + 1, block.size)]
        elif block.freed <= step.forward_end < NEVER:
            changes[block] = []
    return changes


def _autocast(step: MeteredStep) -> Iterator[_Plan]:
    saved = scaling.saved(step)
    if not saved or any(block.dtype in ("bfloat16", "float16") for block in saved):
        return
    changes = {b: [lifetime(b, 0.5)] for b in step.blocks if b.autocast_lowers and b.kind in scaling.SHORT_LIVED}
    used = {use.weight[0]: use.tick for use in reversed(step.uses)}
    for block in step.blocks:
        # The weight's cast is saved until backward uses it.
        if block.kind is TensorRole.PARAMETERS and id(block) in used:
            changes[block] = [lifetime(block), (used[id(block)], _backward_tick(step, used[id(block)]), block.size / 2)]
    action = "run the forward pass under torch.autocast with bfloat16"
    yield _Plan("lower-precision", action, True, "the gradients change by rounding; this saving is rough", changes)


def _backward_tick(step: MeteredStep, tick: int) -> int:
    """Return roughly the tick at which the backward pass reaches what the forward pass did at `tick`."""
    if step.backward_end == NEVER:
        return NEVER
    share = (step.forward_end - tick) / max(step.forward_end - step.start, 1)
    return step.forward_end + 1 + round(share * (step.backward_end - step.forward_end))


def _optimizer(step: MeteredStep) -> Iterator[_Plan]:
    def without(blocks: Iterable[Block]) -> dict[Block, list[Lifetime]]:
        return {block: [] for block in blocks}

    blocks = step.blocks
    scratch = without(b for b in blocks if b.phase is Phase.OPTIMIZER and b.kind is TensorRole.TEMPORARIES)
    action = "build the optimizer with fused=True, which needs no temporaries"
    yield _Plan("fused-optimizer", action, False, f"{_SAME_GRADIENTS}, and the updates round differently", scratch)
    state = without(b for b in blocks if b.kind is TensorRole.STATE)
    action = "use an optimizer that keeps little state, such as Adafactor or plain SGD"
    yield _Plan("less-state", action, False, f"{_SAME_GRADIENTS}, but the updates change", state)
    stale = without(b for b in blocks if b.kind is TensorRole.GRADIENTS and b.freed <= step.forward_end < NEVER)
    yield _Plan("clear-early", "call zero_grad() before the forward pass", False, _SAME_GRADIENTS, stale)
