"""How closely the program is being watched right now, and the patches of PyTorch that this level needs."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_tracing import CallTracingPolicy
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.sampling import SamplingPolicy
from gradsleuth.capture.core import compilers, timer, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import OWN_FRAMES, user_site
from gradsleuth.capture.core.patches import Enter, Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.gradient_reads import GradientReads
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import MAX_WEIGHTS, ParameterRegistry, TrackedParameter
from gradsleuth.capture.tape import exactness, function_calls, interceptor
from gradsleuth.capture.tape.interceptor import Interceptor
from gradsleuth.capture.tape.recorder import MAX_OPERATORS, Recorder
from gradsleuth.facts.measurements import ParameterSnapshot, SamplingGap
from gradsleuth.facts.subjects import Optimizer
from gradsleuth.facts.tape import Operator

MAX_STANDALONE_OPERATORS = 3_000  # This holds some batches of a small model's evaluation, or one of a large model's.
_UPDATING = (*torch.optim.__path__, *torch.nn.utils.__path__)  # A `no_grad` in these packages begins no evaluation.


class Instrumentation:
    """Other code reads the public attributes, and changes them only through the methods."""

    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        registry: ParameterRegistry,
        models: Models,
        sampling: SamplingPolicy,
        call_tracing: CallTracingPolicy,
        boundary: ErrorBoundary,
    ) -> None:
        self.tracing = False
        """Each call of a model is described."""
        self.detecting_new_calls = False
        """Calls of models are not traced, but a call from a new line is noticed."""
        self.measuring = False
        """Gradients and weights are read around each call of the loop."""
        self.recorder: Recorder | None = None
        """This writes the open tape, if there is one."""
        self.standalone = False
        """The open tape belongs to no step. It is of an evaluation, or of an optimizer's step for the audit."""
        self.switched_off = False
        """Nothing may be switched on before the next step."""
        self.earlier_creators: dict[int, Operator] = {}
        """The operator that created each graph node on the previous tape, by the node's sequence number."""
        self.caps_reached: dict[str, None] = {}
        """An ordered set of remarks for the summary, on what was too large to check in full."""
        self.compiler_runs = 0
        """The number of times that `torch.compile`, `export`, `jit` or `fx` has taken over."""
        self.interruptions = 0
        """This rises when watching is switched off and while a tape is open, since either spoils a timed step."""
        self.reads = GradientReads(registry)
        self.backlog = registry.backlog
        """This completes the snapshots that have been begun."""
        self.tape_boundary = boundary.sibling("tape")
        self.until_compiled = Patches(boundary)
        """Patches of functions that Dynamo knows by identity. They are undone for good once compiled code runs."""
        self._clock, self._bus, self._hooks, self._registry, self._models = clock, bus, hooks, registry, models
        self._sampling, self._call_tracing = sampling, call_tracing
        self._call_patches, self._read_patches = Patches(boundary), Patches(boundary)
        self._tape_patches, self._extra_patches = Patches(self.tape_boundary), Patches(boundary)
        self._install_extra: Callable[[Patches], None] | None = None
        self._known_models: set[int] = set()
        self._patched_calls = ""
        self._expects_training = False
        self._interceptor: Interceptor | None = None
        self._elders: dict[int, Any] = {}
        self._paused = 0
        self._opening = threading.Lock()
        self._thread: int | None = None
        self._is_lent = False

    @property
    def active(self) -> bool:
        return (self.measuring or self.tracing or self.recorder is not None) and not self._paused

    @property
    def tapes_another_thread(self) -> bool:
        return self.recorder is not None and self._thread != threading.get_ident()

    def is_intercepting(self) -> bool:
        """Return whether the operators of this thread are going to the tape."""
        return self._interceptor is not None and interceptor.current() is self._interceptor

    def install(self, patches: Patches) -> None:
        interceptor.install(patches)
        compilers.install(patches, self._pause, self._pause_for_dynamo)
        for owner in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
            patches.observe(owner, "__enter__", self._grad_mode_entered)
        patches.on_undo(self.switch_off)

    def begin_step(self) -> None:
        """Choose whether to measure the step that is beginning."""
        for hook in self._hooks.before_step:
            hook()
        self.switched_off = False
        wanted = self._sampling.wants_measurement() or self.recorder is not None
        if wanted != self.measuring:
            self.set_measuring(wanted)
            for tracked in list(self._registry.active):
                tracked.forget_gradient()
            self._bus.publish(SamplingGap())

    def end_step(self) -> None:
        """Choose whether to trace and to tape what follows the backward pass that has just returned."""
        self.set_tracing(self._call_tracing.wants_next_step(self._clock.step))
        if self._call_tracing.wants_new_calls_detected(self._clock.step) != self.detecting_new_calls:
            self.detecting_new_calls = not self.detecting_new_calls
            self._apply()
        self._open_tape_if_wanted()

    def allows_fast_path(self) -> bool:
        return not (self.measuring or self.tracing or self.switched_off or self.recorder is not None)

    def set_measuring(self, wanted: bool) -> None:
        self.measuring, self._clock.fast_until = wanted, 0
        self._models.forward_depth = 0
        self.reads.forget()
        self._apply()

    def set_tracing(self, wanted: bool) -> None:
        if wanted != self.tracing:
            self.tracing, self._clock.fast_until = wanted, 0
            self._apply()

    def switch_off(self) -> None:
        """Leave nothing on that costs time, until the next step asks for it."""
        self.interruptions += 1
        self.close_tape()
        self.tracing, self.detecting_new_calls, self.switched_off = False, False, True
        self.set_measuring(False)

    def resume(self, measuring: bool, tracing: bool, switched_off: bool) -> None:
        """Go back to the level from before a call of `switch_off`."""
        self.switched_off = switched_off
        self.set_measuring(measuring)
        self.set_tracing(tracing)
        self._bus.publish(SamplingGap())

    def move_to_this_thread(self, *, missed_calls: bool) -> None:
        """Drop what belongs to the thread that was watched before. Each thread numbers its graph nodes separately."""
        if self.tapes_another_thread:
            self.close_tape()
        self.earlier_creators = {}
        if missed_calls:
            self.set_measuring(self.measuring)
            self._bus.publish(SamplingGap())

    def set_extra_patches(self, install: Callable[[Patches], None] | None, boundary: ErrorBoundary) -> None:
        """Keep the patches of the stopwatch or the memory meter on top of ours, since only the topmost can be undone.

        They are undone whenever our own patches change, and `install` is then called again.
        """
        self._install_extra, self._extra_patches.boundary = install, boundary
        self._extra_patches.undo()
        self._apply_extra()

    def note_optimizer_built(self, optimizer: Optimizer) -> None:
        """Prepare to tape a model's first forward pass. Before the first step, even one without gradients counts."""
        self._expects_training = not self._clock.step
        may_switch_on = self._clock.step and self._clock.on_training_thread() and not self.switched_off
        if may_switch_on and self._sampling.wants_first_step(optimizer):
            self.set_tracing(True)

    def note_model(self, module: torch.nn.Module) -> None:
        """While only new calls are detected, calls of other modules than these are passed over."""
        self._known_models.add(id(module))

    def note_cap(self, remark: str) -> None:
        self.caps_reached[remark] = None

    @contextlib.contextmanager
    def measurement(self) -> Iterator[None]:
        """Read tensors inside this block. The program cannot observe it, and its time is charged to the budget."""
        start = timer.now()
        with values.unobserved():
            yield
        self._sampling.charge_measurement(timer.now() - start)

    def snapshot(self, group: Iterable[TrackedParameter] | None = None, *, weights: bool = False) -> ParameterSnapshot:
        """Return the registry's snapshot, with the gradients that the program has read. Call it in `measurement`."""
        snapshot = self.begin_snapshot(group, weights=weights)
        self.backlog.finish()
        return snapshot

    def begin_snapshot(self, group: Iterable[TrackedParameter] | None, *, weights: bool = False) -> ParameterSnapshot:
        """Like `snapshot`, but this does not wait for an accelerator. The result is complete once `backlog` is."""
        snapshot = self._registry.snapshot(group, weights=weights)
        snapshot.read = self.reads.take(set(snapshot.scope))
        if self._registry.is_capped:
            self.note_cap(
                f"there are over {MAX_WEIGHTS:,} parameter tensors: only about that many were checked for moving"
            )
        return snapshot

    def model_begins(self, *, grad_enabled: bool) -> None:
        """Open a tape for an outermost call of a module, if the call may belong to a step that should have one."""
        if grad_enabled or self._hooks.on_every_operator or (self.measuring and self._expects_training):
            self._expects_training = False
            self._open_tape_if_wanted()

    def open_standalone_tape(self) -> None:
        if self.recorder is None and self._sampling.allows_tapes():
            self._open_tape()
            if self.recorder is not None and not self.tapes_another_thread:
                self.standalone, self.recorder.max_operators = True, MAX_STANDALONE_OPERATORS

    def lend_tape(self) -> Callable[[], None]:
        """Record this thread's operators while the tape's own thread waits, and return the function that ends that."""
        recorder, owner, self._thread, self._is_lent = self.recorder, self._thread, threading.get_ident(), True
        if self._interceptor is not None:
            interceptor.start(self._interceptor)

        def give_back() -> None:
            interceptor.stop()
            self._thread, self._is_lent = owner if self.recorder is recorder else self._thread, False

        return give_back

    def drop_full_tape(self) -> None:
        """Close a tape that has overflowed, because the interceptor costs time even when it only passes calls on."""
        recorder = None if self._is_lent else self.recorder
        if recorder is not None and recorder.overflowed and recorder.overflow_inspector is None and not self.standalone:
            self.close_tape()

    def shorten_tape(self) -> None:
        """Leave the operators of the backward pass that is beginning off a long tape. Its nodes are still described."""
        recorder = self.recorder
        if recorder is not None and not self._sampling.wants_backward_operators(len(recorder.operators)):
            # Rules read the backward operators of a custom Function, and those of a copy between devices.
            crosses = any(each.transfer and each.inputs[0].requires_grad for each in recorder.operators)
            if not (crosses or any(each.call for each in recorder.operators)):
                interceptor.stop()
                self._interceptor = None

    def close_tape(self, skip_reason: str = "") -> None:
        recorder, self.recorder = self.recorder, None
        standalone, self.standalone = self.standalone, False
        if self._interceptor is not None:
            self._interceptor.observer = None
            self._interceptor = None
        interceptor.stop()
        self._apply()
        if recorder is not None:
            self.tape_boundary.run(recorder.close)
        if recorder is not None and not standalone:
            self.earlier_creators, self._elders = recorder.creators, recorder.older_storages
            if recorder.overflowed:
                skip_reason = f"a step ran more than {MAX_OPERATORS:,} operators"
                self.note_cap(f"{skip_reason}: only the first of them were audited")
            self._sampling.charge_tape(
                len(recorder.operators),
                recorder.allocated(),
                skip_reason or recorder.skip_reason,
                overflowed=recorder.overflowed,
            )

    def _open_tape_if_wanted(self) -> None:
        if self.recorder is None and self._sampling.wants_tape():
            self._open_tape()

    def _open_tape(self) -> None:
        if self._opening.acquire(blocking=False):  # Until one thread trains, several may call a model at once.
            try:
                if self.recorder is None:
                    self.tape_boundary.run(self._start_recorder)
            finally:
                self._opening.release()

    def _start_recorder(self) -> None:
        if self._paused or not (interceptor.can_start() and self._clock.on_training_thread()):
            return
        self._clock.fast_until = 0
        exactness.install()
        interceptor.stop()  # An interceptor is left on this thread if another thread closed its tape.
        self.recorder = Recorder(self._registry, self._elders, self._hooks.inspectors)
        self.recorder.overflow_inspector = self._hooks.on_every_operator
        self._interceptor = Interceptor(self.recorder, self.tape_boundary)
        self._thread = threading.get_ident()
        self._apply()
        interceptor.start(self._interceptor)

    def _pause_for_dynamo(self) -> compilers.Resume:
        if self._hooks.on_compiled_call is not None:
            self._extra_patches.boundary.run(self._hooks.on_compiled_call)
        self.until_compiled.undo()
        if self.recorder is not None and not self.recorder.compiled_at and self.is_intercepting():
            self.recorder.compiled_at.append(user_site())
        return self._pause()

    def _pause(self) -> compilers.Resume:
        """Undo the patches while a compiler is at work, and return the function that puts them back."""
        stopped = interceptor.stop()
        self._paused += 1
        self.compiler_runs += 1
        if self.recorder is not None and self.recorder.program is not None:
            self.recorder.program.give_up("a part of it is compiled")
        self._apply()

        def resume() -> None:
            self._paused -= 1
            if self.measuring:
                self.reads.note_unseen()
            self._apply()
            if stopped is not None and stopped is self._interceptor:
                interceptor.start(stopped)

        return resume

    def _apply(self) -> None:
        """Install the patches that the current level needs, and undo all others."""
        hooks = self._hooks
        self._extra_patches.undo()
        calls = "" if self._paused else "all" if self.active else "models" if self.detecting_new_calls else ""
        calls = "all" if calls and not self._known_models else calls
        if calls != self._patched_calls:
            self._call_patches.undo()
            self._patched_calls = calls
            if calls == "all":
                self._call_patches.observe(torch.nn.Module, "_call_impl", hooks.on_module_call)
            elif calls:
                self._call_patches.observe_some(torch.nn.Module, "_call_impl", hooks.on_module_call, self._known_models)
        if self._paused or not (self.measuring or self.recorder is not None):
            self._read_patches.undo()
        elif not self._read_patches:
            self.reads.install(self._read_patches)
        if self.recorder is None or self._paused:
            self._tape_patches.undo()
        elif not self._tape_patches:
            for name in () if exactness.methods_are_compared() else ("numpy", "tolist"):
                self._tape_patches.observe(Tensor, name, self._escape(name))
            self._tape_patches.observe(torch.set_grad_enabled, "__init__", self._grad_mode_set)
            exactness.protect_constructors(self._tape_patches)
            if hooks.on_function is not None:
                function_calls.install(self._tape_patches, hooks.on_function)
        self.interruptions += self.recorder is not None
        self._apply_extra()

    def _apply_extra(self) -> None:
        if self._install_extra is not None and not (self._paused or self.switched_off):
            self._extra_patches.boundary.run(self._install_extra, self._extra_patches)

    def _escape(self, name: str) -> Enter:
        """Return an observer that tapes a method through which values leave PyTorch without any operator."""

        def enter(args: list[Any], _: dict[str, Any]) -> None:
            if self.recorder is not None and not interceptor.is_bypassed() and self.is_intercepting():
                self.recorder.note_escape(name, args[0])

        return enter

    def _grad_mode_entered(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        manager = args[0]
        if isinstance(manager, torch.set_grad_enabled):
            if manager.mode:
                return
        elif self.recorder is not None:
            self._grad_mode_set(args, kwargs)
        if not (self.tracing or self._paused):
            caller = sys._getframe(OWN_FRAMES)
            if caller.f_code.co_filename.endswith("_contextlib.py"):  # The decorator's name varies by release.
                caller = caller.f_back or caller
            if not caller.f_code.co_filename.startswith(_UPDATING):
                self._hooks.on_grad_off(args, kwargs)

    def _grad_mode_set(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self.recorder is not None and torch.is_grad_enabled():
            self.recorder.disabled_at = user_site()
