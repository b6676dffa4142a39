"""Observe the calls of modules: name them on the tape, and publish each batch and each taped evaluation."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_tracing import CallTracingPolicy
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.sampling import SamplingPolicy
from gradsleuth.capture.core import module_inspection, timer, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data.batches import Batches
from gradsleuth.capture.data.evaluations import Evaluations
from gradsleuth.capture.loop.data_parallel import DataParallel
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.tape import interceptor
from gradsleuth.capture.tape.program import Program
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Evaluation, ModelCall

MAX_CALLS = 16  # On a step that is measured but not traced, this many outermost calls are described.
MAX_LINES = 64  # The usual number of model calls is kept for at most this many lines.
CALL_SECONDS = 4e-6  # The wrapper adds about this much to one call of a module, which is too little to time.


class NewCallDetector:
    """Notices, on steps that are not traced, a model call that the traced steps lacked, such as an evaluation."""

    def __init__(self) -> None:
        self.usual: dict[Site | None, int] = {}
        """The most model calls that each line has made in one traced step."""
        self._calls: Counter[Site | None] = Counter()
        self._step = -1

    def learn(self, step: int, site: Site | None) -> None:
        calls = self._count(step, site)
        if site in self.usual or len(self.usual) < MAX_LINES:
            self.usual[site] = max(self.usual.get(site, 0), calls)

    def is_first_new_call(self, step: int, site: Site | None) -> bool:
        """Count a model call, and return whether it is this step's first beyond the line's usual number."""
        return self._count(step, site) == self.usual.get(site, 0) + 1

    def _count(self, step: int, site: Site | None) -> int:
        if step != self._step:
            self._step = step
            self._calls.clear()
        self._calls[site] += 1
        return self._calls[site]


@dataclass(eq=False)
class ModelCalls:
    _clock: StepClock
    _bus: EventBus
    _hooks: LoopHooks
    _instrumentation: Instrumentation
    _models: Models
    _sampling: SamplingPolicy
    _call_tracing: CallTracingPolicy
    _batches: Batches
    _compared: Evaluations
    _data_parallel: DataParallel
    _evaluations: list[tuple[Recorder, ModelCall]] = field(default_factory=list)
    _detector: NewCallDetector = field(default_factory=NewCallDetector)
    _tape_requested: bool = False
    _audit_requested: bool = False
    _uncharged_calls: int = 0
    _step: int = 0
    _call_in_step: int = 0
    """The index of the latest outermost call within `_step`."""

    def install(self, patches: Patches) -> None:
        self._hooks.on_module_call = self._on_call
        self._hooks.on_grad_off = self._evaluation_may_begin
        self._batches.modes.install(patches, self._evaluation_may_begin)
        self._compared.install(patches)
        self._data_parallel.install(patches)
        patches.observe(DataLoader, "__iter__", self._another_dataset_may_begin)

    def tape_evaluation(self) -> None:
        """Tape the model call whose `Batch` is being published, and publish that tape as an `Evaluation`."""
        self._tape_requested = True

    def audit_evaluation(self) -> None:
        """Tape the model call whose `Batch` is being published, but show it only to the inspectors."""
        self._audit_requested = True

    def end_evaluation(self) -> None:
        evaluations, self._evaluations = self._evaluations, []
        instrumentation = self._instrumentation
        if instrumentation.standalone:
            instrumentation.close_tape()
        for recorder, call in evaluations if instrumentation.tape_boundary.enabled else ():
            with values.unobserved():
                recorder.backlog.finish()
            later = [each for each in recorder.model_calls if each.operators.start >= call.operators.stop]
            if not recorder.skip_reason:
                self._bus.publish(Evaluation(call, recorder.operators[call.operators.start :], later))

    def _evaluation_may_begin(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        idle = not (self._instrumentation.switched_off or self._models.forward_depth or self._instrumentation.tracing)
        wanted = idle and self._call_tracing.wants_evaluation(user_site(), needed=self._compared.wants_more)
        if wanted and self._clock.on_training_thread():
            self._instrumentation.set_tracing(True)

    def _another_dataset_may_begin(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self._compared.wants_more:
            self._evaluation_may_begin(args, kwargs)

    def _on_call(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        module = args[0]
        if "_is_replica" not in vars(module):
            return self._on_module_call(module, args, kwargs)
        observe = functools.partial(self._on_module_call, self._data_parallel.original_of(module), args, kwargs)
        return self._data_parallel.on_call(module, (args[1:], kwargs), observe)

    def _on_module_call(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        instrumentation, models = self._instrumentation, self._models
        if not instrumentation.active and not (instrumentation.detecting_new_calls and self._trace_if_new(module)):
            return None
        self._uncharged_calls += 1
        if models.forward_depth and instrumentation.recorder is None:
            return None  # The outermost call keeps the depth above zero.
        backward = values.in_backward()
        if instrumentation.tapes_another_thread and not backward:
            return None
        if models.forward_depth and not backward:
            instrumentation.drop_full_tape()
        is_outermost = not (models.forward_depth or backward) and module is args[0]
        batch = self._on_outermost_call(module, args[1:], kwargs) if is_outermost else None
        recorder = instrumentation.recorder
        models.forward_depth += 1
        if recorder is None:
            return functools.partial(self._on_return, batch)
        within = recorder.within
        recorder.within = models.layer_call(module, within)
        call = self._tape_call(recorder, module, batch, (args[1:], kwargs))

        def leave(result: object) -> None:
            self._on_return(batch, result)
            recorder.within = within
            if call is not None:
                self._tape_result(recorder, call, result)

        return leave

    def _trace_if_new(self, module: nn.Module) -> bool:
        """Start tracing at this call if it is a new call of a model, and return whether the call is to be observed."""
        # If training calls `forward` directly, no model is known, and so any module with parameters counts.
        is_model = self._batches.is_known_model(module) if self._detector.usual else bool(module._parameters)
        if is_model and not values.in_backward() and self._detector.is_first_new_call(self._clock.step, user_site()):
            self._evaluation_may_begin([], {})
        return self._instrumentation.active

    def _on_return(self, batch: Batch | None, result: object) -> None:
        self._models.forward_depth = max(self._models.forward_depth - 1, 0)
        if batch is not None and result is not FAILED:
            self._hooks.on_model_result(batch, result)
            self._compared.boundary.run(self._compared.call_returns, batch, result)

    def _on_outermost_call(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Batch | None:
        """Publish and return the call's batch, if it is wanted, and open or close a tape."""
        start = timer.now()
        instrumentation, grad_enabled = self._instrumentation, torch.is_grad_enabled()
        with torch._C.DisableTorchFunction():
            self._models.note_called(module)
        ended = instrumentation.recorder is not None and (instrumentation.recorder.stopped or interceptor.is_profiled())
        trains = grad_enabled and module_inspection.is_training(module)
        is_own = instrumentation.recorder is not None and instrumentation.recorder is self._compared.own_tape()
        if ended or ((trains or is_own) and self._batches.model_of(module) is not None):
            self.end_evaluation()
        if ended:
            instrumentation.close_tape()
        batch, self._tape_requested, self._audit_requested = None, False, False
        step = self._clock.step
        self._step, self._call_in_step = step, self._call_in_step + 1 if self._step == step else 0
        wanted = instrumentation.tracing or self._call_in_step < MAX_CALLS
        if wanted and self._clock.on_training_thread() and values.is_real_run() and interceptor.is_untraced():
            batch = self._batches.begin(module, args, kwargs)
        if batch is not None:
            if not instrumentation.detecting_new_calls:
                self._detector.learn(self._clock.step, batch.site)
                instrumentation.note_model(module)
            self._bus.publish(batch)
            for hook in self._hooks.on_model_call:
                hook(batch, module, args, kwargs)
        if not self._call_tracing.charge(timer.now() - start + self._uncharged_calls * CALL_SECONDS):
            instrumentation.set_tracing(False)
        self._uncharged_calls = 0
        instrumentation.model_begins(grad_enabled=grad_enabled)
        if self._tape_requested or self._audit_requested:
            instrumentation.open_standalone_tape()
        if batch is not None:
            self._compared.boundary.run(self._compared.call_begins, batch, module, (args, kwargs))
        return batch

    def _tape_call(
        self, recorder: Recorder, module: nn.Module, batch: Batch | None, inputs: object
    ) -> ModelCall | None:
        parent = recorder.within.parent if recorder.within is not None else None
        first = self._models.first_parameter(module) if parent is None or parent.parent is None else None
        if first is None or recorder.stopped:
            return None
        start = len(recorder.operators)
        call = ModelCall(first.serial, user_site(), torch.is_grad_enabled(), range(start, start), batch)
        recorder.model_calls.append(call)
        if batch is None:
            return call
        call.inputs = [recorder.inspect(tensor, contents=True) for tensor in module_inspection.tensors_of(inputs)]
        if self._tape_requested:
            self._evaluations.append((recorder, call))
        only_evaluates = self._instrumentation.standalone
        if call.grad_enabled and not only_evaluates and recorder.program is None and self._sampling.wants_replay():
            recorder.program = Program()
        return call

    def _tape_result(self, recorder: Recorder, call: ModelCall, result: object) -> None:
        call.operators = range(call.operators.start, len(recorder.operators))
        if call.batch is not None and result is not FAILED and not recorder.stopped:
            with values.unobserved():
                call.outputs = [recorder.describe(tensor) for tensor in module_inspection.tensors_of(result)]
        if self._evaluations and recorder.stopped:
            self.end_evaluation()
