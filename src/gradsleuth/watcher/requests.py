"""Carry out what the rules ask for: more measurement, or a probe whose result goes back to them as a fact."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradsleuth.capture.control.bus import RecordedPass
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.facts.base import Fact
from gradsleuth.facts.requests import (
    AuditBackward,
    AuditKernels,
    MeasureMore,
    ProbeLabels,
    Replay,
    Request,
    TapeEvaluation,
)
from gradsleuth.probes import labels, replay
from gradsleuth.probes.gradcheck import custom_backward
from gradsleuth.watcher.auditing import Auditing
from gradsleuth.watcher.collectors import Collectors


class Requests:
    def __init__(self, collectors: Collectors, auditing: Auditing, probes: ErrorBoundary) -> None:
        self._training_batches = collectors.training_batches
        self._handlers: dict[type, Callable[[Any, RecordedPass | None], Fact | None]] = {
            MeasureMore: lambda request, _: collectors.sampling.measure_more(deep=request.deep),
            AuditKernels: lambda request, _: auditing.suspect(),
            TapeEvaluation: lambda request, _: collectors.model_calls.tape_evaluation(),
            AuditBackward: functools.partial(probes.run, _audit_backward),
            Replay: functools.partial(probes.run, _replay),
            ProbeLabels: functools.partial(probes.run, self._probe_labels),
        }

    def answer(self, request: Request, recorded: RecordedPass | None) -> Fact | None:
        """`recorded` belongs to the tape that the rule was handling. Without it, a request that needs it is dropped."""
        return self._handlers[type(request)](request, recorded)

    def _probe_labels(self, request: ProbeLabels, _: RecordedPass | None) -> Fact | None:
        samples = self._training_batches.samples.get(request.model)
        return None if samples is None else labels.probe(request.model, samples)


def _audit_backward(request: AuditBackward, recorded: RecordedPass | None) -> Fact | None:
    recording = None if recorded is None else recorded.functions.get(request.call)
    return None if recording is None else custom_backward.audit(recording)


def _replay(request: Replay, recorded: RecordedPass | None) -> Fact | None:
    return None if recorded is None or recorded.program is None else replay.run(recorded.program, request)
