"""What the hooks on the loop's calls share: the clock, the depth, and looks at gradients and weights."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from gradsleuth.capture.control.habits import Habits
from gradsleuth.capture.control.instrumentation import Instrumentation, TapeBudget
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import clock, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.model.weights import Weights
from gradsleuth.capture.tape.custom_functions import Recording
from gradsleuth.capture.tape.program import Program
from gradsleuth.facts.base import Fact
from gradsleuth.facts.measurements import Gradient, ParameterSnapshot, SamplingGap
from gradsleuth.facts.subjects import Optimizer, Site
from gradsleuth.facts.tape import CustomCall

MAX_WEIGHTS = 2_000  # Tensors whose values are followed. Each takes about 0.3 ms of a measured step, and 16 kB.

_SAMPLED = f"there are over {MAX_WEIGHTS:,} parameter tensors: only about that many were checked for moving"
_GOLDEN = 0.6180339887  # Its multiples spread evenly, in step with no repeating block of layers.
_internals: Any = torch._C
_HAS_CUDA = torch.backends.cuda.is_built()


class FollowingBudget(Protocol):
    def wants_step(self, step: int) -> bool: ...

    def wants_guard(self, step: int) -> bool: ...

    def wants_evaluation(self, site: Site | None) -> bool: ...

    def charge(self, seconds: float) -> bool: ...

    def spent(self) -> float: ...


class Budget(TapeBudget, Protocol):
    @property
    def following(self) -> FollowingBudget: ...

    def wants_program(self) -> bool: ...

    def wants_measurement(self) -> bool: ...

    def measured(self, seconds: float) -> None: ...


class Listener(Protocol):
    def hear(self, fact: Fact) -> None: ...

    def step_begins(self) -> None:
        """May raise `SystemExit`, to end the training."""

    def fault(self, part: str, error: Exception) -> None: ...

    def stand_down(self, reason: str) -> None:
        """Nothing more can be checked soundly."""


class Scene:
    def __init__(self, listener: Listener, budget: Budget) -> None:
        self.listener, self.emit = listener, listener.hear
        self.boundary = ErrorBoundary("capture", listener.fault)
        self.registry = ParameterRegistry()
        self.models = Models(self.registry)
        self.attention = Instrumentation(
            self.registry, self.models, budget, self.boundary, ErrorBoundary("tape", listener.fault)
        )
        timing = ErrorBoundary("timing", listener.fault)
        self.stopwatch = Stopwatch(self.registry, self.models, self.attention, budget.following.spent, timing)
        self.optimizers: IdentityMap[torch.optim.Optimizer, Optimizer] = IdentityMap()
        self.step = 0
        self.updates = 0
        self.in_scaler_step = False
        self.recordings: dict[CustomCall, Recording] = {}
        """The copies for experiments, kept only while the rules read their tape."""
        self.program: Program | None = None
        """Likewise."""
        self.before_pass: list[Callable[[Site | None, Sequence[Any]], None]] = []
        """Each is called with the line and the roots of every outermost backward pass."""
        self.after_pass: list[Callable[[], None]] = []
        """Each is called once the rules have heard of a pass, and before the next tape opens."""
        self.around_update: list[Callable[[Site | None, bool], None]] = []
        """Each is called with the line of an optimizer's step, and False before it or True after."""
        self.before_update: list[Callable[[Any], None]] = []
        """Each is called with every optimizer that begins a step, be it inside another's."""
        self.appointments: list[Callable[[], float]] = [self.stopwatch.next_step]
        """No hook above is called while steps coast. Each of these gives the next pass whose end it must see."""
        self.habits = Habits(self)
        self.budget = budget
        self._thread: threading.Thread | None = None
        self._ident = 0

    def is_coasting(self) -> bool:
        """Whether this call of the loop need only be noted. It implies `is_ours`, outside any backward pass."""
        return (
            self.step < self.attention.coasts_until
            and threading.get_ident() == self._ident
            and _internals._current_graph_task_id() == -1
            and not _internals._len_torch_dispatch_stack()
            and not _internals._are_functorch_transforms_active()
            and not (_HAS_CUDA and not values.is_real_run())
        )

    def plan(self) -> None:
        """A step has ended: coast up to the next one that any part has a use for."""
        attention = self.attention
        self.habits.forget()
        if not (attention.measuring or attention.following or attention.relaxed or attention.recorder is not None):
            attention.coasts_until = min([appointment() for appointment in self.appointments])

    def is_ours(self) -> bool:
        """Whether this call is part of the one real training loop that we follow."""
        if not values.is_real_run() or _internals._are_functorch_transforms_active():
            return False
        thread = threading.current_thread()
        if thread is self._thread or in_backward():
            return True
        if self._thread is not None and self._thread.is_alive():
            self.listener.stand_down("several threads train at once")
            return False
        self._thread, self._ident = thread, threading.get_ident()
        return True

    def on_our_thread(self) -> bool:
        """The one that trains or, until one does, any."""
        return self._thread is None or self._thread is threading.current_thread() or not self._thread.is_alive()

    def tick(self) -> None:
        """A step begins: choose whether to measure it."""
        self.listener.step_begins()
        self.attention.relaxed = False
        wanted = self.budget.wants_measurement() or self.attention.recorder is not None
        if wanted != self.attention.measuring:
            self.attention.measure(wanted)
            for tracked in list(self.registry.active):
                tracked.forget_gradient()
            self.emit(SamplingGap())

    @contextlib.contextmanager
    def measurement(self) -> Iterator[None]:
        """Unobserved, and charged to the budget."""
        start = clock.now()
        with values.unobserved():
            yield
        self.budget.measured(clock.now() - start)

    def look(self, group: Iterable[TrackedParameter] | None = None, *, weights: bool = False) -> ParameterSnapshot:
        """At `group`, or at every active parameter. Call it inside `measurement`."""
        alive = [(t, t.get()) for t in (list(self.registry.active) if group is None else group)]
        look = ParameterSnapshot([tracked.parameter for tracked, _ in alive], {})
        present, share = [], MAX_WEIGHTS / max(len(self.registry.active), 1)
        for tracked, tensor in alive:
            if tensor is None:
                continue
            gradient = values.gradient_of(tensor) if tensor.is_leaf or tensor.retains_grad else None
            if gradient is None:
                tracked.gradient = None
            else:
                present.append((tracked, gradient))
            # One that no optimizer holds is acquitted only by moving.
            if weights and tracked.parameter.serial * _GOLDEN % 1 > share and tracked.parameter.optimizers:
                tracked.sampled, tracked.weights = False, Weights()
                self.attention.sampled[_SAMPLED] = None
            moved = tracked.weights.look(tensor) if weights and tracked.sampled else None
            if moved is not None:
                look.moved[tracked.parameter] = moved
        for (tracked, gradient), norm in zip(present, values.norms([g for _, g in present]), strict=True):
            replaced = tracked.gradient is None or tracked.gradient() is not gradient
            if tracked.parameter.sharded:  # FSDP hands out a new view of the same gradient after every use.
                replaced = tracked.gradient is None
            look.gradients[tracked.parameter] = Gradient(norm, replaced)
            tracked.gradient = weakref.ref(gradient)
        look.read = self.attention.reads.take(set(look.scope))
        return look
