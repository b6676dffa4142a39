"""The model is trained on the same batch again and again, although there is more data.

The usual causes are that `next(iter(loader))` starts over each time, that a loop body uses a variable other than the
loop's own, that a slice never moves, or that every worker of an `IterableDataset` yields the whole stream. Workers are
caught by their labels, so augmentation does not hide them.

The finding is a note where the program may mean it: if the slice is over an eighth of the data, if the rest of the data
is evaluated, or if the dataset itself seems to hold one sample. The rule does not report full-batch training, or
overfitting one batch that was fetched once.

Bad:

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 16)
    for step in range(40):
        train_on(*next(iter(loader)))

Good:

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 16)
    x, y = next(iter(loader))
    for step in range(40):
        train_on(x, y)
"""

import itertools
import re
from dataclasses import dataclass, field

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.analysis.code import frameworks, hints, source
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.data.batches import Batch, Loader, TrainingBatch
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Component, FrameworkSetting, Severity, Site, on
from gradsleuth.rules.data.ledger_rule import LedgerRule

MIN_UPDATES = 16  # One batch must be used for this many updates in a row.
MAX_SLICE_FRACTION = 0.25  # A slice that takes a larger fraction of the data is a split, and not a batch.
BATCH_FRACTION = 0.125  # A slice that takes at most this fraction is a batch. A larger one may be a small training set.
WORKER_REPEATS = 6  # Workers yield the same stream if this many batches each equal the batch before them.
MIN_SURPRISES = 16  # If only labels repeat, this many must be unlike a cycle or a sorted list, which workers may share.
SURPRISING_SHARE = 0.1  # They must also be this share of the labels. Random labels of two classes give a half.
MAX_STREAM = 256  # This many batches at the start of a stream are compared.

_SLICES = ("slice", "split", "split_with_sizes")
_GATHERS = ("index", "index_select")


@dataclass
class _Streak:
    """The steps in a row on which one call site has been given the same batch.

    `updates`, `passes`, `finished`, `delivered` and `changes` are the counts of the run and of the dataloader when the
    streak began.
    """

    identity: object = None
    updates: int = 0
    passes: int = 0
    finished: int = 0
    delivered: int = 0
    changes: int = 0
    latest_delivery: int = 0
    fetched: int = 0
    steps: int = 0
    previous_steps: int = 0
    """The length of the streak before this one."""
    cuts: list[Operator] = field(default_factory=list)
    """The operators that take the batch out of a much larger tensor on each step."""
    converted: bool = False
    """Whether the batch is made from an array or a list on each step, where no slice can be seen."""


@dataclass
class _Stream:
    """The first batches of an `IterableDataset`, which its workers deliver in turn."""

    delivered: int
    inputs: list[int | None] = field(default_factory=list)
    targets: list[tuple[float, ...] | int | None] = field(default_factory=list)
    """Each batch's labels, or else the digest of its targets."""
    finished: bool = False


class RepeatedBatch(LedgerRule):
    name = "data/repeated-batch"
    counts_epochs = True
    examines = "training batch"
    requires = (Component.LOADERS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/uninformative-labels", "data/sorted-by-class")
    needs_batches = MIN_UPDATES

    def start(self) -> None:
        self._streaks: BoundedDict[tuple[Site, ...], _Streak] = BoundedDict(_Streak)
        self._streams: WeakKeyDictionary[Loader, _Stream] = WeakKeyDictionary()
        self._provisional: dict[Site | None, tuple[Batch, Severity]] = {}
        """The reported slices. They are withdrawn, as a trial run or a refit, if training moves on to other data."""
        self._rest_is_evaluated = False

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        batch = next((each for each in fact.batches if each.digest is not None), None)
        if batch is None:
            self.decline("the model's inputs are not plain tensors, or they require gradients", "inputs")
            return
        self.examined("inputs")
        if batch.loader is not None and batch.loader.iterable and batch.loader.workers > 1:
            self._compare_workers(batch, batch.loader, fact)
        if any(each.digest not in (None, batch.digest) for each in fact.batches):
            return
        streak, loader = self._streaks[batch.stack], batch.loader
        identity = (batch.digest, fact.loss_targets.labels if fact.loss_targets else None)
        fetched = loader is not None and loader.delivered != streak.latest_delivery and batch.shaped_as_delivered
        streak.latest_delivery = loader.delivered if loader is not None else streak.latest_delivery
        if identity != streak.identity:
            while self._provisional and streak.steps == 1:
                self.withdraw(self._provisional.popitem()[0])
            streak.identity, streak.updates, streak.fetched = identity, self.run.updates, 0
            streak.previous_steps, streak.steps, streak.delivered = streak.steps, 1, streak.latest_delivery
            if loader is not None:
                streak.passes, streak.finished, streak.changes = loader.passes, loader.finished_passes, loader.changes
            return
        streak.fetched, streak.steps = streak.fetched + fetched, streak.steps + 1
        if self.run.updates - streak.updates >= MIN_UPDATES and loader is None:
            self._judge_slice(batch, streak)
        elif self.run.updates - streak.updates >= MIN_UPDATES and loader is not None and streak.fetched >= MIN_UPDATES:
            self._judge_loader(batch, loader, streak, fact)

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        """A few labelled samples may be the whole training set, with the rest of their tensor held out."""
        for site, (sliced, _) in list(self._provisional.items()) if not batch.grad_enabled else ():
            if batch.stored == sliced.stored > 0 and batch.shape[0] == batch.stored - sliced.shape[0]:
                self._rest_is_evaluated = True
                self._report_slice(Severity.NOTE, sliced, site)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for call in flow.tape.model_calls:
            if call.batch is not None and call.grad_enabled and call.inputs and call.inputs[0].shape:
                behind = [flow.operators[index] for index in sorted(flow.behind(flow.producers(call.inputs[0])))]
                streak, rows = self._streaks[call.batch.stack], call.inputs[0].shape[0]
                streak.cuts = [operator for operator in behind if _cuts_a_batch(operator, rows)]
                streak.converted = any(operator.name == "lift_fresh" for operator in behind)

    def why_not_checked(self) -> str | None:
        if self.run.compiled and not self.run.training_batches:
            return wording.hidden_by_compilation(self.run.compiled_at)
        return super().why_not_checked()

    def _compare_workers(self, batch: Batch, loader: Loader, fact: TrainingBatch) -> None:
        stream, targets = self._streams.setdefault(loader, _Stream(loader.delivered - 1)), fact.loss_targets
        if stream.finished or loader.delivered == stream.delivered:
            return
        stream.finished = loader.delivered != stream.delivered + 1 or len(stream.inputs) >= MAX_STREAM
        stream.delivered = loader.delivered
        stream.inputs.append(batch.digest)
        stream.targets.append(None if targets is None else targets.labels or targets.digest)
        workers, count = loader.workers, len(stream.inputs)
        inputs, labels = (
            all(each is not None and each == seen[index - index % workers] for index, each in enumerate(seen))
            for seen in (stream.inputs, stream.targets)
        )
        stream.finished |= not (inputs or labels)
        repeats = count - len(stream.inputs[::workers])
        if stream.finished or repeats < WORKER_REPEATS:
            return
        if len(set(stream.inputs)) > 1 if inputs else _are_irregular(stream.targets[::workers]):
            stream.finished, what = True, "the model's input" if inputs else "the targets"
            self._report(
                Severity.WARNING,
                batch,
                loader.fetches_at or loader.built_at,
                f"each of the dataloader's {workers} workers yields the same {'batches' if inputs else 'samples'}",
                "give each worker its own part of the stream, or its own seed, using get_worker_info()",
                f"{what} repeated in runs of {workers}, through the first {count} batches",
                repeats,
            )

    def _judge_loader(self, batch: Batch, loader: Loader, streak: _Streak, fact: TrainingBatch) -> None:
        message, passes = (
            f"{batch.model.name} is trained on the same batch on every step",
            loader.passes - streak.passes,
        )
        setup = loader.ledger.sampler if loader.ledger is not None else None
        stores_more = setup is not None and not setup.selects and batch.stored > batch.shape[0]
        has_more = loader.iterable or (stores_more if loader.batches is None else loader.batches > 1)
        severity, site = Severity.WARNING, batch.site
        if passes >= MIN_UPDATES and loader.finished_passes == streak.finished and has_more:
            site, message = loader.iterated_at, f"{message}: the dataloader starts over each time"
            fix = "make the iterator once, outside the loop, or write `for batch in loader`"
            if frameworks.starts_framework(site, fact.site):  # It is configured so, as by `overfit_batches`.
                severity, fix = Severity.NOTE, "unless that is meant, remove the trainer's limit on batches"
        elif loader.delivered - streak.delivered < 2 * (passes + 1):
            return
        elif 2 * (loader.changes - streak.changes) > streak.fetched:
            message, fix = f"{message}, while the dataloader moves on", "pass the loop's own variables to the model"
            severity = Severity.WARNING if fact.loss_targets is not None else Severity.NOTE
        else:
            site, message = loader.fetches_at or site, f"{message}: the dataset gives the same sample for every index"
            fix = "unless the dataset is meant to repeat one sample, make it use its index"
            holds_more = batch.stored >= max(MIN_UPDATES, batch.shape[0] / MAX_SLICE_FRACTION)
            severity = Severity.WARNING if holds_more else Severity.NOTE
        if not self.has_reported(site):
            self._report(severity, batch, site, message, fix)

    def _judge_slice(self, batch: Batch, streak: _Streak) -> None:
        if streak.steps % MIN_UPDATES != 1 and self.run.updates - streak.updates > MIN_UPDATES:
            return
        cut = next((each for each in streak.cuts if hints.slices_a_batch(each.site)), None)
        cut = cut or next(iter(streak.cuts), None)
        site = cut.site if cut is not None else hints.slice_in_loop(batch.stack) if streak.converted else None
        if site is None or (self.has_reported(site) and site not in self._provisional):
            return
        batches = cut.inputs[0].shape[0] / batch.shape[0] if cut is not None else 0
        written_to_move = hints.slices_a_batch(site)
        if streak.previous_steps:  # The data is shuffled under the slice in each epoch, or the slice moves on purpose.
            by_batches = re.search("batch", source.line(source.loop(batch.stack)), re.IGNORECASE)
            at_start = cut is not None and cut.name == "slice" and cut.outputs[0].offset == cut.inputs[0].offset
            certain = (at_start and abs(streak.previous_steps - batches) <= 1) or (written_to_move and by_batches)
            if not certain and not at_start:
                if self._provisional.pop(site, None):
                    self.withdraw(site)
                return
        else:
            small = cut is not None and cut.name in _SLICES and batches * BATCH_FRACTION >= 1
            certain = (written_to_move or small) and not self._rest_is_evaluated
        self._report_slice(Severity.WARNING if certain else Severity.NOTE, batch, site)

    def _report_slice(self, severity: Severity, batch: Batch, site: Site | None) -> None:
        if site not in self._provisional or self._provisional[site][1] is not severity:
            self._provisional[site] = (batch, severity)
            share = f" of {batch.stored:,}" if batch.stored else ""
            message = f"{batch.model.name} is trained on the same {batch.shape[0]:,}{share} samples step after step"
            fix = "advance the start of this slice on each step"
            fix = fix if severity is Severity.WARNING else f"unless these are the whole training set, {fix}"
            self._report(severity, batch, site, message, fix)

    def _report(
        self,
        severity: Severity,
        batch: Batch,
        site: Site | None,
        message: str,
        fix: str,
        detail: str = "",
        count: int = MIN_UPDATES,
    ) -> None:
        loader = batch.loader
        fetches_at, built_at = (loader.fetches_at, loader.built_at) if loader else (None, None)
        sources = [(fetches_at, "samples are fetched here"), (built_at, "the dataloader is built here")]
        self.report(
            severity,
            message,
            at=site,
            fix=fix,
            related=[*sources, (batch.site, "the model is called here")],
            parameters=batch.model.parameters,
            details=[detail or f"the model's input repeated bit for bit {count} times, up to step {batch.step + 1}"],
            evidence={"repeats": count},
        )


def _cuts_a_batch(operator: Operator, rows: int) -> bool:
    """Return whether the operator takes this many rows out of a much larger tensor. A mask selects a split."""
    if operator.name not in _SLICES + _GATHERS or any(value.dtype == "bool" for value in operator.inputs[1:]):
        return False
    taken, whole = operator.outputs[0].shape, operator.inputs[0].shape
    return taken[:1] == (rows,) and bool(whole) and rows <= MAX_SLICE_FRACTION * whole[0]


def _are_irregular(targets: list[tuple[float, ...] | int | None]) -> bool:
    """Return whether one worker's targets are too irregular for another to have the same, but for the same samples."""
    labels = [label for each in targets if isinstance(each, tuple) for label in each]
    if not labels:
        return len(set(targets)) == len(targets) > 1
    following: dict[float, float] = {}
    surprises = 0
    for label, after in itertools.pairwise(labels):
        surprises += after != following[label] if label in following else after not in (label, label + 1)
        following[label] = after
    return surprises >= max(MIN_SURPRISES, SURPRISING_SHARE * len(labels))
