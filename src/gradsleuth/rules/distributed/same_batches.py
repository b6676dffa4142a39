"""Ranks that average their gradients are trained on the same batches.

The ranks repeat each other's work, so adding ranks gains nothing, and the effective batch is smaller than the one that
the learning rate was chosen for. Ranks that split a model between them need the same batches, and are not reported.

Bad:

    model = DistributedDataParallel(model)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    for x, y in torch.utils.data.DataLoader(dataset, 16, shuffle=True):
        train_on(x, y)

Good:

    model = DistributedDataParallel(model)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    sampler = torch.utils.data.DistributedSampler(dataset)
    for x, y in torch.utils.data.DataLoader(dataset, 16, sampler=sampler):
        train_on(x, y)
"""

from dataclasses import dataclass, field

from gradsleuth.analysis.code import branches, source
from gradsleuth.facts.data.batches import Batch, TrainingBatch
from gradsleuth.facts.ranks import RankEventKind, SamplerStarted, SnapshotPair
from gradsleuth.rules.base import BoundedDict, Component, Severity, Site, on
from gradsleuth.rules.data.ledger_rule import LedgerRule
from gradsleuth.rules.distributed.several_ranks import RankRule

MIN_UPDATES = 6  # The batches must match on this many consecutive updates. Tiny datasets can match by chance on a few.


@dataclass
class _Streak:
    """The run of updates on which two ranks have had the same batch."""

    digests: list[int] = field(default_factory=list)
    same_loss: bool = True
    reported_at: list[Site | None] = field(default_factory=list)


class SameBatches(RankRule, LedgerRule):
    name = "distributed/same-batches"
    examines = "batch of two ranks that average their gradients"
    if_absent = "the ranks do not average gradients over their own batches"
    requires = (Component.LOADERS,)
    uses = (Component.RANKS, Component.EXCHANGE)

    def start(self) -> None:
        self._streaks: BoundedDict[str, _Streak] = BoundedDict(_Streak)
        self._batches: BoundedDict[int, Batch | None] = BoundedDict(lambda: None, 32)
        self._samplers: BoundedDict[Site | None, Site | None] = BoundedDict(lambda: None)
        self._compared = 0

    def why_not_checked(self) -> str | None:
        if self._compared < MIN_UPDATES:
            return self.run.ranks.skip_reason or f"fewer than {MIN_UPDATES} batches could be compared between ranks"
        return None

    @on(TrainingBatch)
    def on_training_batch(self, training_batch: TrainingBatch) -> None:
        if self.run.ranks.world > 1 and training_batch.batches:
            self._batches[training_batch.step] = training_batch.batches[0]

    @on(SamplerStarted)
    def on_sampler_started(self, fact: SamplerStarted) -> None:
        self._samplers[fact.loader.built_at] = fact.built_at

    @on(SnapshotPair)
    def on_snapshot_pair(self, fact: SnapshotPair) -> None:
        own, peer, streak = fact.own, fact.peer, self._streaks[fact.own.track]
        if own.batch is None or peer.batch is None:
            return
        self._compared += 1
        differ = own.batch != peer.batch
        if differ:
            streak.digests, streak.same_loss = [], True
            while streak.reported_at:
                self.withdraw(streak.reported_at.pop())
        averages = own.wrapped_at is not None or own.event(RankEventKind.REDUCE) is not None
        if not averages:
            return
        if differ:
            self.examined(own.track)
        elif own.event(RankEventKind.SPLIT_MODEL):
            self.decline("the ranks exchange activations, so they may need the same batches", own.track)
        else:
            self.decline("the ranks had the same inputs, and may use them in different ways", own.track)
        if differ or streak.reported_at or own.event(RankEventKind.SPLIT_MODEL):
            return
        streak.digests = [*streak.digests[1 - MIN_UPDATES :], own.batch]
        streak.same_loss &= own.loss is not None and own.loss == peer.loss
        batch = self._batches.get(own.step) or next(filter(None, reversed(self._batches.values())), None)
        # Ranks may rightly share one input and get different losses, as with a graph whose nodes are split among them,
        # or a noisy model. Unequal losses therefore count only with varied batches from a dataloader.
        varied = batch is not None and batch.loader is not None and len(set(streak.digests)) > 1
        if batch is not None and len(streak.digests) == MIN_UPDATES and (streak.same_loss or varied):
            streak.reported_at.append(self._report(fact, batch, streak.same_loss))

    def _report(self, fact: SnapshotPair, batch: Batch, same_loss: bool) -> Site | None:
        loader, ranks = batch.loader, sorted((fact.own.rank, fact.peer.rank))
        seeds = (s for s in branches.matching(batch.site, r"seed\w*\(") if not branches.BY_RANK.search(source.line(s)))
        seeded = (max(seeds, default=None), "every rank gets this seed")
        called = (batch.site, "the model is called here")
        if loader is None:
            at, related = batch.site, [seeded, (source.loop(batch.stack), "the batches come from this loop")]
            fix = "give each rank its own share of the data, or add the rank to the seed that draws it"
        elif (sampler_at := self._samplers.get(loader.built_at)) is not None:
            at, related = sampler_at, [(loader.built_at, "the dataloader is built here"), called]
            fix = "leave out rank and num_replicas, or pass the global rank and the world size"
        elif loader.iterable:
            at, related = loader.built_at, [(loader.fetches_at, "the stream is read here"), called]
            fix = "make the dataset yield only this rank's share of the stream"
        else:
            at = loader.built_at
            related = [(loader.iterated_at, "the dataloader is read here"), *([seeded] * loader.shuffles)]
            fix = "pass sampler=DistributedSampler(dataset), and call its set_epoch() on each epoch"
        self.report(
            Severity.WARNING,
            f"the ranks train {batch.model.name} on the same batches",
            at=at,
            fix=fix,
            related=related,
            details=[
                f"ranks {ranks[0]} and {ranks[1]} had the same input, bit for bit, on {MIN_UPDATES} updates in a row"
                + (", and the same loss" if same_loss else "")
            ],
            evidence={"updates": MIN_UPDATES, "same_loss": same_loss},
        )
        return at
