"""A dataloader's workers draw the same random numbers as each other, or as they did in the previous epoch.

Each worker gets a copy of the dataset, with any generator that the dataset holds, and the copy is discarded after the
epoch. A `worker_init_fn` with a fixed seed has the same effect on the global generators. The rule does not report
dataloaders that are not used for training, and it can only check the workers of a dataset that has an index.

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

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.facts.data.batches import GeneratorStates, Loader, TrainingBatch, WorkersStarted
from gradsleuth.facts.loop import OptimizerBuilt
from gradsleuth.rules.base import Component, FrameworkSetting, Rule, Severity, on


class WorkersShareSeed(Rule):
    name = "data/workers-share-seed"
    examines = "start of the workers"
    if_absent = "no dataloader with several workers, or with one for several epochs, is used for training"
    needs_batches = 1
    requires = (Component.LOADERS,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = ("data/repeated-batch",)

    def start(self) -> None:
        self._earlier: WeakKeyDictionary[Loader, dict[str, GeneratorStates]] = WeakKeyDictionary()
        self._waiting: WorkersStarted | None = None
        """The latest workers whose dataloader has not led to a backward pass yet."""

    @on(OptimizerBuilt)
    def on_optimizer_built(self, fact: OptimizerBuilt) -> None:
        self._earlier.clear()

    @on(TrainingBatch)
    def on_training_batch(self, fact: TrainingBatch) -> None:
        if any(each.loader is not None and each.loader.iterable and each.loader.workers for each in fact.batches[-1:]):
            self.decline(
                "an IterableDataset's workers are not compared, since they may share a seed to divide its stream"
            )
        if self._waiting is not None and self._waiting.loader.trains:
            self.on_workers_started(self._waiting)

    @on(WorkersStarted)
    def on_workers_started(self, fact: WorkersStarted) -> None:
        self._waiting = None if fact.loader.trains else fact
        if self._waiting is not None:
            return
        if not fact.generator_states:
            self.decline(f"the dataloader's workers could not be examined: {fact.failure or 'they sent no report'}")
            return
        loader, (first, *others) = fact.loader, fact.generator_states
        earlier, self._earlier[loader] = self._earlier.get(loader, {}), first
        self.examined(count=bool(others or earlier))
        for name, states in first.items():
            if states.before == states.after:
                continue
            if others and all(other.get(name) == states for other in others):
                self._report(fact, name, f"all {loader.workers} workers draw the same numbers from {name}")
            # Workers that start in the same state and end in different states reseed the generator for each sample.
            elif earlier.get(name) == states and all(o[name].before != states.before for o in others if name in o):
                self._report(fact, name, f"the workers draw the same numbers from {name} in every epoch")

    def _report(self, fact: WorkersStarted, name: str, message: str) -> None:
        loader = fact.loader
        site = fact.made_at.get(name) or loader.seeds_workers_at or loader.fetches_at or loader.built_at
        related = [(loader.built_at, "the dataloader is built here"), (loader.fetches_at, "samples are fetched here")]
        if not self.has_reported(site):
            self.report(
                Severity.WARNING,
                message,
                at=site,
                fix="reseed it in worker_init_fn from get_worker_info().seed, which differs by worker and by epoch",
                related=related,
                details=[f"the generator's states matched both before and after the first batch of {loader.dataset}"],
                evidence={"generator": name, "workers": loader.workers},
            )
