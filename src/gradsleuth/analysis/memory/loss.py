"""Find what the loss holds: the model's output, all that is computed from it, and the gradients of those."""

import math
from collections.abc import Sequence

from gradsleuth.analysis.memory import occupancy, scaling
from gradsleuth.analysis.memory.occupancy import Lifetime
from gradsleuth.facts.blocks import WEIGHT_KINDS, Block, LayerOutput, MeteredStep, TensorRole
from gradsleuth.facts.memory.profile import Allocation, LossMemory
from gradsleuth.facts.tape import Phase

MIN_SHARE = 0.1  # A loss with a smaller share of the peak is not worth a section of the report.


def holds(block: Block) -> bool:
    return block.kind not in WEIGHT_KINDS and bool(_outputs(block))


def _outputs(block: Block) -> list[LayerOutput]:
    """Return the model's outputs that the block was computed from. If it also feeds a layer, there are none."""
    return [] if any(each.is_hidden for each in block.sources) else [s for s in block.sources if s.is_scored]


def largest_output(blocks: Sequence[Block]) -> LayerOutput | None:
    return max((each for b in blocks for each in _outputs(b)), key=lambda each: math.prod(each.shape), default=None)


def layer_name(output: LayerOutput) -> str:
    """Return the output layer's name. A module that calls `F.linear` among other things is not that layer."""
    call = output.call
    if call is None or not ("Linear" in call.kind or call.kind.startswith("Conv")):
        return "the output layer"
    return occupancy.label({call.name}, call.kind)


def rows(output: LayerOutput) -> int:
    return output.shape[0] if output.shape else 1


def memory(alive: Sequence[Block]) -> LossMemory | None:
    """Return what the loss holds of the blocks that are alive, unless that is little."""
    blocks = [block for block in alive if holds(block)]
    total, output = occupancy.total_size(blocks), largest_output(blocks)
    if output is None or total < MIN_SHARE * occupancy.total_size(alive):
        return None
    parts = [
        Allocation(size, len(group), occupancy.describe(group), *map(occupancy.place, group[0].allocated_at[:2]))
        for group in occupancy.grouped(blocks, lambda b: (b.allocated_at[:2], b.operator, b.phase)).values()
        if (size := occupancy.total_size(group)) >= occupancy.MIN_SHARE * total
    ]
    parts.sort(key=lambda part: -part.bytes)
    what = f"{output.dtype}{list(output.shape)} from {layer_name(output)}"
    return LossMemory(total, what, tuple(parts[: occupancy.MAX_HOLDERS]))


def saves_little(step: MeteredStep, logits: LayerOutput) -> bool:
    """Return whether the loss saves less than a byte for each logit, as one that is checkpointed already does."""
    return occupancy.total_size(filter(holds, scaling.saved(step))) < math.prod(logits.shape)


def in_chunks(
    step: MeteredStep, blocks: Sequence[Block], logits: LayerOutput, count: int
) -> dict[Block, list[Lifetime]]:
    """Return the lifetimes that the loss's blocks have if `count` chunks are computed, each under a checkpoint."""
    made = [block for block in blocks if block.allocated >= step.start]
    gradients = [block for block in made if block.phase is Phase.BACKWARD]
    last = max((min(block.freed, step.end + 1) for block in gradients), default=step.end + 1)
    # No variable keeps the logits any more, neither to the end of this step nor from the one before.
    changes: dict[Block, list[Lifetime]] = {block: [] for block in blocks}
    for block in made:
        needed_until = last if block.kind is TensorRole.ACTIVATIONS else min(last, block.last_use + 1)
        end = block.freed if block.phase is Phase.BACKWARD else min(block.freed, needed_until)
        changes[block] = [(block.allocated, end, block.size / count)]
    if gradients:  # The sum of the layer's gradients is alive while each later chunk makes its own.
        changes[gradients[0]].append((gradients[0].allocated, last, logits.weight_bytes))
    return changes
