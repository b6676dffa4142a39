"""The model does not learn, and one change of a setting makes it learn.

If the loss ends no better than guessing, `check` goes back to the first weights and trains again, with the program's
own optimizer and batches and one change at a time: a higher or a lower learning rate, no weight decay, clipping or
dropout, standardised inputs, a rescaled output layer, or full precision. A change rescues the model if samples that it
was not trained on then do clearly better than with a constant prediction, so learning noise by heart is no rescue.

The finding is a warning if the setting is far from what recipes use, and a note if the run could merely be faster. A
low rate draws a warning only if all the updates that the program plans are far too few for it. If no change helps, a
note lists those that were tried.

Bad:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    for x, y in batches * 3:
        train_on(x, y)

Good:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for x, y in batches * 3:
        train_on(x, y)
"""

import itertools
import math
import statistics
from dataclasses import dataclass

from gradsleuth.analysis.code import definitions, frameworks
from gradsleuth.experiments.base import Absent, CannotRun, Held, Picture, Result, Severity, Subject, broken
from gradsleuth.facts.settings import Stall
from gradsleuth.interventions.clock import Clock
from gradsleuth.interventions.origins import Origins
from gradsleuth.interventions.trials import changes, length
from gradsleuth.interventions.trials.changes import SettingChange
from gradsleuth.interventions.trials.training import Trial, Trials, Variation
from gradsleuth.interventions.trials.updates import UpdateLog
from gradsleuth.rules.wording import figure

NAME = "model/does-not-learn"

ALL_STEPS = 500  # The trials share this many steps,
MIN_STEPS, MAX_STEPS = 30, 100  # and each has from this many to that many.
SCORING_STEPS = 10  # Scoring a trial takes about as long as this many steps.
STALLED = 0.9  # A loss above this share of guessing has learnt nothing. Batches differ by about this much.
RESCUED = 0.8  # One below this share has clearly learnt.
MIN_SAMPLES = 24  # The loss of fewer held-out samples than this can fall that far by luck.
MANY_SAMPLES = 96  # With this many, it is enough that the loss is no longer stalled.
RIVAL = 0.5  # A change can be the cause if it gains at least this share of what the best one gains.
LONG_RUN = 100  # A program with fewer updates is a test, which nobody expects to learn.
UNKNOWN_LENGTH = 20_000  # A run of unknown length must show some learning within this many updates.
TOO_SLOW = 5  # A rate is too low if the model would need this many times the program's updates to begin learning.
DELAY = 3  # The stall is no mere delay if it lasted this many times as long as a rescue took.
SMOOTHING = 5  # A curve has reached a level once the mean of this many losses has.
POINTS = 5  # Means of a curve that the text shows.


@dataclass(frozen=True)
class _Rescue:
    change: SettingChange
    trial: Trial
    steps: int
    """How many steps it took to learn."""


def perform(subject: Subject, log: UpdateLog, origins: Origins, stall: Stall) -> Result:
    clock, trials = Clock(), Trials(subject, log)
    start = trials.run(Variation(), 0).score
    if not 0 < start.loss < math.inf:
        return Absent(f"the first loss is {figure(start.loss)}, so it is not known what learning would make of it")
    if not stall.is_at_chance and start.constant == math.inf:
        raise CannotRun("the loss of a constant prediction could not be measured")
    if not stall.is_at_chance and start.loss < STALLED * start.constant:
        return Held(f"the first weights give a loss of {figure(start.loss)}, and a guess {figure(start.constant)}")
    proposed = changes.proposed(trials, origins)
    steps = _affordable_steps(trials, len(proposed) + 1, stall.seconds - clock.seconds)
    own = trials.run(Variation(), steps)
    guess = min(start.loss, own.score.constant)
    if own.score.loss < STALLED * guess:
        learnt = f"the program's own settings take the loss from {figure(start.loss)} to {figure(own.score.loss)}"
        if stall.is_at_chance and stall.updates >= steps:
            raise CannotRun(f"{learnt} in {steps} steps, so the cause comes later, or lies in the rest of the loop")
        return Held(f"{learnt} in {steps} steps")
    tried, untried = dict[SettingChange, Trial](), list[str]()
    for change in proposed:
        try:
            if clock.seconds > stall.seconds:
                raise CannotRun("the time ran out; raise --time-limit")
            tried[change] = trials.run(change.variation, steps)
        except CannotRun as error:
            untried.append(f"{change.name} could not be tried: {error}")
    # A change that only finds the best constant sooner has rescued nothing.
    guess = min(guess, own.score.loss, *(each.score.constant for each in tried.values()))
    if all(each.score.constant == math.inf for each in (own, *tried.values())):
        raise CannotRun("the loss of a constant prediction could not be measured, as it cannot in a batch of one")
    rescues = [
        _Rescue(change, trial, _steps_to(trial.losses, RESCUED * guess))
        for change, trial in tried.items()
        if 0 <= trial.score.loss < (STALLED if trials.batches.unseen >= MANY_SAMPLES else RESCUED) * guess
    ]
    failed = [change.name for change in tried if all(change is not each.change for each in rescues)]
    ruled_out = [f"these did not make it learn in {steps} steps: {'; '.join(failed)}"] if failed else []
    if not rescues:
        return _no_rescue(trials, stall, own, tried, guess, [*ruled_out, *untried])
    best = guess - min(each.trial.score.loss for each in rescues)
    rivals = [each for each in rescues if guess - each.trial.score.loss >= RIVAL * best]
    rescue = next((each for each in rivals if each.change.is_unusual), None) or min(rivals, key=_loss)
    if rescue.change.variation.rate_factor != 1:
        rescue = next(each for each in rivals if each.change.variation.rate_factor != 1)  # It is the nearest rate.
    doubt = _doubt(trials, stall, rescue, rescues)
    if doubt and not stall.is_at_chance:
        return Held(f"the run could be faster with {rescue.change.name}, but {doubt}")
    change, after, before = rescue.change, rescue.trial.score.loss, own.score.loss
    others = [f"{each.change.name} ({figure(_loss(each))})" for each in rescues if each is not rescue]
    samples = "held-out samples" if trials.batches.unseen else "some of the batches"
    return broken(
        NAME,
        Severity.NOTE if doubt else Severity.WARNING,
        f"the model has not learnt yet, and does within {steps} steps with {change.name}"
        if doubt
        else f"the model does not learn, because {change.cause}",
        at=change.at or subject.step.call_site,
        related=[] if frameworks.starts_framework(change.used_at) else [(change.used_at, "it is used here")],
        fix=change.fix,
        details=[
            f"after {steps} steps from the same weights, the loss of {samples} is {figure(before)} as written, "
            f"and {figure(after)} with {change.name}; a constant prediction gives {figure(guess)}",
            f"the loss as written: {_curve(own.losses, steps)}",
            f"with {change.name}: {_curve(rescue.trial.losses, steps)}",
            *([f"these make it learn too: {'; '.join(others)}"] if others else []),
            *ruled_out,
            *untried,
            *([f"this is only a note, since {doubt}"] if doubt else []),
        ],
        evidence={"change": change.name, "steps": steps, "loss": before, "rescued_loss": after, "guess": guess},
        picture=_picture({"as written": own, f"with {change.name}": rescue.trial}, steps),
    )


def _loss(rescue: _Rescue) -> float:
    return rescue.trial.score.loss


def _affordable_steps(trials: Trials, count: int, seconds: float) -> int:
    clock = Clock()
    trials.step.differentiate(trials.batches.training[0])
    each = clock.seconds * count
    if each * (MIN_STEPS + SCORING_STEPS) > seconds:
        raise CannotRun(f"its {count} trials need about {each * (MIN_STEPS + SCORING_STEPS):.0f} s; raise --time-limit")
    return int(min(ALL_STEPS // count, MAX_STEPS, seconds / each - SCORING_STEPS if each else MAX_STEPS))


def _steps_to(losses: list[float], level: float) -> int:
    ends = range(SMOOTHING, len(losses))
    return next((end for end in ends if statistics.fmean(losses[end - SMOOTHING : end]) < level), len(losses))


def _doubt(trials: Trials, stall: Stall, rescue: _Rescue, rescues: list[_Rescue]) -> str:
    """Return why the program may be healthy, and merely slower than it could be, or "" if it cannot be."""
    factor, is_long = rescue.change.variation.rate_factor, stall.is_whole and stall.updates >= LONG_RUN
    if trials.batches.unseen < MIN_SAMPLES:
        return "too few samples could be held out to tell learning from learning by heart"
    if not (rescue.change.is_unusual or (factor < 1 and is_long)):
        return "the program's own setting is a usual one"
    if factor <= 1:
        is_lasting = stall.is_whole or stall.updates >= DELAY * rescue.steps
        return "" if is_lasting else f"only the first {stall.updates:,} updates were watched"
    planned = stall.updates if stall.is_whole else length.planned_updates(trials.subject.loop.window)
    # While updates are small, a rate that is some times lower needs that many times the steps.
    needed = min(each.steps * f for each in rescues if (f := each.change.variation.rate_factor) > 1)
    if _may_be_warming_up(trials, stall):
        return "the learning rate may still be warming up"
    if planned is not None and planned < LONG_RUN:
        return f"the program makes only {planned} updates"
    if needed < TOO_SLOW * (planned or UNKNOWN_LENGTH):
        return f"the program's own rate may do as much in about {needed:,.0f} updates"
    return ""


def _may_be_warming_up(trials: Trials, stall: Stall) -> bool:
    """Return whether the rate was last seen to rise, or if a later epoch may raise it."""
    for seen in trials.optimizers:
        rates = list(map(max, seen.rates))
        if rates[-1] > rates[3 * len(rates) // 4 - 1] and rates[-1] == seen.peak:
            return True
        targets = (float(group.get(key) or 0) for group in trials.groups for key in ("initial_lr", "max_lr"))
        is_below = max(*targets, seen.built_rate) > seen.peak
        if rates[-1] == seen.peak and (
            is_below or (not stall.is_whole and definitions.assigns_rate(changes.project_files(seen.built_at)))
        ):
            return True
    return False


def _no_rescue(
    trials: Trials, stall: Stall, own: Trial, tried: dict[SettingChange, Trial], guess: float, details: list[str]
) -> Result:
    if not stall.is_at_chance:
        return Absent(f"the loss is flat, as that of a policy or of noise is; {'; '.join(details)}")
    steps = max(len(each.losses) for each in (own, *tried.values()))
    by_heart = [
        c.name
        for c, each in tried.items()
        if statistics.fmean(each.losses[-2 * SMOOTHING :] or [guess]) < RESCUED * guess
    ]
    if by_heart:
        details.append(f"with {by_heart[0]} the training loss falls, but not that of held-out samples, as with noise")
    fix = "check that each input has its own label and reaches the output; `gradsleuth batch` shows the samples"
    best = min(tried, key=lambda change: tried[change].score.loss, default=None)
    if best is not None and (loss := tried[best].score.loss) < STALLED * own.score.loss < math.inf:
        details.append(
            f"with {best.name} the loss gets from {figure(own.score.loss)} to {figure(loss)}, and no further"
        )
        fix = f"train for longer with {best.name}, since {steps} steps may be too few to get past a constant prediction"
    return broken(
        NAME,
        Severity.NOTE,
        f"the model has not learnt, and none of {len(tried)} changes to its settings makes it learn in {steps} steps",
        at=trials.step.call_site,
        fix=fix,
        details=[
            f"the loss as written: {_curve(own.losses, steps)}; a constant prediction gives {figure(guess)}",
            *details,
        ],
        evidence={"changes": len(tried), "steps": steps, "loss": own.score.loss, "guess": guess},
        picture=_picture({"as written": own}, steps),
    )


def _curve(losses: list[float], steps: int) -> str:
    """Return the mean of each fifth of the steps."""
    edges = itertools.pairwise(steps * part // POINTS for part in range(POINTS + 1))
    means = [figure(statistics.fmean(losses[start:end])) for start, end in edges if losses[start:end]]
    return ", ".join(means + ["not finite"] * (len(losses) < steps))


def _picture(curves: dict[str, Trial], steps: int) -> Picture:
    values = [loss for each in curves.values() for loss in each.losses + [math.nan] * (steps - len(each.losses))]
    return Picture("Training loss from the same weights", "step", (), tuple(values), curves=tuple(curves))
