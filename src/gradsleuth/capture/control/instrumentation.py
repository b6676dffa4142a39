"""The patches that are in place only while steps are followed, measured or taped, and the tape's window."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from gradsleuth.capture.core import compilers
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import OWN_FRAMES, user_site
from gradsleuth.capture.core.patches import Enter, Leave, Patches
from gradsleuth.capture.model.gradient_reads import GradientReads
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import exactness, function_calls, interceptor
from gradsleuth.capture.tape.interceptor import Interceptor
from gradsleuth.capture.tape.recorder import MAX_OPERATORS, Inspector, Recorder
from gradsleuth.facts.subjects import Optimizer
from gradsleuth.facts.tape import Operator

MAX_ASIDE_OPERATORS = 3_000  # Taped of an evaluation: some batches of a small model, or one of a large one.

_UPDATING = (*torch.optim.__path__, *torch.nn.utils.__path__)  # A `no_grad` of these begins no evaluation.

Guest = Callable[[Patches], None]
"""Puts patches of its own in place. It is called again after each time that they were lifted."""


class TapeBudget(Protocol):
    def wants_tape(self) -> bool: ...

    def allows_tapes(self) -> bool: ...

    def taped(self, operators: int, allocated: int, skip_reason: str) -> None:
        """A window closed. `obstacle` says why it gave no tape, if there is something to say."""


class Instrumentation:
    def __init__(
        self,
        registry: ParameterRegistry,
        models: Models,
        budget: TapeBudget,
        boundary: ErrorBoundary,
        tape_boundary: ErrorBoundary,
    ):
        self.measuring = self.following = False
        self.on_guard = False
        """Model calls are not followed, but one from a new line is noticed."""
        self.called_models: set[int] = set()
        """The identities of those that are then looked out for."""
        self._calls_seen = ""
        self.relaxed = False
        """Nothing is to be switched on before the next step."""
        self.coasts_until: float = 0
        """The pass up to whose end the loop's calls are only noted, to be heard later and together."""
        self.recorder: Recorder | None = None
        self.aside = False
        """The open tape is of an evaluation, and belongs to no step."""
        self.earlier_creators: dict[int, Operator] = {}
        self.sampled: dict[str, None] = {}
        """What was too large to look at whole, for the report to say."""
        self.reads = GradientReads(registry)
        self.tape_boundary = tape_boundary
        self.expects_training = False
        """An optimizer exists and no step has run, so even a forward pass without gradients matters."""
        self.pauses = 0
        """How many times a compiler has taken over."""
        self.disturbances = 0
        """Rises when watching is suspended, and when a tape opens."""
        self.on_compiled_call: Callable[[], None] | None = None
        self.until_compiled = Patches(boundary)
        """Of functions that Dynamo knows by identity. They go for good when a compiled callable first runs."""
        self.inspectors: list[Inspector] = []
        self.on_every_operator: Callable[..., Leave | None] | None = None
        """An inspector that must also see evaluations, and what lies beyond a tape's cap."""
        self.on_function: Callable[[function_calls.FunctionInvocation], Leave | None] | None = None
        self.wants_update: Callable[[Optimizer], bool] = lambda _: False
        """Whether the inspectors are to see the step that an optimizer is beginning."""
        self.on_module_call: Enter = lambda args, kwargs: None
        self.on_grad_off: Enter = lambda args, kwargs: None
        self._registry, self._models, self._budget = registry, models, budget
        self._call_patches, self._read_patches, self._tape_patches = (
            Patches(boundary),
            Patches(boundary),
            Patches(tape_boundary),
        )
        self._guest: Guest | None = None
        self._guest_patches = Patches(boundary)
        self._interceptor: Interceptor | None = None
        self._elders: dict[int, Any] = {}
        self._paused = 0
        self._opening = threading.Lock()
        self._thread: int | None = None

    @property
    def active(self) -> bool:
        return (self.measuring or self.following or self.recorder is not None) and not self._paused

    @property
    def tapes_another_thread(self) -> bool:
        return self.recorder is not None and self._thread != threading.get_ident()

    def is_intercepting(self) -> bool:
        """On this thread."""
        return self._interceptor is not None and interceptor.current() is self._interceptor

    def install(self, patches: Patches) -> None:
        interceptor.install(patches)
        compilers.install(patches, self._pause, self._pause_for_dynamo)
        for owner in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
            patches.observe(owner, "__enter__", self._grad_mode_entered)
        patches.on_undo(self.relax)

    def host(self, guest: Guest | None, boundary: ErrorBoundary) -> None:
        """A guest's patches always lie on top, since only the topmost patch of a function can be undone."""
        self._guest, self._guest_patches.boundary = guest, boundary
        self._guest_patches.undo()
        self._admit()

    def relax(self) -> None:
        self.disturbances += 1
        self.close_tape()
        self.following, self.on_guard, self.relaxed = False, False, True
        self.measure(False)

    def measure(self, wanted: bool) -> None:
        self.measuring, self.coasts_until = wanted, 0
        self._models.forward_depth = 0
        self.reads.forget()
        self._apply()

    def guard(self, wanted: bool) -> None:
        if wanted != self.on_guard:
            self.on_guard = wanted
            self._apply()

    def follow(self, wanted: bool) -> None:
        if wanted != self.following:
            self.following, self.coasts_until = wanted, 0
            self._apply()

    def open_tape(self) -> None:
        if self.recorder is None and self._budget.wants_tape():
            self._open_alone()

    def open_aside(self) -> None:
        if self.recorder is None and self._budget.allows_tapes():
            self._open_alone()
            if self.recorder is not None and not self.tapes_another_thread:
                self.aside, self.recorder.most_operators = True, MAX_ASIDE_OPERATORS

    def drop_full_tape(self) -> None:
        """The interceptor costs time even when it only passes calls on."""
        recorder = self.recorder
        if recorder is not None and recorder.overflowed and recorder.beyond is None and not self.aside:
            self.close_tape()

    def close_tape(self, skip_reason: str = "") -> None:
        recorder, self.recorder = self.recorder, None
        aside, self.aside = self.aside, False
        if self._interceptor is not None:
            self._interceptor.observer = None
            self._interceptor = None
        interceptor.stop()
        self._apply()
        if recorder is not None:
            self.tape_boundary.run(recorder.close)
        if recorder is not None and not aside:
            self.earlier_creators, self._elders = recorder.creators, recorder.elders
            if recorder.overflowed:
                skip_reason = f"a step ran more than {MAX_OPERATORS:,} operators"
                self.sampled[f"{skip_reason}: only the first of them were audited"] = None
            self._budget.taped(len(recorder.operators), recorder.allocated(), skip_reason)

    def _open_alone(self) -> None:
        """Until one thread trains, several may call a model at once."""
        if self._opening.acquire(blocking=False):
            try:
                if self.recorder is None:
                    self.tape_boundary.run(self._open_tape)
            finally:
                self._opening.release()

    def _open_tape(self) -> None:
        if self._paused or not interceptor.can_start():
            return
        self.coasts_until = 0
        exactness.install()
        interceptor.stop()  # One left over from a window that another thread closed.
        self.recorder = Recorder(self._registry, self._elders, self.inspectors)
        self.recorder.beyond = self.on_every_operator
        self._interceptor = Interceptor(self.recorder, self.tape_boundary)
        self._thread = threading.get_ident()
        self._apply()
        interceptor.start(self._interceptor)

    def _pause_for_dynamo(self) -> compilers.Resume:
        if self.on_compiled_call is not None:
            self._guest_patches.boundary.run(self.on_compiled_call)
        self.until_compiled.undo()
        return self._pause()

    def _pause(self) -> compilers.Resume:
        ours = interceptor.stop()
        self._paused += 1
        self.pauses += 1
        if self.recorder is not None and self.recorder.program is not None:
            self.recorder.program.give_up("a part of it is compiled")
        self._apply()

        def resume() -> None:
            self._paused -= 1
            if self.measuring:
                self.reads.note_unseen()
            self._apply()
            if ours is not None and ours is self._interceptor:
                interceptor.start(ours)

        return resume

    def _apply(self) -> None:
        self._guest_patches.undo()
        calls = "" if self._paused else "all" if self.active else "models" if self.on_guard else ""
        calls = "all" if calls and not self.called_models else calls
        if calls != self._calls_seen:
            self._call_patches.undo()
            self._calls_seen = calls
            if calls == "all":
                self._call_patches.observe(torch.nn.Module, "_call_impl", self.on_module_call)
            elif calls:
                self._call_patches.observe_some(torch.nn.Module, "_call_impl", self.on_module_call, self.called_models)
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
            if self.on_function is not None:
                function_calls.install(self._tape_patches, self.on_function)
        self.disturbances += self.recorder is not None
        self._admit()

    def _admit(self) -> None:
        if self._guest is not None and not (self._paused or self.relaxed):
            self._guest_patches.boundary.run(self._guest, self._guest_patches)

    def _escape(self, name: str) -> Enter:
        def enter(args: list[Any], _: dict[str, Any]) -> None:
            if self.recorder is not None and self.is_intercepting():
                self.recorder.escape(name, args[0])

        return enter

    def _grad_mode_entered(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        manager = args[0]
        if isinstance(manager, torch.set_grad_enabled):
            if manager.mode:
                return
        elif self.recorder is not None:
            self._grad_mode_set(args, kwargs)
        if not (self.following or self._paused):
            caller = sys._getframe(OWN_FRAMES)
            if caller.f_code.co_filename.endswith("_contextlib.py"):  # A decorator, whose name varies by release.
                caller = caller.f_back or caller
            if not caller.f_code.co_filename.startswith(_UPDATING):
                self.on_grad_off(args, kwargs)

    def _grad_mode_set(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self.recorder is not None and torch.is_grad_enabled():
            self.recorder.disabled_at = user_site()
