"""The training data arrives one class after another.

Each update then sees a single class, and the model forgets all but the last. Batches that mix the classes, even in a
fixed order, and curricula that stay on one class for several epochs, are left alone.

Bad:

    order = labels.argsort()
    for x, y in zip(inputs[order].split(16), labels[order].split(16)):
        train_on(x, y)

Good:

    order = torch.randperm(640)
    for x, y in zip(inputs[order].split(16), labels[order].split(16)):
        train_on(x, y)
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Batch, Model, Task, TrainingBatch
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import End, OptimizerBuilt, WeightsLoaded
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

UPDATES = 4  # In one pass over the data.
EARLY_CLASSES = 6  # That follow one another, and settle it before a long pass is over.
RAREST = 8  # Samples outside the commonest class.
SMALLEST_BATCH = 8  # That is known by its commonest class, so that a small shuffle buffer hides nothing.
PURITY = 0.7  # Classes of one and a half batches each reach this.
MAX_LESSONS = 2000


@dataclass
class _Pass:
    """A model's first pass over its data."""

    batch: Batch
    runs: list[float] = field(default_factory=list)
    counts: Counter[float] = field(default_factory=Counter)
    digests: set[int | None] = field(default_factory=set)
    updates: set[int] = field(default_factory=set)
    pure: int = 0
    """Samples of their batch's commonest class."""
    over: bool = False


class SortedByClass(Rule):
    name = "data/sorted-by-class"
    requires = (Component.LOADERS,)
    uses = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/uninformative-labels",)
    needs_labels = True
    needs_batches = UPDATES

    def start(self) -> None:
        self._passes: BoundedDict[Model, _Pass | None] = BoundedDict(lambda: None, MAX_MODELS)

    @on(TrainingBatch)
    def learnt(self, training_batch: TrainingBatch) -> None:
        loss_targets, fed = (
            training_batch.loss_targets,
            [batch for batch in training_batch.batches if batch.digest is not None],
        )
        if loss_targets is None or loss_targets.task is not Task.CLASSES or not loss_targets.labels or not fed:
            return
        batch = fed[-1]
        state = self._passes[batch.model] = self._passes[batch.model] or _Pass(batch)
        if state.over:
            return
        restarted = batch.loader is not None and (batch.loader is not state.batch.loader or batch.loader.passes > 1)
        if batch.digest in state.digests or (restarted and state.digests):
            self._judge(state)
            return
        state.digests.add(batch.digest)
        state.updates.add(self.run.updates)
        state.counts.update(loss_targets.labels)
        labels = loss_targets.labels
        commonest, count = Counter(labels).most_common(1)[0]
        state.pure += count
        for label in labels if len(labels) < SMALLEST_BATCH else [commonest]:
            if label not in state.runs[-1:]:
                state.runs.append(label)
        mixed = len(state.runs) > len(set(state.runs)) or len(labels) not in (len(batch.rows), batch.graphs)
        state.over = mixed or batch.stack != state.batch.stack or len(state.digests) > MAX_LESSONS
        if not state.over and len(state.runs) >= EARLY_CLASSES and len(state.updates) >= 2 * EARLY_CLASSES:
            self._judge(state)

    @on(OptimizerBuilt, WeightsLoaded)
    def new_stage(self, _: OptimizerBuilt | WeightsLoaded) -> None:
        """Federated clients and incremental tasks have a class each by design."""
        for state in self._passes.values():
            if state is not None and len(state.runs) < 2:
                state.over = True

    @on(End)
    def ended(self, _: End) -> None:
        for state in list(self._passes.values()):
            if state is not None and not state.over:
                self._judge(state)

    def _judge(self, state: _Pass) -> None:
        state.over, total, batch = True, state.counts.total(), state.batch
        enough = len(state.updates) >= UPDATES and len(state.runs) > 1 and total >= 4 * len(state.runs)
        # Batches of a skewed dataset are as pure by chance as its commonest class is common.
        chance = max(state.counts.values()) / total
        if not enough or (1 - chance) * total < RAREST or state.pure / total < max(PURITY, (2 + chance) / 3):
            return
        loader = batch.loader
        self.report(
            Severity.WARNING,
            f"the batches are sorted by class: {len(state.runs)} classes arrive one after another",
            at=(loader.built_at if loader is not None else None) or source.loop(batch.stack),
            fix="pass shuffle=True to the loader"
            if loader and not loader.iterable
            else "shuffle the samples each epoch",
            related=[
                (loader.iterated_at if loader else None, "it is read here"),
                (batch.site, "the model is called here"),
            ],
            details=[f"{state.pure / total:.0%} of {total:,} samples are of their batch's commonest class"],
            evidence={"classes": len(state.runs), "samples": total},
        )
