"""Choose which operator calls the kernel audit checks, and ask for the tapes on which it sees them."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Hashable
from pathlib import Path

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.tape import regions
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.kernels import AuditCoverage
from gradsleuth.facts.settings import WATCHED_COPY, Settings
from gradsleuth.facts.subjects import Optimizer
from gradsleuth.facts.tape import Phase
from gradsleuth.probes.kernels.auditor import Auditor
from gradsleuth.probes.kernels.compiled import RegionAudit
from gradsleuth.record import folders
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors

# A call is risky if it has an odd layout or half precision, or is of an accelerator, a fused kernel or an extension.
RISKY_FACTOR = 2.0  # Risky calls are audited until this many times the budget's fixed seconds are spent.
PLAIN_ELEMENTS = 1 << 20  # Elements that are copied for one call. A reference needs about 50 bytes for each.
RISKY_ELEMENTS = 1 << 22
THOROUGH_ELEMENTS = 1 << 25  # The same limit under `--audit all`.
MAX_RESTARTS = 3  # Times that another rule's finding makes the audit start again.
MAX_KINDS = 4096  # Kinds of call that are remembered.
FIRST_UPDATES = 3  # Each optimizer's first updates are audited, and then its 4th, 16th, 64th and so on.
EARLY_UPDATES = 16  # After this update, the sampling policy has to afford each of those.
MAX_UPDATES = 48  # Updates that get a tape only for the audit.
MAX_SHAPES = 4  # Shapes of a model's input that are audited, in training and again in evaluation.
MAX_MODELS = 48

NO_DEEP = "no operators are recorded under --no-deep"
_OF_PYTORCH = ("kernel/wrong-result", "kernel/saturated-sum", "kernel/overlapping-arguments")


class AuditSchedule:
    """Each kind of call is audited when it is first seen, and again each time that the run's length has doubled."""

    def __init__(self, clock: StepClock, coverage: AuditCoverage, *, thorough: bool) -> None:
        self.is_thrifty, self.is_thorough = not thorough, thorough
        self.repeats = Budget(Work.REPEAT_AUDIT)
        self._budgets = {phase: Budget(Work.KERNEL_AUDIT) for phase in Phase}
        self._clock, self._coverage = clock, coverage
        self._due: dict[Hashable, int] = {}
        """The step from which each kind of call is to be audited again, or 0 if it is new."""
        self._checked: set[Hashable] = set()

    def wants(self, kind: Hashable, phase: Phase, *, risky: bool) -> bool:
        if kind not in self._due and len(self._due) < MAX_KINDS:
            self._due[kind] = 0
            self._coverage.seen += 1
        if self.is_thorough:
            return True
        due = self._due.get(kind)
        if due is None or due > self._step:
            return False
        return self.repeats.has_room() if due else self._budgets[phase].has_room(RISKY_FACTOR if risky else 1.0)

    def max_elements(self, *, risky: bool) -> int:
        return THOROUGH_ELEMENTS if self.is_thorough else RISKY_ELEMENTS if risky else PLAIN_ELEMENTS

    def spent(self, kinds: list[Hashable], phase: Phase, seconds: float, *, concluded: bool) -> None:
        (self.repeats if all(map(self._due.get, kinds)) else self._budgets[phase]).charge(seconds)
        for kind in filter(self._due.__contains__, kinds):
            self._due[kind] = 2 * self._step
            if concluded:
                self._checked.add(kind)
        self._coverage.checked = len(self._checked)

    def restart(self) -> None:
        self._due, self.is_thrifty = dict.fromkeys(self._due, 0), False
        for budget in (self.repeats, *self._budgets.values()):
            budget.spent = 0.0

    @property
    def _step(self) -> int:
        return max(self._clock.step, self._clock.updates) + 1


class Auditing:
    def __init__(
        self,
        settings: Settings,
        collectors: Collectors,
        coverage: AuditCoverage,
        writer: Writer,
        capture: ErrorBoundary,
    ) -> None:
        self._settings, self._collectors, self._writer = settings, collectors, writer
        self._rules = {name for name in settings.rules if name.startswith("kernel/") and settings.deep}
        self._schedule = AuditSchedule(collectors.clock, coverage, thorough="all" in settings.audit)
        self._boundary = boundary = capture.sibling("kernel audit")
        self._patches = Patches(boundary)
        self._auditor = Auditor(
            collectors.bus,
            collectors.instrumentation,
            collectors.registry,
            self._schedule,
            coverage,
            self._save,
            boundary,
        )
        coverage.skip_reason = "" if settings.deep else NO_DEEP
        self._restarts = self._updates = self._urgent_updates = 0
        self._shapes: dict[tuple[object, bool], set[tuple[int, ...]]] = {}
        self._scratch: Path | None = None
        self._pid = os.getpid()

    def start(self) -> None:
        hooks, publish = self._collectors.hooks, self._collectors.bus.publish
        auditor, boundary = self._auditor, self._boundary
        if self._rules and not internals.is_available("kernel audit", boundary):
            return
        auditor.checks_pytorch = not self._rules.isdisjoint(_OF_PYTORCH)
        auditor.reruns_extensions = "kernel/ignores-layout" in self._rules
        auditor.may_keep_data = "keep-data" in self._settings.audit
        auditor.is_copy = self._settings.entry == WATCHED_COPY
        auditor.may_rerun = rerun = "compiled" in self._settings.audit
        if self._rules - {"kernel/miscompiled"}:
            hooks.inspectors.append(auditor.operator_called)
            hooks.after_pass.append(self.judge_waiting)
            hooks.around_update.append(lambda _, has_ended: self.judge_waiting() if has_ended else None)
            hooks.on_function, hooks.wants_update = auditor.function_called, self._wants_update
            hooks.on_every_operator = auditor.operator_called if "all" in self._settings.audit else None
        if "kernel/miscompiled" in self._rules:
            boundary.run(
                regions.install, self._patches, lambda r: RegionAudit(r, publish, boundary, may_rerun=rerun).enter
            )

    def judge_waiting(self) -> None:
        self._boundary.run(self._auditor.judge_waiting)

    def stop(self) -> None:
        if os.getpid() == self._pid:  # A forked child cannot use its parent's device.
            self.judge_waiting()
        self._boundary.enabled = False
        self._patches.undo()

    def suspect(self) -> None:
        """Audit everything again, because a rule has seen something that a faulty kernel could cause."""
        if self._auditor.checks_pytorch and self._restarts < MAX_RESTARTS and not self._urgent_updates:
            self._restarts, self._urgent_updates = self._restarts + 1, 2
            self._schedule.restart()
            self._collectors.sampling.measure_more(deep=True)

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        """Audit each new input shape. Evaluation uses other kernels, and a smaller last batch other paths in them."""
        if not self._auditor.checks_pytorch or len(self._shapes) > MAX_MODELS:
            return
        shapes = self._shapes.setdefault((batch.model, batch.grad_enabled), set())
        if batch.shape not in shapes and len(shapes) < MAX_SHAPES:
            shapes.add(batch.shape)
            if not batch.grad_enabled:
                self._collectors.model_calls.audit_evaluation()
            elif len(shapes) > 1:
                self._collectors.sampling.tape_more(1)

    def _wants_update(self, optimizer: Optimizer) -> bool:
        self._auditor.optimizer = optimizer
        count, urgent = optimizer.updates + 1, self._urgent_updates
        self._urgent_updates = max(urgent - 1, 0)
        if "all" in self._settings.audit or urgent:
            return True
        is_power_of_four = not count & (count - 1) and count.bit_length() % 2 == 1
        wanted = count <= FIRST_UPDATES or (is_power_of_four and self._schedule.repeats.has_room())
        wanted = wanted and (count <= EARLY_UPDATES or self._collectors.sampling.allows_update_audit())
        self._updates += wanted
        return wanted and self._updates <= MAX_UPDATES

    def _save(self, operator: str, reproducer: str) -> Path:
        if self._writer.folder is None and self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="gradsleuth-"))
        return folders.keep_reproducer(self._writer.folder or self._scratch or Path(), operator, reproducer)
