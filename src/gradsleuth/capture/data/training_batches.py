"""Pair each traced backward pass with its batches, and read the labels that the loss's graph node has saved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_tracing import CallTracingPolicy
from gradsleuth.capture.core import statistics, timer, values
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data.batches import MAX_ROWS, Batches
from gradsleuth.capture.data.seeds import Seeds
from gradsleuth.capture.tape import saved_tensors
from gradsleuth.facts.data.batches import Batch, LossTargets, Model, Task, TrainingBatch
from gradsleuth.facts.subjects import Site

MAX_KEPT_SAMPLES = 2048  # At most this many samples, or 4 MB, are kept of one model's input.
MAX_MODELS = 4  # Samples are kept for at most this many models.
MAX_NODES = 24  # At most this many nodes are searched between the total loss and the built-in losses that it adds up.
MAX_ELEMENTS = 1 << 18  # A target with more elements than this is not read.

_PASS_THROUGH = ("Add", "Sub", "Mul", "Div", "Mean", "Sum", "ToCopy", "View", "Neg", "Sqrt", "Clone")
_REGRESSION_LOSSES = {"MseLoss": functional.mse_loss, "SmoothL1": functional.l1_loss, "HuberLoss": functional.l1_loss}
_LOSSES = ("NllLoss", "BinaryCrossEntropy", *_REGRESSION_LOSSES)


@dataclass
class LabelledSamples:
    """The first distinct samples that a model was trained on, with their labels."""

    task: Task
    floating: bool
    tables: list[Tensor] = field(default_factory=list)
    labels: list[float] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)


class TrainingBatches:
    def __init__(
        self, clock: StepClock, bus: EventBus, call_tracing: CallTracingPolicy, batches: Batches, seeds: Seeds
    ) -> None:
        self.samples: WeakKeyDictionary[Model, LabelledSamples] = WeakKeyDictionary()
        self._clock, self._bus, self._call_tracing, self._batches = clock, bus, call_tracing, batches
        self._seeds = seeds

    def pass_begins(self, site: Site | None, roots: Sequence[Any], *, traced: bool) -> None:
        batch = None
        if traced:
            start = timer.now()
            fact = self._describe(self._clock.step + 1, site, roots)
            batch = fact.batches[-1] if fact.batches else None
            self._bus.publish(fact)
            self._call_tracing.charge(timer.now() - start)
        else:
            self._batches.pending.clear()
        self._seeds.pass_begins(batch)

    def _describe(self, step: int, site: Site | None, roots: Sequence[Any]) -> TrainingBatch:
        pending = list(self._batches.pending)
        self._batches.pending.clear()
        with values.unobserved():
            node, alone = _loss_node(roots)
            samples = max((batch.shape[0] if batch.shape else MAX_ROWS for batch, _ in pending), default=0)
            loss_targets = _loss_targets(node, alone, min(samples, MAX_ROWS)) if node is not None else None
            if loss_targets is not None and _is_weighted(node):
                loss_targets.baseline = math.nan
            streamed = any(b.loader is not None and b.loader.iterable and b.loader.workers > 1 for b, _ in pending)
            if loss_targets is not None and streamed and not loss_targets.labels:
                target = saved_tensors.saved(node, "target")
                loss_targets.digest = None if target is None else hash(statistics.digests(statistics.rows(target)))
            with_rows = [(batch, table) for batch, table in pending if table is not None]
            if loss_targets is not None and with_rows:
                self._keep_samples(*with_rows[-1], loss_targets)
        batches = [batch for batch, _ in pending]
        if batches and batches[-1].loader is not None:
            batches[-1].loader.trains = True
        return TrainingBatch(step, site, batches, loss_targets)

    def _keep_samples(self, batch: Batch, table: Tensor, loss_targets: LossTargets) -> None:
        if len(loss_targets.labels) != len(batch.rows):
            return
        if batch.model not in self.samples and len(self.samples) < MAX_MODELS:
            self.samples[batch.model] = LabelledSamples(loss_targets.task, batch.floating)
        kept = self.samples.get(batch.model)
        if kept is None or len(kept.labels) >= MAX_KEPT_SAMPLES:
            return
        fresh = list({row: index for index, row in enumerate(batch.rows) if row not in kept.seen}.values())
        if fresh and all(table.shape[1] == other.shape[1] for other in kept.tables[:1]):
            kept.seen.update(batch.rows)
            kept.tables.append(table[torch.tensor(fresh, device="cpu")])
            kept.labels += [loss_targets.labels[index] for index in fresh]


def _loss_node(roots: Sequence[Any]) -> tuple[Any, bool]:
    """Return the only built-in loss behind a scalar's sums and factors, and whether it is the whole loss."""
    root = roots[0] if len(roots) == 1 else None
    if type(root) is not Tensor or root.numel() != 1 or root.grad_fn is None:
        return None, False
    nodes: list[Any] = [root.grad_fn]
    losses, others = [], []
    for node in nodes:
        name = type(node).__name__
        if name.startswith(_LOSSES) and hasattr(node, "_saved_reduction"):
            losses.append(node)
        elif name.startswith(_PASS_THROUGH) and len(nodes) < MAX_NODES:
            nodes += [parent for parent, _ in node.next_functions if parent is not None and parent not in nodes]
        else:
            others.append(node)
    if len(losses) != 1:
        return None, False
    source = losses[0].next_functions[0][0]  # Label smoothing reads the log-probabilities a second time.
    return losses[0], losses[0]._saved_reduction != 0 and all(other is source for other in others)


def _is_weighted(node: Any) -> bool:
    weights = (saved_tensors.saved(node, name) for name in ("weight", "pos_weight"))
    return node._saved_reduction == 0 or any(weight is not None for weight in weights)


def _loss_targets(node: Any, alone: bool, samples: int) -> LossTargets | None:
    """Return the loss of `node`, its labels, and the loss that the best constant prediction would have."""
    name = type(node).__name__
    predicted, target = saved_tensors.saved(node, "self"), saved_tensors.saved(node, "target")
    if predicted is None or target is None or not (statistics.is_plain(predicted) and statistics.is_plain(target)):
        return None
    if target.requires_grad or not target.dim() or target.numel() > MAX_ELEMENTS:
        return None
    predicted = predicted.detach()
    if name.startswith("NllLoss"):
        ignored = node._saved_ignore_index
        return _class_targets(predicted, target, ignored, alone, samples) if predicted.dim() > 1 else None
    predicted, target = predicted.float(), target.float()
    labels = tuple(target.reshape(-1).tolist()) if target.numel() == len(target) <= samples else ()
    mean = target.mean(0, keepdim=True).expand_as(target)
    if name.startswith("BinaryCrossEntropy"):
        logits = predicted if "Logits" in name else predicted.logit(1e-7)
        loss = functional.binary_cross_entropy_with_logits(logits, target)
        baseline = functional.binary_cross_entropy_with_logits(mean.logit(1e-7), target)
        labels = labels if set(labels) <= {0.0, 1.0} else ()
        return LossTargets(Task.CLASSES, float(loss), float(baseline), len(target), _spread(logits), labels, alone)
    measure = next(function for start, function in _REGRESSION_LOSSES.items() if name.startswith(start))
    if predicted.shape != target.shape:
        return None
    constant = mean if measure is functional.mse_loss else target.quantile(0.5, 0, True).expand_as(target)
    loss, baseline = measure(predicted, target), measure(constant, target)
    return LossTargets(Task.NUMBERS, float(loss), float(baseline), len(target), _spread(predicted), labels, alone)


def _class_targets(predicted: Tensor, target: Tensor, ignored: int, alone: bool, samples: int) -> LossTargets | None:
    ignored -= (ignored >> 63) << 64  # The node gives a negative index as unsigned.
    target = target.long()
    counted = target[target != ignored]
    total = len(counted)
    if not total:
        return None
    loss = functional.nll_loss(predicted, target, ignore_index=ignored)
    entropy = float(torch.special.entr(torch.bincount(counted).float() / total).sum())
    labels = tuple(target.tolist()) if target.dim() == 1 and total == len(target) <= samples else ()
    return LossTargets(Task.CLASSES, float(loss), entropy, len(target), _spread(predicted[:64, :64]), labels, alone)


def _spread(predicted: Tensor) -> float:
    """Return the standard deviation of the predictions across the batch."""
    return math.sqrt(predicted.float().var(0).mean()) if len(predicted) > 1 else math.nan
