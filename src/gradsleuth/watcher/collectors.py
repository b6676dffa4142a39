"""Build every collector, install their patches, and remove the patches again.

A collector is an object in `capture/` that observes one part of PyTorch and publishes facts about it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from gradsleuth.capture.checkpoint.loads import Loads
from gradsleuth.capture.checkpoint.saves import Saves
from gradsleuth.capture.checkpoint.state_dicts import StateDicts
from gradsleuth.capture.checkpoint.unwritten import UnwrittenTensors
from gradsleuth.capture.control.bus import BusStage, EventBus, RecordedPass
from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.control.call_tracing import CallTracingPolicy
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.sampling import SamplingPolicy
from gradsleuth.capture.control.step_time import StepTime
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import internals
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches, never_compile
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.crash.crashes import Crashes
from gradsleuth.capture.crash.device_faults import DeviceFaults
from gradsleuth.capture.data.batches import Batches
from gradsleuth.capture.data.evaluations import Evaluations
from gradsleuth.capture.data.loaders import Loaders
from gradsleuth.capture.data.modes import Modes
from gradsleuth.capture.data.seeds import Seeds
from gradsleuth.capture.data.token_batches import TokenBatches
from gradsleuth.capture.data.training_batches import TrainingBatches
from gradsleuth.capture.fsdp.freezes import Freezes
from gradsleuth.capture.fsdp.shards import Shards
from gradsleuth.capture.fsdp.wrapping import Wrapping
from gradsleuth.capture.loop.backward import BackwardPasses
from gradsleuth.capture.loop.changes import UpdateMeasurer
from gradsleuth.capture.loop.clipping import Clipping
from gradsleuth.capture.loop.data_parallel import DataParallel
from gradsleuth.capture.loop.model_calls import ModelCalls
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.loop.other_threads import OtherThreads
from gradsleuth.capture.loop.pass_measurement import PassMeasurer
from gradsleuth.capture.loop.scaler import Scalers
from gradsleuth.capture.loop.schedulers import Schedulers
from gradsleuth.capture.loop.structure import Structure
from gradsleuth.capture.memory.repeated_hooks import HookCounter
from gradsleuth.capture.memory.retention import Retention
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.numerics.guard import NanGuard
from gradsleuth.capture.tape import saved_tensors
from gradsleuth.facts.base import Fact
from gradsleuth.facts.measurements import FinalSnapshot
from gradsleuth.facts.settings import Settings
from gradsleuth.probes.evaluation.comparison import Comparer


class Collectors:
    def __init__(
        self, settings: Settings, boundary: ErrorBoundary, after_delivery: Callable[[Fact, RecordedPass | None], None]
    ) -> None:
        self._boundary, self._patches = boundary, Patches(boundary)
        self.clock = clock = StepClock()
        cache, step_time = CallCache(clock, boundary), StepTime()
        self.bus = bus = EventBus(clock, cache, after_delivery)
        self.hooks = hooks = LoopHooks()
        self.registry = registry = ParameterRegistry()
        self.models = models = Models(registry)
        self.sampling = sampling = SamplingPolicy(settings, clock, step_time)
        tracing = CallTracingPolicy(step_time)
        for policy in (sampling, tracing):
            bus.subscribe(BusStage.SAMPLING, policy, boundary)
        instrumentation = Instrumentation(clock, bus, hooks, registry, models, sampling, tracing, boundary)
        stopwatch = Stopwatch(hooks, instrumentation, registry, models, tracing.budget, boundary.sibling("timing"))
        self.instrumentation, self.stopwatch = instrumentation, stopwatch
        clock.wake_ups.append(stopwatch.next_step)

        loaders, modes = Loaders(clock, bus, instrumentation, stopwatch, boundary), Modes(clock, cache, models)
        batches = Batches(clock, registry, models, loaders, modes)
        seeds = Seeds(clock, bus, instrumentation, modes)
        self.training_batches = TrainingBatches(clock, bus, tracing, batches, seeds)
        self._evaluations = evaluations = Evaluations(
            bus, hooks, instrumentation, loaders, Comparer().compare, boundary.sibling("evaluations")
        )
        replicas = DataParallel(instrumentation, registry)
        calls = ModelCalls(
            clock, bus, hooks, instrumentation, models, sampling, tracing, batches, evaluations, replicas
        )
        self.model_calls = calls
        self._guard = guard = NanGuard(clock, bus, instrumentation, registry, models, boundary)
        self._retention = retention = Retention(clock, bus, hooks, cache, registry, boundary.sibling("memory"))
        updates = UpdateMeasurer(instrumentation, registry, models)
        optimizers = Optimizers(clock, bus, hooks, cache, instrumentation, stopwatch, registry, models, updates, guard)
        scalers = Scalers(clock, bus, instrumentation, optimizers)
        measurer = PassMeasurer(clock, bus, instrumentation, registry, models, optimizers, scalers, boundary)
        self._crashes = Crashes(bus, hooks, registry, models, optimizers, retention.history, boundary)
        self._device_faults = DeviceFaults(clock, bus, instrumentation, after_delivery)
        self.other_threads = OtherThreads(clock, bus, cache, instrumentation, sampling, stopwatch, registry, optimizers)
        state_dicts, checkpoints = StateDicts(clock, bus, registry, models), boundary.sibling("checkpoints")
        self._saves = Saves(clock, bus, hooks, registry, models, state_dicts, calls.audit_evaluation, checkpoints)
        self._unwritten = UnwrittenTensors(
            bus, hooks, instrumentation, registry, models, calls.audit_evaluation, boundary.sibling("unwritten tensors")
        )
        # Where two collectors patch the same function, the later one's patch runs first.
        self._installers: list[Callable[[Patches], None]] = [
            self._device_faults.install,
            registry.install,
            models.install,
            Structure(bus, hooks, registry).install,
            instrumentation.install,
            optimizers.install,
            self.other_threads.install,
            scalers.install,
            BackwardPasses(
                *(clock, bus, hooks, cache, instrumentation, stopwatch, models),
                *(calls, self.training_batches, measurer, optimizers, scalers, guard, retention),
            ).install,
            loaders.install,
            seeds.install,
            calls.install,
            TokenBatches(clock, bus, hooks, instrumentation, boundary.sibling("tokens")).install,
            retention.install,
            HookCounter(clock, bus, registry, models, lambda: retention.model_calls, boundary.sibling("hooks")).install,
            self._crashes.install,
            saved_tensors.install,
            state_dicts.install,
            self._saves.install,
            Loads(clock, bus, hooks, registry, lambda: scalers.has_scaled, checkpoints).install,
            self._unwritten.install,
            Schedulers(bus, instrumentation, optimizers).install,
            Clipping(clock, bus, hooks, instrumentation, registry, boundary).install,
            Shards(hooks, instrumentation, registry, models).install,
            Wrapping(bus, registry, models, boundary.sibling("FSDP wrapping")).install,
            Freezes(clock, hooks, instrumentation, registry, Patches(boundary)).install,
        ]

    def switch_off(self) -> None:
        self.instrumentation.tape_boundary.run(self.instrumentation.switch_off)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside this block the patches stay in place, but only pass their calls on."""
        instrumentation, boundary, enabled = self.instrumentation, self._boundary, self._boundary.enabled
        level = instrumentation.measuring, instrumentation.tracing, instrumentation.switched_off
        boundary.run(self.model_calls.end_evaluation)
        self.switch_off()
        boundary.enabled = False
        try:
            yield
        finally:
            boundary.enabled = enabled
            boundary.run(instrumentation.resume, *level)

    def detach(self) -> None:
        """Undo the patches. A wrapper that the program still holds only passes its calls on from now on."""
        self._boundary.enabled = False
        self._patches.undo()
        self.instrumentation.tape_boundary.enabled = False

    def attach(self) -> None:
        internals.require("capture")
        never_compile(ErrorBoundary.run.__code__, nor_its_callees=True)
        for install in self._installers:
            install(self._patches)
        self.instrumentation.set_measuring(True)
        self.instrumentation.set_tracing(True)

    def finish(self, crash: BaseException | None) -> None:
        """Take the last measurements. `crash` is the exception that ended the program, if one did."""
        is_device_dead = self._device_faults.finish(crash)
        if not is_device_dead:
            self.model_calls.end_evaluation()
        self.instrumentation.switch_off()
        self._retention.finish()
        if crash is not None:
            self._crashes.explain(crash)
        if is_device_dead:
            return
        self._saves.finish()
        self._unwritten.finish()
        self._evaluations.boundary.run(self._evaluations.finish)
        self._guard.finish(crashed=crash is not None)
        with self.instrumentation.measurement():
            self.models.describe(list(self.registry.active))
            self.bus.publish(FinalSnapshot(self.instrumentation.snapshot(weights=True).moved))
