"""Choose which calls the kernel audit checks, and open the windows in which it sees them."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Hashable
from pathlib import Path

from gradsleuth.capture.core import clock, internals
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.tape import regions
from gradsleuth.facts.base import Fact
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.kernels import AuditCoverage
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Optimizer
from gradsleuth.facts.tape import Phase
from gradsleuth.probes.kernels.auditor import Auditor
from gradsleuth.probes.kernels.compiled import RegionAudit
from gradsleuth.record import folders
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors
from gradsleuth.watcher.sampling import SamplingPolicy

PLAIN_SECONDS = 0.25  # Of processor time, for each of forward, backward and the optimizer.
RISKY_SECONDS = 0.5  # Likewise: odd layouts, half precision, accelerators, fused kernels and extensions.
REPEAT_SECONDS = 0.15  # For kinds of call that have passed before. Warm-up and zero initialisation hide faults.
SHARE = 0.002  # Of the run's time, on top of each.
SUSPICIONS = 3  # Each starts the audit afresh.
PLAIN_ELEMENTS = 1 << 20  # Copied for one call. A reference needs about 50 bytes for each.
RISKY_ELEMENTS = 1 << 22
THOROUGH_ELEMENTS = 1 << 25
MAX_KINDS = 4096  # Remembered.
FIRST_UPDATES = 3  # Of each optimizer, and then its 4th, 16th, 64th and so on.
EARLY_UPDATES = 16  # After which a slow model has to earn them.
MAX_WINDOWS = 48  # Opened for optimizers' steps alone.
MAX_SHAPES = 4  # Of a model's input, for training and again for evaluation.

_OF_PYTORCH = ("kernel/wrong-result", "kernel/saturated-sum", "kernel/overlapping-arguments")


class AuditSchedule:
    def __init__(self, attachment: Collectors, *, thorough: bool) -> None:
        self.coverage = AuditCoverage()
        self.is_thrifty = not thorough
        self._scene, self._thorough = attachment.scene, thorough
        self._age = clock.Age()
        self._due: dict[Hashable, int] = {}
        """The clock from which each kind of call is to be checked again."""
        self._checked: set[Hashable] = set()
        self._spent: Counter[Phase | None] = Counter()
        """In microseconds. None stands for repeats."""

    def wants(self, kind: Hashable, phase: Phase, *, risky: bool) -> bool:
        if kind not in self._due and len(self._due) < MAX_KINDS:
            self._due[kind] = 0
            self.coverage.seen += 1
        if self._thorough:
            return True
        due = self._due.get(kind)
        if due is None or due > self._clock:
            return False
        return self.can_repeat() if due else self._can_afford(phase, RISKY_SECONDS if risky else PLAIN_SECONDS)

    def can_repeat(self) -> bool:
        return self._can_afford(None, REPEAT_SECONDS)

    def most_elements(self, *, risky: bool) -> int:
        return THOROUGH_ELEMENTS if self._thorough else RISKY_ELEMENTS if risky else PLAIN_ELEMENTS

    def spent(self, kinds: list[Hashable], phase: Phase, seconds: float, *, concluded: bool) -> None:
        self._spent[None if all(map(self._due.get, kinds)) else phase] += int(seconds * 1e6)
        for kind in filter(self._due.__contains__, kinds):
            self._due[kind] = 2 * self._clock
            if concluded:
                self._checked.add(kind)
        self.coverage.checked = len(self._checked)

    def start_afresh(self) -> None:
        self._due = dict.fromkeys(self._due, 0)
        self._spent.clear()
        self.is_thrifty = False

    @property
    def _clock(self) -> int:
        return max(self._scene.step, self._scene.updates) + 1

    def _can_afford(self, account: Phase | None, fixed: float) -> bool:
        return self._spent[account] / 1e6 < fixed + SHARE * self._age()


class Auditing:
    def __init__(self, settings: Settings, attachment: Collectors, sampling: SamplingPolicy, writer: Writer) -> None:
        self._settings, self._attachment, self._sampling, self._writer = settings, attachment, sampling, writer
        self._rules = {name for name in settings.rules if name.startswith("kernel/") and settings.deep}
        self._agenda = AuditSchedule(attachment, thorough="all" in settings.audit)
        self._patches = Patches(attachment.scene.boundary.sibling("kernel audit"))
        self._auditor = Auditor(attachment.scene, self._agenda, self._keep, self._patches.boundary)
        self.coverage.skip_reason = "" if settings.deep else "deep steps are switched off"
        self._suspicions = self._windows = self._urgent = 0
        self._shapes: dict[tuple[object, bool], set[tuple[int, ...]]] = {}
        self._scratch: Path | None = None

    @property
    def coverage(self) -> AuditCoverage:
        return self._agenda.coverage

    def start(self) -> None:
        scene, auditor, boundary = self._attachment.scene, self._auditor, self._patches.boundary
        if self._rules and not internals.offered("kernel audit", boundary):
            return
        auditor.checks_pytorch = not self._rules.isdisjoint(_OF_PYTORCH)
        auditor.reruns_extensions = "kernel/ignores-layout" in self._rules
        auditor.may_rerun = may_rerun = "compiled" in self._settings.audit
        if self._rules - {"kernel/miscompiled"}:
            scene.attention.inspectors.append(auditor.operator_called)
            scene.attention.on_function, scene.attention.wants_update = auditor.function_called, self._wants_update
            scene.attention.on_every_operator = auditor.operator_called if "all" in self._settings.audit else None
        if "kernel/miscompiled" in self._rules:
            boundary.run(
                regions.install,
                self._patches,
                lambda r: RegionAudit(r, scene.emit, boundary, may_rerun=may_rerun).enter,
            )

    def stop(self) -> None:
        self._patches.boundary.enabled = False
        self._patches.undo()

    def suspect(self) -> None:
        """Another rule has seen something that a faulty kernel could cause."""
        if self._auditor.checks_pytorch and self._suspicions < SUSPICIONS and not self._urgent:
            self._suspicions, self._urgent = self._suspicions + 1, 2
            self._agenda.start_afresh()
            self._sampling.keep_looking(deep=True)

    def hear(self, fact: Fact) -> None:
        """Evaluation takes other kernels, and a last, smaller batch other routes through them."""
        if type(fact) is not Batch or not self._auditor.checks_pytorch or len(self._shapes) > MAX_WINDOWS:
            return
        shapes = self._shapes.setdefault((fact.model, fact.grad_enabled), set())
        if fact.shape not in shapes and len(shapes) < MAX_SHAPES:
            shapes.add(fact.shape)
            if not fact.grad_enabled:
                self._attachment.feed.calls.audit_evaluation()
            elif len(shapes) > 1:
                self._sampling.tape_once()

    def _wants_update(self, optimizer: Optimizer) -> bool:
        self._auditor.optimizer = optimizer
        count, urgent = optimizer.updates + 1, self._urgent
        self._urgent = max(urgent - 1, 0)
        if "all" in self._settings.audit or urgent:
            return True
        is_power_of_four = not count & (count - 1) and count.bit_length() % 2
        wanted = count <= FIRST_UPDATES or (is_power_of_four and self._agenda.can_repeat())
        wanted = wanted and (count <= EARLY_UPDATES or self._sampling.grants_window())
        self._windows += bool(wanted)
        return bool(wanted) and self._windows <= MAX_WINDOWS

    def _keep(self, operator: str, reproducer: str) -> Path:
        if self._writer.folder is None and self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="gradsleuth-"))
        return folders.keep_reproducer(self._writer.folder or self._scratch or Path(), operator, reproducer)
