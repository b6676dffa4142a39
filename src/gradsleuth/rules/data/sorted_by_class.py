"""The training data arrives one class after another.

Each update then sees a single class, and the model forgets all but the last one. The rule does not report batches that
mix the classes, even in a fixed order, or a curriculum that stays on one class for several epochs.

Bad:

    order = labels.argsort()
    for x, y in zip(inputs[order].split(16), labels[order].split(16)):
        train_on(x, y)

Good:

    order = torch.randperm(640)
    for x, y in zip(inputs[order].split(16), labels[order].split(16)):
        train_on(x, y)
"""

from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.facts.batches import Batch, Model, Task, TrainingBatch
from gradsleuth.facts.loop import End, OptimizerBuilt, WeightsLoaded
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Component, FrameworkSetting, PlotKind, Rule, Severity, on

MIN_UPDATES = 4  # The first epoch must have at least this many updates.
EARLY_CLASSES = 6  # This many classes in sequence are reported without waiting for the end of a long epoch.
MIN_MINORITY = 8  # At least this many samples must lie outside the commonest class.
MIN_BATCH_SIZE = 8  # From this size on, a batch counts as its commonest class, so a small shuffle buffer hides nothing.
# At least this fraction of samples must be of their batch's commonest class. Sorted classes of one and a half batches
# each reach it.
MIN_PURITY = 0.7
MAX_BATCHES = 2000  # The rule gives up on an epoch that has more batches than this.


@dataclass
class _FirstEpoch:
    """A model's first pass over its data."""

    batch: Batch
    classes: list[float] = field(default_factory=list)
    """The classes in the order of their arrival, with one entry for each unbroken sequence."""
    counts: Counter[float] = field(default_factory=Counter)
    digests: set[int | None] = field(default_factory=set)
    updates: set[int] = field(default_factory=set)
    pure: int = 0
    """The number of samples that are of their batch's commonest class."""
    finished: bool = False


class SortedByClass(Rule):
    name = "data/sorted-by-class"
    requires = (Component.LOADERS,)
    uses = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/uninformative-labels",)
    needs_labels = True
    needs_batches = MIN_UPDATES

    def start(self) -> None:
        self._epochs: BoundedDict[Model, _FirstEpoch | None] = BoundedDict(lambda: None, MAX_MODELS)

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        loss_targets, batches = fact.loss_targets, [batch for batch in fact.batches if batch.digest is not None]
        if loss_targets is None or loss_targets.task is not Task.CLASSES or not loss_targets.labels or not batches:
            return
        batch = batches[-1]
        epoch = self._epochs[batch.model] = self._epochs[batch.model] or _FirstEpoch(batch)
        if epoch.finished:
            return
        restarted = batch.loader is not None and (batch.loader is not epoch.batch.loader or batch.loader.passes > 1)
        if batch.digest in epoch.digests or (restarted and epoch.digests):
            self._judge(epoch)
            return
        epoch.digests.add(batch.digest)
        epoch.updates.add(self.run.updates)
        epoch.counts.update(loss_targets.labels)
        labels = loss_targets.labels
        commonest, count = Counter(labels).most_common(1)[0]
        epoch.pure += count
        for label in labels if len(labels) < MIN_BATCH_SIZE else [commonest]:
            if label not in epoch.classes[-1:]:
                epoch.classes.append(label)
        mixed = len(epoch.classes) > len(set(epoch.classes)) or len(labels) not in (len(batch.rows), batch.graphs)
        epoch.finished = mixed or batch.stack != epoch.batch.stack or len(epoch.digests) > MAX_BATCHES
        if not epoch.finished and len(epoch.classes) >= EARLY_CLASSES and len(epoch.updates) >= 2 * EARLY_CLASSES:
            self._judge(epoch)

    @on(OptimizerBuilt, WeightsLoaded)
    def on_optimizer_built_or_weights_loaded(self, _: OptimizerBuilt | WeightsLoaded) -> None:
        """Ignore a stage with one class, since federated clients and incremental tasks have one by design."""
        for epoch in self._epochs.values():
            if epoch is not None and len(epoch.classes) < 2:
                epoch.finished = True

    @on(End)
    def on_end(self, _: End) -> None:
        for epoch in list(self._epochs.values()):
            if epoch is not None and not epoch.finished:
                self._judge(epoch)

    def _judge(self, epoch: _FirstEpoch) -> None:
        epoch.finished, total, batch = True, epoch.counts.total(), epoch.batch
        enough = len(epoch.updates) >= MIN_UPDATES and len(epoch.classes) > 1 and total >= 4 * len(epoch.classes)
        # In a skewed dataset, shuffled batches are already as pure as the commonest class is frequent.
        chance = max(epoch.counts.values()) / total
        if not enough or (1 - chance) * total < MIN_MINORITY or epoch.pure / total < max(MIN_PURITY, (2 + chance) / 3):
            return
        loader = batch.loader
        can_shuffle = loader is not None and not loader.iterable
        self.report(
            Severity.WARNING,
            f"the batches are sorted by class: {len(epoch.classes)} classes arrive one after another",
            at=(loader.built_at if loader is not None else None) or source.loop(batch.stack),
            fix="pass shuffle=True to the DataLoader" if can_shuffle else "shuffle the samples each epoch",
            related=[
                (loader.iterated_at if loader else None, "the dataloader is read here"),
                (batch.site, "the model is called here"),
            ],
            details=[f"{epoch.pure / total:.0%} of {total:,} samples are of their batch's commonest class"],
            evidence={"classes": len(epoch.classes), "samples": total},
        )
