"""A `DistributedSampler` shuffles the same way on every epoch, because `set_epoch()` is never called.

Each rank then keeps the same share of the data in the same batches, and an epoch that is cut short never reaches the
rest. Loaders that only evaluate, and samplers that do not shuffle, are left alone.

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

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Loader
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import OptimizerBuilt, Update
from gradsleuth.facts.ranks import SamplerStarted
from gradsleuth.rules.base import BoundedDict, Rule

BATCHES = 2  # Trained on, for a pass to count as an epoch and not as a peek.


@dataclass
class _Epochs:
    latest: SamplerStarted | None = None
    delivered: int = 0
    """The loader's count at the latest update."""
    trained: int = 0
    """Updates in the latest pass that followed a batch of this loader."""
    first: SamplerStarted | None = None
    """The first pass that was trained on."""
    varies: bool = False


class EpochNotSet(Rule):
    name = "distributed/epoch-not-set"
    requires = (Component.LOADERS,)

    def start(self) -> None:
        self._epochs: BoundedDict[Loader, _Epochs] = BoundedDict(_Epochs, 16)

    @on(SamplerStarted)
    def started(self, fact: SamplerStarted) -> None:
        if fact.order is not None:
            epochs = self._epochs[fact.loader]
            epochs.latest, epochs.delivered, epochs.trained = fact, fact.loader.delivered, 0

    @on(OptimizerBuilt)
    def built(self, _: OptimizerBuilt) -> None:
        """Another training begins, and may well see the data in the order that the last one did."""
        for epochs in self._epochs.values():
            epochs.first = None

    @on(Update)
    def updated(self, _: Update) -> None:
        for loader, epochs in self._epochs.items():
            latest, fed = epochs.latest, loader.delivered > epochs.delivered
            epochs.delivered, epochs.trained = loader.delivered, epochs.trained + fed
            if latest is None or not fed or epochs.trained != BATCHES or not loader.trains or epochs.varies:
                continue
            if epochs.first is None:
                epochs.first = latest
            elif epochs.first.order != latest.order:
                epochs.varies = True
                self.withdraw(latest.built_at or loader.built_at)
            elif not self.has_reported(latest.built_at or loader.built_at):
                self._report(latest)

    def _report(self, fact: SamplerStarted) -> None:
        self.report(
            Severity.WARNING,
            "this DistributedSampler deals the same order on every epoch",
            at=fact.built_at or fact.loader.built_at,
            fix="call sampler.set_epoch(epoch) before each pass over the loader",
            related=[(fact.site, "each epoch starts here"), (fact.loader.built_at, "the loader is built here")],
            details=[
                f"its seed and its epoch were the same for two passes that were trained on, by step {self.run.step}"
            ],
            evidence={"epoch": fact.order[1] if fact.order else None},
        )
