"""Write the run trace that `gradsleuth compare` aligns, at steps that do not depend on how fast the run is."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gradsleuth.capture.control.bus import BusStage, EventBus
from gradsleuth.capture.control.sampling import GUARANTEED_TAPES, TAPES
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.fingerprint import conditions, updates
from gradsleuth.capture.fingerprint.operations import Operations
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.findings import Place
from gradsleuth.facts.loop import Backward, End, LateLosses, Update
from gradsleuth.facts.run_trace import Plain
from gradsleuth.facts.settings import Settings
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase, Tape
from gradsleuth.record.trace_writer import TraceWriter
from gradsleuth.record.writer import Writer
from gradsleuth.redaction import source_files
from gradsleuth.watcher.collectors import Collectors

MAX_OPERATIONS = 10_000  # The total for tapes not requested by `--deep-at`. It costs about 2 MB and a few seconds.
MAX_ELEMENTS = 1 << 25  # Once this many elements have been sketched, only requested tapes are begun.
SPARE_OPERATIONS = 1_000  # Until this many operations are kept, opening tapes beyond the guaranteed ones are kept too.
OPENING_UPDATES = 2  # Each optimizer's first update creates its state, and the second uses it. Both are sketched.
MAX_OPTIMIZERS = 8
MAX_GROUPS = 8  # The options of this many parameter groups of one optimizer are kept.
MAX_BATCH_SIZES = 64  # This many different sizes of a model's input are remembered for one step.
MAX_WAITING = 4096  # At most this many readings wait for their losses to arrive from an accelerator.
DIGEST_STEPS = 1 << 14  # No batch digests are kept after this step, because later steps are traced only by chance.


class _AtEachUpdate(NamedTuple):
    call: Callable[[], None]

    @on(Update)
    def on_update(self, _: Update) -> None:
        self.call()


class TraceRecorder:
    def __init__(self, settings: Settings, collectors: Collectors, writer: Writer, boundary: ErrorBoundary) -> None:
        self._clock, self._hooks, self._instrumentation = collectors.clock, collectors.hooks, collectors.instrumentation
        self._registry, self._models = collectors.registry, collectors.models
        self._writer, self._boundary = writer, boundary
        self._requested_steps = frozenset(settings.deep_at)
        self._file: TraceWriter | None = None
        self._operations: Operations | None = None
        self._operations_kept = self._elements = self._optimizers = self._next_weights = 0
        self._tape: Tape | None = None
        self._updates: IdentityMap[Any, int] = IdentityMap()
        self._whole_step: updates.WholeStep | None = None
        self._settings: dict[str, Plain] = {}
        self._generator: int | None = None
        self._learning_rate: float | None = None
        self._batch_digest: int | None = None
        self._batch_sizes: set[int] = set()
        self._waiting: list[tuple[Any, ...]] = []
        self._unwritten: list[Callable[[], None]] = []
        """These write sketches that may still be on an accelerator, once the step's measurements have fetched them."""
        self._hooks.inspectors.append(self._inspect)
        self._hooks.around_update.append(lambda _, has_ended: boundary.run(self._write_sketches) if has_ended else None)
        self._hooks.after_pass.append(self._after_pass)
        self._hooks.before_update.append(functools.partial(boundary.run, self._update_begins))
        self._clock.wake_ups.append(self._next_step)

    def _next_step(self) -> float:
        return self._next_weights + 1 if self._is_on() and self._boundary.enabled else math.inf

    def start(self, bus: EventBus, folder: Path) -> None:
        self._folder = folder
        bus.subscribe(BusStage.RECORDING, self, self._boundary)
        # This stage is never buffered, so the new weights are sketched in time to be fetched with their measurement.
        bus.subscribe(BusStage.SAMPLING, _AtEachUpdate(self._update_ends), self._boundary)

    def file(self) -> TraceWriter:
        """Return the writer of this process. Only training opens a file, so a dataloader's worker has none."""
        if self._file is None or self._file.pid != os.getpid():
            self._file, self._next_weights = TraceWriter(self._folder, conditions.rank()), 0
        return self._file

    def _step(self) -> int:
        """Return the step count, or the update count for a loop that gets its gradients without a backward pass."""
        return self._clock.step or self._clock.updates

    def _is_on(self) -> bool:
        return self._writer.folder is not None and (self._file is None or self._file.working)

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        if batch.shape and len(self._batch_sizes) < MAX_BATCH_SIZES:
            self._batch_sizes.add(batch.shape[0] if batch.shape[1:] else 1)
        if not batch.grad_enabled:
            return
        if self._batch_digest is None and not batch.step and not self._settings:
            self._settings = {"batch shape": str(list(batch.shape)), "autocast": conditions.autocast()}
            self._generator = conditions.generator()
        if self._batch_digest is None and batch.step < DIGEST_STEPS:
            self._batch_digest = batch.digest

    @on(Backward)
    def on_backward(self, fact: Backward) -> None:
        # The modulus makes the digest exact in float32.
        digest = None if self._batch_digest is None else float(self._batch_digest % 16_777_213)
        line = None if fact.site is None else fact.site.line
        if (self._waiting or (fact.on_device and fact.loss is None)) and len(self._waiting) < MAX_WAITING:
            self._waiting.append((fact.step, fact.loss, self._learning_rate, digest, line))
        else:
            if self._waiting:
                self.on_late_losses(LateLosses([]))
            self.file().reading(fact.step, fact.loss, self._learning_rate, digest, line)
        self._learning_rate = self._batch_digest = None

    @on(LateLosses)
    def on_late_losses(self, fact: LateLosses) -> None:
        """Write the steps up to the latest loss that has arrived, or with none all of them."""
        late = {each.step: each.loss for each in fact.losses}
        count = sum(step <= fact.losses[-1].step for step, *_ in self._waiting) if late else len(self._waiting)
        waiting, self._waiting = self._waiting[:count], self._waiting[count:]
        for step, loss, *others in waiting:
            self.file().reading(step, late.get(step, loss), *others)

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        self._tape = None if tape.refused else tape

    def _after_pass(self) -> None:
        """Do the larger jobs here, so that their time is not charged to the budget for measuring."""
        tape, operations, self._tape, self._operations = self._tape, self._operations, None, None
        self._boundary.run(self._write_sketches)
        if tape is not None and operations is not None and operations.taped is tape.operators and self._is_on():
            self._boundary.run(self._write_tape, tape, operations)
        self._batch_sizes.clear()
        step = self._clock.step
        if (step > self._next_weights or step in self._requested_steps) and self._is_on():
            self._boundary.run(self._write_weights, step - 1)

    def _write_weights(self, steps: int) -> None:
        """Sketch the weights. This is scheduled after 0, 1, 2, 3, 4, 6, 8, 12, 16 steps and so on."""
        file, is_first = self.file(), not self._next_weights
        weights = updates.WeightSketches(self._registry, self._models, first=is_first)
        if is_first:
            settings = self._settings | {"seed": conditions.seed()}
            file.conditions(1, weights.environment, settings, generator=self._generator)
        self._write_later(lambda: file.weights(steps, operands) if (operands := weights.finish()) else None)
        spacing = 1 << max(steps.bit_length() - 2, 0)
        self._next_weights = (steps // spacing + 1) * spacing

    def _write_later(self, write: Callable[[], None]) -> None:
        self._unwritten.append(write)
        if not self._instrumentation.measuring or self._registry.training_device().type == "cpu":
            self._write_sketches()

    def _write_sketches(self) -> None:
        while self._unwritten:
            self._unwritten.pop(0)()

    def _inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        instrumentation = self._instrumentation
        if instrumentation.recorder is None or instrumentation.standalone or not self._is_on():
            return None
        if self._operations is None or self._operations.taped is not instrumentation.recorder.operators:
            step = self._clock.step + 1
            opening = step <= GUARANTEED_TAPES or (step <= TAPES and self._operations_kept < SPARE_OPERATIONS)
            has_room = self._operations_kept < MAX_OPERATIONS and self._elements < MAX_ELEMENTS
            if step not in self._requested_steps and not (opening and has_room):
                return None
            limit = None if step in self._requested_steps else MAX_OPERATIONS - self._operations_kept
            self._operations = Operations(instrumentation.recorder.operators, limit)
        leave = self._boundary.run(self._operations.before, entry, operator, args, kwargs)
        return None if leave is None else functools.partial(self._boundary.run, leave)

    def _write_tape(self, tape: Tape, operations: Operations) -> None:
        nodes, found = {node.sequence: node for node in tape.nodes}, operations.finish(tape.roots, self._batch_sizes)
        for entry, operation in found:
            node = nodes.get(entry.sequence or 0) if entry.phase is Phase.BACKWARD else None
            creator = node if node is not None and node.site is not None else entry
            operation.place, operation.module = _place(creator.site), creator.module
        self._operations_kept += len(found)
        self._elements += operations.sketcher.elements
        self.file().tape(tape.step, [operation for _, operation in found], cut=operations.truncated)

    def _update_begins(self, optimizer: Any) -> None:
        count = self._updates.get(optimizer)
        self._whole_step = None
        if count is None and self._optimizers >= MAX_OPTIMIZERS:
            return
        requested = self._step() in self._requested_steps or self._step() + 1 in self._requested_steps
        if ((count or 0) < OPENING_UPDATES or requested) and self._is_on():
            if count is None:
                self._write_options(optimizer)
            self._updates.set(optimizer, (count or 0) + 1)
            self._whole_step = updates.WholeStep(self._registry, optimizer)

    def _update_ends(self) -> None:
        if self._whole_step is not None:
            self._whole_step.note_result()

    def _write_options(self, optimizer: Any) -> None:
        self._optimizers += 1
        label = "optimizer" if self._optimizers == 1 else f"optimizer {self._optimizers}"
        groups = optimizer.param_groups[:MAX_GROUPS]
        settings: dict[str, Plain] = {label: type(optimizer).__name__}
        for number, group in enumerate(groups):
            prefix = f"{label}, group {number + 1}" if number else label
            settings |= {f"{prefix}: {key}": value for key, value in conditions.options(optimizer, group).items()}
        implementations = ", ".join(dict.fromkeys(map(conditions.implementation, groups)))
        self.file().conditions(max(self._clock.step, 1), {f"{label} implementation": implementations}, settings)

    @on(Update)
    def on_update(self, fact: Update) -> None:
        if fact.rates:
            self._learning_rate = (self._learning_rate or 0.0) + sum(fact.rates)
        whole_step, self._whole_step = self._whole_step, None
        if whole_step is not None:
            self._write_later(functools.partial(self._write_update, whole_step, self._step(), _place(fact.site)))

    def _write_update(self, whole_step: updates.WholeStep, step: int, place: Place | None) -> None:
        operations = whole_step.finish()
        for operation in operations:
            operation.place = place
        self.file().update(step, operations)

    @on(End)
    def on_end(self, _: End) -> None:
        if self._file is not None and self._is_on():
            self.on_late_losses(LateLosses([]))
            self._write_weights(self._step())
            self._write_sketches()
            self.file().end(self._step())


def _place(site: Site | None) -> Place | None:
    return None if site is None else Place(site.file, site.line, source=source_files.line(*site))
