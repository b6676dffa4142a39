"""Time the parts of a few ordinary steps. On other steps, each call of the loop costs only the test of a flag."""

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
from gradsleuth.facts.data.batches import Loader
from gradsleuth.facts.timing import Span, StepPart, StepTimeline, TimedStep

OPENING_STEPS = 32  # This many steps are timed in a row at first, so that a short run has figures.
SLOW_STEPS, SLOW_SECONDS = 12, 0.2  # Fewer suffice if they take this long in all, with little data loading.
BURST = 4  # After the opening steps, this many are timed in a row,
INTERVAL = 509  # once in this many steps. It is a prime, so that gradient accumulation cannot align with it.
MAX_MARKS = 2_000  # A step with more marks holds an evaluation, or a loop that acts rather than learns, and is dropped.
MAX_SPANS = 20_000  # The limit on module calls in a timeline, and on those before a forward pass with gradients.


class _Mark(NamedTuple):
    """The moment at which a part of a step begins."""

    part: StepPart
    at: float
    tracing_seconds: float
    """The total cost of call tracing at that moment."""
    event: Any


@dataclass
class _Timing:
    step: int
    device: torch.device
    interruptions: int
    wants_timeline: bool
    marks: list[_Mark] = field(default_factory=list)
    waits: dict[Loader, float] = field(default_factory=lambda: collections.defaultdict(float))
    modules: list[Span] = field(default_factory=list)
    thread: int = field(default_factory=threading.get_ident)
    forward_seen: bool = False
    evaluated: int = 0
    """The number of batches that went to a model without gradients."""
    no_grad_calls: int = 0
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
        """Timing may begin again after this step."""
        self.wants_timeline = False
        self.on_timed_step: Callable[[TimedStep, StepTimeline | None], None] = lambda timing, timeline: None
        self._registry, self._models, self._instrumentation = registry, models, instrumentation
        self._hooks, self._tracing, self._boundary = hooks, tracing, boundary
        self._timing: _Timing | None = None
        self._unread: collections.deque[_Timing] = collections.deque(maxlen=OPENING_STEPS)
        self._count, self._seconds, self._waited = 0, 0.0, 0.0

    def next_step(self) -> float:
        return 0 if self.running else self.due

    def begin(self, step: int, part: StepPart) -> None:
        """Start timing, after the backward pass of `step`. A step that is measured or taped is not timed."""
        if not self._instrumentation.measuring and self._instrumentation.recorder is None:
            self._boundary.run(self._begin, step, part)

    def mark(self, part: StepPart) -> None:
        """Count the time from now on as `part`."""
        self._boundary.run(self._mark, part)

    def loading(self, loader: Loader, *, first: bool) -> Leave:
        """Count the time as a wait for `loader`, until the returned function is called."""
        timing, start = self._timing, perf_counter()
        leave = self.interlude(StepPart.DATA)

        def delivered(result: object) -> None:
            leave(result)
            if timing is not None and result is not FAILED:
                timing.delivered = True
                timing.waits[loader] += 0.0 if first else perf_counter() - start

        return delivered

    def end(self, *, succeeded: bool) -> None:
        """Finish timing when a backward pass has returned, and keep the result if nothing disturbed the step."""
        self.mark(StepPart.OURS)
        timing, instrumentation = self._timing, self._instrumentation
        self.abandon()
        ordinary = not instrumentation.measuring and instrumentation.recorder is None
        if timing is not None and succeeded and ordinary and timing.interruptions == instrumentation.interruptions:
            self._unread.append(timing)
            self.read()

    def abandon(self) -> None:
        if self.running:
            self.running, self._timing, self._hooks.on_compiled_call = False, None, None
            self._instrumentation.set_extra_patches(None, self._boundary)

    def read(self) -> None:
        """Report the timed steps that the device has finished. This never waits for the device."""
        self._boundary.run(self._read)

    def _begin(self, step: int, part: StepPart) -> None:
        self._count += 1
        has_enough = self._count >= SLOW_STEPS and self._seconds > max(SLOW_SECONDS, 10 * self._waited)
        if (self._count >= OPENING_STEPS or has_enough) and self._count % BURST == 0:
            self.due = step + INTERVAL - BURST + 1
        device = self._registry.training_device()
        self.running = True
        self._timing = _Timing(step + 1, device, self._instrumentation.interruptions, self.wants_timeline)
        self._hooks.on_compiled_call = self._model_begins
        self._instrumentation.set_extra_patches(self._patch, self._boundary)
        self._mark(part)

    def _mark(self, part: StepPart) -> None:
        timing, event = self._timing, None
        if timing is None:
            return
        if len(timing.marks) >= MAX_MARKS or not values.is_real_run():
            self.abandon()
            return
        if timing.device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(timing.device))
        if part is StepPart.BACKWARD and not timing.forward_seen:
            # No module was called, so the whole of the latest part counts as the forward pass.
            last = max(at for at, mark in enumerate(timing.marks) if mark.part is not StepPart.OURS)
            timing.marks[last], timing.forward_seen = timing.marks[last]._replace(part=StepPart.FORWARD), True
        timing.marks.append(_Mark(part, perf_counter(), self._tracing.spent, event))

    def interlude(self, part: StepPart) -> Leave:
        """Count the time as `part` until the returned function is called, and then go back to the current part."""
        timing = self._timing
        if timing is None:
            return lambda _: None
        before = timing.marks[-1].part
        self.mark(part)
        return lambda _: self.mark(before) if self._timing is timing else None

    def _patch(self, patches: Patches) -> None:
        timing = self._timing
        if timing is None:
            return
        if timing.wants_timeline or not timing.forward_seen:
            patches.observe(nn.Module, "_call_impl", self._on_module_call)
            patches.observe(DataLoader, "__iter__", lambda args, kwargs: self.interlude(StepPart.DATA))
        if timing.device.type != "cpu" and not exactness.methods_are_compared():
            for name in ("to", "cuda", "cpu"):
                patches.observe(Tensor, name, self._on_move)

    def _model_begins(self) -> None:
        timing = self._timing
        # A call during data loading is no forward pass, since torchvision's transforms are modules too.
        if timing is None or timing.forward_seen or timing.marks[-1].part is StepPart.DATA:
            return
        if torch.is_grad_enabled():
            timing.forward_seen = True
            self._mark(StepPart.OURS)
            self._instrumentation.set_extra_patches(self._patch, self._boundary)
            self._mark(StepPart.FORWARD)
            return
        timing.evaluated += timing.delivered
        timing.no_grad_calls, timing.delivered = timing.no_grad_calls + 1, False
        if timing.evaluated > 1 or timing.no_grad_calls > MAX_SPANS:
            self.abandon()

    def _on_module_call(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        timing = self._timing
        if timing is None or timing.thread != threading.get_ident():
            return None
        self._model_begins()
        if not timing.wants_timeline or len(timing.modules) >= MAX_SPANS:
            return None
        name, start = self._models.name_of(args[0]), perf_counter()
        marks, spans = timing.marks, timing.modules
        return lambda _: spans.append(Span(name, "modules", start - marks[0].at, perf_counter() - start))

    def _on_move(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        timing = self._timing
        if timing is None or timing.marks[-1].part is StepPart.DATA or timing.thread != threading.get_ident():
            return None
        if not torch._C._is_torch_function_enabled():  # This copy is made by gradsleuth.
            return None
        end_interlude, at = self.interlude(StepPart.TRANSFERS), len(timing.marks) - 1

        def leave(result: Any) -> None:
            with torch._C.DisableTorchFunction():
                moved = isinstance(result, Tensor) and result.device != args[0].device
            if moved:
                end_interlude(result)
            else:  # The call only changed the dtype.
                del timing.marks[at:]

        return leave

    def _read(self) -> None:
        while self._unread and ((event := self._unread[0].marks[-1].event) is None or event.query()):
            timing = self._unread.popleft()
            clock = "device" if event is not None else "cpu" if timing.device.type == "cpu" else "host"
            seconds, part = dict.fromkeys(StepPart, 0.0), StepPart.OTHER
            for mark, after in itertools.pairwise(timing.marks):
                # Without CUDA events, the wait for the device's queue falls within our own reading of the loss.
                part = part if mark.part is StepPart.OURS and clock == "host" else mark.part
                ours = after.tracing_seconds - mark.tracing_seconds if event is None else 0.0
                seconds[part] += max(_between(mark, after) - ours, 0.0)
            del seconds[StepPart.OURS]
            self._seconds += sum(seconds.values())
            self._waited += seconds[StepPart.DATA]
            timeline = _timeline(timing) if timing.wants_timeline else None
            self.on_timed_step(TimedStep(timing.step, clock, seconds, dict(timing.waits)), timeline)


def _between(first: _Mark, second: _Mark) -> float:
    return second.at - first.at if first.event is None else float(first.event.elapsed_time(second.event)) / 1000


def _timeline(timing: _Timing) -> StepTimeline:
    first, spans = timing.marks[0], []
    for mark, after in itertools.pairwise(timing.marks):
        spans.append(Span(mark.part.value, "host", mark.at - first.at, after.at - mark.at))
        if mark.event is not None:
            spans.append(Span(mark.part.value, str(timing.device), _between(first, mark), _between(mark, after)))
    return StepTimeline(timing.step, (*spans, *timing.modules))
