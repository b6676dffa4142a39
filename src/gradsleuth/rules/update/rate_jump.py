"""The learning rate rises, and the loss blows up.

Updates at too high a rate undo what the model has learnt. The finding is a warning if the rate jumps far above any
that the optimizer has used, or if it climbs to a peak from which the loss does not come back. It is a note if the rise
may be meant: a warm restart, a cycle, a range test, or a higher rate from which the loss recovers.

Bad:

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e3 if 100 <= step < 105 else 1)
    for x, y in batches * 3:
        train_on(x, y)
        scheduler.step()

Good:

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1e-3 if 100 <= step < 105 else 1)
    for x, y in batches * 3:
        train_on(x, y)
        scheduler.step()
"""

import math

from gradsleuth.analysis.code import spike_lines
from gradsleuth.analysis.loop.progress import LEARNT
from gradsleuth.analysis.loop.rate_rises import JUMP, RateRise
from gradsleuth.analysis.loop.rises import Reading, Rise
from gradsleuth.analysis.loop.spikes import Cause, Spike
from gradsleuth.facts.loop import Ending, SchedulerStep
from gradsleuth.rules import spike_rule, wording
from gradsleuth.rules.base import FrameworkSetting, Related, Severity
from gradsleuth.rules.spike_rule import SpikeFinding, SpikeRule

BRIEF = 0.1  # A rate that is back down within this share of the steps so far was no stage of the training.
FAR = 20.0  # A stage of a recipe raises the rate about ten times at most.
STAIRS = 2  # After this many rises in a row, another is part of a warm-up or a search.
PATIENCE = 128  # A loss that has not recovered in this many steps counts as lost, even while the run goes on.
SETTLED = 32  # A range test stops with its highest rate. A training goes on for at least this many steps.
MOST = 0.8  # A loss has lost nearly all of its progress once it is this share of the way back to its first value.


class RateJump(SpikeRule):
    name = "update/rate-jump"
    causes = (Cause.RATE,)
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    explains = spike_rule.SYMPTOMS

    def judge(self, spikes: list[Spike]) -> list[SpikeFinding]:
        rates = {each: each.rate for each in spikes if each.rate is not None and _matters(each.rise, each.rate)}
        is_cyclic = len({rate for spike, rate in rates.items() if spike.rise.recovered_on is not None}) > 1
        return [self._finding(spike, rate, is_cyclic) for spike, rate in rates.items()]

    def _finding(self, spike: Spike, rate: RateRise, is_cyclic: bool) -> SpikeFinding:
        rise, low, high = spike.rise, wording.figure(rate.low), wording.figure(rate.high)
        is_fault = self._is_harmful_jump(rise, rate) if rate.is_jump else not is_cyclic and self._ruins(rise, rate)
        which = f"the learning rate of parameter group {rate.group}" if rate.group else "the learning rate"
        if rate.is_jump:
            factor = f"{rate.high / rate.low:,.0f}"
            change = f"{which} rises {factor} times on step {rate.first_step:,}, from {low} to {high}"
        else:
            change = f"{which} rises from {low} to {high} by step {rate.last_step:,}"
        details = []
        if rate.is_jump and (last := _usual_until(rise, rate)):
            details.append(
                f"the loss was still {wording.figure(last.loss)} on step {last.step:,}, and rose only after the update "
                "at the new rate, so the cause is in the update and not in the data"
            )
        if rate.high <= JUMP * rate.earlier_peak and rate.earlier_peak > rate.low:
            peak = wording.figure(rate.earlier_peak)
            details.append(f"the rate has been {peak} before, so this may be a warm restart or a cycle")
        elif rate.is_jump:
            details.append(f"the rate had never been above {wording.figure(rate.earlier_peak)}")
        elif rate.last_step + SETTLED > rise.latest[-1].step:
            details.append("the rate is still rising, as it does in a range test or a warm-up")
        if rate.is_jump and rate.fell_on is not None:
            details.append(f"the rate is back down on step {rate.fell_on:,}")
        fix = f"correct the rate that is set for step {rate.first_step:,}, or raise it gradually and less far"
        if not rate.is_jump:
            update = rise.began.update
            rates = update.rates if update is not None and update.optimizer is rate.optimizer else ()
            then = wording.figure(rates[rate.group]) if rate.group < len(rates) else high
            details.insert(0, f"the rate was {then} when the loss began to rise")
            fix = f"keep the learning rate well below {then}, or clip the gradients"
        return SpikeFinding(
            spike,
            Severity.WARNING if is_fault else Severity.NOTE,
            f"{change}, and {spike_rule.rise_in_words(rise)}",
            fix if is_fault else f"if the rise is not meant, {fix}",
            _places(rate),
            details,
            {"rate_before": rate.low, "rate": rate.high, "rate_rose_on_step": rate.first_step},
        )

    def _is_harmful_jump(self, rise: Rise, rate: RateRise) -> bool:
        # A new stage may bring both a higher rate and harder data, and then the loss does not wait for an update.
        if rate.high < JUMP * rate.earlier_peak or not (_usual_until(rise, rate) or self._is_useless(rise)):
            return False
        is_brief = rate.fell_on is not None and rate.fell_on - rate.first_step <= BRIEF * rate.first_step
        usual, top, is_far = rise.usual, max(rise.plateau, rise.level), rate.high >= FAR * rate.earlier_peak
        is_lost = self._is_lost(rise, usual.limit)
        if rate.stair >= STAIRS or not spike_rule.is_minimised(rise):
            return is_far and (is_brief or is_lost or math.isinf(top))
        # A model that has learnt little, as in a warm-up at a tiny rate, has little to lose.
        is_wrecked = top > usual.first and (usual.level < LEARNT * usual.first or math.isinf(top))
        return is_brief or is_lost or (is_far and is_wrecked)

    def _ruins(self, rise: Rise, rate: RateRise) -> bool:
        """Return whether a rate that grew step by step has left the model about as bad as it began, for good."""
        usual = rise.usual
        is_new = rate.high > rate.earlier_peak and rate.stair < STAIRS
        went_on = rise.latest[-1].step - rate.last_step >= SETTLED
        # The rate of a cycle comes down again, and the loss with it, so only the end of the run can tell.
        is_told = self.run.ending is Ending.COMPLETED or rate.fell_on is None
        level = max(usual.limit, usual.level + MOST * (usual.first - usual.level))
        return is_new and went_on and is_told and self._is_lost(rise, level) and self._is_useless(rise)

    def _is_useless(self, rise: Rise) -> bool:
        """Return whether the model is now no better than guessing, which a growing weight in the loss cannot cause."""
        return math.isinf(rise.level) or any(curve.fell_back for curve in self.run.progress.of(rise.site))

    def _is_lost(self, rise: Rise, level: float) -> bool:
        has_had_time = rise.steps >= (SETTLED if self.run.ending is Ending.COMPLETED else PATIENCE)
        return has_had_time and rise.recovered_on is None and rise.level > level


def _matters(rise: Rise, rate: RateRise) -> bool:
    """A loss that goes up and down by nature shows nothing about a rate that the optimizer has used before."""
    is_new = rate.is_jump and rate.high >= JUMP * rate.earlier_peak
    return spike_rule.lasts(rise) and (is_new or (spike_rule.is_minimised(rise) and not rise.in_aftermath))


def _usual_until(rise: Rise, rate: RateRise) -> Reading | None:
    """Return the last loss before the first update at the new rate, if that was still a usual one."""
    last = next((each for each in reversed(rise.before) if each.step <= rate.first_step), None)
    is_usual = last is not None and last.loss <= rise.usual.level + rise.usual.margin / 2
    return last if is_usual and not rise.gradual else None


def _places(rate: RateRise) -> Related:
    optimizer, set_by = rate.optimizer, rate.set_by
    writes = spike_lines.rate_writes([rate.site, optimizer.built_at])
    by_hand = [(site, "a learning rate is written here") for site in writes[:2]]
    if isinstance(set_by, SchedulerStep):
        scheduler = set_by.scheduler
        return [
            (scheduler.built_at, f"this {scheduler.kind} sets the rate"),
            (spike_lines.schedule(scheduler), "this computes the rate"),
            *by_hand[:1],
            (set_by.site, "the scheduler steps here"),
        ]
    if set_by is not None:
        return [(set_by.site, "the rate is loaded here")]
    return [*by_hand, (rate.site, "the optimizer steps here"), (optimizer.built_at, "the optimizer is built here")]
