"""Updates are too small for the weights' dtype, and are rounded away.

bfloat16 keeps about three digits, so a weight of 0.1 ignores any update below 0.0002. The finding is a warning when
most of the model is affected, and a note for a few tensors, such as normalisation gains.

Bad:

    model = model.bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for x, y in batches:
        train_on(x.bfloat16(), y)

Good:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
"""

import math
from dataclasses import dataclass

from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, Optimizer, PlotKind, Rule, Severity, on

UPDATES = 6  # Updates in a row, at the full learning rate.
LOST_SHARE = 0.75  # Fraction of a tensor's intended update. If less is lost, round-to-nearest makes up for part.
WARNING_SHARE = 0.5  # The finding is a warning if the affected tensors hold this fraction of all weights.
MAX_UPDATES = 24  # Updates at the full learning rate. After these, tiny updates mean that training has converged.


@dataclass
class _Count:
    """How many updates were judged, and how many in a row were lost for some tensors and for most weights."""

    judged: int = 0
    some_lost: int = 0
    most_lost: int = 0


class LostToRounding(Rule):
    name = "update/lost-to-rounding"
    plots = (PlotKind.UPDATES,)
    framework_settings = (FrameworkSetting.PRECISION, FrameworkSetting.LEARNING_RATE)
    needs_updates = UPDATES

    def start(self) -> None:
        self._counts: BoundedDict[Optimizer, _Count] = BoundedDict(_Count)

    def why_not_checked(self) -> str | None:
        if self.run.measured_updates >= UPDATES and all(c.judged < UPDATES for c in self._counts.values()):
            return "needs steps of SGD, Adam or AdamW at their full learning rate"
        return super().why_not_checked()

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        optimizer, count = fact.optimizer, self._counts[fact.optimizer]
        changes = {p: change for p, change in fact.changes.items() if change.intended is not None}
        rate = max((change.rate or 0.0 for change in fact.changes.values()), default=0.0)
        base_rates = (schedule.scheduler.base_rate or 0 for schedule in self.run.schedules.of(optimizer))
        full = max([self.run.peak_rate(optimizer), *base_rates])
        if not changes or count.judged >= MAX_UPDATES or rate < full / 2 or self.run.rate_is_rising(optimizer):
            return
        count.judged += 1
        lost = [parameter for parameter, change in changes.items() if change.rounded_away >= LOST_SHARE]
        elements = {parameter: math.prod(parameter.shape) for parameter in changes}
        share = sum(elements[parameter] for parameter in lost) / max(sum(elements.values()), 1)
        half_precision = [parameter for parameter in lost if parameter.dtype in ("bfloat16", "float16")]
        count.some_lost = count.some_lost + 1 if half_precision else 0
        widespread = share >= WARNING_SHARE and (half_precision or count.most_lost + 1 == count.judged)
        count.most_lost = count.most_lost + 1 if widespread else 0
        site = optimizer.built_at or fact.site
        if count.most_lost != UPDATES and (count.some_lost != UPDATES or self.has_reported(site)):
            return
        lost = half_precision or lost
        example = max(lost, key=elements.__getitem__)
        change = changes[example]
        self.report(
            Severity.WARNING if count.most_lost == UPDATES else Severity.NOTE,
            f"{example.dtype} rounds away the updates of {wording.names(lost)}",
            at=site,
            fix="keep the weights in float32, and use torch.autocast for speed"
            if half_precision
            else "raise the learning rate, or the scale of the loss",
            related=[(example.cast_at, "the weights are cast here"), (fact.site, "the step runs here")],
            parameters=lost,
            details=[
                f"{example.name} should move by {wording.figure(change.intended)} where its weights are about "
                f"{wording.figure(change.size)}, and {change.rounded_away:.0%} of that is lost",
                f"the affected tensors hold {share:.0%} of the weights",
            ],
            evidence={"dtype": example.dtype, "lost": change.rounded_away, "share_of_weights": share},
        )
