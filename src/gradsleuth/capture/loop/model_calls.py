"""Follow the calls of modules: name them on the tape, and tell the rules of each batch and evaluation."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_tracing import CallTracingPolicy
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.sampling import SamplingPolicy
from gradsleuth.capture.core import clock, module_inspection, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.data.batches import Batches
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.new_calls import NewCallDetector
from gradsleuth.capture.tape import interceptor
from gradsleuth.capture.tape.program import Program
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.tape import Evaluation, ModelCall

MAX_CALLS = 16  # Described on a step that is only measured.
CALL_SECONDS = 4e-6  # What the wrapper adds to one module's call, which is too little to time.


@dataclass
class _Evaluating:
    recorder: Recorder
    call: ModelCall


class ModelCalls:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        instrumentation: Instrumentation,
        models: Models,
        sampling: SamplingPolicy,
        call_tracing: CallTracingPolicy,
        batches: Batches,
    ) -> None:
        self._clock, self._bus, self._hooks, self._instrumentation = clock, bus, hooks, instrumentation
        self._models, self._sampling, self._call_tracing, self._batches = models, sampling, call_tracing, batches
        self._evaluating: list[_Evaluating] = []
        self._asked = self._audited = False
        self._calls, self._sentry = 0, NewCallDetector()
        self._unfollowed = (0, 0)
        """A step, and the outermost calls in it."""

    def install(self, patches: Patches) -> None:
        self._hooks.on_module_call = self._called
        self._hooks.on_grad_off = self._evaluation_may_begin
        self._batches.modes.install(patches, self._evaluation_may_begin)

    def tape_evaluation(self) -> None:
        """For the call whose batch the rules are hearing of."""
        self._asked = True

    def audit_evaluation(self) -> None:
        """Likewise, but only the inspectors hear of it."""
        self._audited = True

    def end_evaluation(self) -> None:
        evaluations, self._evaluating = self._evaluating, []
        instrumentation = self._instrumentation
        if instrumentation.standalone:
            instrumentation.close_tape()
        for evaluating in evaluations if instrumentation.tape_boundary.enabled else ():
            recorder, call = evaluating.recorder, evaluating.call
            later = [each for each in recorder.model_calls if each.operators.start >= call.operators.stop]
            self._bus.publish(Evaluation(call, recorder.operators[call.operators.start :], later))

    def _evaluation_may_begin(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        idle = not (self._instrumentation.switched_off or self._models.forward_depth or self._instrumentation.tracing)
        if idle and self._call_tracing.wants_evaluation(user_site()) and self._clock.on_training_thread():
            self._instrumentation.set_tracing(True)

    def _called(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        module = args[0]
        instrumentation, models = self._instrumentation, self._models
        if not instrumentation.active and not (instrumentation.detecting_new_calls and self._is_stranger(module)):
            return None
        self._calls += 1
        if models.forward_depth and instrumentation.recorder is None:
            return None  # The outermost call keeps the depth above zero.
        backward = in_backward()
        if instrumentation.tapes_another_thread and not backward:
            return None
        if models.forward_depth and not backward:
            instrumentation.drop_full_tape()
        batch = self._outermost(module, args[1:], kwargs) if not (models.forward_depth or backward) else None
        recorder = instrumentation.recorder
        models.forward_depth += 1
        if recorder is None:
            return functools.partial(self._returned, batch)
        within = recorder.within
        recorder.within = models.layer_call(module, within)
        call = self._begin(recorder, module, batch, (args[1:], kwargs))

        def leave(result: object) -> None:
            self._returned(batch, result)
            recorder.within = within
            if call is not None:
                self._end(recorder, call, result)

        return leave

    def _is_stranger(self, module: nn.Module) -> bool:
        """If so, following begins with this very call. Training may have called `forward` itself, and no model."""
        is_model = self._batches.knows(module) if self._sentry.usual else bool(module._parameters)
        if is_model and not in_backward() and self._sentry.is_first_stranger(self._clock.step, user_site()):
            self._evaluation_may_begin([], {})
        return self._instrumentation.active

    def _returned(self, batch: Batch | None, result: object) -> None:
        models = self._models
        models.forward_depth = max(models.forward_depth - 1, 0)
        if batch is not None and result is not FAILED:
            self._hooks.on_model_result(batch, result)

    def _outermost(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Batch | None:
        start = clock.now()
        instrumentation, grad_enabled = self._instrumentation, torch.is_grad_enabled()
        with torch._C.DisableTorchFunction():
            self._models.note_called(module)
        ended = instrumentation.recorder is not None and (instrumentation.recorder.dormant or interceptor.is_profiled())
        if ended or (
            grad_enabled and module_inspection.is_training(module) and self._batches.model_of(module) is not None
        ):
            self.end_evaluation()
        if ended:
            instrumentation.close_tape()
        batch, self._asked, self._audited = None, False, False
        self._unfollowed = (self._clock.step, self._unfollowed[1] + 1 if self._unfollowed[0] == self._clock.step else 0)
        wanted = instrumentation.tracing or self._unfollowed[1] < MAX_CALLS
        if wanted and self._clock.on_training_thread() and values.is_real_run() and interceptor.is_untraced():
            batch = self._batches.begin(module, args, kwargs)
        if batch is not None:
            if not instrumentation.detecting_new_calls:
                self._sentry.learn(self._clock.step, batch.site)
                instrumentation.note_model(module)
            self._bus.publish(batch)
        if not self._call_tracing.charge(clock.now() - start + self._calls * CALL_SECONDS):
            instrumentation.set_tracing(False)
        self._calls = 0
        instrumentation.model_begins(grad_enabled=grad_enabled)
        if self._asked or self._audited:
            instrumentation.open_standalone_tape()
        return batch

    def _begin(self, recorder: Recorder, module: nn.Module, batch: Batch | None, given: object) -> ModelCall | None:
        parent = recorder.within.parent if recorder.within is not None else None
        first = self._models.first_parameter(module) if parent is None or parent.parent is None else None
        if first is None or recorder.dormant:
            return None
        start = len(recorder.operators)
        call = ModelCall(first.serial, user_site(), torch.is_grad_enabled(), range(start, start), batch)
        recorder.model_calls.append(call)
        if batch is None:
            return call
        call.inputs = [recorder.inspect(tensor, contents=True) for tensor in module_inspection.tensors_of(given)]
        if self._asked:
            self._evaluating.append(_Evaluating(recorder, call))
        elif call.grad_enabled and recorder.program is None and self._sampling.wants_replay():
            recorder.program = Program()
        return call

    def _end(self, recorder: Recorder, call: ModelCall, result: object) -> None:
        call.operators = range(call.operators.start, len(recorder.operators))
        if call.batch is not None and result is not FAILED and not recorder.dormant:
            with values.unobserved():
                call.outputs = [recorder.describe(tensor) for tensor in module_inspection.tensors_of(result)]
        if self._evaluating and recorder.dormant:
            self.end_evaluation()
