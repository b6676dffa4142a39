"""The model is evaluated on samples that it was trained on.

The splits overlap, because they were drawn from different shuffles, after oversampling, or anew in each epoch. The
score then measures what the model has memorised. The rule does not report a score on the training set itself or on the
whole dataset, unless the variable's name says that the data is held out. It also ignores inputs that are simple enough
to recur by chance.

Bad:

    for x, y in batches[:30] * 2:
        train_on(x, y)
    with torch.no_grad():
        test_inputs, test_labels = inputs[400:], labels[400:]
        accuracy = (model(test_inputs).argmax(1) == test_labels).float().mean()

Good:

    for x, y in batches[:30] * 2:
        train_on(x, y)
    with torch.no_grad():
        test_inputs, test_labels = inputs[480:], labels[480:]
        accuracy = (model(test_inputs).argmax(1) == test_labels).float().mean()
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradsleuth.analysis.code import hints, source
from gradsleuth.analysis.graph import evaluations
from gradsleuth.facts.batches import Batch, Model, TrainingBatch
from gradsleuth.facts.loop import Backward, End, OptimizerBuilt, WeightsLoaded
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation
from gradsleuth.rules.base import Component, FrameworkSetting, Rule, Severity, on

MAX_SAMPLES = 100_000  # The rule remembers this many samples of one model, which takes some megabytes.
MIN_SHARED = 8  # At least this many evaluated samples must have been trained on.
MIN_SHARED_FRACTION = 0.05  # A smaller overlap is ignored, because real datasets hold a few duplicates.
WHOLE_SET = 0.9  # This fraction counts as a whole set, because `drop_last` leaves a few training samples unseen.
MAX_TOKEN_REPEATS = 0.002  # If a larger fraction of rows repeats within a batch, tokens recur by chance.
MAX_FLOAT_REPEATS = 0.2  # Rows of real numbers get a higher limit, because they repeat when a class is oversampled.
KNOWN_SAMPLES = 100  # Once this many samples in a row have been seen before, the whole training set is known.

_SPLITTERS = "random_split|train_test_split|Subset|KFold|StratifiedKFold|SubsetRandomSampler"


@dataclass
class _Trained:
    """The samples that one model has been trained on, as digests of their rows."""

    rows: set[int] = field(default_factory=set)
    labelled: bool = False
    """Whether each sample had one label. Pretraining on all inputs, without their labels, is not a leak."""
    total: int = 0
    duplicates: int = 0
    """The number of rows that repeated another row of their own batch."""
    known_in_a_row: int = 0
    reloaded: bool = False
    """Whether the weights were loaded or reset. Any further training may belong to another fold."""
    latest: int | None = None
    """The digest of the latest training batch."""


@dataclass
class _Scoring:
    """The samples that one call site has evaluated since the last training step."""

    batch: Batch
    rows: set[int] = field(default_factory=set)
    mixed: bool = False
    """Whether some batch held both trained and untrained samples."""


class EvaluatedOnTraining(Rule):
    name = "data/evaluated-on-training"
    requires = (Component.LOADERS,)
    uses = (Component.SAVED_TENSORS,)
    framework_settings = (FrameworkSetting.EVALUATION_DATA,)
    needs_labels = True
    needs_batches = 1

    def start(self) -> None:
        self._trained: WeakKeyDictionary[Model, _Trained] = WeakKeyDictionary()
        self._scorings: dict[object, _Scoring] = {}
        self._scored: dict[object, bool] = {}
        """For each call stack whose evaluation was taped, whether the output was compared with labels."""

    @on(OptimizerBuilt, WeightsLoaded, TrainingBatch, Backward, End)
    def on_end_of_evaluation(self, _: object) -> None:
        """Judge what has been evaluated. This must come before the handlers that change what was trained on."""
        scorings, self._scorings = self._scorings, {}
        for scoring in scorings.values():
            trained = self._trained.get(scoring.batch.model)
            if trained is not None and self._scored.get(scoring.batch.stack):
                self._judge(scoring, trained)

    @on(OptimizerBuilt, WeightsLoaded)
    def on_optimizer_built_or_weights_loaded(self, fact: OptimizerBuilt | WeightsLoaded) -> None:
        """Note which models may start the next fold from fresh weights."""
        given = set(fact.optimizer.parameters if isinstance(fact, OptimizerBuilt) else fact.parameters)
        for model, trained in self._trained.items():
            if not given.isdisjoint(model.parameters):
                trained.reloaded |= isinstance(fact, WeightsLoaded) or hints.resets_weights(fact.optimizer.built_at)

    @on(TrainingBatch)
    def on_training_batch(self, training_batch: TrainingBatch) -> None:
        loss_targets, calls = training_batch.loss_targets, Counter(batch.model for batch in training_batch.batches)
        if loss_targets is None:
            return
        for batch in training_batch.batches:
            # Count only samples with targets of their own, which excludes a second, unlabelled batch or a masked graph.
            if not batch.rows or calls[batch.model] > 1 or loss_targets.targets % len(batch.rows):
                continue
            trained, rows = self._trained.setdefault(batch.model, _Trained()), set(batch.rows)
            if trained.labelled and not loss_targets.labels:
                continue
            if trained.reloaded or (loss_targets.labels and not trained.labelled):
                trained = self._trained[batch.model] = _Trained(labelled=bool(loss_targets.labels))
            trained.known_in_a_row = trained.known_in_a_row + len(rows) if rows <= trained.rows else 0
            trained.total += len(batch.rows)
            trained.duplicates += len(batch.rows) - len(rows)
            trained.latest = batch.digest
            if len(trained.rows) < MAX_SAMPLES:
                trained.rows |= rows

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        trained = self._trained.get(batch.model)
        if trained is None or (batch.grad_enabled and batch.mode.training) or not _is_comparable(batch, trained):
            return
        key = (batch.stack, batch.loader)
        scoring, rows = self._scorings.setdefault(key, _Scoring(batch)), set(batch.rows)
        shared = len(rows & trained.rows)
        scoring.mixed |= 0 < shared < len(rows)
        if len(scoring.rows) < MAX_SAMPLES:
            scoring.rows |= rows
        untaped = batch.stack not in self._scored and len(self._scored) < 16
        if shared and untaped and (shared < len(rows) or evaluations.held_out_name(batch)):
            self._scored[batch.stack] = False
            self.send(TapeEvaluation())

    @on(Evaluation)
    def on_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.call.batch is not None and evaluation.call.batch.stack in self._scored:
            self._scored[evaluation.call.batch.stack] = evaluations.scoring_operator(evaluation) is not None

    def _judge(self, scoring: _Scoring, trained: _Trained) -> None:
        batch, shared, size = scoring.batch, len(scoring.rows & trained.rows), len(scoring.rows)
        if shared < max(MIN_SHARED, MIN_SHARED_FRACTION * size):
            return
        name = evaluations.held_out_name(batch)
        known, loader = len(trained.rows), batch.loader
        complete = trained.known_in_a_row >= min(KNOWN_SAMPLES, known)
        partial = complete and scoring.mixed and shared < WHOLE_SET * min(size, known)
        file = batch.stack[-1].file if batch.stack else ""
        made = [(site, f"{name} is made here") for site in hints.definitions(file, [name])[:1]] if name else []
        made += [(site, "the data is split here") for site in source.calls_to(file, _SPLITTERS)[:1]]
        site = next((each for each in batch.stack if name and name in source.line(each)), None) or batch.site
        if name and name.endswith("()") and loader is not None:
            site = loader.built_at
        if (name or partial) and not self.has_reported(site):
            built = (loader.built_at if loader else None, "the dataloader is built here")
            self.report(
                Severity.WARNING,
                f"{shared:,} of the {size:,} samples {f'in {name}' if name else 'scored here'} have been trained on",
                at=site,
                fix="split once, before any oversampling or training, and start each fold from fresh weights",
                related=[*made, built, (batch.site, "the model is evaluated here")],
                details=[f"each is identical to one of the {known:,} inputs of the first {batch.step} steps"],
                evidence={"shared": shared, "evaluated": size},
            )


def _is_comparable(batch: Batch, trained: _Trained) -> bool:
    """Return whether a row that was also trained on would show a leak.

    It would not if one input serves every split, as a graph does, or if inputs recur by chance.
    """
    width = math.prod(batch.shape[1:])
    max_repeats = MAX_FLOAT_REPEATS if batch.floating and width > 4 else MAX_TOKEN_REPEATS
    chance = trained.duplicates > max_repeats * trained.total
    return bool(batch.rows) and batch.digest != trained.latest and width > 1 and not chance
