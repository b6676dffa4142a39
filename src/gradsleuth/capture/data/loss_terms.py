"""Find the terms of a loss in its graph, and read the predictions and labels that their nodes have saved."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gradsleuth.capture.core import readings, statistics
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.tape import replicas
from gradsleuth.capture.tape.saved_tensors import saved
from gradsleuth.facts.data.batches import LossTargets, Task

MAX_NODES = 24  # At most this many nodes are searched between the total loss and the terms that it adds up.
MAX_TERMS = 4  # A loss with more terms than this is a sum over time steps or layers, and is not read.
MAX_ELEMENTS = 1 << 18  # A target with more elements than this is not read.
MIN_PART = 64  # The best constant for this many of one replica's targets is about the best for the whole batch.

_REDUCTIONS = ("Mean", "Sum", "ToCopy", "View", "Neg", "Clone", "Squeeze", "Unsqueeze")
_PASS_THROUGH = (*_REDUCTIONS, "Add", "Sub", "Mul", "Div", "Sqrt")
_REGRESSION_LOSSES = {"MseLoss": functional.mse_loss, "SmoothL1": functional.l1_loss, "HuberLoss": functional.l1_loss}
_LOSSES = ("NllLoss", "BinaryCrossEntropy", *_REGRESSION_LOSSES)
_UNREAD: Readout[LossTargets | None] = readings.known(None)


class Terms(NamedTuple):
    only: LossTargets | None = None
    """The targets, if exactly one term has any. `target` is their tensor."""
    target: Tensor | None = None
    several: tuple[LossTargets, ...] = ()


def read(roots: Sequence[Any], samples: int) -> Terms:
    """Read the terms behind a scalar's sums and factors. Labels are kept for a batch of up to `samples` samples."""
    root = roots[0] if len(roots) == 1 else None
    if type(root) is not Tensor or root.numel() != 1 or root.grad_fn is None:
        return Terms()
    nodes: list[Any] = [root.grad_fn]
    # These nodes' results are summed with equal weights, and with no factor that may be a mask or a reward.
    plain = [root.grad_fn]
    losses, others, owners = [], [], dict[Any, int]()
    for node in nodes:
        name = _name(node)
        if _is_built_in(node) or (node in plain and (_picks_a_class(node) or _ranks_a_pair(node))):
            losses.append(node)
        elif (name.startswith(_PASS_THROUGH) or replicas.is_gather(node)) and len(nodes) - len(owners) < MAX_NODES:
            replicas.pass_on_owner(node, owners)
            parents = [parent for parent, _ in node.next_functions if parent is not None and parent not in nodes]
            nodes += parents
            if node in plain and (
                name.startswith((*_REDUCTIONS, "Add", "Sub", "Gather")) or _divides_by_a_number(node)
            ):
                plain += parents
            else:  # A factor cannot tell the samples apart once they have been reduced.
                plain += [parent for parent in parents if _name(parent) == "MeanBackward0"]
        else:
            others.append(node)
    if built_in := [node for node in losses if _is_built_in(node)]:
        losses, others = built_in, others + [node for node in losses if node not in built_in]
    if any(node in owners for node in losses):  # Each replica of `nn.DataParallel` has computed the loss of its part.
        if sorted(owners.get(node, -1) for node in losses) != list(range(len(losses))):
            return Terms()
        alone = all(_weighs_equally(node, plain) for node in built_in) and set(others) <= set(map(_source, losses))
        parts = [_targets(node, plain, alone, samples) for node in sorted(losses, key=owners.__getitem__)]
        return Terms(_joined(readings.together(parts).get()))
    if len(losses) == 1 and not _ranks_a_pair(node := losses[0]):
        source = _source(node)  # Label smoothing reads the log-probabilities a second time.
        alone = _weighs_equally(node, plain) and all(other is source for other in others)
        return Terms(_targets(node, plain, alone, samples).get(), saved(node, "target"))
    # Mixup compares one prediction with two sets of labels, neither of which it is meant to predict.
    if len(losses) > MAX_TERMS or len(set(map(_prediction, losses))) < len(losses):
        return Terms()
    terms = readings.together(
        [_targets(node, plain, len(losses) == 1 and not others, samples) for node in losses]
    ).get()
    return Terms(several=tuple(filter(None, terms)) if all(terms) else ())


def _joined(parts: Sequence[LossTargets | None]) -> LossTargets | None:
    """Return the targets of a whole batch, from those of its consecutive parts."""
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return None
    total = sum(part.targets for part in known)
    loss, baseline = (sum(getattr(p, name) * p.targets for p in known) / total for name in ("loss", "baseline"))
    labels = sum((part.labels for part in known), ()) if all(part.labels for part in known) else ()
    weights = sum((part.weights for part in known), ()) if labels else ()
    if labels and not weights and known[0].task is Task.CLASSES and not math.isnan(baseline):
        baseline = -sum(count / total * math.log(count / total) for count in Counter(labels).values())
    elif len(known) > 1 and known[0].targets < MIN_PART and not known[0].ranks_pairs:
        baseline = math.nan
    return dataclasses.replace(known[0], loss=loss, baseline=baseline, targets=total, labels=labels, weights=weights)


def _name(node: Any) -> str:
    return type(node).__name__


def _source(node: Any) -> Any:
    return node.next_functions[0][0]


def _prediction(node: Any) -> Any:
    source = _source(node)
    return source.next_functions[0] if _name(source) == "LogSoftmaxBackward0" else node.next_functions[0]


def _is_built_in(node: Any) -> bool:
    return _name(node).startswith(_LOSSES) and hasattr(node, "_saved_reduction")


def _picks_a_class(node: Any) -> bool:
    """Return whether this is a cross-entropy by hand, which gathers from log-probabilities."""
    return _name(node) == "GatherBackward0" and _name(_source(node)) == "LogSoftmaxBackward0"


def _ranks_a_pair(node: Any) -> bool:
    """Return whether this is the log-sigmoid of a difference, as in DPO, BPR and the training of reward models."""
    if _name(node) != "LogSigmoidBackward0":
        return False
    source = _source(node)
    return _name(_source(source) if _name(source).startswith(("Mul", "Div")) else source) == "SubBackward0"


def _divides_by_a_number(node: Any) -> bool:
    divisor = saved(node, "other") if _name(node) == "DivBackward0" else None
    return divisor is not None and not divisor.dim()


def _weighs_equally(node: Any, plain: list[Any]) -> bool:
    return node in plain or bool(node._saved_reduction)


def _targets(node: Any, plain: list[Any], alone: bool, samples: int) -> Readout[LossTargets | None]:
    """Read the loss of `node`, its labels, and the loss that the best constant prediction would have.

    The readings are of the program's own tensors, so their values must be taken before it goes on.
    """
    if _ranks_a_pair(node):
        margins = saved(node, "self")
        if margins is None or not statistics.is_plain(margins) or margins.numel() > MAX_ELEMENTS:
            return _UNREAD
        return Readout(functools.partial(_pair_targets, alone), margins)
    by_hand = _picks_a_class(node)
    predicted = saved(_source(node), "result") if by_hand else saved(node, "self")
    target = saved(node, "index" if by_hand else "target")
    if predicted is None or target is None or not (statistics.is_plain(predicted) and statistics.is_plain(target)):
        return _UNREAD
    if target.requires_grad or not target.dim() or target.numel() > MAX_ELEMENTS:
        return _UNREAD
    predicted, weight = predicted.detach(), saved(node, "weight")
    if by_hand:
        axis = _signed(node._saved_dim) % predicted.dim()
        is_last = 0 < axis == predicted.dim() - 1 == _signed(_source(node)._saved_dim) % predicted.dim()
        if not is_last or target.shape != (*predicted.shape[:-1], 1) or not predicted.is_contiguous():
            return _UNREAD
        return _read_classes(predicted.flatten(0, -2), target.flatten(), -1, None, alone, samples)
    has_baseline, name = _weighs_equally(node, plain), _name(node)
    if name.startswith("NllLoss"):
        ignored = _signed(node._saved_ignore_index)
        found = _read_classes(predicted, target, ignored, weight, alone, samples) if predicted.dim() > 1 else _UNREAD
    elif name.startswith("BinaryCrossEntropy"):
        logits = predicted.float() if "Logits" in name else predicted.float().logit(1e-7)
        has_baseline &= weight is None
        found = Readout(
            functools.partial(_binary_targets, alone, samples), logits, target.float(), saved(node, "pos_weight")
        )
    elif predicted.shape == target.shape:
        found = Readout(functools.partial(_number_targets, name, alone, samples), predicted.float(), target.float())
    else:
        return _UNREAD
    return found if has_baseline else Readout(_without_baseline, found)


def _without_baseline(found: LossTargets | None) -> LossTargets | None:
    if found is not None:
        found.baseline = math.nan
    return found


def _signed(number: int) -> int:
    """A node gives a negative index as an unsigned number."""
    return number - ((number >> 63) << 64) if number > 0 else number


def _labels(target: Tensor, samples: int) -> tuple[float, ...]:
    return tuple(target.reshape(-1).tolist()) if target.numel() == len(target) <= samples else ()


def _pair_targets(alone: bool, margins: Tensor) -> LossTargets:
    """A model that prefers neither of a pair has a margin of zero."""
    margins = margins.detach().float().reshape(-1)
    loss = -float(functional.logsigmoid(margins).mean())
    return LossTargets(Task.CLASSES, loss, math.log(2), len(margins), _spread(margins), (), alone, ranks_pairs=True)


def _number_targets(name: str, alone: bool, samples: int, predicted: Tensor, target: Tensor) -> LossTargets:
    measure = next(function for start, function in _REGRESSION_LOSSES.items() if name.startswith(start))
    constant = target.mean(0, keepdim=True) if measure is functional.mse_loss else target.quantile(0.5, 0, True)
    loss, baseline = float(measure(predicted, target)), float(measure(constant.expand_as(target), target))
    return LossTargets(Task.NUMBERS, loss, baseline, len(target), _spread(predicted), _labels(target, samples), alone)


def _binary_targets(alone: bool, samples: int, logits: Tensor, target: Tensor, positive: Tensor | None) -> LossTargets:
    """With a `pos_weight`, both losses are divided by the mean weight, as PyTorch does for class weights."""
    labels = _labels(target, samples)
    labels = labels if set(labels) <= {0.0, 1.0} else ()
    weights: tuple[float, ...] = ()
    share, total = target.mean(0, keepdim=True), 1.0
    if positive is not None:
        positive = positive.detach().float()
        ones = positive * target
        each = ones + 1 - target
        share, total = ones.mean(0, keepdim=True) / each.mean(0, keepdim=True), float(each.mean()) or math.nan
        weights = _labels(each, samples) if labels else ()
    loss, baseline = (
        float(functional.binary_cross_entropy_with_logits(guess, target, pos_weight=positive)) / total
        for guess in (logits, share.logit(1e-7).expand_as(target))
    )
    return LossTargets(Task.CLASSES, loss, baseline, len(target), _spread(logits), labels, alone, weights=weights)


def _read_classes(
    predicted: Tensor, target: Tensor, ignored: int, weight: Tensor | None, alone: bool, samples: int
) -> Readout[LossTargets | None]:
    """The scores of all classes may be far too large to fetch, so the loss is computed on their own device."""
    target = target.long()
    in_range = target.where(target == ignored, target.clamp(0, predicted.shape[1] - 1))  # A device would assert.
    loss = functional.nll_loss(predicted, in_range, weight, ignore_index=ignored)
    variance = predicted[:64, :64].float().var(0).mean() if len(predicted) > 1 else None
    return Readout(functools.partial(_class_targets, ignored, alone, samples), in_range, weight, loss, variance)


def _class_targets(
    ignored: int,
    alone: bool,
    samples: int,
    target: Tensor,
    weight: Tensor | None,
    loss: Tensor,
    variance: Tensor | None,
) -> LossTargets | None:
    counted = target[target != ignored]
    if not len(counted):
        return None
    counts = torch.bincount(counted).float()
    counts = counts if weight is None else counts * weight[: len(counts)]
    entropy = float(torch.special.entr(counts / counts.sum()).sum())
    labels = _labels(target, samples) if target.dim() == 1 and len(counted) == len(target) else ()
    weights = tuple(weight[target].tolist()) if labels and weight is not None else ()
    spread = math.nan if variance is None else math.sqrt(variance)
    return LossTargets(Task.CLASSES, float(loss), entropy, len(target), spread, labels, alone, weights=weights)


def _spread(predicted: Tensor) -> float:
    """Return the standard deviation of the predictions across the batch."""
    return math.sqrt(predicted.float().var(0).mean()) if len(predicted) > 1 else math.nan
