"""Some batches have a far higher loss than those around them, and their samples are the cause.

Harm to the weights has to be trained away, so it fades. A loss that jumps from one batch to the next, and drops again
as suddenly, belongs to those batches. The finding gives their samples by their index in the dataloader's dataset.

It is a warning if several batches in a row score far worse than an untrained model, as mislabelled or corrupt
samples do, or if one batch is so far out that its update wrecks the model. It is a note for batches that may merely be
hard, long or volatile, and for those that may belong to another task or to new classes. A loss that often jumps on
unrelated batches is noisy, and is not reported.

Bad:

    stream = batches * 4
    stream[130:133] = [(x, (y + 1) % 3) for x, y in stream[130:133]]
    for x, y in stream:
        train_on(x, y)

Good:

    stream = batches * 4
    for x, y in stream:
        train_on(x, y)
"""

import itertools
import math

from gradsleuth.analysis.code import spike_lines
from gradsleuth.analysis.loop.spikes import Cause, Spike
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.units import counted
from gradsleuth.rules import spike_rule, wording
from gradsleuth.rules.base import FrameworkSetting, Related, Severity
from gradsleuth.rules.spike_rule import HABIT, MAX_LISTED, SpikeFinding, SpikeRule

HARD_CLASSES = 1.2  # A cross-entropy of this many times that of guessing takes confident and wrong answers.
HARD_NUMBERS = 10.0  # Any other loss has no such bound, so it must be this many times its first value.
WRONG_CLASSES = 2.0  # Hard samples with the right labels seldom have a cross-entropy this far above that of guessing.
WRECKS = 100.0  # Any loss is beyond hard at this many times its first value. Ten times the usual spread is needed.
CLEAR = 4.0  # A smaller jump than this many times the usual loss is not traced, and may be a sum over longer samples.
MIN_STEPS, MIN_SAMPLES = 3, 32  # This many bad batches in a row, or two with this many samples, are no chance.
SMALL = 8  # With fewer samples in a batch, one ordinary mistake of the model makes the loss jump.
MAX_INDICES = 1024  # The JSON report lists at most this many samples.
RARE = 0.1  # Batches that are more than this share of all steps are a part of the task.


class BadBatches(SpikeRule):
    name = "data/bad-batches"
    causes = (Cause.DATA,)
    framework_settings = (FrameworkSetting.TRAINING_DATA,)
    explains = spike_rule.SYMPTOMS

    def judge(self, spikes: list[Spike]) -> list[SpikeFinding]:
        spikes = [each for each in spikes if spike_rule.is_minimised(each.rise) and not _is_weighted_more(each)]
        findings = []
        for spike in spikes:
            alike = [each for each in spikes if each.rise.began.loss >= spike.rise.began.loss / 2]
            shared = _shared_samples(alike)
            is_same_data = len(alike) == 1 or (_is_rare(alike) and (bool(shared) or _is_periodic(alike)))
            is_wrong = is_same_data and all(map(self._is_wrong, alike))
            is_far = (
                spike.bad_steps > 1 or self._is_hard(spike) or (spike.precedes_update and spike_rule.lasts(spike.rise))
            )
            if is_wrong or (
                is_far and (bool(shared and alike[1:]) or (len(spikes) < HABIT and not spike.rise.in_aftermath))
            ):
                findings.append(self._finding(spike, is_wrong, shared if len(alike) > 1 else []))
        return findings

    def _bounds(self, spike: Spike) -> tuple[float, float]:
        """Return the loss above which batches are hard, and that above which being hard does not explain them."""
        usual, curve = spike.rise.usual, self.run.progress.curves.get(spike.rise.site)
        if usual.first <= 0:
            return math.inf, math.inf
        if curve is None or curve.task is not Task.CLASSES or not curve.is_main or min(curve.factors, default=0) <= 0:
            return HARD_NUMBERS * usual.first, WRECKS * usual.first
        factor = min(curve.factors)  # A sum over tokens is largest where this is smallest.
        guess = max(usual.first, curve.baseline / factor)
        return HARD_CLASSES * guess, max(HARD_CLASSES * guess, guess + WRONG_CLASSES / factor, CLEAR * usual.level)

    def _is_worse_than_untrained(self, spike: Spike) -> bool:
        return _loss(spike) > self._bounds(spike)[0]

    def _is_hard(self, spike: Spike) -> bool:
        curve = self.run.progress.curves.get(spike.rise.site)
        is_small = curve is not None and curve.latest is not None and curve.latest.targets < SMALL
        return self._is_worse_than_untrained(spike) and (
            not is_small or _loss(spike) >= WRECKS * spike.rise.usual.first
        )

    def _is_wrong(self, spike: Spike) -> bool:
        rise, count = spike.rise, spike.bad_steps
        if not 0 < count <= RARE * rise.began.step or _loss(spike) <= self._bounds(spike)[1]:
            return False
        if _may_be_another_task(spike) or self.run.flight_recorder.mixes_tasks(rise.site):
            return False
        samples = sum(len(each.indices) for each in spike.bad_batches)
        if count >= MIN_STEPS or (count > 1 and samples >= MIN_SAMPLES):
            return True
        return _loss(spike) >= WRECKS * rise.usual.first and rise.plateau > max(rise.usual.limit, rise.usual.first)

    def _finding(self, spike: Spike, is_wrong: bool, shared: list[int]) -> SpikeFinding:
        rise, batches = spike.rise, spike.bad_batches
        first, last = rise.began.step, rise.readings[max(spike.bad_steps, 1) - 1].step
        which = f"the batch of step {first:,}" if first == last else f"the batches of steps {first:,} to {last:,}"
        indices = [index for batch in batches for index in batch.indices]
        which += f" ({_samples(indices)} of the dataset)" if indices else ""
        proof = "no update has come between this loss and the usual one before it"
        if not spike.precedes_update:
            at_last, after = (each.loss for each in rise.readings[spike.bad_steps - 1 : spike.bad_steps + 1])
            proof = (
                f"the loss is {wording.figure(rise.began.loss)} before any update on these samples, and "
                f"{'drops at once' if after < at_last else 'jumps again'} from {wording.figure(at_last)} to "
                f"{wording.figure(after)} on the batch after them"
            )
        details = [f"{proof}, so the cause is in the data and not in an update"]
        if self._is_worse_than_untrained(spike):
            details.append(f"that is worse than the loss of {wording.figure(rise.usual.first)} at the start")
        if shared and len(shared) < len(set(indices)):
            details.append(f"every such jump has {_samples(shared)} in its batch")
        if batches and not indices:
            details.append(f"the first is batch {batches[0].position:,} of its epoch; a stream has no indices")
        span = f"from {wording.figure(rise.usual.level)} to {wording.figure(_loss(spike))}"
        return SpikeFinding(
            spike,
            Severity.WARNING if is_wrong else Severity.NOTE,
            f"the loss jumps {span} on {which}" + ", whose labels or inputs do not fit the rest of the data" * is_wrong,
            "look at these samples and how they are loaded, and correct or drop any that are mislabelled or corrupt",
            _places(spike),
            details,
            {"bad_steps": spike.bad_steps, "indices": _ranges(indices[:MAX_INDICES]) or None},
        )


def _may_be_another_task(spike: Spike) -> bool:
    """Only the first two steps count, since the model may soon learn to guess on batches that are wrong."""
    steps = {each.step for each in spike.rise.readings[: min(spike.bad_steps, 2)]}
    return bool(steps & spike.other_task_steps) or any(each.cause is Cause.LOADER for each in spike.changes)


def _loss(spike: Spike) -> float:
    """Return the loss of the first bad batches, to which the model has hardly been fitted."""
    readings = spike.rise.readings[: min(spike.bad_steps, MIN_STEPS) or 1]
    return sum(each.loss / len(readings) for each in readings)


def _is_weighted_more(spike: Spike) -> bool:
    """Return whether the steps are the last, shorter group of an accumulation, whose losses are divided by less."""
    rise = spike.rise
    own = sum(each.updates == rise.began.updates for each in rise.readings)
    usual = sum(each.updates == rise.began.updates - 1 for each in rise.before)
    return (
        not spike.precedes_update and own == spike.bad_steps < usual and _loss(spike) * own / usual < rise.usual.limit
    )


def _shared_samples(spikes: list[Spike]) -> list[int]:
    samples = [{index for batch in each.bad_batches for index in batch.indices} for each in spikes]
    return sorted(set.intersection(*samples))


def _gaps(spikes: list[Spike]) -> list[int]:
    return [after.rise.began.step - before.rise.began.step for before, after in itertools.pairwise(spikes)]


def _is_rare(spikes: list[Spike]) -> bool:
    return max(each.bad_steps for each in spikes) <= RARE * min(_gaps(spikes))


def _is_periodic(spikes: list[Spike]) -> bool:
    """Without indices, the same batches are those that come back at even intervals."""
    return len(set(_gaps(spikes))) == 1 and not any(batch.indices for each in spikes for batch in each.bad_batches)


def _ranges(indices: list[int]) -> str:
    """Return every index, as in "3-5, 9"."""
    groups = itertools.groupby(enumerate(sorted(set(indices))), key=lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _samples(indices: list[int]) -> str:
    unique = sorted(set(indices))
    if len(unique) > 1 and unique[-1] - unique[0] + 1 == len(unique):
        return f"samples {unique[0]} to {unique[-1]}"
    if len(unique) <= MAX_LISTED:
        return f"{'samples' if unique[1:] else 'sample'} {', '.join(map(str, unique))}"
    return f"{counted(len(unique), 'sample')} between the indices {unique[0]} and {unique[-1]}"


def _places(spike: Spike) -> Related:
    loader = next((batch.epoch.loader for batch in spike.bad_batches), None)
    if loader is None:
        return spike_lines.data(spike.rise.site)
    made = [(loader.fetches_at, "the samples are loaded here"), *spike_lines.data(loader.built_at)]
    made = [place for place in made if place[0] is not None]
    return [*made[:1], (loader.built_at, "the dataloader is built here"), *made[1:]]
