"""Training never reaches a part of the dataset.

The samples of each whole epoch are counted over all ranks, from the indices that the sampler yields. Samples go missing
when the data is divided among the ranks twice (a `DistributedSampler` together with Accelerate's `prepare()`, or with a
split by hand), when a sampler is built for another dataset or another number of ranks, when `drop_last` drops the same
samples in every epoch, or when an unshuffled dataloader starts over before its end.

The finding is a note where the program may mean it: if the dropped samples are under a fifth of the data, if epochs are
cut short after several batches, if a sampler of the program's own leaves out the same samples each time, or if the
other ranks are not in this process group. The rule does not report a `Subset`, or a sampler that is there to select
samples, such as `SubsetRandomSampler`, `WeightedRandomSampler` or a `RandomSampler` with `num_samples`.

Bad:

    dataset = torch.utils.data.TensorDataset(inputs, labels)
    small = torch.utils.data.TensorDataset(inputs[:320], labels[:320])
    sampler = torch.utils.data.RandomSampler(small)
    for x, y in torch.utils.data.DataLoader(dataset, 16, sampler=sampler):
        train_on(x, y)

Good:

    dataset = torch.utils.data.TensorDataset(inputs, labels)
    sampler = torch.utils.data.RandomSampler(dataset)
    for x, y in torch.utils.data.DataLoader(dataset, 16, sampler=sampler):
        train_on(x, y)
"""

import ast
import math
import re
from collections.abc import Iterator

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.analysis.code import frameworks, source
from gradsleuth.facts.data.batches import Batch, Loader
from gradsleuth.facts.data.epochs import EpochCounted, EpochEnded, RankEpoch
from gradsleuth.facts.data.ledger import SampleCounts, SampleLedger, SamplerSetup
from gradsleuth.facts.units import counted
from gradsleuth.rules.base import Component, FrameworkSetting, Related, Severity, Site, on
from gradsleuth.rules.data.ledger_rule import LedgerRule

MIN_MISSED = 0.1  # An epoch must miss this share of the data, which is well above the error of an estimated count.
MIN_DROPPED = 0.01  # `drop_last` draws a note if it always drops this share,
MANY_DROPPED = 0.2  # and a warning from this share, which is as much as programs usually hold out.
MIN_RESTARTS = 3  # An epoch that is cut short is judged once that has happened this often,
RESTARTS_EACH_STEP = 16  # or this often, if it gave only one batch, as a look at the data does.

_SPLIT_BY_RANK = re.compile(
    r"(rank|process_index)(\(\))? ?::|(chunk|split)\(.*(rank|process_index)\]|\.shard\(|_by_node\("
)


class MissedSamples(LedgerRule):
    name = "data/missed-samples"
    counts_epochs = True
    examines = "epoch"
    if_absent = "the program trains on no whole epoch of a dataloader that is meant to reach a known number of samples"
    requires = (Component.LOADERS,)
    uses = (Component.EXCHANGE,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    symptom_of = ("data/repeated-batch", "distributed/same-batches", "distributed/epoch-not-set")

    def start(self) -> None:
        self._previous: WeakKeyDictionary[SampleLedger, SampleCounts] = WeakKeyDictionary()
        self._restarted_at: WeakKeyDictionary[SampleLedger, Site | None] = WeakKeyDictionary()
        self._evaluated: WeakSet[Loader] = WeakSet()
        """The dataloaders whose batch has gone into a call without gradients, and so may not be for training."""

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        if batch.loader is not None and not batch.grad_enabled:
            self._evaluated.add(batch.loader)

    @on(EpochEnded)
    def on_epoch_ended(self, fact: EpochEnded) -> None:
        loader, ledger = fact.loader, fact.ledger
        if ledger.sampler is None or not ledger.size:
            return
        if ledger in self._restarted_at:
            self.withdraw(self._restarted_at.pop(ledger))
        if not fact.finished and not ledger.epochs and not ledger.sampler.selects:
            self._judge_restarts(loader, ledger, ledger.size)
        elif fact.samples is not None and fact.rank == 0 and self.run.ranks.world > 1:
            is_whole = fact.samples.counts.distinct >= ledger.size
            if not (is_whole or ledger.sampler.selects):
                self.decline("the samples of the other ranks did not arrive", loader.built_at)

    @on(EpochCounted)
    def on_epoch_counted(self, fact: EpochCounted) -> None:
        ledger, setup, ranks = fact.ledger, fact.ledger.sampler, fact.ranks
        if setup is None or not all(each.size for each in ranks) or (setup.selects and not setup.hand_written):
            return
        by_dataset: dict[object, list[RankEpoch]] = {}
        for each in ranks:
            by_dataset.setdefault(each.dataset, []).append(each)
        unions = [SampleCounts.union(each.counts for each in group) for group in by_dataset.values()]
        sizes = [max(each.size or 0 for each in group) for group in by_dataset.values()]
        size, reached = sum(sizes), sum(min(union.distinct, n) for union, n in zip(unions, sizes, strict=True))
        previous, self._previous[ledger] = self._previous.get(ledger), unions[0]
        is_fixed = previous is not None and unions[0].share_in(previous) == 1
        self.examined(fact.loader.built_at)
        missed, may_drop = size - reached, (setup.may_drop + bool(setup.divisions)) * len(ranks)
        if setup.selects:
            if is_fixed and missed >= MIN_MISSED * size:
                message = f"{setup.kind} leaves out the same {missed:,} of {size:,} samples in every epoch"
                fix = "unless it is meant to select them, make the sampler yield every index"
                self._report(Severity.NOTE, message, fact.loader.built_at, fix, fact, size, reached)
        elif missed > may_drop and missed >= MIN_MISSED * size:
            self._report_epoch(fact, setup, size, reached, len(by_dataset))
        elif is_fixed and missed <= may_drop and missed >= MIN_DROPPED * size:
            severity = Severity.WARNING if missed >= MANY_DROPPED * size else Severity.NOTE
            message = f"drop_last drops the same {missed:,} of {size:,} samples in every epoch"
            fix = "shuffle the data anew for each epoch, or pass drop_last=False"
            self._report(severity, message, fact.loader.built_at, fix, fact, size, reached)

    def _report_epoch(self, fact: EpochCounted, setup: SamplerSetup, size: int, reached: int, datasets: int) -> None:
        loader, world, shares = fact.loader, len(fact.ranks), math.prod(setup.divisions)
        severity, site, own_size = Severity.WARNING, setup.built_at or loader.built_at, fact.ranks[0].size
        related: Related = []
        if len(setup.divisions) > 1:
            cause = "the data is divided among the ranks twice"
            fix = "remove this sampler, since the dataloader that the framework prepares divides the data already"
            related = [(loader.built_at, "the data is divided again here")]
        elif setup.built_for not in (None, own_size):
            weighted = setup.kind == "WeightedRandomSampler"
            cause = f"{setup.kind} was built for {counted(setup.built_for or 0, 'sample')}"
            fix = "give it one weight for each sample" if weighted else "build it on the dataloader's own dataset"
        elif datasets > 1 and shares > 1:
            split_at = _split_by_rank(site)
            parts = {each.dataset.selection for each in fact.ranks}
            is_split = len(parts) > 1 and size <= fact.ranks[0].dataset.whole + world
            severity = Severity.WARNING if is_split or split_at else Severity.NOTE
            cause = "each rank has its own data, which is then divided among the ranks again"
            fix = "give every rank the whole dataset, or keep the split and shuffle without dividing"
            related = [(split_at, "the data is split by rank here")]
        elif shares > world:
            cause = f"the data is divided among {shares} ranks, and the job has {world}"
            fix = "leave out num_replicas and rank, or pass the world size and the global rank"
            if world == 1:
                severity, fix = Severity.NOTE, f"unless other processes train on the rest, {fix}"
        elif shares > 1:
            cause = "the shares of the ranks overlap"
            fix = "give the sampler the same seed and epoch on every rank, and each rank's own global rank"
        else:
            cause = "the dataset has grown since the sampler took its length"
            severity, fix = Severity.NOTE, "build the sampler again when the dataset changes"
        about = "about " if any(each.counts.level for each in fact.ranks) else ""
        message = f"an epoch reaches only {about}{reached:,} of {size:,} samples: {cause}"
        self._report(severity, message, site, fix, fact, size, reached, related)

    def _report(
        self,
        severity: Severity,
        message: str,
        site: Site | None,
        fix: str,
        fact: EpochCounted,
        size: int,
        reached: int,
        related: Related = (),
    ) -> None:
        drawn, world = sum(each.counts.total for each in fact.ranks), len(fact.ranks)
        who = f"all {world} ranks together" if world > 1 else "the dataloader"
        self.report(
            severity,
            message,
            at=site,
            fix=fix,
            related=[
                *related,
                (fact.loader.built_at, "the dataloader is built here"),
                (fact.loader.iterated_at, "each epoch starts here"),
            ],
            details=[f"in one whole epoch {who} drew {drawn:,} indices, and missed {size - reached:,} samples"],
            evidence={"samples": size, "reached": reached, "ranks": world},
        )

    def _judge_restarts(self, loader: Loader, ledger: SampleLedger, size: int) -> None:
        """An iteration that is dropped early does no harm if the next one brings other samples."""
        counts, each_step = ledger.trained, ledger.longest == 1
        if ledger.restarts < (RESTARTS_EACH_STEP if each_step else MIN_RESTARTS):
            return
        self.examined(loader.built_at)
        share = size / math.prod(ledger.sampler.divisions if ledger.sampler else ())
        if counts.distinct > 2 * counts.total / ledger.restarts or 2 * counts.distinct > share:
            return
        site = self._restarted_at[ledger] = loader.iterated_at
        is_meant = not each_step or loader in self._evaluated or frameworks.starts_framework(site, self.run.backward_at)
        fix = "make the iterator once, outside the loop, or write `for batch in loader`"
        if is_meant:
            fix = "unless that is meant, shuffle the data anew for each epoch, or let the epochs run to their end"
        self.report(
            Severity.NOTE if is_meant else Severity.WARNING,
            f"the dataloader starts over after {counted(ledger.longest, 'batch')} each time, "
            f"so training stays on the same {counts.distinct:,} of {size:,} samples",
            at=site,
            fix=fix,
            related=[(loader.built_at, "the dataloader is built here")],
            details=[f"it has started {ledger.restarts:,} times, and the program has {ledger.describe()}"],
            evidence={"samples": size, "reached": counts.distinct, "restarts": ledger.restarts},
        )


def _split_by_rank(site: Site | None) -> Site | None:
    """Return the line nearest to `site` that takes a part of something by the rank."""

    def lines(file: str) -> Iterator[int]:
        nodes = (node for node in source.all_nodes(file) if isinstance(node, ast.Subscript | ast.Call))
        return (node.lineno for node in nodes if _SPLIT_BY_RANK.search(source.line(Site(file, node.lineno))))

    return frameworks.nearest(lines, site)
