"""Adam's second moment is zero where its first is not.

Both moments average the same gradients, so exact arithmetic cannot produce this state. Either the squared gradients
have underflowed in half precision, or the state was written wrongly. The update then divides by `eps` alone, and is
huge or NaN. If both moments stay at zero in a hand-written optimizer, its `step()` never stores their new values.

Bad:

    model = model.half()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4)
    for x, y in batches:
        optimizer.zero_grad()
        (0.01 * loss_fn(model(x.half()), y)).backward()
        optimizer.step()

Good:

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-4)
    for x, y in batches:
        optimizer.zero_grad()
        (0.01 * loss_fn(model(x), y)).backward()
        optimizer.step()
"""

import math

from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Optimizer, Parameter, PlotKind, Severity, on
from gradsleuth.rules.loop.scope import OptimizerRule

SHARE = 0.5  # Fraction of the elements that have a first moment. A few underflow in any half-precision run.
BLANK_UPDATES = 8  # Some optimizers warm up for a few updates without their moments.
UPDATES = 3  # Updates in a row. An update that makes the weights NaN or infinite is reported at once.


class ImpossibleState(OptimizerRule):
    name = "update/impossible-state"
    examines = "step of an optimizer with Adam's moments"
    if_absent = "no optimizer keeps Adam's two moments"
    plots = (PlotKind.UPDATES,)
    explains = ("update/not-applied", "update/lost-to-rounding", "gradient/exploding", "gradient/always-zero")
    needs_updates = UPDATES

    def start(self) -> None:
        self._impossible_streaks: BoundedDict[Optimizer, int] = BoundedDict(int)
        self._blank_streaks: BoundedDict[Optimizer, int] = BoundedDict(int)

    @on(MeasuredUpdate)
    def on_measured_update(self, fact: MeasuredUpdate) -> None:
        optimizer = fact.optimizer
        self.examined(count=any(change.has_moments for change in fact.changes.values()))
        impossible = {p: change for p, change in fact.changes.items() if change.impossible_state >= SHARE}
        blank = [parameter for parameter, change in fact.changes.items() if change.blank_state and change.moved]
        self._blank_streaks[optimizer] = self._blank_streaks[optimizer] + 1 if blank else 0
        if self._blank_streaks[optimizer] == BLANK_UPDATES:
            self._report_blank(fact, blank)
        non_finite = any(not math.isfinite(change.distance) for change in impossible.values())
        matrices = [parameter for parameter in impossible if len(parameter.shape) > 1]
        self._impossible_streaks[optimizer] = self._impossible_streaks[optimizer] + 1 if matrices else 0
        site = optimizer.built_at or fact.site
        if not (non_finite or self._impossible_streaks[optimizer] == UPDATES) or self.has_reported(site):
            return
        first = (matrices or list(impossible))[0]
        change, half = impossible[first], first.dtype == "float16"
        self.report(
            Severity.ERROR if non_finite or not half else Severity.WARNING,
            f"{optimizer.kind}'s second moment is zero for {wording.names(impossible)}, while its first is not",
            at=site,
            fix="keep the weights in float32, and use torch.autocast with a GradScaler"
            if half
            else "restore or reset both moments together; if nothing edits them, make the tensor contiguous",
            related=[
                (first.cast_at or first.made_at, f"{first.name} is created or cast here"),
                (fact.site, "the optimizer steps here"),
            ],
            parameters=impossible,
            details=[
                f"this affects {change.impossible_state:.0%} of {first.name} ({first.dtype}), whose weights have size "
                f"{wording.figure(change.size)} and moved by {wording.figure(change.distance)}"
            ],
            evidence={"share": change.impossible_state, "dtype": first.dtype, "distance": change.distance},
        )

    def _report_blank(self, fact: MeasuredUpdate, parameters: list[Parameter]) -> None:
        optimizer = fact.optimizer
        self.report(
            Severity.WARNING,
            f"{optimizer.kind}'s moments stay at zero for {wording.names(parameters)}, despite their gradients",
            at=optimizer.step_at or optimizer.built_at,
            fix="update exp_avg and exp_avg_sq in place, or store the new values in the state",
            related=[(optimizer.built_at, "the optimizer is built here"), (fact.site, "the optimizer steps here")],
            parameters=parameters,
            details=[f"both moments were all zeros after each of {BLANK_UPDATES} steps that moved the weights"],
            evidence={"updates": BLANK_UPDATES, "parameters": len(parameters)},
        )
