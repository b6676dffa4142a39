"""Samples that the model is scored on are samples that it was trained on.

The splits overlap, because they were drawn from different shuffles, after oversampling, or anew each epoch. The score
then measures memory. Scoring the training set itself, or the whole dataset, is left alone unless its name says that it
is held out, and so are inputs simple enough to recur by chance.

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

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gradsleuth.analysis.code import hints, source
from gradsleuth.analysis.graph import evaluations
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Batch, Model, TrainingBatch
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import Backward, End, OptimizerBuilt, WeightsLoaded
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

MAX_SAMPLES = 100_000  # Remembered for one model: some megabytes.
MIN_SHARED = 8
LEAST_SHARE = 0.05  # Real datasets hold a few duplicates.
WHOLE = 0.9  # Of a set. `drop_last` leaves a few samples of the training set unseen.
CHANCE_REPEATS = 0.002  # The share of a batch's rows that repeat within it, above which tokens recur by chance.
CHANCE_TWINS = 0.2  # The same for real numbers, which repeat where a class has been oversampled.
CLOSING_SAMPLES = 100  # In a row that were all seen before, after which the training set is known.


@dataclass
class _Trained:
    rows: set[int] = field(default_factory=set)
    labelled: bool = False
    """With one label each. Pretraining on all inputs, without their labels, is no leak."""
    total: int = 0
    twins: int = 0
    """Rows that had a double in their own batch."""
    known_in_a_row: int = 0
    reloaded: bool = False
    """If training goes on from here, it may be another fold's."""
    latest: int | None = None


@dataclass
class _Scoring:
    batch: Batch
    rows: set[int] = field(default_factory=set)
    mixed: bool = False
    """Some batch held both trained and other samples."""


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

    @on(OptimizerBuilt, WeightsLoaded)
    def new_run(self, fact: OptimizerBuilt | WeightsLoaded) -> None:
        """The next fold may start from fresh weights."""
        self._judge_all()
        given = set(fact.optimizer.parameters if isinstance(fact, OptimizerBuilt) else fact.parameters)
        for model, trained in self._trained.items():
            if not given.isdisjoint(model.parameters):
                trained.reloaded |= isinstance(fact, WeightsLoaded) or hints.resets_weights(fact.optimizer.built_at)

    @on(TrainingBatch)
    def learnt(self, training_batch: TrainingBatch) -> None:
        self._judge_all()
        loss_targets, calls = training_batch.loss_targets, Counter(batch.model for batch in training_batch.batches)
        for batch in training_batch.batches if loss_targets is not None else ():
            # Only samples that meet targets of their own: not a second, unlabelled batch, nor a graph under a mask.
            if (
                loss_targets is None
                or not batch.rows
                or calls[batch.model] > 1
                or loss_targets.targets % len(batch.rows)
            ):
                continue
            trained, rows = self._trained.setdefault(batch.model, _Trained()), set(batch.rows)
            if trained.labelled and not loss_targets.labels:
                continue
            if trained.reloaded or (loss_targets.labels and not trained.labelled):
                trained = self._trained[batch.model] = _Trained(labelled=bool(loss_targets.labels))
            trained.known_in_a_row = trained.known_in_a_row + len(rows) if rows <= trained.rows else 0
            trained.total, trained.twins = trained.total + len(batch.rows), trained.twins + len(batch.rows) - len(rows)
            trained.latest = batch.digest
            if len(trained.rows) < MAX_SAMPLES:
                trained.rows |= rows

    @on(Batch)
    def called(self, batch: Batch) -> None:
        trained = self._trained.get(batch.model)
        if trained is None or (batch.grad_enabled and batch.mode.training) or not _can_tell(batch, trained):
            return
        key = (batch.stack, batch.loader)
        scoring, rows = self._scorings.setdefault(key, _Scoring(batch)), set(batch.rows)
        shared = len(rows & trained.rows)
        scoring.mixed |= 0 < shared < len(rows)
        if len(scoring.rows) < MAX_SAMPLES:
            scoring.rows |= rows
        if shared and batch.stack not in self._scored and len(self._scored) < 16:
            self._scored[batch.stack] = False
            if 0 < shared < len(rows) or evaluations.held_out_name(batch):
                self.send(TapeEvaluation())
            else:
                del self._scored[batch.stack]

    @on(Evaluation)
    def evaluated(self, evaluation: Evaluation) -> None:
        if evaluation.call.batch is not None and evaluation.call.batch.stack in self._scored:
            self._scored[evaluation.call.batch.stack] = evaluations.score(evaluation) is not None

    @on(Backward, End)
    def ended(self, _: Backward | End) -> None:
        self._judge_all()

    def _judge_all(self) -> None:
        if not self._scorings:
            return
        scorings, self._scorings = self._scorings, {}
        for scoring in scorings.values():
            trained = self._trained.get(scoring.batch.model)
            if trained is not None and self._scored.get(scoring.batch.stack):
                self._judge(scoring, trained)

    def _judge(self, scoring: _Scoring, trained: _Trained) -> None:
        batch, shared, size = scoring.batch, len(scoring.rows & trained.rows), len(scoring.rows)
        if shared < max(MIN_SHARED, LEAST_SHARE * size):
            return
        name = evaluations.held_out_name(batch)
        closed = trained.known_in_a_row >= min(CLOSING_SAMPLES, len(trained.rows))
        partial = closed and scoring.mixed and shared < WHOLE * size and shared < WHOLE * len(trained.rows)
        loader = batch.loader
        file = batch.stack[-1].file if batch.stack else ""
        made = [(site, f"{name} is made here") for site in hints.definitions(file, [name])[:1]] if name else []
        made += [(site, "the data is split here") for site in hints.splits(file)[:1]]
        site = next((each for each in batch.stack if name and name in source.line(each)), None) or batch.site
        if name and name.endswith("()") and loader is not None:
            site = loader.built_at
        if (name or partial) and not self.has_reported(site):
            self.report(
                Severity.WARNING,
                f"{shared:,} of the {size:,} samples {f'in {name}' if name else 'scored here'} have been trained on",
                at=site,
                fix="split once, before any oversampling or training, and start each fold from fresh weights",
                related=[*made, (loader.built_at if loader else None, "its loader"), (batch.site, "it is scored here")],
                details=[
                    f"they are bit for bit among the {len(trained.rows):,} inputs of the first {batch.step} steps"
                ],
                evidence={"shared": shared, "evaluated": size},
            )


def _can_tell(batch: Batch, trained: _Trained) -> bool:
    """Not where one input serves every split, as a graph does, or where inputs recur by chance."""
    width = math.prod(batch.shape[1:])
    chance = trained.twins > (CHANCE_TWINS if batch.floating and width > 4 else CHANCE_REPEATS) * trained.total
    return bool(batch.rows) and batch.digest != trained.latest and width > 1 and not chance
