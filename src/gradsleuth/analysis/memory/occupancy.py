"""Count the bytes that are alive at each tick (one operator call) of a step, by kind, by line and by module."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from gradsleuth.facts.blocks import REFUSED, WEIGHT_KINDS, Block, MeteredStep, ModuleCall, TensorRole
from gradsleuth.facts.findings import Place
from gradsleuth.facts.memory.profile import Allocation, MemoryBreakdown
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase
from gradsleuth.redaction import source_files

MAX_HOLDERS = 5
MIN_SHARE = 0.01  # A holder with a smaller share of the total bytes is not listed.
DOMINANT_SHARE = 0.9  # An operator or layer with this share of a holder's bytes is named for the whole holder.

K = TypeVar("K")
T = TypeVar("T")
Lifetime = tuple[int, int, float]
"""The first tick at which a storage is alive, the tick after its last, and its size in bytes."""

_WEIGHT_WORDS = {
    TensorRole.PARAMETERS: "parameters",
    TensorRole.GRADIENTS: "gradients",
    TensorRole.STATE: "optimizer state",
}


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def lifetime(block: Block, factor: float = 1.0) -> Lifetime:
    return block.allocated, block.freed, block.size * factor


def levels(step: MeteredStep, lives: Iterable[Lifetime]) -> list[float]:
    """Return the bytes that are alive at each tick of the step."""
    start, count = step.start, step.end - step.start + 1
    changes = [0.0] * (count + 1)
    for born, died, size in lives:
        first, last = max(born - start, 0), min(died - start, count)
        if first < last:
            changes[first] += size
            changes[last] -= size
    return list(itertools.accumulate(changes[:count]))


def peak_bytes(step: MeteredStep, lives: Iterable[Lifetime]) -> int:
    return round(max(levels(step, lives)))


def alive_at(blocks: Iterable[Block], tick: int) -> list[Block]:
    return [block for block in blocks if block.allocated <= tick < block.freed]


def kind_at(block: Block, tick: int, start: int) -> TensorRole:
    """Return the role that a block has at `tick`. `start` is the first tick of the step."""
    kind = TensorRole.TEMPORARIES if block.kind is TensorRole.ACTIVATIONS and tick >= block.released else block.kind
    return TensorRole.OTHER if kind is TensorRole.TEMPORARIES and block.allocated < start else kind


def breakdown_at(name: str, blocks: Iterable[Block], tick: int, start: int) -> MemoryBreakdown:
    kinds = {kind.value: 0 for kind in TensorRole}
    for block in alive_at(blocks, tick):
        kinds[kind_at(block, tick, start).value] += block.size
    return MemoryBreakdown(name, sum(kinds.values()), kinds)


def place(site: Site | None) -> Place | None:
    return None if site is None else Place(site.file, site.line, "", source_files.line(*site))


def holders_by_line(blocks: Sequence[Block], divisor: int = 1) -> tuple[Allocation, ...]:
    """Return the lines that hold most. Weights count for the line that made them, and unplaced tensors by shape.

    If the blocks come from several steps, `divisor` is the number of steps, and the figures are for one step.
    """
    groups: dict[tuple[Site | None, Site | None, object], list[Block]] = defaultdict(list)
    for block in blocks:
        if block.kind in WEIGHT_KINDS:
            groups[block.parameter.made_at if block.parameter else None, None, "weights"].append(block)
        elif block.allocated_at.site is not None:
            groups[block.allocated_at.site, block.allocated_at.inner, block.dtype == REFUSED].append(block)
        else:
            groups[None, None, block.operator or block.shape].append(block)
    holders = []
    for (site, inner, _), group in _largest(groups, total_size(blocks)):
        count = max(len(group) // divisor, 1)
        size = total_size(group) // divisor
        holders.append(Allocation(size, count, describe(group[-count:]), place(site), place(inner)))
    return tuple(holders)


def holders_by_module(blocks: Sequence[Block], calls: Iterable[ModuleCall]) -> tuple[Allocation, ...]:
    """Return the modules that hold most, not counting their children. Repeated layers of a stack count as one."""
    kinds = {call.name: call.kind for call in calls}
    groups = grouped(filter(_module, blocks), lambda block: (pattern(_module(block)), kinds.get(_module(block), "")))
    holders = []
    for (_, kind), group in _largest(groups, total_size(blocks)):
        layers = grouped(group, _module)
        name = max(layers, key=lambda name: total_size(layers[name]))
        if total_size(layers[name]) >= DOMINANT_SHARE * total_size(group):
            group = layers[name]
        holders.append(Allocation(total_size(group), len(group), label(set(map(_module, group)), kind)))
    return tuple(holders)


def pattern(name: str) -> str:
    """Return a module's name with "*" in place of each index, such as "blocks.*.attention"."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def label(names: set[str], kind: str) -> str:
    """Return a label such as "head (Linear)", or "blocks.*.attention (6 Attention layers)"."""
    name = min(names)
    if len(names) > 1:
        return f"{pattern(name)} ({len(names)} {kind or 'similar'} layers)"
    return f"{name} ({kind})" if kind and kind != name else name


def _module(block: Block) -> str:
    if block.kind in WEIGHT_KINDS:
        return block.parameter.layer if block.parameter is not None else ""
    return block.module


def total_size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)


def _largest(groups: dict[K, list[Block]], total: int) -> list[tuple[K, list[Block]]]:
    ordered = sorted(groups.items(), key=lambda entry: -total_size(entry[1]))[:MAX_HOLDERS]
    return [(key, group) for key, group in ordered if total_size(group) >= max(MIN_SHARE * total, 1)]


def describe(group: list[Block]) -> str:
    """Return a phrase for the tensors of one holder, such as "3 tensors of float32[16, 8] from addmm"."""
    if group[0].kind in WEIGHT_KINDS:
        *first, last = [word for kind, word in _WEIGHT_WORDS.items() if any(block.kind is kind for block in group)]
        return f"{', '.join(first)} and {last}" if first else last
    if group[0].dtype == REFUSED:
        return f"the request that failed, for {group[0].operator.strip('_')}"
    sizes: Counter[tuple[str, bool]] = Counter()
    for block in group:
        sizes[block.operator, block.phase is Phase.BACKWARD and block.kind is not TensorRole.ACTIVATIONS] += block.size
    (operator, backward), size = sizes.most_common(1)[0]
    alike = [block for block in group if block.operator == operator]
    largest = max(alike, key=lambda block: block.size)
    bound = "up to " if any(block.size < largest.size for block in alike) else ""
    if operator[:1].isupper():  # A capitalised name is that of the graph node that saved the tensor.
        origin = f" saved by {operator}"
    else:
        origin = f" from {operator.strip('_')}{' in backward' if backward else ''}" if operator else ""
    if size < DOMINANT_SHARE * total_size(group):
        lead = f"{len(group):,} tensors, such as "
    else:
        lead = f"{len(alike):,} tensors of {bound}" if len(alike) > 1 else ""
    return f"{lead}{largest.dtype}{list(largest.shape)}{origin}"
