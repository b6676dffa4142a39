"""Time the parts of a few ordinary steps. Between those, each call of the loop costs one test of a flag."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.budget import Budget
from gradsleuth.capture.core.patches import FAILED, Leave, Patches
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import exactness
from gradsleuth.facts.batches import Loader
from gradsleuth.facts.timing import Span, StepPart, StepTimeline, TimedStep

OPENING_LAPS = 32  # Timed one after the other, so that a short run has figures.
SLOW_LAPS, SLOW_SECONDS = 12, 0.2  # Enough, if they take so long and hardly wait for a loader.
LAPS, INTERVAL = 4, 509  # Then this many in every so many steps: a prime, so that no accumulation is in step with it.
MAX_MARKS = 2_000  # In one step. More is an evaluation, or a loop that acts rather than learns.
MAX_SPANS = 20_000  # Calls of modules in a timeline, or before a forward pass with gradients.


class _Mark(NamedTuple):
    part: StepPart
    at: float
    following: float
    """The seconds that following model calls had cost by then."""
    event: Any


@dataclass
class _Lap:
    step: int
    device: torch.device
    disturbances: int
    traced: bool
    marks: list[_Mark] = field(default_factory=list)
    waits: dict[Loader, float] = field(default_factory=lambda: collections.defaultdict(float))
    modules: list[Span] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)
    forward_seen: bool = False
    evaluated: int = 0
    """Batches that went to a model without gradients."""
    idle_calls: int = 0
    delivered: bool = False


class Stopwatch:
    def __init__(
        self,
        hooks: LoopHooks,
        instrumentation: Instrumentation,
        registry: ParameterRegistry,
        models: Models,
        tracing: Budget,
        boundary: ErrorBoundary,
    ) -> None:
        self.running = False
        self.due: float = 1
        """The step after which the next may be timed."""
        self.wants_timeline = False
        self.on_timed_step: Callable[[TimedStep, StepTimeline | None], None] = lambda lap, timeline: None
        self._registry, self._models, self._instrumentation = registry, models, instrumentation
        self._hooks, self._tracing, self._boundary = hooks, tracing, boundary
        self._lap: _Lap | None = None
        self._unread: collections.deque[_Lap] = collections.deque(maxlen=OPENING_LAPS)
        self._laps, self._seconds, self._waited = 0, 0.0, 0.0

    def next_step(self) -> float:
        return 0 if self.running else self.due

    def begin(self, step: int, part: StepPart) -> None:
        """After the backward pass of `step`."""
        if not self._instrumentation.measuring and self._instrumentation.recorder is None:
            self._boundary.run(self._begin, step, part)

    def mark(self, part: StepPart) -> None:
        """From now on, the time goes to `part`."""
        self._boundary.run(self._mark, part)

    def loading(self, loader: Loader, *, first: bool) -> Leave:
        lap, start = self._lap, perf_counter()
        leave = self.interlude(StepPart.DATA)

        def delivered(result: object) -> None:
            leave(result)
            if lap is not None and result is not FAILED:
                lap.delivered = True
                lap.waits[loader] += 0.0 if first else perf_counter() - start

        return delivered

    def end(self, *, succeeded: bool) -> None:
        """A backward pass has returned."""
        self.mark(StepPart.OURS)
        lap, instrumentation = self._lap, self._instrumentation
        self.abandon()
        ordinary = not instrumentation.measuring and instrumentation.recorder is None
        if lap is not None and succeeded and ordinary and lap.disturbances == instrumentation.interruptions:
            self._unread.append(lap)
            self.read()

    def abandon(self) -> None:
        if self.running:
            self.running, self._lap, self._hooks.on_compiled_call = False, None, None
            self._instrumentation.set_extra_patches(None, self._boundary)

    def read(self) -> None:
        """Report the laps that the device has got to the end of. It is never waited for."""
        self._boundary.run(self._read)

    def _begin(self, step: int, part: StepPart) -> None:
        self._laps += 1
        is_settled = self._laps >= SLOW_LAPS and self._seconds > max(SLOW_SECONDS, 10 * self._waited)
        if (self._laps >= OPENING_LAPS or is_settled) and self._laps % LAPS == 0:
            self.due = step + INTERVAL - LAPS + 1
        device = self._registry.training_device()
        self.running, self._lap = True, _Lap(step + 1, device, self._instrumentation.interruptions, self.wants_timeline)
        self._hooks.on_compiled_call = self._model_begins
        self._instrumentation.set_extra_patches(self._patch, self._boundary)
        self._mark(part)

    def _mark(self, part: StepPart) -> None:
        lap, event = self._lap, None
        if lap is None:
            return
        if len(lap.marks) >= MAX_MARKS or not values.is_real_run():
            self.abandon()
            return
        if lap.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(lap.device))
        if part is StepPart.BACKWARD and not lap.forward_seen:  # No module was called, so it is all one.
            last = max(at for at, mark in enumerate(lap.marks) if mark.part is not StepPart.OURS)
            lap.marks[last], lap.forward_seen = lap.marks[last]._replace(part=StepPart.FORWARD), True
        lap.marks.append(_Mark(part, perf_counter(), self._tracing.spent, event))

    def interlude(self, part: StepPart) -> Leave:
        """The time goes to `part` until what this returns is called."""
        lap = self._lap
        if lap is None:
            return lambda _: None
        before = lap.marks[-1].part
        self.mark(part)
        return lambda _: self.mark(before) if self._lap is lap else None

    def _patch(self, patches: Patches) -> None:
        lap = self._lap
        if lap is None:
            return
        if lap.traced or not lap.forward_seen:
            patches.observe(nn.Module, "_call_impl", self._called)
            patches.observe(DataLoader, "__iter__", lambda args, kwargs: self.interlude(StepPart.DATA))
        if lap.device.type != "cpu" and not exactness.methods_are_compared():
            for name in ("to", "cuda", "cpu"):
                patches.observe(Tensor, name, self._moving)

    def _model_begins(self) -> None:
        lap = self._lap
        # torchvision's transforms are modules too.
        if lap is None or lap.forward_seen or lap.marks[-1].part is StepPart.DATA:
            return
        if torch.is_grad_enabled():
            lap.forward_seen = True
            self._mark(StepPart.OURS)
            self._instrumentation.set_extra_patches(self._patch, self._boundary)
            self._mark(StepPart.FORWARD)
            return
        lap.evaluated, lap.idle_calls, lap.delivered = lap.evaluated + lap.delivered, lap.idle_calls + 1, False
        if lap.evaluated > 1 or lap.idle_calls > MAX_SPANS:
            self.abandon()

    def _called(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        lap = self._lap
        if lap is None or lap.thread != threading.get_ident():
            return None
        self._model_begins()
        if not lap.traced or len(lap.modules) >= MAX_SPANS:
            return None
        name, start = self._models.name_of(args[0]), perf_counter()
        return lambda _: lap.modules.append(Span(name, "modules", start - lap.marks[0].at, perf_counter() - start))

    def _moving(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        lap = self._lap
        if lap is None or lap.marks[-1].part is StepPart.DATA or lap.thread != threading.get_ident():
            return None
        if not torch._C._is_torch_function_enabled():  # A copy of our own.
            return None
        back, at = self.interlude(StepPart.TRANSFERS), len(lap.marks) - 1

        def leave(result: Any) -> None:
            with torch._C.DisableTorchFunction():
                moved = isinstance(result, Tensor) and result.device != args[0].device
            if moved:
                back(result)
            else:  # Only a cast.
                del lap.marks[at:]

        return leave

    def _read(self) -> None:
        while self._unread and ((event := self._unread[0].marks[-1].event) is None or event.query()):
            lap = self._unread.popleft()
            clock = "device" if event is not None else "cpu" if lap.device.type == "cpu" else "host"
            seconds, part = dict.fromkeys(StepPart, 0.0), StepPart.OTHER
            for mark, after in itertools.pairwise(lap.marks):
                # Without events, the wait for a device's queue falls into our own reading of the loss.
                part = part if mark.part is StepPart.OURS and clock == "host" else mark.part
                ours = after.following - mark.following if event is None else 0.0
                seconds[part] += max(_between(mark, after) - ours, 0.0)
            del seconds[StepPart.OURS]
            self._seconds, self._waited = self._seconds + sum(seconds.values()), self._waited + seconds[StepPart.DATA]
            self.on_timed_step(
                TimedStep(lap.step, clock, seconds, dict(lap.waits)), _timeline(lap) if lap.traced else None
            )


def _between(first: _Mark, second: _Mark) -> float:
    return second.at - first.at if first.event is None else float(first.event.elapsed_time(second.event)) / 1000


def _timeline(lap: _Lap) -> StepTimeline:
    first, spans = lap.marks[0], []
    for mark, after in itertools.pairwise(lap.marks):
        spans.append(Span(mark.part.value, "host", mark.at - first.at, after.at - mark.at))
        if mark.event is not None:
            spans.append(Span(mark.part.value, str(lap.device), _between(first, mark), _between(mark, after)))
    return StepTimeline(lap.step, (*spans, *lap.modules))
