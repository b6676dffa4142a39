"""A parameter has gradients, its optimizer steps, and it does not change.

Either the step never writes to it, as when a hand-written optimizer rebinds a name or a kernel fails on the
tensor's layout, or the program puts the old values back after every step.

Bad:

    start = {name: value.clone() for name, value in model.state_dict().items()}
    for x, y in batches:
        train_on(x, y)
        model.load_state_dict(start)

Good:

    start = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict(start)
    for x, y in batches:
        train_on(x, y)
"""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

from gradsleuth.facts.base import on
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import StateLoaded, WeightsLoaded
from gradsleuth.facts.measurements import MeasuredBackward, MeasuredUpdate, SamplingGap
from gradsleuth.facts.requests import AuditKernels
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule

UPDATES = 5  # For an optimizer whose formula is known.
SUSPICIOUS_UPDATES = 2  # Leaves the kernel audit time to name the cause first.
BLIND_UPDATES = 10  # For any other, which may gather statistics or gradients before it moves.
IGNORED = 0.9  # The share of the intended step that must be missing although the dtype could hold it.
VISIBLE = 1e-4  # A relative step that float32 holds with ease.
SMALLEST_UNDONE = 16  # Elements. A few scalars may rightly be clamped back to their bounds.


class NotApplied(Rule):
    name = "update/not-applied"
    plots = (PlotKind.UPDATES,)
    needs_updates = UPDATES

    def start(self) -> None:
        self._idle: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._undone: WeakKeyDictionary[Parameter, int] = WeakKeyDictionary()
        self._blamed: WeakKeyDictionary[Parameter, Site | None] = WeakKeyDictionary()
        self._moved: dict[Parameter, Site | None] = {}
        self._loaded_at: Site | None = None
        self._episodic = False

    @on(StateLoaded)
    def state_loaded(self, _: StateLoaded) -> None:
        """Test-time adaptation resets the optimizer too, before each batch."""
        self._episodic |= bool(self._moved)

    @on(SamplingGap)
    def gap(self, _: SamplingGap) -> None:
        self._moved = {}

    @on(WeightsLoaded)
    def loaded(self, fact: WeightsLoaded) -> None:
        if not self._moved.keys().isdisjoint(fact.parameters):
            self._loaded_at = fact.site

    @on(MeasuredUpdate)
    def updated(self, fact: MeasuredUpdate) -> None:
        stuck, known = [], True
        for parameter, change in fact.changes.items():
            gradient = fact.before.gradients.get(parameter)
            if change.moved:
                self._moved[parameter] = fact.site
                if self._idle.pop(parameter, 0) and parameter in self._blamed:
                    self.withdraw(self._blamed.pop(parameter))
            if change.moved is not False or not change.rate or not change.trainable:
                continue
            if gradient is None or not gradient.norm or not math.isfinite(gradient.norm):
                continue
            if change.intended is None:
                plain_step = change.rate * gradient.norm / math.sqrt(math.prod(parameter.shape) or 1)
                full_precision = parameter.dtype in ("float32", "float64")
                if self.run.histories[parameter].moved or not full_precision or plain_step < VISIBLE * change.size:
                    continue
            elif change.ignored < IGNORED:
                continue
            self._idle[parameter] = self._idle.get(parameter, 0) + 1
            if self._idle[parameter] == SUSPICIOUS_UPDATES:
                self.send(AuditKernels())
            if self._idle[parameter] == (BLIND_UPDATES if change.intended is None else UPDATES):
                stuck.append(parameter)
                known &= change.intended is not None
        if stuck:
            self._report_stuck(fact, stuck, known)

    @on(MeasuredBackward)
    def passed(self, fact: MeasuredBackward) -> None:
        moved, self._moved = self._moved, {}
        ripe = []
        for parameter in moved:
            count = self._undone.get(parameter, 0)
            undone = parameter in fact.restored and count >= 0 and math.prod(parameter.shape) >= SMALLEST_UNDONE
            self._undone[parameter] = count + 1 if undone else -1  # Once it has kept an update, it learns.
            if self._undone[parameter] == BLIND_UPDATES:
                ripe.append(parameter)
            elif count >= BLIND_UPDATES and not undone and parameter in self._blamed:
                self.withdraw(self._blamed.pop(parameter))
        if ripe and not self._episodic:
            site = self._loaded_at or moved[ripe[0]]
            self._blamed.update(dict.fromkeys(ripe, site))
            self.report(
                Severity.WARNING,
                f"every update of {wording.names(ripe)} is undone before the next step",
                at=site,
                fix="set or load these weights once, before the loop",
                related=[(moved[ripe[0]], "they are updated here"), (fact.site, "and are as before by here")],
                parameters=ripe,
                details=[f"after each of {BLIND_UPDATES} updates they were back at their earlier values, bit for bit"],
                evidence={"updates": BLIND_UPDATES, "parameters": len(ripe)},
            )

    def _report_stuck(self, fact: MeasuredUpdate, stuck: list[Parameter], known: bool) -> None:
        optimizer, first = fact.optimizer, stuck[0]
        stuck = [p for p in fact.changes if p in stuck or (self._blamed.get(p) == fact.site and p in self._blamed)]
        self._blamed.update(dict.fromkeys(stuck, fact.site))
        norm = wording.total(fact.before.gradients[p].norm for p in stuck if p in fact.before.gradients)
        details = [f"gradient norm {wording.figure(norm)} at rate {wording.figure(fact.changes[first].rate)}"]
        if known:
            details[0] += f"; the formula asks for a step of {wording.figure(fact.changes[first].intended)}"
        mover = next((p for p, change in fact.changes.items() if change.distance), None)
        if mover is not None:
            details.append(f"{mover.name} moves by {wording.figure(fact.changes[mover].distance)} in the same step")
        self.report(
            Severity.ERROR if known else Severity.WARNING,
            f"{wording.names(stuck)} had gradients for {self._idle[first]} steps and did not change",
            at=fact.site,
            fix="make the tensor contiguous before the optimizer is built, or try foreach=False and fused=False"
            if known
            else f"make {optimizer.kind}.step() write to each parameter in place, as p.sub_(update) does",
            related=[
                (optimizer.step_at, "its step is defined here"),
                (first.made_at, f"{first.name} is made here"),
            ],
            parameters=stuck,
            details=details,
            evidence={"gradient_norm": norm, "updates": self._idle[first]},
        )
