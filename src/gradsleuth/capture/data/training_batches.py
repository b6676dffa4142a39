"""Pair each traced backward pass with its batches, and keep the first samples with their labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_tracing import CallTracingPolicy
from gradsleuth.capture.core import statistics, timer, values
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data import loss_terms
from gradsleuth.capture.data.batches import MAX_ROWS, Batches
from gradsleuth.capture.data.seeds import Seeds
from gradsleuth.facts.data.batches import Batch, LossTargets, Model, Task, TrainingBatch
from gradsleuth.facts.subjects import Site

MAX_KEPT_SAMPLES = 2048  # At most this many samples, or 4 MB, are kept of one model's input for each term.
MAX_MODELS = 4  # Samples are kept for at most this many models.


@dataclass
class LabelledSamples:
    """The first distinct samples that a model was trained on, with their labels."""

    task: Task
    floating: bool
    term: int
    tables: list[Tensor] = field(default_factory=list)
    labels: list[float] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)


class TrainingBatches:
    def __init__(
        self, clock: StepClock, bus: EventBus, call_tracing: CallTracingPolicy, batches: Batches, seeds: Seeds
    ) -> None:
        self.samples: WeakKeyDictionary[Model, dict[int, LabelledSamples]] = WeakKeyDictionary()
        """For each model, its samples with the labels of each term of the loss."""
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
            samples = max((batch.shape[0] if batch.shape else MAX_ROWS for batch, _ in pending), default=0)
            terms = loss_terms.read(roots, min(samples, MAX_ROWS))
            only = terms.only
            streamed = any(b.loader is not None and b.loader.iterable and b.loader.workers > 1 for b, _ in pending)
            if only is not None and streamed and not only.labels and terms.target is not None:
                only.digest = hash(statistics.digests(statistics.rows(terms.target)))
            with_rows = [(batch, table) for batch, table in pending if table is not None]
            for term, loss_targets in enumerate([only] if only is not None else terms.several) if with_rows else ():
                self._keep_samples(*with_rows[-1], loss_targets, term)
        batches = [batch for batch, _ in pending]
        if batches and batches[-1].loader is not None:
            batches[-1].loader.trains = True
        return TrainingBatch(step, site, batches, only, terms.several)

    def _keep_samples(self, batch: Batch, table: Tensor, loss_targets: LossTargets, term: int) -> None:
        if len(loss_targets.labels) != len(batch.rows):
            return
        if batch.model not in self.samples and len(self.samples) >= MAX_MODELS:
            return
        new = LabelledSamples(loss_targets.task, batch.floating, term)
        kept = self.samples.setdefault(batch.model, {}).setdefault(term, new)
        if len(kept.labels) >= MAX_KEPT_SAMPLES:
            return
        fresh = list({row: index for index, row in enumerate(batch.rows) if row not in kept.seen}.values())
        if fresh and all(table.shape[1] == other.shape[1] for other in kept.tables[:1]):
            kept.seen.update(batch.rows)
            kept.tables.append(table[torch.tensor(fresh, device="cpu")])
            kept.labels += [loss_targets.labels[index] for index in fresh]
