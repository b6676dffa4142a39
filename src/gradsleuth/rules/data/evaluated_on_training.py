"""The model is evaluated on samples that it was trained on.

The splits overlap, because they were drawn from different shuffles, after oversampling, or anew in each epoch. The
score then measures what the model has memorised. Samples are recognised by their contents. Where augmentation hides
those, they are recognised by their indices, if both dataloaders take parts of the same dataset.

The finding is a warning if a scored set holds some training samples among others, if the only set that is ever scored
is a part of the training set while just as many samples go unused, or if its variable's name says that it is held out.
It is a note if the program may mean it: when it scores only trained samples or the whole dataset and nothing else, when
it reads a loss for each sample as a membership audit does, or when the samples have trained only a few parameters, as
in an architecture search. The rule does not report a score on the training set beside one on held-out data, or inputs
that recur by chance, at the rate at which they recur within the training set.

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
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.analysis.code import hints, naming, source
from gradsleuth.analysis.graph import evaluations, recurrence
from gradsleuth.analysis.graph.evaluations import UseKind
from gradsleuth.facts.data.batches import Batch, Model, TrainingBatch
from gradsleuth.facts.data.ledger import SampleCounts, SampleLedger, datasets_of
from gradsleuth.facts.loop import Backward, End, Ending, OptimizerBuilt, Update, WeightsLoaded
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, FrameworkSetting, Optimizer, Severity, Site, on
from gradsleuth.rules.data.ledger_rule import LedgerRule

MAX_SAMPLES = 100_000  # The rule remembers this many samples of one model, which takes some megabytes.
MAX_TAPES = 16  # The rule requests a tape for at most this many lines that evaluate.
FIRST_UPDATES = 3  # An optimizer's first updates show which backward call it follows.
MIN_SHARED = 8  # At least this many evaluated samples must have been trained on.
MIN_SHARED_FRACTION = 0.05  # The overlap must exceed chance by this much, because real datasets hold a few duplicates.
WHOLE_SET = 0.9  # This fraction counts as a whole set, because `drop_last` leaves a few training samples unseen.
KNOWN_SAMPLES = 100  # Once this many samples in a row have been seen before, the whole training set is known.
KEPT_PROGRESS = 0.65  # The weights were not reset if a new optimizer starts with this share of the loss's fall intact.
UNLEARNT = 0.9  # A loss above this fraction of the first loss has not fallen.
MAX_LEDGERS = 8  # The rule remembers this many dataloaders that have trained one model.
FIRST_BATCHES = 4  # A dataloader that had trained on more batches than this has served other weights before.
LOSS_WINDOW = 3  # This many losses are averaged for the first and for the latest loss.

_SPLITTERS = "random_split|train_test_split|Subset|KFold|StratifiedKFold|SubsetRandomSampler"


@dataclass
class _Trained:
    """The samples that one model has been trained on, as digests of their rows."""

    labelled: bool = False
    """Whether each sample had one label. Pretraining on all inputs, without their labels, is not a leak."""
    rows: dict[int, Site | None] = field(default_factory=dict)
    """The backward call that first trained on each row."""
    order: list[tuple[int, float | None]] = field(default_factory=list)
    """The first rows in the order of their arrival, each with its label."""
    losses: list[float] = field(default_factory=list)
    """The first few losses and the latest few."""
    known_in_a_row: int = 0
    stored: int = 0
    first_pass: int = 0
    """The number of passes that the dataloader had begun at the first batch."""
    augmented: bool = False
    """Whether no sample has come back, although the dataloader has started over."""
    reloaded: bool = False
    new_optimizer: Optimizer | None = None
    """An optimizer that was built since the latest batch. Like loaded weights, it may start another fold."""
    maybe_reset: bool = False
    """Whether the loss stayed low under a new optimizer, although the file has code that resets weights."""
    latest: int | None = None
    """The digest of the latest training batch."""
    ledgers: dict[SampleLedger, Site | None] = field(default_factory=dict)
    """The ledgers of the dataloaders that have trained these weights alone, each with its backward call."""

    def origins(self) -> SampleCounts:
        return SampleCounts.union(each.origins for each in self.ledgers)


@dataclass
class _Scoring:
    """The samples that one call site has evaluated since the last training step."""

    batch: Batch
    rows: list[int] = field(default_factory=list)
    mixed: bool = False
    """Whether some batch held both trained and untrained samples."""
    origins: SampleCounts = field(default_factory=SampleCounts)
    """The samples by their place in the underlying dataset, if the dataloader takes only a part of that."""


@dataclass
class _Taped:
    """What the tape of an evaluation has shown."""

    use: UseKind | None
    bits: float
    """The entropy of one input."""


@dataclass
class _Overlap:
    batch: Batch
    shared: int
    size: int
    known: int
    name: str | None
    unused: int
    """The number of stored samples that were neither trained on nor scored."""
    by_index: bool = False


class EvaluatedOnTraining(LedgerRule):
    name = "data/evaluated-on-training"
    examines = "evaluation"
    if_absent = "the program evaluates no model on samples that could be held out"
    requires = (Component.LOADERS,)
    uses = (Component.SAVED_TENSORS,)
    framework_settings = (FrameworkSetting.EVALUATION_DATA,)
    needs_batches = 1

    def start(self) -> None:
        self._trained: WeakKeyDictionary[Model, _Trained] = WeakKeyDictionary()
        self._scorings: dict[object, _Scoring] = {}
        self._taped: dict[object, _Taped | None] = {}
        self._stepped: BoundedDict[Site | None, WeakSet[Optimizer]] = BoundedDict(WeakSet)
        """The optimizers that have stepped after each backward call."""
        self._doubtful: BoundedDict[object, _Overlap | None] = BoundedDict(lambda: None)
        """The overlaps that are reported only if the program never scores held-out data."""
        self._scores_held_out = False
        self._training_stack: tuple[Site, ...] | None = None
        """The latest call that was trained on, which may be in eval mode."""
        self._warned: set[Site | None] = set()

    @on(OptimizerBuilt, WeightsLoaded, TrainingBatch, Backward, End)
    def on_end_of_evaluation(self, fact: object) -> None:
        """Judge what has been evaluated. This must come before the handlers that change what was trained on."""
        scorings, self._scorings = self._scorings, {}
        training = [batch.stack for batch in fact.batches[-1:]] if isinstance(fact, TrainingBatch) else []
        for scoring in (each for each in scorings.values() if each.batch.stack not in training):
            model = scoring.batch.model
            if (trained := self._trained.get(model)) is not None:
                self._judge(scoring, trained)
            else:  # A copy of the model may be the one that scores the held-out data.
                alike = (
                    each for other, each in self._trained.items() if len(other.parameters) == len(model.parameters)
                )
                self._scores_held_out |= any(_is_held_out(set(scoring.rows), each) for each in alike)
        if isinstance(fact, End) and fact.ending is Ending.COMPLETED and not self._scores_held_out:
            for overlap in filter(None, self._doubtful.values()):
                self._report_only_score(overlap)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        if fact.optimizer.updates <= FIRST_UPDATES:
            self._stepped[self.run.backward_at].add(fact.optimizer)

    @on(OptimizerBuilt, WeightsLoaded)
    def on_optimizer_built_or_weights_loaded(self, fact: OptimizerBuilt | WeightsLoaded) -> None:
        """Note which models may start the next fold from fresh weights."""
        given = set(fact.optimizer.parameters if isinstance(fact, OptimizerBuilt) else fact.parameters)
        for model, trained in self._trained.items():
            if not given.isdisjoint(model.parameters):
                trained.reloaded |= isinstance(fact, WeightsLoaded)
                trained.new_optimizer = fact.optimizer if isinstance(fact, OptimizerBuilt) else None

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        loss_targets, calls = fact.loss_targets, Counter(batch.model for batch in fact.batches)
        self._training_stack = fact.batches[-1].stack if fact.batches else None
        if loss_targets is None:
            return
        for batch in fact.batches:
            # Count only samples with targets of their own, which excludes a second, unlabelled batch or a masked graph.
            if not batch.rows or calls[batch.model] > 1 or loss_targets.targets % len(batch.rows):
                continue
            trained, labels = self._trained.get(batch.model), loss_targets.labels
            if trained is not None and trained.labelled and not labels:
                continue
            if trained is None or _starts_afresh(trained, loss_targets.loss) or (labels and not trained.labelled):
                passes = batch.loader.passes if batch.loader is not None else 0
                trained = self._trained[batch.model] = _Trained(bool(labels), first_pass=passes)
            trained.losses[LOSS_WINDOW:] = trained.losses[LOSS_WINDOW:][1 - LOSS_WINDOW :]
            trained.losses.append(loss_targets.loss)
            _add(trained, batch, labels if len(labels) == len(batch.rows) else [None] * len(batch.rows), fact.site)

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        # One input may serve every split, as a graph does, and a single number recurs by chance.
        trains = batch.grad_enabled and (batch.mode.training or batch.stack == self._training_stack)
        if trains or not batch.rows or math.prod(batch.shape[1:]) < 2:
            return
        trained = self._trained.get(batch.model)
        if trained is None and not self.run.labelled_batches and self.run.training_batches:
            self.decline("trained samples are known only from a step with exactly one of PyTorch's own losses", "loss")
        if not self._trained or (trained is not None and batch.digest == trained.latest):
            return
        scoring, rows = self._scorings.setdefault((batch.stack, batch.loader), _Scoring(batch)), set(batch.rows)
        shared = len(trained.rows.keys() & rows) if trained is not None else 0
        scoring.mixed |= 0 < shared < len(rows)
        if len(scoring.rows) < MAX_SAMPLES:
            scoring.rows += batch.rows
        ledger = batch.loader.ledger if batch.loader is not None else None
        if ledger is not None and trained is not None and batch.shaped_as_delivered and _takes_a_part(ledger):
            scoring.origins.add(ledger.latest)
            shared += sum(origin in each.origins.times for each in trained.ledgers for origin in ledger.latest)
        if shared and batch.stack not in self._taped and len(self._taped) < MAX_TAPES:
            self._taped[batch.stack] = None
            self.send(TapeEvaluation())

    @on(Evaluation)
    def on_evaluation(self, evaluation: Evaluation) -> None:
        batch = evaluation.call.batch
        if batch is not None and batch.stack in self._taped:
            use = evaluations.use_of(evaluation)
            kind = use and use.kind
            if kind is UseKind.PREDICTED and evaluations.metric_is_named(evaluation):
                kind = UseKind.SCORED
            self._taped[batch.stack] = _Taped(kind, recurrence.bits(evaluation.call.inputs))

    def why_not_checked(self) -> str | None:
        if self.run.compiled and not self.why_passed():  # A model that is called inside compiled code is not seen.
            return wording.hidden_by_compilation(self.run.compiled_at)
        return super().why_not_checked()

    def _judge(self, scoring: _Scoring, trained: _Trained) -> None:
        batch, rows = scoring.batch, set(scoring.rows)
        shared, size, known = trained.rows.keys() & rows, len(rows), len(trained.rows)
        if len(shared) < max(MIN_SHARED, MIN_SHARED_FRACTION * size) and self._judge_indices(scoring, trained):
            return
        self._scores_held_out |= _is_held_out(rows, trained)
        if len(shared) < max(MIN_SHARED, MIN_SHARED_FRACTION * size):
            if trained.augmented:
                self.decline("augmentation hides which samples are trained on; run once without it", "augmented")
            elif len(scoring.rows) >= MIN_SHARED:
                self.examined("loss")
            return
        taped = self._taped.get(batch.stack)
        if taped is None:
            self.decline("an evaluation on trained samples could not be recorded operator by operator", batch.stack)
            return
        self.examined(batch.stack)
        if taped.use is None or self._site(batch, evaluations.held_out_name(batch)) in self._warned:
            return
        unused = max(trained.stored, batch.stored) - known - (size - len(shared))
        overlap = _Overlap(batch, len(shared), size, known, evaluations.held_out_name(batch), unused)
        complete = trained.known_in_a_row >= min(KNOWN_SAMPLES, known)
        partial = scoring.mixed and len(shared) < WHOLE_SET * min(size, known)
        chance = recurrence.by_chance(trained.order[:known], scoring.rows, known, taped.bits)
        if len(shared) < (chance + MIN_SHARED_FRACTION) * size:
            self._scores_held_out = True
            if (overlap.name or partial) and complete and not recurrence.are_few(taped.bits, known):
                self._report(Severity.NOTE, overlap, "the training set holds duplicates at a rate that explains this")
        elif (overlap.name or (partial and complete)) and self._tunes_few(batch.model, map(trained.rows.get, shared)):
            self._report(Severity.NOTE, overlap, "they train only a few parameters, as in an architecture search")
        elif (overlap.name or (partial and complete)) and trained.maybe_reset:
            self._report(Severity.NOTE, overlap, "the loss did not go back up under the new optimizer of this fold")
        elif overlap.name or (partial and complete and taped.use is UseKind.SCORED):
            self._report(Severity.WARNING, overlap, "")
        elif partial and complete:
            self._report(Severity.NOTE, overlap, "that is right for a membership audit, and wrong for a held-out score")
        else:
            # Samples that seem untrained may have been trained on in steps that were not traced.
            whole_run_known = complete or self.run.training_batches >= self.run.step
            scored = taped.use is not UseKind.READ and whole_run_known
            other_data = unused >= (1 - WHOLE_SET) * known or len(shared) < WHOLE_SET * size
            may_be_a_copy = not max(trained.stored, batch.stored) and size < WHOLE_SET * known
            self._doubtful[batch.stack] = overlap if scored and (other_data or may_be_a_copy) else None

    def _judge_indices(self, scoring: _Scoring, trained: _Trained) -> bool:
        """Judge an evaluation whose contents match no trained sample. Return whether the indices could tell."""
        batch, scored, origins = scoring.batch, scoring.origins, trained.origins()
        if scored.distinct < MIN_SHARED or datasets_of(scored).isdisjoint(datasets_of(origins)):
            return False
        size, known, name = scored.distinct, origins.distinct, evaluations.held_out_name(batch)
        shared, taped = round(scored.share_in(origins) * size), self._taped.get(batch.stack)
        self.examined("augmented")
        if shared < max(MIN_SHARED, MIN_SHARED_FRACTION * size):
            self._scores_held_out = True
            return True
        overlap = _Overlap(batch, shared, size, known, name, 0, by_index=True)
        sites = {site for ledger, site in trained.ledgers.items() if scored.share_in(ledger.origins)}
        partial = all(each.epochs for each in trained.ledgers) and shared < WHOLE_SET * min(size, known)
        partial &= all(each.sampler and each.sampler.kind != "WeightedRandomSampler" for each in trained.ledgers)
        if taped is None or taped.use is None:
            return True
        if (name or partial) and (trained.maybe_reset or self._tunes_few(batch.model, sites)):
            self._report(Severity.NOTE, overlap, "the weights may have been reset, or few of them trained on these")
        elif name or (partial and taped.use is UseKind.SCORED):
            self._report(Severity.WARNING, overlap, "")
        elif taped.use is not UseKind.READ:
            self._doubtful[batch.stack] = overlap
        return True

    def _tunes_few(self, model: Model, sites: Iterable[Site | None]) -> bool:
        """Return whether the optimizers that follow these backward calls hold under half of what the model trains."""
        stepped = {each for site in sites for each in self._stepped[site]}
        stepped = {each for each in stepped if any(each in p.optimizers for p in each.parameters[:1])}
        sizes = [(math.prod(p.shape), not stepped.isdisjoint(p.optimizers)) for p in model.parameters if p.optimizers]
        return bool(stepped) and 2 * sum(size for size, held in sizes if held) < sum(size for size, _ in sizes)

    def _report_only_score(self, overlap: _Overlap) -> None:
        batch = overlap.batch
        overlap.name = naming.evaluation_name(batch.stack, batch.loader.built_at if batch.loader else None)
        set_aside = overlap.unused == overlap.size == overlap.shared < WHOLE_SET * overlap.known
        unused = f", and {overlap.unused:,} samples are neither trained on nor scored" if overlap.unused > 0 else ""
        severity = Severity.WARNING if set_aside or overlap.name else Severity.NOTE
        self._report(severity, overlap, f"the program never scores held-out data{unused}")

    def _site(self, batch: Batch, name: str | None) -> Site | None:
        if name and name.endswith("()") and batch.loader is not None:
            return batch.loader.built_at
        return next((each for each in batch.stack if name and name in source.line(each)), None) or batch.site

    def _report(self, severity: Severity, overlap: _Overlap, remark: str) -> None:
        batch, name, shared, size = overlap.batch, overlap.name, overlap.shared, overlap.size
        site, file = self._site(batch, name), batch.stack[-1].file if batch.stack else ""
        if site in self._warned or (severity is Severity.NOTE and self.has_reported(site)):
            return
        self._warned.update([site] if severity is Severity.WARNING else [])
        made = [(each, f"{name} is made here") for each in hints.definitions(file, [name])[:1]] if name else []
        made += [(each, "the data is split here") for each in source.calls_to(file, _SPLITTERS)[:1]]
        built = (batch.loader.built_at if batch.loader else None, "the dataloader is built here")
        identical = f"each is identical to one of the {overlap.known:,} inputs of the first {batch.step} steps"
        if overlap.by_index:
            identical = f"each has the same index in the dataset as one of the {overlap.known:,} trained samples"
        self.report(
            severity,
            f"{shared:,} of the {size:,} samples {f'in {name}' if name else 'scored here'} have been trained on",
            at=site,
            fix="split once, before any oversampling or training, and start each fold from fresh weights",
            related=[*made, built, (batch.site, "the model is evaluated here")],
            parameters=batch.model.parameters,
            details=[identical, *filter(None, [remark])],
            evidence={"shared": shared, "evaluated": size},
        )


def _add(trained: _Trained, batch: Batch, labels: Sequence[float | None], site: Site | None) -> None:
    rows, loader = dict.fromkeys(batch.rows, site), batch.loader
    fresh = rows.keys() - trained.rows.keys()
    trained.known_in_a_row = 0 if fresh else trained.known_in_a_row + len(rows)
    trained.latest, trained.stored = batch.digest, max(trained.stored, batch.stored)
    if len(trained.order) < MAX_SAMPLES:
        trained.order += zip(batch.rows, labels, strict=True)
    if len(trained.rows) < MAX_SAMPLES:
        trained.rows.update(dict.fromkeys(fresh, site))
    ledger = loader.ledger if loader is not None and batch.shaped_as_delivered else None
    if ledger is not None and ledger.origins.total <= FIRST_BATCHES * len(rows) and len(trained.ledgers) < MAX_LEDGERS:
        trained.ledgers.setdefault(ledger, site)
    again = loader is not None and not loader.iterable and loader.passes > trained.first_pass
    trained.augmented = again and len(trained.rows) > max(WHOLE_SET * len(trained.order), trained.stored)


def _starts_afresh(trained: _Trained, loss: float) -> bool:
    """Return whether the weights have been replaced. Under a new optimizer, the loss shows that by going back up."""
    optimizer, trained.new_optimizer = trained.new_optimizer, None
    if optimizer is None or trained.reloaded:
        return trained.reloaded
    first, latest = statistics.fmean(trained.losses[:LOSS_WINDOW]), statistics.fmean(trained.losses[-LOSS_WINDOW:])
    resets = hints.resets_weights(optimizer.built_at)
    if latest >= UNLEARNT * first:
        return resets  # The loss never fell, so it cannot show a reset.
    stayed_low = first - loss > KEPT_PROGRESS * (first - latest)
    trained.maybe_reset |= stayed_low and resets
    # A model that has memorised one fold has a higher loss on the next, but not the very loss that it began with.
    return not stayed_low and (resets or UNLEARNT * first < loss < first / UNLEARNT)


def _takes_a_part(ledger: SampleLedger) -> bool:
    """A dataset that makes up a new sample for any index may serve every split, but then it is taken whole."""
    selects = ledger.sampler is not None and ledger.sampler.selects
    return selects or (ledger.size is not None and ledger.size < ledger.underlying)


def _is_held_out(rows: set[int], trained: _Trained) -> bool:
    return len(rows) >= MIN_SHARED and len(trained.rows.keys() & rows) < MIN_SHARED_FRACTION * len(rows)
