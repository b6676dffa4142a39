"""What the rules that explain a spike of the loss have in common."""

import math
from collections import deque
from dataclasses import dataclass, field

from gradsleuth.analysis.loop.rises import MIN_STEPS, Rise
from gradsleuth.analysis.loop.spikes import Cause, Spike
from gradsleuth.facts.units import counted
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Evidence, PlotKind, Related, Rule, Severity, Site, on

SYMPTOMS = ("gradient/exploding", "numerics/divergence", "model/dead-layer")

MAX_SPIKES = 16  # The latest spikes of each loss that are kept.
MAX_LISTED = 4  # A finding lists this many steps or samples.
LEVEL = 1.1  # A loss that is minimised stays below this multiple of its first value, even if it makes no progress.
HABIT = 4  # A loss that jumps this often for the same harmless or unknown reason is like that by nature.


@dataclass
class SpikeFinding:
    spike: Spike
    severity: Severity
    message: str
    fix: str
    places: Related
    """The finding's location, and then its related places. The line of the backward pass is added."""
    details: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=dict)


class SpikeRule(Rule):
    """Judges the recent spikes of a loss together, since one that keeps coming back may be meant."""

    plots = (PlotKind.LOSS,)
    counts_epochs = True
    if_absent = f"no loss has the {MIN_STEPS} steps that it takes to tell a spike"
    causes: tuple[Cause, ...]

    def start(self) -> None:
        self._spikes: BoundedDict[Site | None, deque[Spike]] = BoundedDict(lambda: deque(maxlen=MAX_SPIKES))
        self._shown: BoundedDict[Site | None, dict[Site | None, SpikeFinding]] = BoundedDict(dict)

    def judge(self, spikes: list[Spike]) -> list[SpikeFinding]:
        """Return the findings for the spikes of one loss that have one of the rule's `causes`, oldest first."""
        raise NotImplementedError

    def why_not_checked(self) -> str | None:
        is_unread = self.run.step >= MIN_STEPS and not self.run.flight_recorder.has_losses
        return "the loss is not a single number that gradsleuth can read" if is_unread else None

    def why_passed(self) -> str | None:
        judged = self.run.flight_recorder.judged
        return f"compared the loss of {counted(judged, 'step')} with the steps before" if judged else None

    @on(Spike)
    def on_spike(self, spike: Spike) -> None:
        line = spike.rise.site
        spikes = self._spikes[line]
        if spike not in spikes:
            if spike.cause not in self.causes:
                return
            spikes.append(spike)
        findings = self.judge([each for each in spikes if each.cause in self.causes])
        earlier, shown = self._shown[line], dict[Site | None, SpikeFinding]()
        # A warning stays when its spike is no longer among the latest.
        findings += [e for e in earlier.values() if e.spike not in spikes and e.severity is not Severity.NOTE]
        for finding in sorted(findings, key=lambda each: (each.severity.rank, -each.spike.rise.peak)):
            site = next((site for site, _ in finding.places if site is not None), line)
            if shown.setdefault(site, finding) is finding and (finding != earlier.get(site) or finding.spike is spike):
                self._report(site, finding, [each.spike for each in findings if each.places == finding.places])
        for site in earlier.keys() - shown.keys():
            self.withdraw(site)
        self._shown[line] = shown

    def _report(self, site: Site | None, finding: SpikeFinding, alike: list[Spike]) -> None:
        spike, rise = finding.spike, finding.spike.rise
        others = [each.rise.began.step for each in alike if each is not spike]
        again = [f"the loss also rises on {'steps' if others[1:] else 'step'} {listed(others)}"] if others else []
        changes = [each for each in spike.changes if each.cause is not spike.cause]
        self.report(
            finding.severity,
            finding.message,
            at=site,
            fix=finding.fix,
            related=[*finding.places, (rise.site, "this is the loss")][:4],
            details=[
                *finding.details,
                *(f"also, on step {each.step:,} {each.words}" for each in changes),
                _outcome(rise),
                *again,
            ],
            evidence={
                "cause": spike.cause.value,
                "began_on_step": rise.began.step,
                "recovered_on_step": rise.recovered_on,
                "loss_before": rise.usual.level,
                "peak_loss": abs(rise.peak) if math.isinf(rise.peak) else rise.peak,
                **finding.evidence,
            },
        )


def lasts(rise: Rise) -> bool:
    """Return whether the loss is far above its level for several steps, or above its first value for the first two."""
    usual = rise.usual
    is_high = rise.steps > 1 and min(each.loss for each in rise.readings[:2]) > max(usual.limit, usual.first)
    return is_high or max(rise.plateau, rise.level if rise.steps > 2 else -math.inf) > usual.limit


def is_minimised(rise: Rise) -> bool:
    """Return whether the loss is one that is meant to fall. An adversary's or a policy's goes up and down.

    So does the loss at the points that L-BFGS tries within one update.
    """
    usual, update = rise.usual, rise.began.update
    searches = update is not None and "LBFGS" in update.optimizer.kind
    return usual.positive and usual.level <= LEVEL * usual.first and not (rise.takes_turns or searches)


def rise_in_words(rise: Rise, *, with_step: bool = True) -> str:
    """Return a clause such as "the loss jumps on step 402 and goes from 0.3 to 12"."""
    highest = max(rise.plateau, rise.level) if rise.gradual else rise.peak
    top = wording.figure(highest) if math.isfinite(highest) else "NaN or infinity"
    span, step = f"from {wording.figure(rise.usual.level)} to {top}", rise.began.step
    if rise.gradual:
        return f"the loss turns upward near step {step:,} and climbs {span}"
    return f"the loss jumps on step {step:,} and goes {span}" if with_step else f"the loss jumps {span}"


def listed(numbers: list[int]) -> str:
    """Return a phrase such as "3, 5 and 8", or "3, 5, 8, 13 and 20 more"."""
    words = [f"{number:,}" for number in numbers[:MAX_LISTED]]
    words += [f"{len(numbers) - MAX_LISTED:,} more"] * (len(numbers) > MAX_LISTED)
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _outcome(rise: Rise) -> str:
    if rise.recovered_on is not None:
        later = counted(rise.recovered_on - rise.began.step, "step")
        return f"the loss recovered: it was back near its earlier level on step {rise.recovered_on:,}, after {later}"
    level = wording.figure(rise.level) if math.isfinite(rise.level) else "not finite"
    return f"the loss has not recovered: it is {level} around step {rise.latest[-1].step:,}"
