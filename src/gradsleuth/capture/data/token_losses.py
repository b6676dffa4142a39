"""Read the targets that a loss has saved in the graph, and the weight that the backward pass gives to each.

The weight is the gradient that arrives at the node which scores the targets. It includes every mask, mean and factor
that the program applies afterwards, however that is written. Call everything here inside `values.unobserved`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, statistics
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.tape import replicas, saved_tensors

MAX_NODES = 512  # A loss that is summed over chunks has a few nodes for each chunk.
MAX_SELECTION_NODES = 16  # A mask that selects the positions to score lies at most this many nodes before the loss.

_MEAN = 1  # This is how a node stores reduction="mean".
_LAST_LAYERS = ("Mm", "Addmm", "Bmm", "Linear", "LogSoftmax", "Softmax", "Logsumexp", "CompiledFunction")


@dataclass
class Scores:
    """One node that scores predictions against class targets. Its tensors are flat copies on the CPU."""

    targets: Tensor
    factors: Tensor
    """The node's own weight for each target, which is 0 for one that it ignores."""
    selected: Tensor | None
    """The mask by which the program has chosen these targets from all positions, if it has."""
    averages: bool = False
    """Whether this is a built-in loss that takes the mean over its targets."""
    fused: bool = False
    gradient: Tensor | None = None

    @property
    def certain(self) -> bool:
        """A custom Function that returns a total does not show which targets it ignores, unless they are negative."""
        each = self.gradient is not None and len(self.gradient) == len(self.targets)
        return not self.fused or each or bool((self.targets < 0).any())

    def weighted(self) -> tuple[Tensor, Tensor] | None:
        """Return the target and the weight of each position, or None if no gradient has arrived."""
        if self.gradient is None:
            return None
        weights = torch.where(self.factors != 0, self.factors * self.gradient, 0.0)
        if self.selected is None:
            return self.targets, weights
        ignored = torch.full_like(self.selected, -1, dtype=torch.int64)
        zeros = torch.zeros_like(self.selected, dtype=weights.dtype)
        return ignored.masked_scatter(self.selected, self.targets), zeros.masked_scatter(self.selected, weights)


@dataclass
class ScoresReading:
    """The `Scores` of a node, which may still be on an accelerator."""

    count: int
    """The number of targets."""
    scores: Readout[Scores]
    gradient: Readout[Tensor] | None = None

    def keep(self, gradients: Sequence[Tensor | None]) -> None:
        first = gradients[0] if gradients else None
        if first is not None and statistics.is_plain(first) and first.numel() in (1, self.count):
            self.gradient = readings.copy_of(first.reshape(-1))

    def get(self) -> Scores:
        scores = self.scores.get()
        scores.gradient = None if self.gradient is None else self.gradient.get().float()
        return scores


def find(roots: Sequence[Any]) -> list[tuple[Any, ScoresReading]]:
    """Return the nodes between the loss and the last layers that score targets, in the order in which they ran."""
    found: list[tuple[Any, ScoresReading]] = []
    owners: dict[Any, int] = {}

    def is_last(node: Any) -> bool:
        replicas.pass_on_owner(node, owners)
        if (scores := _read(node)) is not None:
            found.append((node, scores))
        return scores is not None or type(node).__name__.startswith(_LAST_LAYERS)

    heads = [root.grad_fn for root in roots if type(root) is Tensor and root.grad_fn is not None]
    complete = len(list(_walk(heads, MAX_NODES, is_last))) < MAX_NODES
    return sorted(found, key=lambda pair: (owners.get(pair[0], 0), pair[0]._sequence_nr())) if complete else []


def _walk(heads: list[Any], most: int, is_last: Callable[[Any], bool]) -> Iterator[Any]:
    nodes, seen = list(heads), set(heads)
    for _, node in zip(range(most), nodes, strict=False):
        yield node
        for parent, _ in () if is_last(node) else node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)


def _read(node: Any) -> ScoresReading | None:
    name = type(node).__name__
    fused = isinstance(node, torch.autograd.function.BackwardCFunction) and not name.startswith(_LAST_LAYERS)
    if built_in := name.startswith("NllLoss") and not fused:
        target = saved_tensors.saved(node, "target")
    elif name == "GatherBackward0":
        target = saved_tensors.saved(node, "index")
        target = (
            target if target is not None and target.dim() > 1 and target.shape[_signed(node._saved_dim)] == 1 else None
        )
    elif name == "IndexBackward0":
        indices = list(saved_tensors.saved_with_lists(node))
        target = indices[-1] if len(indices) == len(node._saved_self_sym_sizes) > 1 else None
    elif fused and "Checkpoint" not in name:
        target = next((each for each in saved_tensors.everything_saved(node) if each.dtype is torch.int64), None)
    else:
        return None
    if target is None or not statistics.is_plain(target) or target.dtype is not torch.int64:
        return None
    targets = readings.copy_of(target.reshape(-1))
    selected = Readout(functools.partial(_selection, target.numel()), *_read_masks(node))
    if not built_in:
        return ScoresReading(target.numel(), Readout(functools.partial(_scores_by_hand, fused), targets, selected))
    classes = saved_tensors.saved(node, "weight")
    weights = readings.copy_of(classes) if classes is not None and statistics.is_plain(classes) else None
    scores = functools.partial(_built_in_scores, _signed(node._saved_ignore_index), node._saved_reduction == _MEAN)
    return ScoresReading(target.numel(), Readout(scores, targets, selected, weights))


def _scores_by_hand(fused: bool, targets: Tensor, selected: Tensor | None) -> Scores:
    return Scores(targets, (targets >= 0).float(), selected, fused=fused)


def _built_in_scores(
    ignored: int, averages: bool, targets: Tensor, selected: Tensor | None, classes: Tensor | None
) -> Scores:
    factors = (targets != ignored).float()
    if classes is not None:
        factors *= classes.float()[targets.clamp(0, len(classes) - 1)]
    if averages:
        factors /= factors.sum().clamp_min(torch.finfo(factors.dtype).tiny)
    return Scores(targets, factors, selected, averages)


def _read_masks(node: Any) -> Iterator[Readout[Tensor]]:
    """Read which positions each `logits[mask]` or `hidden.index_select(0, places)` before this node has passed on."""
    for earlier in _walk([node], MAX_SELECTION_NODES, lambda _: False):
        name = type(earlier).__name__
        indices = list(saved_tensors.saved_with_lists(earlier)) if name.startswith("Index") else []
        if name in ("IndexBackward0", "IndexSelectBackward0") and len(indices) == 1 and statistics.is_plain(indices[0]):
            as_mask = functools.partial(_as_mask, earlier._saved_self_sym_sizes[0])
            yield Readout(as_mask, readings.copy_of(indices[0].reshape(-1)))


def _as_mask(size: int, chosen: Tensor) -> Tensor:
    return chosen if chosen.dtype is torch.bool else torch.isin(torch.arange(size, device="cpu"), chosen)


def _selection(count: int, *masks: Tensor) -> Tensor | None:
    return next((mask for mask in masks if int(mask.sum()) == count), None)


def _signed(number: int) -> int:
    """A node gives a negative number as unsigned."""
    return number - ((number >> 63) << 64) if number > 0 else number
