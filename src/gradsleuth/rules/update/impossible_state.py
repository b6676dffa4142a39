"""Adam's second moment is zero where its first is not.

Both average the same gradients, so that cannot come about by arithmetic. The squares have underflowed in
half precision, or the state was written wrongly. The step then divides by `eps` alone, and is huge or NaN.
Moments that both stay at zero, in a hand-written optimizer, are never written back.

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

from __future__ import annotations

from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.measurements import MeasuredUpdate
from gradsleuth.facts.subjects import Optimizer, Parameter
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, Rule

SHARE = 0.5  # Of a tensor's elements that have a first moment. A few underflow in any half-precision run.
BLANK_UPDATES = 8  # Some optimizers warm up without their moments.
UPDATES = 3  # Unless the first has already ruined the weights.


class ImpossibleState(Rule):
    name = "update/impossible-state"
    plots = (PlotKind.UPDATES,)
    explains = ("update/not-applied", "update/lost-to-rounding", "gradient/exploding", "gradient/always-zero")
    needs_updates = UPDATES

    def start(self) -> None:
        self._strikes: BoundedDict[Optimizer, int] = BoundedDict(int)
        self._blanks: BoundedDict[Optimizer, int] = BoundedDict(int)

    @on(MeasuredUpdate)
    def updated(self, fact: MeasuredUpdate) -> None:
        optimizer = fact.optimizer
        broken = {p: change for p, change in fact.changes.items() if change.impossible_state >= SHARE}
        blank = [parameter for parameter, change in fact.changes.items() if change.blank_state and change.moved]
        self._blanks[optimizer] = self._blanks[optimizer] + 1 if blank else 0
        if self._blanks[optimizer] == BLANK_UPDATES:
            self._report_blank(fact, blank)
        ruined = any(
            change.distance != change.distance or change.distance == float("inf") for change in broken.values()
        )
        matrices = [parameter for parameter in broken if len(parameter.shape) > 1]
        self._strikes[optimizer] = self._strikes[optimizer] + 1 if matrices else 0
        site = optimizer.built_at or fact.site
        if not (ruined or self._strikes[optimizer] == UPDATES) or self.has_reported(site):
            return
        first = (matrices or list(broken))[0]
        change, half = broken[first], first.dtype == "float16"
        self.report(
            Severity.ERROR if ruined or not half else Severity.WARNING,
            f"{optimizer.kind}'s second moment is zero for {wording.names(broken)}, while its first is not",
            at=site,
            fix="keep the weights in float32, and use torch.autocast with a GradScaler"
            if half
            else "restore or reset both moments together; if nothing edits them, make the tensor contiguous",
            related=[
                (first.cast_at or first.made_at, f"{first.name} gets its form here"),
                (fact.site, "it steps here"),
            ],
            parameters=broken,
            details=[
                f"so it is in {change.impossible_state:.0%} of {first.name} ({first.dtype}), which has size "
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
            related=[(optimizer.built_at, "it is built here"), (fact.site, "it steps here")],
            parameters=parameters,
            details=[f"both were all zeros after each of {BLANK_UPDATES} steps that moved the weights"],
            evidence={"updates": BLANK_UPDATES, "parameters": len(parameters)},
        )
