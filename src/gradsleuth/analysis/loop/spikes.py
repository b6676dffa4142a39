"""Explain a rise of the loss by what changed just before it, and by the shape of the rise."""

import enum
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsleuth.analysis.loop.rate_rises import RateRise
from gradsleuth.analysis.loop.rises import Rise
from gradsleuth.facts.base import Fact
from gradsleuth.facts.data.recent_batches import DeliveredBatch, RecentBatches
from gradsleuth.facts.subjects import Parameter, Site

SUDDEN = 4.0  # A loss jumps at once if it is this many times as far above its level as on the step before.
DROP, SMOOTH_DROP = 3.0, 2.0  # It drops at once if it comes this many times nearer to its level,
SMOOTH = 4  # where the smaller factor is enough after this many steps,
SHARPER = 1.8  # and if the changes before and after that are this many times smaller.
EVEN = 0.2  # Bad batches in a row each have at least this share of the highest loss among them.
LEARNT = 0.25  # They have been learnt once their loss is down to this share of the first one's.
SLOW_HARM = 16  # A change to the updates shows in the loss within this many of them.
STANDS_OUT = 20.0  # A layer stands out if it has grown this many times as much as the typical layer.


class Cause(enum.Enum):
    """The value names the cause on a plot. The order is that in which a change is taken for the cause."""

    RATE = "learning rate"
    LOAD = "checkpoint loaded"
    MODE = "train/eval mode"
    DATA = "batches"
    LOADER = "another dataloader"
    UNFROZEN = "layers unfrozen"
    STATE = "optimizer state"
    EPOCH = "new epoch"
    LAYER = "one layer"
    SCALE = "loss scale"
    UNKNOWN = "no cause found"


class LoopChange(NamedTuple):
    cause: Cause
    step: int
    """The first step whose loss it could have affected."""
    site: Site | None
    words: str


class Standout(NamedTuple):
    """A parameter whose gradient or update has grown far more than the others'."""

    parameter: Parameter
    what: str
    growth: float
    typical: float


@dataclass(eq=False)
class Spike(Fact):
    """A rise of the loss with its cause. It is published again as the rise goes on, and when it ends."""

    rise: Rise
    cause: Cause = Cause.UNKNOWN
    rate: RateRise | None = None
    changes: list[LoopChange] = field(default_factory=list)
    """What else changed just before, with the likeliest cause first."""
    bad_steps: int = 0
    """The number of steps after which the loss changed as suddenly again, or 0 if it has not."""
    batches: dict[int, DeliveredBatch] = field(default_factory=dict)
    """The batch of the step before the jump and of those after it, by step, as far as they are known."""
    standout: Standout | None = None
    compared_layers: bool = False
    other_task_steps: set[int] = field(default_factory=set)
    """The steps whose loss reached other parameters or classes than before, or was no worse than guessing."""

    @property
    def is_sudden(self) -> bool:
        rise, level = self.rise, self.rise.usual.level
        return not rise.gradual and math.inf > rise.began.loss - level >= SUDDEN * (rise.before[-1].loss - level)

    @property
    def precedes_update(self) -> bool:
        """Whether the loss jumped with the same weights as on the step before, which accumulation allows."""
        return self.is_sudden and 0 < self.rise.began.updates == self.rise.before[-1].updates

    @property
    def bad_batches(self) -> list[DeliveredBatch]:
        steps = (each.step for each in self.rise.readings[: self.bad_steps or 1])
        return [self.batches[step] for step in steps if step in self.batches]


def explain(
    spike: Spike, rates: Iterable[RateRise], changes: Iterable[LoopChange], recent: RecentBatches | None
) -> None:
    """Set the cause of a spike, from the latest rises of the learning rate and the other changes."""
    rise, began = spike.rise, spike.rise.began.step
    spike.bad_steps = _bad_steps(rise) if spike.is_sudden else 0
    if recent is not None and not rise.gradual:
        for reading in (rise.before[-1], *rise.readings[: spike.bad_steps or 1]):
            if reading.step not in spike.batches and (batch := recent.of(reading.step)):
                spike.batches[reading.step] = batch
    since = next((each.step for each in rise.before if each.updates >= rise.began.updates - SLOW_HARM), began)
    since, until = (began - len(rise.before), rise.readings[0].step) if rise.gradual else (since, began)
    near = [each for each in rates if each.first_step < until and each.last_step >= since]
    spike.rate = max(near, key=lambda each: (each.is_jump, each.high / each.low), default=spike.rate)
    found = [each for each in changes if _earliest(each, rise, since) <= each.step <= until] + _data_changes(spike)
    latest = {each.cause: each for each in (*spike.changes, *found)}
    spike.changes = [latest[cause] for cause in Cause if cause in latest]
    causes = set(latest)
    if spike.bad_steps or spike.precedes_update:
        causes.add(Cause.DATA)
    if spike.standout is not None:
        causes.add(Cause.LAYER)
    spike.cause = next((cause for cause in Cause if cause in causes), Cause.UNKNOWN)
    if spike.rate is not None and not spike.precedes_update:
        # A rate that grows step by step is always there to blame, so it comes after whatever else has changed.
        is_left = spike.cause in (Cause.LAYER, Cause.SCALE, Cause.UNKNOWN)
        if is_left or (spike.rate.is_jump and not _fits_other_change(spike, spike.rate)):
            spike.cause = Cause.RATE


def standout(what: str, before: Mapping[Parameter, float], now: Mapping[Parameter, float]) -> Standout | None:
    """Return the parameter that has the largest figure now, if that has grown far and the typical one's has not."""
    growth = {each: size / before[each] for each, size in now.items() if before.get(each) and 0 < size < math.inf}
    if not growth:
        return None
    largest, typical = max(growth, key=now.__getitem__), statistics.median_low(growth.values())
    stands_out = growth[largest] >= STANDS_OUT * max(typical, 1.0) and typical < STANDS_OUT
    return Standout(largest, what, growth[largest], typical) if stands_out else None


def _earliest(change: LoopChange, rise: Rise, since: int) -> int:
    """A mode or a load acts on the very next loss, and a change to the updates may take several."""
    return rise.before[-1].step if change.cause in (Cause.MODE, Cause.LOAD) and not rise.gradual else since


def _fits_other_change(spike: Spike, rate: RateRise) -> bool:
    """Return whether the loss was still usual after updates at the new rate, and jumped with another change."""
    rise = spike.rise
    on_the_step = any(each.step == rise.began.step and each.cause is not Cause.EPOCH for each in spike.changes)
    return spike.is_sudden and rate.first_step < rise.before[-1].step and (on_the_step or spike.bad_steps > 0)


def _data_changes(spike: Spike) -> list[LoopChange]:
    step = spike.rise.began.step
    before, batch = spike.batches.get(spike.rise.before[-1].step), spike.batches.get(step)
    if batch is None or not spike.is_sudden:
        return []
    loader = batch.epoch.loader
    if before is not None and before.epoch.loader is not loader:
        return [LoopChange(Cause.LOADER, step, loader.built_at, "the batches begin to come from another dataloader")]
    return [LoopChange(Cause.EPOCH, step, loader.iterated_at, "a new epoch begins")] if batch.position == 1 else []


def _bad_steps(rise: Rise) -> int:
    """Return after how many steps the loss drops at once, or jumps for a second time, or else 0.

    Harm to the weights has to be trained away, so it fades. A loss that comes and goes with the batch is the batch's.
    If the model has had time to learn the bad batches, it is the return of the good ones that makes the loss jump.
    """
    floor = max(rise.usual.back - rise.usual.level, math.ulp(0))
    excess = [max(each.loss - rise.usual.level, floor) for each in rise.readings]
    for count in range(1, len(excess) - 2):
        bad, (first, second, third) = excess[:count], excess[count : count + 3]
        if math.inf in (*bad, first):
            break
        last, before = bad[-1], bad[-2] / bad[-1] if count > 1 else 1.0
        after = first / second if first > rise.usual.margin else 1.0
        is_even = min(bad) >= EVEN * max(bad) and min(bad) > rise.usual.margin
        is_below = min(bad) >= (DROP if count < SMOOTH else SMOOTH_DROP) * max(first, min(second, third))
        if is_even and is_below and last / first >= SHARPER * max(before, after):
            return count
        was_learnt = count >= SMOOTH and max(bad[-2:]) < LEARNT * bad[0] and max(bad) <= SHARPER * bad[0]
        is_back = min(first, second, third) >= max(SHARPER * last, EVEN * bad[0]) and second < SHARPER * first
        if was_learnt and is_back:
            return count
    return 0
