"""Observe backward passes, which drive the step clock. However one is started, it calls `_engine_run_backward`."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

import torch

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core.frames import OWN_FRAMES, user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.data.training_batches import TrainingBatches
from gradsleuth.capture.loop.model_calls import ModelCalls
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.loop.pass_measurement import PassMeasurer, PassStart
from gradsleuth.capture.loop.scaler import Scalers
from gradsleuth.capture.memory.retention import Retention
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.numerics import deferred
from gradsleuth.capture.numerics.guard import GuardedPass, NanGuard
from gradsleuth.facts.loop import Backward
from gradsleuth.facts.measurements import SamplingGap
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.timing import StepPart


@dataclass(eq=False)
class BackwardPasses:
    """Runs the work of the other collectors before and after each step, in a fixed order.

    In the methods, `args` are the engine's: the root tensors, their gradients, `retain_graph` and `create_graph`.
    """

    _clock: StepClock
    _bus: EventBus
    _hooks: LoopHooks
    _cache: CallCache
    _instrumentation: Instrumentation
    _stopwatch: Stopwatch
    _models: Models
    _model_calls: ModelCalls
    _training_batches: TrainingBatches
    _measurer: PassMeasurer
    _optimizers: Optimizers
    _scalers: Scalers
    _guard: NanGuard
    _retention: Retention

    def install(self, patches: Patches) -> None:
        self._cache.observe_backward(patches, torch.autograd, "_engine_run_backward", self._enter)

    def _enter(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        """A pass that does not accumulate into `.grad` is a call of `torch.autograd.grad`, and is not a step."""
        roots, accumulates, creates_graph = args[0], kwargs.get("accumulate_grad"), args[3]
        if accumulates and not creates_graph and self._clock.is_fast():
            return self._guarded(args, user_site(sys._getframe(OWN_FRAMES)), None, None)
        if in_backward():
            if accumulates:
                self._measurer.add_nested_pass(roots)
            return None if accumulates else self._measurer.note_grad_call(roots)
        if accumulates and self._clock.is_training_call():
            return self._begin_step(args)
        return functools.partial(self._leave_other, args, None if accumulates else self._measurer.note_grad_call(roots))

    def _leave_other(self, args: list[Any], leave: Leave | None, result: object) -> None:
        if leave is not None:
            leave(result)
        if result is not FAILED:
            self._retention.other_pass_ended(args)

    def _begin_step(self, args: list[Any]) -> Leave:
        instrumentation, stopwatch, roots = self._instrumentation, self._stopwatch, args[0]
        self._clock.fast_until = 0
        if stopwatch.running:
            stopwatch.mark(StepPart.OURS)
        self._model_calls.end_evaluation()
        traced = instrumentation.active
        instrumentation.begin_step()
        site, syncs = user_site(), traced or instrumentation.measuring
        loss = self._scalers.read_loss(roots) if syncs else None  # This is fetched along with the labels.
        if syncs:
            self._guard.fetch(wait=True)
        self._training_batches.pass_begins(site, roots, traced=traced)
        for hook in self._hooks.before_pass:
            hook(site, roots)
        start = self._measurer.begin(roots, args[1]) if instrumentation.measuring else None
        leave = self._guarded(args, site, start, loss)
        if stopwatch.running:
            stopwatch.mark(StepPart.BACKWARD)
        return leave

    def _guarded(
        self, args: list[Any], site: Site | None, start: PassStart | None, reading: Readout[float | None] | None
    ) -> Leave:
        """A loss on an accelerator has a `reading` only on a step that waits for the device anyway."""
        roots, scalers, syncs = args[0], self._scalers, reading is not None
        loss = scalers.loss_on_host(roots) if reading is None else reading.get()
        on_device = (syncs or loss is None) and len(roots) == 1 and deferred.is_on_device(roots[0])
        if on_device and (loss is None or (math.isfinite(loss) and not self._instrumentation.measuring)):
            guarded: GuardedPass | None = self._guard.defer(roots[0], site, scalers.scale_in_use(), is_read=syncs)
        else:
            guarded = self._guard.before(roots, site, loss, scalers.is_scaling)
        return functools.partial(self._leave, args, site, loss, on_device, start, guarded)

    def _leave(
        self,
        args: list[Any],
        site: Site | None,
        loss: float | None,
        on_device: bool,
        start: PassStart | None,
        guarded: GuardedPass | None,
        result: object,
    ) -> None:
        clock, instrumentation, stopwatch = self._clock, self._instrumentation, self._stopwatch
        if stopwatch.running:
            stopwatch.end(succeeded=result is not FAILED)
        if start is not None:
            self._measurer.release(start, succeeded=result is not FAILED)
        if guarded is not None:
            self._guard.after(guarded, start.after if start else None, succeeded=result is not FAILED)
        if result is FAILED:
            instrumentation.reads.end_pass()
            if start is not None:
                self._measurer.publish_failure(start, site, args[0])
            self._bus.publish(SamplingGap())
            return
        clock.step += 1
        fact = Backward(clock.step, site, loss, self._models.modes(), self._models.layout(), on_device)
        self._bus.publish(fact)
        if clock.step < clock.fast_until:
            self._retention.note_step(site, args)
            if loss is not None and guarded is None and not self._scalers.has_scaled:
                self._cache.add(fact)
            return
        if start is not None:
            self._measurer.publish(start, site, loss)
        self._guard.fetch(wait=False)
        for hook in self._hooks.after_pass:
            hook()
        instrumentation.end_step()
        if clock.step >= stopwatch.due:
            stopwatch.begin(clock.step, StepPart.OPTIMIZER if self._optimizers.in_step else StepPart.OTHER)
        self._retention.step_ended(site, args)
        self._cache.clear()
        if instrumentation.allows_fast_path():
            clock.start_fast_path()
