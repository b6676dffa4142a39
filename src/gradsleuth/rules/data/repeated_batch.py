"""The model is trained on the same batch again and again, although there is more data.

The usual causes are that `next(iter(loader))` starts over each time, that a loop body uses a variable other than the
loop's own, that a slice never moves, or that every worker of an `IterableDataset` yields the whole stream. The rule
does not report full-batch training, or overfitting one batch that was fetched once.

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

import re
from dataclasses import dataclass, field

from gradsleuth.analysis.code import frameworks, hints, source
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.batches import Batch, TrainingBatch
from gradsleuth.rules.base import BoundedDict, Component, FrameworkSetting, Rule, Severity, Site, on

MIN_UPDATES = 16  # One batch must be used for this many updates in a row.
MAX_SLICE_FRACTION = 0.25  # A slice that takes a larger fraction of the data is a split, and not a batch.
WORKER_REPEATS = 6  # Workers yield the same stream if this many batches each equal the batch before them.


@dataclass
class _Streak:
    """The steps in a row on which one call site has been given the same batch.

    `updates`, `passes`, `finished` and `delivered` are the counts of the run and of the dataloader when the streak
    began.
    """

    identity: object = None
    updates: int = 0
    passes: int = 0
    finished: int = 0
    delivered: int = 0
    latest_delivery: int = 0
    fetched: int = 0
    repeats: int = 0
    ever_changed: bool = False
    sliced: list[Site | None] = field(default_factory=list)
    """The lines that slice the batch out of a much larger tensor."""


class RepeatedBatch(Rule):
    name = "data/repeated-batch"
    requires = (Component.LOADERS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/uninformative-labels", "data/sorted-by-class")
    needs_batches = MIN_UPDATES

    def start(self) -> None:
        self._streaks: BoundedDict[tuple[Site, ...], _Streak] = BoundedDict(_Streak)
        self._provisional: set[Site | None] = set()
        """The reported slices. They are withdrawn, as a trial run or a refit, if training moves on to other data."""

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        batch = next((each for each in fact.batches if each.digest is not None), None)
        if batch is None or any(each.digest not in (None, batch.digest) for each in fact.batches):
            return
        streak, loader = self._streaks[batch.stack], batch.loader
        identity = (batch.digest, fact.loss_targets.labels if fact.loss_targets else None)
        fetched = loader is not None and loader.delivered != streak.latest_delivery and batch.shaped_as_delivered
        streak.latest_delivery = loader.delivered if loader is not None else streak.latest_delivery
        if identity != streak.identity:
            streak.ever_changed |= streak.identity is not None
            while self._provisional and streak.ever_changed:
                self.withdraw(self._provisional.pop())
            streak.identity, streak.updates, streak.fetched = identity, self.run.updates, 0
            streak.passes, streak.finished = (loader.passes, loader.finished_passes) if loader else (0, 0)
            streak.delivered = streak.latest_delivery
            return
        streak.fetched, streak.repeats = streak.fetched + fetched, streak.repeats + fetched
        if loader is not None and loader.iterable and loader.workers > 1 and streak.ever_changed:
            if streak.repeats == WORKER_REPEATS and loader.delivered <= 4 * WORKER_REPEATS:
                fix = "give each worker its own part of the stream, or its own seed, using get_worker_info()"
                message = f"each of the dataloader's {loader.workers} workers yields the same batches"
                self._report(batch, loader.fetches_at or loader.built_at, message, fix, WORKER_REPEATS)
        elif self.run.updates - streak.updates >= MIN_UPDATES:
            self._judge(batch, streak, fact)

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for call in paths.training_calls(flow)[:1]:
            if call.batch is not None and call.inputs and call.inputs[0].shape:
                behind = (flow.operators[index] for index in flow.behind(flow.producers(call.inputs[0])))
                slices = [o for o in behind if o.name == "slice" and o.outputs[0].shape[0] == call.inputs[0].shape[0]]
                small = [o for o in slices if o.outputs[0].shape[0] <= MAX_SLICE_FRACTION * o.inputs[0].shape[0]]
                self._streaks[call.batch.stack].sliced = [o.site for o in small]

    def _judge(self, batch: Batch, streak: _Streak, fact: TrainingBatch) -> None:
        loader, message = batch.loader, f"{batch.model.name} is trained on the same batch on every step"
        if loader is not None and streak.fetched >= MIN_UPDATES:
            passes = loader.passes - streak.passes
            has_more = (loader.batches or 1) + loader.iterable > 1
            if passes >= MIN_UPDATES and loader.finished_passes == streak.finished and has_more:
                if frameworks.starts_framework(loader.iterated_at, fact.site):
                    return  # The framework was configured to do this, as with Lightning's `overfit_batches`.
                fix = "make the iterator once, outside the loop, or write `for batch in loader`"
                message += ": the dataloader starts over each time"
                self._report(batch, loader.iterated_at, message, fix, MIN_UPDATES)
            elif loader.delivered - streak.delivered >= 2 * (passes + 1) and fact.loss_targets is not None:
                fix = "pass the loop's own variables to the model, and check that the dataset uses its index"
                self._report(batch, batch.site, f"{message}, while the dataloader moves on", fix, MIN_UPDATES)
        taped = next((site for site in streak.sliced if hints.slices_a_batch(site)), None)
        site = (taped or hints.stuck_slice(batch.stack)) if loader is None else None
        by_batches = re.search("batch", source.line(source.loop(batch.stack)), re.IGNORECASE)
        if site is not None and (by_batches or not streak.ever_changed):
            self._provisional.update(() if by_batches else [site])
            message = f"{batch.model.name} is trained on the same {batch.shape[0]} samples step after step"
            self._report(batch, site, message, "advance the start of this slice on each step", MIN_UPDATES)

    def _report(self, batch: Batch, site: Site | None, message: str, fix: str, count: int) -> None:
        loader = batch.loader
        fetches_at, built_at = (loader.fetches_at, loader.built_at) if loader else (None, None)
        sources = [(fetches_at, "samples are fetched here"), (built_at, "the dataloader is built here")]
        if not self.has_reported(site):
            self.report(
                Severity.WARNING,
                message,
                at=site,
                fix=fix,
                related=[*sources, (batch.site, "the model is called here")],
                details=[f"the model's input repeated bit for bit {count} times, up to step {self.run.step + 1}"],
                evidence={"repeats": count},
            )
