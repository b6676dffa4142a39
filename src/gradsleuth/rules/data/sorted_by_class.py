"""The training data arrives one class after another.

Each update then sees a single class, and the model forgets all but the last one. The finding is a warning once a second
epoch begins. Until then it is a note, since a single pass may be a stream for continual learning. The rule does not
report batches that mix the classes, even in a fixed order, or a curriculum that stays on one class for several epochs.

Bad:

    order = labels.argsort()
    for epoch in range(2):
        for x, y in zip(inputs[order].split(16), labels[order].split(16)):
            train_on(x, y)

Good:

    for epoch in range(2):
        order = torch.randperm(640)
        for x, y in zip(inputs[order].split(16), labels[order].split(16)):
            train_on(x, y)
"""

from collections import Counter
from dataclasses import dataclass, field

from gradsleuth.analysis.code import source
from gradsleuth.facts.data.batches import Batch, Model, Task, TrainingBatch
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

NO_LABELS = "labels can be read only from a cross-entropy or one of PyTorch's own losses, and no step had one"


@dataclass
class _FirstEpoch:
    """A model's first pass over its data."""

    batch: Batch
    passes: int
    """The number of passes that the dataloader had begun at the first batch."""
    classes: list[float] = field(default_factory=list)
    """The classes in the order of their arrival, with one entry for each unbroken sequence."""
    counts: Counter[float] = field(default_factory=Counter)
    digests: set[int | None] = field(default_factory=set)
    updates: set[int] = field(default_factory=set)
    pure: int = 0
    """The number of samples that are of their batch's commonest class."""
    finished: bool = False
    noted: bool = False
    """Whether the epoch was sorted, and the rule waits for another."""


class SortedByClass(Rule):
    name = "data/sorted-by-class"
    counts_epochs = True
    examines = "epoch"
    if_absent = "the model is not trained on a series of batches with one class for each sample"
    requires = (Component.LOADERS,)
    uses = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/uninformative-labels",)
    needs_batches = MIN_UPDATES

    def start(self) -> None:
        self._epochs: BoundedDict[Model, _FirstEpoch | None] = BoundedDict(lambda: None, MAX_MODELS)

    def why_not_checked(self) -> str | None:
        if reason := super().why_not_checked():
            return reason
        return None if self.run.labelled_batches or self.run.progress.all() else NO_LABELS

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        batches = [batch for batch in fact.batches if batch.digest is not None]
        # With several inputs, as for a discriminator, it is not known which term has the labels of which.
        terms = (term for term in fact.terms if term.task is Task.CLASSES and term.labels and len(batches) == 1)
        loss_targets = fact.loss_targets or next(terms, None)
        if loss_targets is None or loss_targets.task is not Task.CLASSES or not loss_targets.labels or not batches:
            return
        batch = batches[-1]
        passes = batch.loader.passes if batch.loader is not None else 0
        epoch = self._epochs[batch.model] = self._epochs[batch.model] or _FirstEpoch(batch, passes)
        again = batch.digest in epoch.digests or (batch.loader is epoch.batch.loader and passes > epoch.passes)
        if not epoch.finished and (again or (batch.loader is not None and batch.loader is not epoch.batch.loader)):
            self._judge(epoch)
        if epoch.noted and again:
            epoch.noted = False
            self._report(Severity.WARNING, epoch)
        if epoch.finished:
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
        mixed, per_sample = len(epoch.classes) > len(set(epoch.classes)), len(labels) in (len(batch.rows), batch.graphs)
        epoch.finished = mixed or not per_sample or batch.stack != epoch.batch.stack or len(epoch.digests) > MAX_BATCHES
        if mixed and per_sample:
            self.examined()
        elif len(epoch.digests) > MAX_BATCHES:
            self.decline(f"the first {MAX_BATCHES:,} batches did not show the order of the classes")
        if not epoch.finished and len(epoch.classes) >= EARLY_CLASSES and len(epoch.updates) >= 2 * EARLY_CLASSES:
            self._judge(epoch)

    @on(OptimizerBuilt, WeightsLoaded)
    def on_optimizer_built_or_weights_loaded(self, _: OptimizerBuilt | WeightsLoaded) -> None:
        """Ignore a stage with one class, since federated clients and incremental tasks have one by design."""
        for epoch in self._epochs.values():
            if epoch is not None and len(epoch.classes) < 2:
                epoch.finished = True
            elif epoch is not None and (epoch.noted or not epoch.finished):  # The same stream may be run afresh.
                self._judge(epoch)
                epoch.noted = False

    @on(End)
    def on_end(self, _: End) -> None:
        for epoch in list(self._epochs.values()):
            if epoch is not None and not epoch.finished:
                self._judge(epoch)

    def _judge(self, epoch: _FirstEpoch) -> None:
        epoch.finished, total = True, epoch.counts.total()
        enough = len(epoch.updates) >= MIN_UPDATES and len(epoch.classes) > 1 and total >= 4 * len(epoch.classes)
        # In a skewed dataset, shuffled batches are already as pure as the commonest class is frequent.
        chance = max(epoch.counts.values()) / total
        if enough and (1 - chance) * total >= MIN_MINORITY and epoch.pure / total >= max(MIN_PURITY, (2 + chance) / 3):
            epoch.noted = True
            self._report(Severity.NOTE, epoch)
        elif len(epoch.classes) < 2 and self.run.step > self.run.training_batches + 1 and chance == 1:
            self.decline("the steps that were traced held a single class; check that the data is shuffled")
        else:
            self.examined(count=len(epoch.updates) > 1)

    def _report(self, severity: Severity, epoch: _FirstEpoch) -> None:
        total, batch, loader = epoch.counts.total(), epoch.batch, epoch.batch.loader
        site = (loader.built_at if loader is not None else None) or source.loop(batch.stack)
        if severity is Severity.NOTE and self.has_reported(site):
            return
        can_shuffle = loader is not None and not loader.iterable
        fix = "pass shuffle=True to the DataLoader" if can_shuffle else "shuffle the samples each epoch"
        self.report(
            severity,
            f"the batches are sorted by class: {len(epoch.classes)} classes arrive one after another",
            at=site,
            fix=fix if severity is Severity.WARNING else f"unless this is a stream for continual learning, {fix}",
            parameters=batch.model.parameters,
            related=[
                (loader.iterated_at if loader else None, "the dataloader is read here"),
                (batch.site, "the model is called here"),
            ],
            details=[f"{epoch.pure / total:.0%} of {total:,} samples are of their batch's commonest class"],
            evidence={"classes": len(epoch.classes), "samples": total},
        )
