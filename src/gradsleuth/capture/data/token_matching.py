"""Work out which of a model's own tokens its targets are, by comparing their values. All tensors are on the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Targets = tuple[Tensor, Tensor]
"""Flat targets, and the weight of each."""

BEYOND = 2  # Targets reach this far past the input if they are shifted twice.
MIN_PACKED_LENGTH = 4  # Packed examples have at least this many targets besides their end token, on average.


@dataclass
class Match:
    """The tokens of one input with their weights as targets. Each row is a sequence, with `BEYOND` further columns."""

    source: int
    """The index of the input."""
    transposed: bool
    """Whether the input has time on its first axis."""
    ids: Tensor
    weights: Tensor


def match(inputs: Sequence[Tensor], parts: Sequence[Targets], first_offset: int = 1) -> list[Match]:
    """Return the inputs that these targets belong to, or nothing unless all of them belong to one.

    The parts may be separate losses or the chunks of one. A part with one target for each row is a classifier's.
    """
    rows = min((min(each.shape) for each in inputs), default=0)
    apart = [_place(inputs, part, first_offset) for part in parts if len(part[0]) > rows]
    if not apart or any(each is None for each in apart):
        joined = (_place(inputs, each, first_offset) for each in _joined(inputs, parts))
        apart = [next(filter(None, joined), None)]
    merged: dict[tuple[int, bool], Match] = {}
    for each in filter(None, apart):
        if (first := merged.setdefault((each.source, each.transposed), each)) is not each:
            first.ids = torch.where(each.weights > 0, each.ids, first.ids)
            first.weights += each.weights
    return list(merged.values())


def _joined(inputs: Sequence[Tensor], parts: Sequence[Targets]) -> Iterator[Targets]:
    """Yield the parts joined as chunks of the flattened batch, and then as chunks of time."""
    for rows in dict.fromkeys([1, *map(len, inputs)]) if len(parts) > 1 else ():
        if not any(len(targets) % rows for targets, _ in parts):
            targets, weights = (torch.cat([part[at].view(rows, -1) for part in parts], 1).view(-1) for at in (0, 1))
            yield targets, weights


def _place(inputs: Sequence[Tensor], part: Targets, first_offset: int) -> Match | None:
    for source, given in enumerate(inputs):
        for transposed in (False, True):
            ids = given.T if transposed else given
            rows, length = ids.shape
            width, rest = divmod(len(part[0]), rows)
            if rest or not 1 < width <= length or (transposed and not part[1].any()):
                continue
            targets, weights = (each.view(width, rows).T if transposed else each.view(rows, width) for each in part)
            # The targets begin near the start of the row or, if only its last positions are scored, end at its end.
            for offset in dict.fromkeys((first_offset, first_offset + 1, length - width, length - width + 1)):
                if offset < first_offset:
                    continue
                margins = (offset, length + BEYOND - offset - width)
                wanted, placed = functional.pad(targets, margins, value=-1), functional.pad(weights, margins)
                if _agree(ids, wanted[:, :length], placed[:, :length] > 0) or not weights.any():
                    tokens = torch.cat([ids, wanted[:, length:]], 1)
                    return Match(source, transposed, torch.where(placed > 0, wanted, tokens), placed)
    return None


def _agree(ids: Tensor, targets: Tensor, counted: Tensor) -> bool:
    """Return whether the targets that count are these ids.

    If each example was shifted before it was padded or packed, its last targets are not in the input. Padding or the
    next example stands in their place.
    """
    differs = (targets != ids) & counted
    if not differs.any():
        return bool(counted.any())
    into_padding = (ids == ids[:, -1:]).flip(1).cumprod(1).flip(1).cumsum(1)
    equal, unequal = int((counted & ~differs & (into_padding == 0)).sum()), int(differs.sum())
    elsewhere = targets[differs & ((into_padding == 0) | (into_padding > BEYOND))]
    if not len(elsewhere):
        return equal >= unequal
    return equal >= MIN_PACKED_LENGTH * unequal and bool((elsewhere == elsewhere[0]).all())
