"""Follow the calls of modules: name them on the tape, and tell the rules of each batch and evaluation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradsleuth.capture.control.scene import Scene
from gradsleuth.capture.core import clock, module_inspection, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.data.batches import Batches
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
    def __init__(self, scene: Scene, batches: Batches) -> None:
        self.on_result: Callable[[Batch, object], None] = lambda batch, result: None
        """Told what each described call returns."""
        self._scene, self._batches = scene, batches
        self._evaluating: list[_Evaluating] = []
        self._asked = self._audited = False
        self._calls, self._sentry = 0, NewCallDetector()
        self._unfollowed = (0, 0)
        """A step, and the outermost calls in it."""

    def install(self, patches: Patches) -> None:
        self._scene.attention.on_module_call = self._called
        self._scene.attention.on_grad_off = self._evaluation_may_begin
        self._batches.modes.install(patches, self._evaluation_may_begin)

    def tape_evaluation(self) -> None:
        """For the call whose batch the rules are hearing of."""
        self._asked = True

    def audit_evaluation(self) -> None:
        """Likewise, but only the inspectors hear of it."""
        self._audited = True

    def end_evaluation(self) -> None:
        evaluations, self._evaluating = self._evaluating, []
        attention = self._scene.attention
        if attention.aside:
            attention.close_tape()
        for evaluating in evaluations if attention.tape_boundary.enabled else ():
            recorder, call = evaluating.recorder, evaluating.call
            later = [each for each in recorder.model_calls if each.operators.start >= call.operators.stop]
            self._scene.emit(Evaluation(call, recorder.operators[call.operators.start :], later))

    def _evaluation_may_begin(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        scene = self._scene
        idle = not (scene.attention.relaxed or scene.models.forward_depth or scene.attention.following)
        if idle and scene.budget.following.wants_evaluation(user_site()) and scene.on_our_thread():
            scene.attention.follow(True)

    def _called(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scene, module = self._scene, args[0]
        attention, models = scene.attention, scene.models
        if not attention.active and not (attention.on_guard and self._is_stranger(module)):
            return None
        self._calls += 1
        if models.forward_depth and attention.recorder is None:
            return None  # The outermost call keeps the depth above zero.
        backward = in_backward()
        if attention.tapes_another_thread and not backward:
            return None
        if models.forward_depth and not backward:
            attention.drop_full_tape()
        batch = self._outermost(module, args[1:], kwargs) if not (models.forward_depth or backward) else None
        recorder = attention.recorder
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
        scene = self._scene
        is_model = self._batches.knows(module) if self._sentry.usual else bool(module._parameters)
        if is_model and not in_backward() and self._sentry.is_first_stranger(scene.step, user_site()):
            self._evaluation_may_begin([], {})
        return scene.attention.active

    def _returned(self, batch: Batch | None, result: object) -> None:
        models = self._scene.models
        models.forward_depth = max(models.forward_depth - 1, 0)
        if batch is not None and result is not FAILED:
            self.on_result(batch, result)

    def _outermost(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Batch | None:
        scene, start = self._scene, clock.now()
        attention, grad_enabled = scene.attention, torch.is_grad_enabled()
        with torch._C.DisableTorchFunction():
            scene.models.note_called(module)
        ended = attention.recorder is not None and (attention.recorder.dormant or interceptor.is_profiled())
        if ended or (
            grad_enabled and module_inspection.is_training(module) and self._batches.model_of(module) is not None
        ):
            self.end_evaluation()
        if ended:
            attention.close_tape()
        batch, self._asked, self._audited = None, False, False
        self._unfollowed = (scene.step, self._unfollowed[1] + 1 if self._unfollowed[0] == scene.step else 0)
        wanted = attention.following or self._unfollowed[1] < MAX_CALLS
        if wanted and scene.on_our_thread() and values.is_real_run() and interceptor.is_untraced():
            batch = self._batches.begin(module, args, kwargs)
        if batch is not None:
            if not attention.on_guard:
                self._sentry.learn(scene.step, batch.site)
                attention.called_models.add(id(module))
            scene.emit(batch)
        if not scene.budget.following.charge(clock.now() - start + self._calls * CALL_SECONDS):
            attention.follow(False)
        self._calls = 0
        if grad_enabled or attention.on_every_operator or (attention.measuring and attention.expects_training):
            attention.expects_training = False
            attention.open_tape()
        if self._asked or self._audited:
            attention.open_aside()
        return batch

    def _begin(self, recorder: Recorder, module: nn.Module, batch: Batch | None, given: object) -> ModelCall | None:
        parent = recorder.within.parent if recorder.within is not None else None
        first = self._scene.models.first_parameter(module) if parent is None or parent.parent is None else None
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
        elif call.grad_enabled and recorder.program is None and self._scene.budget.wants_program():
            recorder.program = Program()
        return call

    def _end(self, recorder: Recorder, call: ModelCall, result: object) -> None:
        call.operators = range(call.operators.start, len(recorder.operators))
        if call.batch is not None and result is not FAILED and not recorder.dormant:
            with values.unobserved():
                call.outputs = [recorder.describe(tensor) for tensor in module_inspection.tensors_of(result)]
        if self._evaluating and recorder.dormant:
            self.end_evaluation()
