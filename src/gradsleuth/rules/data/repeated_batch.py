"""The model is trained on the same batch again and again, although there is more data.

`next(iter(loader))` starts over each time, a loop uses a variable other than its own, a slice never moves, or every
worker of an `IterableDataset` yields the whole stream. Full-batch training, and overfitting one batch that was fetched
once, are left alone.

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

from __future__ import annotations

import re
from dataclasses import dataclass, field

from gradsleuth.analysis.code import frameworks, hints, source
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Batch, TrainingBatch
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.rules.base import BoundedDict, Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

UPDATES = 16  # In a row, on one batch.
LARGEST_SHARE = 0.25  # Of the data, for a slice that is a batch and not a split.
ECHOES = 6  # Of a loader's batches, each the same as the one before it.


@dataclass
class _Streak:
    identity: object = None
    updates: int = 0
    """The run's, when the streak began."""
    passes: int = 0
    finished: int = 0
    delivered: int = 0
    latest_delivery: int = 0
    fetched: int = 0
    echoes: int = 0
    ever_changed: bool = False
    sliced: list[Site | None] = field(default_factory=list)


class RepeatedBatch(Rule):
    name = "data/repeated-batch"
    requires = (Component.LOADERS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/uninformative-labels", "data/sorted-by-class")
    needs_batches = UPDATES

    def start(self) -> None:
        self._streaks: BoundedDict[tuple[Site, ...], _Streak] = BoundedDict(_Streak)
        self._provisional: set[Site | None] = set()
        """Slices that turn out to be a trial or a refit, if training ever moves on to other data."""

    @on(TrainingBatch)
    def learnt(self, training_batch: TrainingBatch) -> None:
        batch = next((each for each in training_batch.batches if each.digest is not None), None)
        if batch is None or any(each.digest not in (None, batch.digest) for each in training_batch.batches):
            return
        streak, loader = self._streaks[batch.stack], batch.loader
        identity = (batch.digest, training_batch.loss_targets.labels if training_batch.loss_targets else None)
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
        streak.fetched, streak.echoes = streak.fetched + fetched, streak.echoes + fetched
        if loader is not None and loader.iterable and loader.workers > 1 and streak.ever_changed:
            if streak.echoes == ECHOES and loader.delivered <= 4 * ECHOES:
                fix = "give each worker its own part of the stream, or its own seed, using get_worker_info()"
                message = f"each of the loader's {loader.workers} workers yields the same batches"
                self._report(batch, loader.fetches_at or loader.built_at, message, fix, ECHOES)
        elif self.run.updates - streak.updates >= UPDATES:
            self._judge(batch, streak, training_batch)

    @on(Flow)
    def taped(self, flow: Flow) -> None:
        for call in paths.training_calls(flow)[:1]:
            if call.batch is not None and call.inputs and call.inputs[0].shape:
                behind = (flow.operators[index] for index in flow.behind(flow.producers(call.inputs[0])))
                cuts = [o for o in behind if o.name == "slice" and o.outputs[0].shape[0] == call.inputs[0].shape[0]]
                small = [o for o in cuts if o.outputs[0].shape[0] <= LARGEST_SHARE * o.inputs[0].shape[0]]
                self._streaks[call.batch.stack].sliced = [o.site for o in small]

    def _judge(self, batch: Batch, streak: _Streak, training_batch: TrainingBatch) -> None:
        loader, message = batch.loader, f"{batch.model.name} is trained on the same batch on every step"
        if loader is not None and streak.fetched >= UPDATES:
            passes = loader.passes - streak.passes
            if (
                passes >= UPDATES
                and loader.finished_passes == streak.finished
                and (loader.batches or 1) + loader.iterable > 1
            ):
                if frameworks.hands_over(loader.iterated_at, training_batch.site):
                    return  # It has been told to, as by Lightning's `overfit_batches`.
                fix = "make the iterator once, outside the loop, or write `for batch in loader`"
                self._report(batch, loader.iterated_at, f"{message}: the loader starts over each time", fix, UPDATES)
            elif loader.delivered - streak.delivered >= 2 * (passes + 1) and training_batch.loss_targets is not None:
                fix = "pass the loop's own variables to the model, and check that the dataset uses its index"
                self._report(batch, batch.site, f"{message}, while the loader moves on", fix, UPDATES)
        taped = next((site for site in streak.sliced if hints.slices_a_batch(site)), None)
        site = (taped or hints.stuck_slice(batch.stack)) if loader is None else None
        by_batches = re.search("batch", source.line(source.loop(batch.stack)), re.IGNORECASE)
        if site is not None and (by_batches or not streak.ever_changed):
            self._provisional.update(() if by_batches else [site])
            message = f"{batch.model.name} is trained on the same {batch.shape[0]} samples step after step"
            self._report(batch, site, message, "advance the start of this slice on each step", UPDATES)

    def _report(self, batch: Batch, site: Site | None, message: str, fix: str, count: int) -> None:
        loader = batch.loader
        sources = (
            [(loader.fetches_at, "samples are fetched here"), (loader.built_at, "the loader is built here")]
            if loader
            else []
        )
        if not self.has_reported(site):
            self.report(
                Severity.WARNING,
                message,
                at=site,
                fix=fix,
                related=[*sources, (batch.site, "the model is called here")],
                details=[f"its input repeated bit for bit {count} times, up to step {self.run.step + 1}"],
                evidence={"repeats": count},
            )
