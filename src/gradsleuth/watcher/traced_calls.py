"""Add to the run trace what each line gives the model and gets back, in training and in evaluation, and the code."""

from __future__ import annotations

import functools
import linecache
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gradsleuth.capture.control.bus import BusStage
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.fingerprint import sources
from gradsleuth.capture.fingerprint.operations import MIN_DATA_ELEMENTS
from gradsleuth.capture.fingerprint.sketches import Sketcher
from gradsleuth.facts.base import on
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.data.evaluations import EvaluationsCompared
from gradsleuth.facts.findings import Place
from gradsleuth.facts.loop import End
from gradsleuth.facts.run_trace import TracedCalls, TracedScore, TracedTensor
from gradsleuth.facts.subjects import Site
from gradsleuth.record.trace_writer import TraceWriter
from gradsleuth.redaction import source_files
from gradsleuth.watcher.collectors import Collectors

MAX_LINES = 32  # The calls from this many lines are kept.
FIRST_STEPS = 4  # A line's calls are kept for this many steps, and then for evaluations each time the steps double.
MAX_TENSORS = 4  # This many of a call's inputs are sketched, and as many of its results.
MAX_ELEMENTS = 1 << 24  # A larger input or result is not sketched.
MAX_CODE = 200_000  # This many characters of the user's modules are kept, which is about 5,000 lines.

_TESTS = f"{os.sep}tests{os.sep}"


@dataclass
class _Line:
    number: int
    kept: int = 0
    kept_at: int = 0
    trains: bool = False


class CallRecorder:
    """Sums up the calls that a line makes between two steps, since only the next step shows what they were for."""

    def __init__(self, collectors: Collectors, file: Callable[[], TraceWriter], boundary: ErrorBoundary) -> None:
        self._clock, self._instrumentation, self._file = collectors.clock, collectors.instrumentation, file
        self._lines: dict[tuple[tuple[Site, ...], bool, bool], _Line] = {}
        self._open: dict[int, tuple[_Line, TracedCalls, Batch]] = {}
        self._sketcher = Sketcher()
        self._latest_with_gradients: _Line | None = None
        self._files: set[str] = set()
        self._room = MAX_CODE
        self._in_tests = False
        """Whether the model is called from a folder of tests. Otherwise a test runner's modules are left out."""
        hooks = collectors.hooks
        hooks.on_model_call.append(functools.partial(boundary.run, self._call_begins))
        hooks.after_model_call.append(functools.partial(boundary.run, self._call_returns))
        hooks.after_pass.append(functools.partial(boundary.run, self._step_ends))
        collectors.bus.subscribe(BusStage.RECORDING, self, boundary)

    def _call_begins(self, batch: Batch, _: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self._open and batch.step != next(iter(self._open.values()))[1].step:
            self._step_ends()
        if _key(batch) not in self._lines and len(self._lines) < MAX_LINES:
            self._lines[_key(batch)] = _Line(len(self._lines))
        if (line := self._lines.get(_key(batch))) is None:
            return
        if batch.grad_enabled:
            self._latest_with_gradients = line
        if line.number not in self._open:
            if line.kept >= FIRST_STEPS and (line.trains or batch.step < 2 * line.kept_at):
                return
            line.kept, line.kept_at = line.kept + 1, batch.step
            places = [Place(*site, source=source_files.line(*site)) for site in batch.stack]
            calls = TracedCalls(batch.step, line.number, places, self._sketches((args, kwargs)))
            calls.layers, calls.training_layers = len(batch.layers), sum(each.training for each in batch.layers)
            self._open[line.number] = line, calls, batch
        calls = self._open[line.number][1]
        calls.samples += batch.shape[0] if batch.shape else 0
        is_read = batch.rows and math.prod(batch.shape) >= MIN_DATA_ELEMENTS * (calls.samples == batch.shape[0])
        calls.digest = (calls.digest + sum(batch.rows)) % 0xFFFFFFFB if is_read and calls.digest is not None else None

    def _call_returns(self, batch: Batch, result: object) -> None:
        line = self._lines.get(_key(batch))
        if line is not None and line.number in self._open:
            _, calls, first = self._open[line.number]
            calls.whole &= self._instrumentation.tracing
            if batch is first:
                calls.outputs = self._sketches(result)

    def _sketches(self, nest: object) -> list[TracedTensor]:
        with values.unobserved():
            tensors = module_inspection.tensors_of(nest)[:MAX_TENSORS]
            readable = (each for each in tensors if each.numel() >= MIN_DATA_ELEMENTS)
            return [self._sketcher.take(each, data=True, largest=MAX_ELEMENTS) for each in readable]

    def _step_ends(self) -> None:
        if self._latest_with_gradients is not None:
            self._latest_with_gradients.trains = True
        for line, _, batch in self._open.values():
            line.trains |= batch.grad_enabled and batch.mode.training
        self._write()

    def _write(self) -> None:
        opened, self._open = self._open, {}
        if not opened:
            return
        with values.unobserved():
            self._sketcher.fetch()
        for line, calls, _ in opened.values():
            calls.evaluates = not line.trains
            self._file().calls(calls)
        is_first = not self._files
        self._in_tests |= any(_TESTS in at.file for _, calls, _ in opened.values() for at in calls.places[:1])
        self._write_code(place.file for _, calls, _ in opened.values() for place in reversed(calls.places))
        if is_first:
            self._write_code(sources.user_modules())

    def _write_code(self, files: Iterable[str]) -> None:
        code: dict[str, str] = {}
        for file in files:
            is_test = _TESTS in file and not self._in_tests
            if not is_test and file not in self._files and len(self._files) < sources.MAX_FILES:
                self._files.add(file)
                text = "".join(linecache.getlines(file)) if self._room else ""
                code[file] = sources.masked(text) if len(text) <= self._room else ""
                self._room -= len(code[file])
        if code:
            self._file().code(code)

    @on(EvaluationsCompared)
    def on_evaluations_compared(self, fact: EvaluationsCompared) -> None:
        for each in fact.comparisons:
            line, score = self._lines.get(_key(each.batch)), each.score
            if line is not None and score is not None and math.isfinite(score.value):
                kind = "balanced accuracy" if score.task.name == "CLASSES" else "R²"
                self._file().score(each.batch.step, line.number, TracedScore(kind, score.value, score.samples))

    @on(End)
    def on_end(self, _: End) -> None:
        if self._clock.step or self._clock.updates:  # A process that does not train has no run trace.
            self._write()
            self._write_code(sources.user_modules())


def _key(batch: Batch) -> tuple[tuple[Site, ...], bool, bool]:
    """One line may serve for training and for evaluation, with another mode or without gradients."""
    return batch.stack, batch.grad_enabled, batch.mode.training
