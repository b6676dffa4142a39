"""The training waits for its data loader for much of each step.

Nothing is wrong with the result, but the model could train up to that much faster. Only ordinary steps are
timed, and the first batch of each pass, which starts the workers, does not count.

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

from __future__ import annotations

from dataclasses import dataclass

from gradsleuth.facts import units
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Loader
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import End
from gradsleuth.facts.timing import StepPart, TimedStep
from gradsleuth.rules.base import BoundedDict, Rule

LEAST_LAPS = 8
LEAST_SHARE = 1 / 3  # Of a step. Without the wait, training would be half as fast again.
LEAST_WAIT = 0.015  # Seconds, on average. Less is lost among a busy machine's own delays.
LEAST_WAITS = 4  # Steps that each waited so long. Workers deliver in bursts, and one stall is no pattern.


@dataclass
class _Waits:
    seconds: float = 0.0
    long: int = 0


class StarvingLoader(Rule):
    name = "device/starving-loader"
    requires = (Component.LOADERS,)
    uses = (Component.TIMING,)
    plots = (PlotKind.TIME_SPLIT,)

    def start(self) -> None:
        self._loaders: BoundedDict[Loader, _Waits] = BoundedDict(_Waits)
        self._laps, self._seconds = 0, 0.0

    def why_not_checked(self) -> str | None:
        return f"needs {LEAST_LAPS} timed steps, which follow the measured ones" if self._laps < LEAST_LAPS else None

    @on(TimedStep)
    def timed(self, fact: TimedStep) -> None:
        self._laps, self._seconds = self._laps + 1, self._seconds + sum(fact.seconds.values())
        for loader, seconds in fact.waits.items():
            wait = min(seconds, fact.seconds[StepPart.DATA])  # A device with work in its queue does not wait.
            self._loaders[loader].seconds += wait
            self._loaders[loader].long += wait >= LEAST_WAIT
        if self._laps & (self._laps - 1) == 0:
            self.judge(fact)

    @on(End)
    def judge(self, _: TimedStep | End) -> None:
        for loader, waits in self._loaders.items() if self._laps >= LEAST_LAPS else ():
            site, wait, share = (
                loader.built_at or loader.iterated_at,
                waits.seconds / self._laps,
                waits.seconds / self._seconds,
            )
            if wait < LEAST_WAIT or share < LEAST_SHARE or waits.long < LEAST_WAITS:
                self.withdraw(site)
                continue
            more = f"raise num_workers from {loader.workers}" if loader.workers else "give the DataLoader num_workers"
            self.report(
                Severity.NOTE,
                f"training spends {share:.0%} of its time waiting for this loader",
                at=site,
                fix=f"{more}, or prepare the samples once instead of on every epoch",
                related=[(loader.fetches_at, "each sample is made here"), (loader.iterated_at, "the loop waits here")],
                details=[
                    f"{units.duration(wait)} of a step of {units.duration(self._seconds / self._laps)}, "
                    f"over {self._laps} timed steps"
                ],
                evidence={"wait_seconds": wait, "share": share, "workers": loader.workers, "timed_steps": self._laps},
            )
