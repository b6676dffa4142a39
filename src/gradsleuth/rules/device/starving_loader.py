"""Training waits for its dataloader for much of each step.

The result is correct, but training could be faster by up to the time that it waits. gradsleuth times only steps on
which it measures nothing else. The first batch of each epoch starts the workers, and does not count.

Bad:

    import time
    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return len(batches)
        def __getitem__(self, index):
            time.sleep(0.03)  # Reading and decoding.
            return batches[index]
    for x, y in torch.utils.data.DataLoader(Photos(), batch_size=None):
        train_on(x, y)

Good:

    decoded = torch.utils.data.TensorDataset(inputs, labels)
    for x, y in torch.utils.data.DataLoader(decoded, batch_size=16):
        train_on(x, y)
"""

from dataclasses import dataclass

from gradsleuth.facts import units
from gradsleuth.facts.data.batches import Batch, Loader
from gradsleuth.facts.loop import End
from gradsleuth.facts.timing import StepPart, TimedStep
from gradsleuth.rules.base import BoundedDict, Component, PlotKind, Rule, Severity, on

MIN_TIMED_STEPS = 8
MIN_SHARE = 1 / 3  # Without a wait of this share of a step, training would be 50% faster.
MIN_WAIT = 0.015  # Seconds per step, on average. A shorter wait is lost among a busy machine's own delays.
MIN_LONG_WAITS = 4  # This many steps must each wait that long. Workers deliver in bursts, so one stall is no pattern.


@dataclass
class _Waits:
    seconds: float = 0.0
    long_waits: int = 0


class StarvingLoader(Rule):
    name = "device/starving-loader"
    examines = "timed step"
    requires = (Component.LOADERS,)
    uses = (Component.TIMING,)
    plots = (PlotKind.TIME_SPLIT,)

    def start(self) -> None:
        self._loaders: BoundedDict[Loader, _Waits] = BoundedDict(_Waits)
        self._steps, self._seconds = 0, 0.0
        self._has_loader = False

    def why_not_applicable(self) -> str | None:
        seen = self.run.training_batches or self._steps
        return "the program does not train from a DataLoader" if seen and not self._has_loader else None

    def why_not_checked(self) -> str | None:
        if self._steps < MIN_TIMED_STEPS:
            return f"the rule needs {MIN_TIMED_STEPS} timed steps, and the first steps are not timed; run more steps"
        return None

    @on(Batch)
    def on_batch(self, fact: Batch) -> None:
        self._has_loader |= fact.grad_enabled and fact.loader is not None

    @on(TimedStep)
    def on_timed_step(self, fact: TimedStep) -> None:
        self._steps, self._seconds = self._steps + 1, self._seconds + sum(fact.seconds.values())
        self._has_loader |= bool(fact.waits)
        self.examined()
        for loader, seconds in fact.waits.items():
            wait = min(seconds, fact.seconds[StepPart.DATA])  # A device with work in its queue does not wait.
            self._loaders[loader].seconds += wait
            self._loaders[loader].long_waits += wait >= MIN_WAIT
        if self._steps & (self._steps - 1) == 0:  # The verdict is renewed at each power of two.
            self._judge()

    @on(End)
    def on_end(self, _: End) -> None:
        self._judge()

    def _judge(self) -> None:
        for loader, waits in self._loaders.items() if self._steps >= MIN_TIMED_STEPS else ():
            site = loader.built_at or loader.iterated_at
            wait, share = waits.seconds / self._steps, waits.seconds / self._seconds
            if wait < MIN_WAIT or share < MIN_SHARE or waits.long_waits < MIN_LONG_WAITS:
                self.withdraw(site)
                continue
            more = f"raise num_workers from {loader.workers}" if loader.workers else "give the DataLoader num_workers"
            step = units.duration(self._seconds / self._steps)
            self.report(
                Severity.NOTE,
                f"training spends {share:.0%} of its time waiting for this dataloader",
                at=site,
                fix=f"{more}, or prepare the samples once instead of on every epoch",
                related=[(loader.fetches_at, "each sample is made here"), (loader.iterated_at, "the loop waits here")],
                details=[f"the wait is {units.duration(wait)} of a step of {step}, over {self._steps} timed steps"],
                evidence={"wait_seconds": wait, "share": share, "workers": loader.workers, "timed_steps": self._steps},
            )
