"""Find the token ids that a model looks up, and the target that the loss gives to each of their positions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.preview.positions import RowPositions, Rows

NO_TARGET = -1
MAX_SEQUENCES = 2  # An encoder and a decoder have one each.
COUNTING_SHARE = 0.8  # Ids that rise by 0 or 1 this often are positions or types. Packed rows start again at times.

_CROSS_ENTROPIES = {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss_forward", "nll_loss2d_forward"}
_SUMS = {"sum", "nansum", "mean", "nanmean", "dot"}
_NOT_TOKENS = re.compile(r"pos(ition)?s?(_|$|')|type|segment|mask")


@dataclass(eq=False)
class LookedUp:
    """A table of ids that the model has embedded. Its positions are numbered from `first`, row by row."""

    name: str
    ids: Tensor
    vocabulary_size: int
    first: int
    padding_id: int | None = None
    is_time_first: bool = False
    classes: int | None = None
    """The number of classes among which the loss picks a target. A fused loss does not show it."""
    fused_loss: str = ""
    targets: Tensor = field(init=False)
    is_exact: Tensor = field(init=False)
    """Where the loss was 0 before any mask, so that a 0 afterwards says nothing."""
    is_summed: Tensor = field(init=False)
    is_scored: bool = False

    def __post_init__(self) -> None:
        self.targets = torch.full((self.ids.numel(),), NO_TARGET)
        self.is_exact, self.is_summed = (torch.zeros(self.ids.numel(), dtype=torch.bool) for _ in range(2))

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.first, self.first + self.ids.numel()).view(self.ids.shape)

    def holds(self, positions: Tensor) -> Tensor:
        return (positions >= self.first) & (positions < self.first + self.ids.numel())


@dataclass(eq=False)
class LossSum:
    """A sum of the losses of single positions. A position whose loss was masked out is not in it."""

    tokens: LookedUp
    counted: Tensor
    is_first: Tensor
    """For each counted position, whether no earlier sum had it."""


class TokenTargets:
    def __init__(self) -> None:
        self.rows = RowPositions()
        self.tokens: list[LookedUp] = []
        """The ids of all the calls that are being followed."""
        self.fused_depth = 0
        """Inside a fused loss, a `gather` picks from one chunk of the classes, and so its indices are no targets."""
        self.losses_seen = 0
        self._next_position = 0

    def on_lookup(
        self,
        table: Tensor,
        ids: Tensor,
        padding_id: int | None,
        result: Tensor,
        inputs: dict[str, Tensor],
        own: list[LookedUp],
    ) -> None:
        """Add the ids to `own` if they are tokens. `inputs` has the model's arguments, on the CPU."""
        if ids.ndim != 2 or not ids.numel():
            return
        ids = ids.to("cpu", torch.int64, copy=True)
        tokens = next((each for each in own if torch.equal(each.ids, ids)), None)
        if tokens is None:
            name = _token_name(ids, inputs)
            if name is None or len(own) >= MAX_SEQUENCES:
                return
            tokens = LookedUp(name, ids, len(table), self._next_position, padding_id)
            self._next_position += ids.numel()
            own.append(tokens)
            self.tokens.append(tokens)
        self.rows.set(result, tokens.positions[..., None])

    def on_layer_result(self, result: Tensor, own: list[LookedUp]) -> None:
        """Give positions by its shape to a layer's result that has none, as after a kernel of an extension."""
        if result.ndim == 3 and result.is_floating_point() and self.rows.of(result) is None:
            for positions in (each.positions for each in reversed(own)):
                shapes = positions[:, :, None], positions.T[:, :, None], positions[:, None, :]
                if any(self.rows.set(result, each) for each in shapes):
                    return

    def on_sequence_layer(self, sequence: Tensor, batch_first: bool) -> None:
        """Learn which axis of the ids is time from a layer that says so of its input, such as an LSTM."""
        rows = self.rows.of(sequence)
        if rows is not None and sequence.ndim == 3 and sequence.shape[int(batch_first)] > 1:
            start = rows.positions[0, :2, 0] if batch_first else rows.positions[:2, 0, 0]
            for tokens in (each for each in self.tokens if len(start) == 2 and each.holds(start).all()):
                tokens.is_time_first = int(start[1] - start[0]) == tokens.ids.shape[1]

    def on_operator(self, name: str, args: Sequence[Any], result: Tensor) -> list[LossSum] | None:
        """Return None unless the operator is a part of a loss over positions, and otherwise the sums that it made."""
        if name in _SUMS:
            losses = [(each, self.rows.of(each)) for each in args[:2] if isinstance(each, Tensor)]
            for values, rows in losses:
                if rows is not None and rows.is_loss:
                    return self._sum(rows.positions, (args[0] * args[1] if name == "dot" else values).cpu() != 0)
            return None
        picks = name in ("gather", "take_along_dim", "index") and not self.fused_depth
        if not (picks or name in _CROSS_ENTROPIES) or (rows := self.rows.of(args[0])) is None or rows.axis is None:
            return None
        classes, positions = args[0].shape[rows.axis], rows.positions
        if name == "index":
            indices = [each.cpu() for each in args[1] if each is not None and each.dtype is not torch.bool]
            if not rows.axis + 1 == len(indices) == args[0].ndim:
                return None
            positions, targets = torch.broadcast_tensors(positions[(*indices[:-1], 0)], indices[-1])
        elif picks:
            targets = next(each for each in args[1:] if isinstance(each, Tensor)).cpu()
            if targets.shape != positions.shape:
                return None
        else:
            targets, ignored = args[1].cpu(), args[4] if len(args) > 4 else -100
            if targets.is_floating_point() or targets.numel() != positions.numel():
                return None
            targets = targets.long().masked_fill(targets == ignored, NO_TARGET)
        return self._score(positions, targets, result, classes)

    def fused_arguments(self, arguments: list[Tensor]) -> tuple[Rows, Tensor] | None:
        """Return the rows and the targets of a call that may be a fused loss: one that has an integer for each row."""
        rows = next((rows for each in arguments if (rows := self.rows.of(each)) and rows.axis is not None), None)
        integers = (each for each in arguments if each.dtype in (torch.int32, torch.int64))
        targets = next((each for each in integers if rows and each.numel() == rows.positions.numel()), None)
        return None if rows is None or targets is None else (rows, targets.to("cpu", copy=True))

    def on_fused_result(self, name: str, rows: Rows, targets: Tensor, result: Tensor) -> list[LossSum]:
        if not result.is_floating_point() or result.numel() not in (1, targets.numel()):
            return []
        for tokens in self.tokens:
            tokens.fused_loss = name if tokens.holds(rows.positions).any() else tokens.fused_loss
        return self._score(rows.positions, targets, result, None)

    def _score(self, positions: Tensor, targets: Tensor, result: Tensor, classes: int | None) -> list[LossSum]:
        """Note the targets of the positions. `result` has a loss for each, or is their sum."""
        self.losses_seen += 1
        positions, targets = positions.reshape(-1), targets.reshape(-1).long()
        has_each = result.ndim > 0 and result.numel() == len(positions)
        for tokens in self.tokens:
            own = tokens.holds(positions)
            if own.any() and (not tokens.is_scored or classes == tokens.classes):
                tokens.is_scored, tokens.classes = True, classes
                own &= targets >= 0
                tokens.targets[positions[own] - tokens.first] = targets[own]
                if has_each:
                    tokens.is_exact[positions[own] - tokens.first] = result.reshape(-1).cpu()[own] == 0
        if has_each:
            self.rows.set(result, positions.view(result.shape), is_loss=True)
            return []
        return self._sum(positions, targets >= 0)

    def _sum(self, positions: Tensor, is_counted: Tensor) -> list[LossSum]:
        sums = []
        for tokens in self.tokens:
            if (own := tokens.holds(positions)).any():
                places = positions[own] - tokens.first
                counted = places[is_counted[own] | tokens.is_exact[places]]
                sums.append(LossSum(tokens, counted, ~tokens.is_summed[counted]))
                tokens.is_summed[places] = True
        return sums


def _token_name(ids: Tensor, inputs: dict[str, Tensor]) -> str | None:
    """Return the name of the argument that the ids are or come from, or None if they are no tokens."""
    tables = {name: each for name, each in inputs.items() if each.ndim > 1 and not each.is_floating_point()}
    for name, each in tables.items():
        if any(torch.equal(form.long(), ids) for form in (each.flatten(0, -2), each.flatten(0, -2).T)):
            return None if _NOT_TOKENS.search(name) else name
    steps = ids.diff()
    if not steps.numel() or ((steps == 0) | (steps == 1)).float().mean() >= COUNTING_SHARE:
        return None
    is_shifted = (
        abs(each.shape[0] - ids.shape[0]) + abs(each.shape[-1] - ids.shape[1]) <= 1 for each in tables.values()
    )
    return "the ids that the model embeds" if any(is_shifted) else None
