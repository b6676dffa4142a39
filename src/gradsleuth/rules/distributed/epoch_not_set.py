"""A `DistributedSampler` shuffles the same way on every epoch, because `set_epoch()` is never called.

Each rank then keeps the same share of the data in the same batches, and if epochs are cut short, the rest of the data
is never used. The rule does not report dataloaders that only evaluate, or samplers that do not shuffle.

Bad:

    model = DistributedDataParallel(model)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, 64, sampler=sampler)
    for epoch in range(3):
        for x, y in loader:
            train_on(x, y)

Good:

    model = DistributedDataParallel(model)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, 64, sampler=sampler)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            train_on(x, y)
"""

from dataclasses import dataclass

from gradsleuth.facts.data.batches import Loader
from gradsleuth.facts.loop import OptimizerBuilt, Update
from gradsleuth.facts.ranks import SamplerStarted
from gradsleuth.rules.base import BoundedDict, Component, Severity, Site, on
from gradsleuth.rules.data.ledger_rule import LedgerRule
from gradsleuth.rules.distributed.several_ranks import RankRule

MIN_BATCHES = 2  # An iteration over a dataloader counts as an epoch once this many of its batches are trained on.


@dataclass
class _Epochs:
    latest: SamplerStarted | None = None
    delivered: int = 0
    """The number of batches that the dataloader had delivered at the latest update."""
    trained: int = 0
    """The number of updates in the latest epoch that followed a batch from this dataloader."""
    first: SamplerStarted | None = None
    """The start of the first epoch that was trained on."""
    varies: bool = False


class EpochNotSet(RankRule, LedgerRule):
    name = "distributed/epoch-not-set"
    counts_epochs = True
    examines = "later epoch of a DistributedSampler"
    if_absent = "no DistributedSampler shuffles the training data for a second epoch"
    requires = (Component.LOADERS,)

    def start(self) -> None:
        self._epochs: BoundedDict[Loader, _Epochs] = BoundedDict(_Epochs, 16)

    @on(SamplerStarted)
    def on_sampler_started(self, fact: SamplerStarted) -> None:
        if fact.order is not None:
            epochs = self._epochs[fact.loader]
            epochs.latest, epochs.delivered, epochs.trained = fact, fact.loader.delivered, 0

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        """Start again, because a new training run may rightly see the data in the same order as the last one."""
        for epochs in self._epochs.values():
            epochs.first = None

    @on(Update)
    def on_update(self, _: Update) -> None:
        for loader, epochs in self._epochs.items():
            latest, has_new_batch = epochs.latest, loader.delivered > epochs.delivered
            epochs.delivered, epochs.trained = loader.delivered, epochs.trained + has_new_batch
            is_epoch = has_new_batch and epochs.trained == MIN_BATCHES and loader.trains
            if latest is None or not is_epoch or epochs.varies:
                continue
            site = latest.built_at or loader.built_at
            if epochs.first is None:
                epochs.first = latest
            elif epochs.first.order != latest.order:
                self.examined()
                epochs.varies = True
                self.withdraw(site)
            elif not self.has_reported(site):
                self._report(latest, site)

    def _report(self, fact: SamplerStarted, site: Site | None) -> None:
        self.report(
            Severity.WARNING,
            "this DistributedSampler gives the same order on every epoch",
            at=site,
            fix="call sampler.set_epoch(epoch) at the start of each epoch",
            related=[(fact.site, "each epoch starts here"), (fact.loader.built_at, "the dataloader is built here")],
            details=[f"the sampler's seed and epoch number were the same for two epochs, by step {self.run.step}"],
            evidence={"epoch": fact.order[1] if fact.order else None},
        )
