"""A loader's workers draw the same random numbers as each other, or as they did in the last epoch.

Each worker gets a copy of the dataset, with any generator that it holds, and the copy is thrown away after the epoch.
A `worker_init_fn` with a fixed seed does the same to the global generators. Loaders that are not trained on are left
alone. Only forked workers are seen.

Bad:

    class Noisy(torch.utils.data.TensorDataset):
        def __init__(self, *tensors):
            super().__init__(*tensors)
            self.generator = torch.Generator().manual_seed(0)
        def __getitem__(self, index):
            return inputs[index] + 0.1 * torch.randn(8, generator=self.generator), labels[index]
    for x, y in torch.utils.data.DataLoader(Noisy(inputs, labels), 16, num_workers=2):
        train_on(x, y)

Good:

    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return inputs[index] + 0.1 * torch.randn(8), labels[index]
    for x, y in torch.utils.data.DataLoader(Noisy(inputs, labels), 16, num_workers=2):
        train_on(x, y)
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.batches import GeneratorStates, Loader, WorkersStarted
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import Severity
from gradsleuth.facts.loop import OptimizerBuilt
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting


class WorkersShareSeed(Rule):
    name = "data/workers-share-seed"
    requires = (Component.LOADERS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/repeated-batch",)

    def start(self) -> None:
        self._earlier: WeakKeyDictionary[Loader, dict[str, GeneratorStates]] = WeakKeyDictionary()
        self._unseen = False

    @on(OptimizerBuilt)
    def new_run(self, fact: OptimizerBuilt) -> None:
        self._earlier.clear()

    @on(WorkersStarted)
    def started(self, fact: WorkersStarted) -> None:
        loader = fact.loader
        self._unseen |= not fact.streams
        if not fact.streams:
            return
        first, earlier = fact.streams[0], self._earlier.get(loader, {})
        self._earlier[loader] = first
        for name, stream in first.items() if loader.trains else ():
            if stream.before == stream.after:
                continue
            if len(fact.streams) > 1 and all(other.get(name) == stream for other in fact.streams):
                self._report(fact, name, f"all {loader.workers} workers draw the same numbers from {name}")
            # Workers that start alike and end apart seed it afresh for each sample.
            elif earlier.get(name) == stream and all(
                o[name].before != stream.before for o in fact.streams[1:] if name in o
            ):
                self._report(fact, name, f"the workers draw the same numbers from {name} in every epoch")

    def why_not_checked(self) -> str | None:
        return "the loader's workers are not forked" if self._unseen else None

    def _report(self, fact: WorkersStarted, name: str, message: str) -> None:
        loader = fact.loader
        site = fact.made_at.get(name) or loader.seeds_workers_at or loader.fetches_at or loader.built_at
        if not self.has_reported(site):
            self.report(
                Severity.WARNING,
                message,
                at=site,
                fix="seed it in worker_init_fn from get_worker_info().seed, which differs by worker and by epoch",
                related=[(loader.built_at, "the loader is built here"), (loader.fetches_at, "samples are drawn here")],
                details=[f"its state was the same before the first batch of {loader.dataset}, and the same after"],
                evidence={"generator": name, "workers": loader.workers},
            )
