"""Carry out what the rules ask for: more measurement, or a probe whose result goes back to them as a fact."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradsleuth.capture.control.bus import RecordedPass
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.facts import requests
from gradsleuth.facts.base import Fact
from gradsleuth.probes import labels, replay
from gradsleuth.probes.gradcheck import custom_backward
from gradsleuth.watcher.auditing import Auditing
from gradsleuth.watcher.collectors import Collectors

Answerer = Callable[[Any, RecordedPass | None], Fact | None]
"""A function that gets a request, and the copies of the tape that the rule was handling, if it was handling one."""


def answerers(collectors: Collectors, auditing: Auditing, probes: ErrorBoundary) -> dict[type, Answerer]:
    def probe_labels(request: requests.ProbeLabels, _: RecordedPass | None) -> Fact | None:
        samples = collectors.training_batches.samples.get(request.model, {}).get(request.term)
        return None if samples is None else labels.probe(request.model, samples)

    return {
        requests.MeasureMore: lambda request, _: collectors.sampling.measure_more(deep=request.deep),
        requests.AuditKernels: lambda request, _: auditing.suspect(),
        requests.TapeEvaluation: lambda request, _: collectors.model_calls.tape_evaluation(),
        requests.AuditBackward: functools.partial(probes.run, _audit_backward),
        requests.Replay: functools.partial(probes.run, _replay),
        requests.ProbeLabels: functools.partial(probes.run, probe_labels),
    }


def _audit_backward(request: requests.AuditBackward, recorded: RecordedPass | None) -> Fact | None:
    recording = None if recorded is None else recorded.functions.get(request.call)
    return None if recording is None else custom_backward.audit(recording)


def _replay(request: requests.Replay, recorded: RecordedPass | None) -> Fact | None:
    return None if recorded is None or recorded.program is None else replay.run(recorded.program, request)
