"""The event bus, which takes every fact from the collector that publishes it to the handlers that subscribe to it."""

from __future__ import annotations

import enum
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.readings import Backlog
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.tape.custom_functions import FunctionRecording
from gradsleuth.capture.tape.program import Program
from gradsleuth.facts.base import Fact, Handler, handlers
from gradsleuth.facts.loop import Backward, Clip, ScalerStep, SchedulerStep, Update, ZeroGrad
from gradsleuth.facts.tape import CustomCall

ROUTINE = frozenset({Backward, ZeroGrad, Clip, ScalerStep, SchedulerStep, Update})  # Only these facts are buffered.
MAX_FACTS = 2048
MAX_STEPS = 256  # A fact waits in the buffer for at most this many steps,
MAX_SECONDS = 2.0  # or for about this long, at the pace of the steps before,
MAX_SHARE = 1 / 8  # or for this share of the steps so far, so that a short run gets its findings promptly.


class BusStage(enum.Enum):
    """A fact passes through the stages in this order."""

    SAMPLING = enum.auto()
    """This stage receives a fact before it is buffered, so that it can end the fast path."""
    ANALYSIS = enum.auto()
    RULES = enum.auto()
    RECORDING = enum.auto()


class RecordedPass(NamedTuple):
    """The copies of tensors that go with a tape. Probes may use them only while that tape is being published."""

    program: Program | None
    functions: dict[CustomCall, FunctionRecording]


class Subscribers:
    """The handlers of one stage, by the type of fact, each behind an error boundary."""

    def __init__(self) -> None:
        self._handlers: dict[type[Fact], list[tuple[ErrorBoundary, Handler]]] = {}

    def add(self, subscriber: object, boundary: ErrorBoundary) -> None:
        """Subscribe every method of `subscriber` that is marked with `@on`."""
        for kind, handler in handlers(subscriber):
            self._handlers.setdefault(kind, []).append((boundary, handler))

    def deliver(self, facts: list[Fact]) -> None:
        """Call the handlers of each fact. The facts that they return are appended to the list, and delivered too."""
        for fact in facts:
            for boundary, handler in self._handlers.get(type(fact), ()):
                try:  # This is `boundary.run` written out, because that call would double the cost of a routine fact.
                    if boundary.enabled and (derived := handler(fact)):
                        facts += derived
                except Exception as error:  # noqa: BLE001 - the boundary records it
                    boundary.absorb(error)


class EventBus:
    """On the fast path, routine facts are buffered and later delivered together, in their original order.

    Between two of PyTorch's operators our code drops out of the processor's caches, and then runs several times slower
    than it does in one go.
    """

    def __init__(
        self, clock: StepClock, cache: CallCache, after_delivery: Callable[[Fact, RecordedPass | None], None]
    ) -> None:
        """`after_delivery` is called with the latest fact each time that the buffer has been emptied."""
        self.stages = {stage: Subscribers() for stage in BusStage}
        self.close_reason = ""
        self._clock, self._cache, self._after_delivery = clock, cache, after_delivery
        self._sampling, *self._later_stages = self.stages.values()
        self._buffer: list[Fact] = []
        self._from_other_threads: deque[Fact] = deque(maxlen=MAX_FACTS)
        """These wait for the watched thread, since the handlers are not safe to run on two threads at once."""
        self._awaited: Backlog | None = None
        """The backlog that has to be finished before the buffer is delivered."""
        self._planned_step, self._planned_time = 0, time.monotonic()
        clock.wake_ups.append(self._deadline)

    def subscribe(self, stage: BusStage, subscriber: object, boundary: ErrorBoundary) -> None:
        self.stages[stage].add(subscriber, boundary)

    def publish(self, fact: Fact, recorded: RecordedPass | None = None) -> None:
        if self.close_reason:
            return
        if not (self._clock.on_training_thread() or values.in_backward()):
            self._from_other_threads.append(fact)
            return
        while self._from_other_threads:
            self._publish(self._from_other_threads.popleft(), None)
        self._publish(fact, recorded)

    def publish_when_read(self, fact: Fact, backlog: Backlog) -> None:
        """Publish a fact that `backlog` has yet to fill in, without waiting for an accelerator.

        It stays in the buffer, as do the routine facts after it, until any other fact is published.
        """
        if backlog and self._clock.on_training_thread() and not (self.close_reason or self._cache.log):
            self._buffer.append(fact)
            self._awaited = backlog
        else:
            backlog.finish()
            self.publish(fact)

    def _publish(self, fact: Fact, recorded: RecordedPass | None) -> None:
        if self._cache.log:
            self._read_log()
        self._sampling.deliver([fact])
        self._buffer.append(fact)
        clock = self._clock
        may_wait = clock.step < clock.fast_until or self._awaited is not None
        if not (may_wait and type(fact) in ROUTINE and len(self._buffer) < MAX_FACTS):
            self._deliver_buffer(recorded)

    def flush(self) -> None:
        """End the fast path, and deliver all facts that are waiting."""
        self._clock.fast_until = 0
        if (self._buffer or self._cache.log) and not self.close_reason and self._clock.on_training_thread():
            self._read_log()
            self._deliver_buffer(None)

    def discard(self) -> None:
        """Drop the waiting facts. A forked child calls this, since they are its parent's."""
        self._buffer.clear()
        self._awaited = None
        self._from_other_threads.clear()
        self._cache.log.clear()

    def close(self, reason: str) -> None:
        """Deliver no more facts, because nothing more can be checked soundly."""
        self.close_reason = self.close_reason or reason

    def _deadline(self) -> float:
        step, now = self._clock.step, time.monotonic()
        steps_per_second = (step - self._planned_step) / max(now - self._planned_time, 1e-9)
        self._planned_step, self._planned_time = step, now
        return 0 if self.close_reason else step + int(min(MAX_STEPS, MAX_SECONDS * steps_per_second, MAX_SHARE * step))

    def _read_log(self) -> None:
        facts = list(self._cache.take())
        self._sampling.deliver(facts)
        self._buffer += [fact for fact in facts if type(fact) is not ZeroGrad]  # No rule needs a repeated call.

    def _deliver_buffer(self, recorded: RecordedPass | None) -> None:
        """Each optimizer's count of updates is wound back first, so that handlers see it as it was at the time."""
        awaited, self._awaited = self._awaited, None
        if awaited is not None:
            with values.unobserved():
                awaited.finish()
        facts, self._buffer, self._clock.fast_until = self._buffer, [], 0
        _count_updates(facts, -1)
        waiting = iter(facts)
        try:
            for fact in waiting:
                if type(fact) is Update:
                    fact.optimizer.updates += 1
                with_derived = [fact]
                for stage in self._later_stages:
                    if not self.close_reason:
                        stage.deliver(with_derived)
        except BaseException:  # A signal handler has raised, and the program may catch that and train on.
            self._buffer[:0] = undelivered = list(waiting)
            _count_updates(undelivered, 1)
            raise
        if facts:
            self._after_delivery(facts[-1], recorded)


def _count_updates(facts: list[Fact], change: int) -> None:
    for fact in facts:
        if type(fact) is Update:
            fact.optimizer.updates += change
