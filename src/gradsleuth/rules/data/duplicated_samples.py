"""Every worker or every rank gives the whole dataset, so one epoch has each sample several times.

Each worker of a dataloader and each rank has its own copy of an `IterableDataset`, and nothing divides it among them.
An epoch is then several epochs, which breaks any schedule that counts them, and copies of a sample come close together.
The samples are compared by their contents, so the copies are found in whatever order each is shuffled.

The finding is a note for ranks that each shuffle the whole of a dataset with indices, since only the length of the
epoch is then wrong. The rule does not report a stream that draws its samples with replacement.

Bad:

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((inputs[index], labels[index]) for index in torch.randperm(320))

    for x, y in torch.utils.data.DataLoader(Stream(), 16, num_workers=2):
        train_on(x, y)

Good:

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            return ((inputs[index], labels[index]) for index in range(worker.id, 320, worker.num_workers))

    for x, y in torch.utils.data.DataLoader(Stream(), 16, num_workers=2):
        train_on(x, y)
"""

from gradsleuth.facts.data.batches import Loader
from gradsleuth.facts.data.epochs import EpochCounted, EpochEnded
from gradsleuth.facts.data.ledger import SampleCounts
from gradsleuth.rules.base import Component, FrameworkSetting, Severity, on
from gradsleuth.rules.data.ledger_rule import LedgerRule

MIN_SAMPLES = 32  # With fewer different samples, two shares could hold the same ones by chance.
SAME = 0.8  # Copies have this share of their samples in common. `drop_last` drops other samples from each.
ONCE = 1.2  # A copy gives a sample at most this often on average. Drawing a whole epoch with replacement gives 1.58.


class DuplicatedSamples(LedgerRule):
    name = "data/duplicated-samples"
    counts_epochs = True
    examines = "epoch of several workers or ranks"
    if_absent = "the program trains on no whole epoch that several workers or ranks could each give in full"
    requires = (Component.LOADERS,)
    uses = (Component.EXCHANGE,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    symptom_of = ("data/repeated-batch", "distributed/same-batches")

    @on(EpochEnded)
    def on_epoch_ended(self, fact: EpochEnded) -> None:
        loader = fact.loader
        if not (fact.finished and loader.iterable and (loader.workers > 1 or self.run.ranks.world > 1)):
            return
        if fact.samples is None and fact.ledger.epochs == 1:
            self.decline("an epoch of a stream was too long to compare, or its batches hold no tensors")
        elif fact.workers:
            self.examined()
            if _are_copies(fact.workers):
                fix = "give each worker its own part of the stream, using get_worker_info()"
                self._report(Severity.WARNING, loader, fact.workers, "workers", fix)

    @on(EpochCounted)
    def on_epoch_counted(self, fact: EpochCounted) -> None:
        ranks, setup = fact.ranks, fact.ledger.sampler
        # Ranks that train models of their own need all the data. So do ranks that split a model, in the same order.
        if len(ranks) < 2 or not self.run.ranks.uses_ddp or (setup and setup.selects):
            return
        self.examined()
        shares = [each.counts for each in ranks]
        in_own_order = len({each.first_batch for each in ranks}) > 1
        if in_own_order and len({each.dataset for each in ranks}) == 1 and _are_copies(shares):
            if setup is None:
                fix = "make the dataset yield only this rank's share of the stream"
                self._report(Severity.WARNING, fact.loader, shares, "ranks", fix)
            else:
                fix = f"unless an epoch is meant to be {len(ranks)} passes over the data, use a DistributedSampler"
                self._report(Severity.NOTE, fact.loader, shares, "ranks", fix)

    def _report(self, severity: Severity, loader: Loader, shares: list[SampleCounts], who: str, fix: str) -> None:
        whole, copies = SampleCounts.union(shares), len(shares)
        self.report(
            severity,
            f"each of the {copies} {who} gives the whole dataset, so an epoch has every sample {copies} times",
            at=(loader.fetches_at if loader.iterable else None) or loader.built_at,
            fix=fix,
            related=[(loader.built_at, "the dataloader is built here")],
            details=[f"one epoch gave {whole.total:,} samples, of which {whole.distinct:,} were different"],
            evidence={"given": whole.total, "different": whole.distinct, who: copies},
        )


def _are_copies(shares: list[SampleCounts]) -> bool:
    each_once = all(len(each.times) >= MIN_SAMPLES and each.total <= ONCE * each.distinct for each in shares)
    return each_once and all(each.share_in(shares[0]) >= SAME for each in shares[1:])
