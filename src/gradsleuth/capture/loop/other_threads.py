"""Keep the measurements sound when several threads train, of which one is watched at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_cache import CallCache
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.control.sampling import STEPS, SamplingPolicy
from gradsleuth.capture.control.stopwatch import Stopwatch
from gradsleuth.capture.core import values
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.tape import graph, interceptor

MAX_NODES = 5_000  # A walk of this many nodes finds enough of a graph's parameters to tell whose they are.
WALKS = 64  # Backward passes of one thread whose graphs are walked.

IN_TURNS = "several threads trained at once: each was watched for only a part of its training"
SHARED = "several threads train the same parameters at once; run once with one thread"


@dataclass
class _Trainer:
    parameters: WeakSet[TrackedParameter] = field(default_factory=WeakSet)
    optimizers: set[int] = field(default_factory=set)
    walks: int = 0
    known: int = -1
    """The number of active parameters at the latest walk. A change suggests a new model."""


@dataclass(eq=False)
class OtherThreads:
    """The parameters of an unwatched thread are not measured, since they change at moments that we do not see."""

    _clock: StepClock
    _bus: EventBus
    _cache: CallCache
    _instrumentation: Instrumentation
    _sampling: SamplingPolicy
    _stopwatch: Stopwatch
    _registry: ParameterRegistry
    _optimizers: Optimizers
    missed_calls: bool = False
    _trainers: WeakKeyDictionary[threading.Thread, _Trainer] = field(default_factory=WeakKeyDictionary)

    def install(self, _: Patches) -> None:
        threads = self._clock.threads
        threads.on_watched, threads.on_unwatched = self._on_watched, self._on_unwatched
        self._clock.wake_ups.append(lambda: threads.turn_ends() - 1)

    def _on_watched(self, missed_calls: bool) -> None:
        self._clock.fast_until = 0
        self._cache.clear()
        self._stopwatch.abandon()
        self._instrumentation.move_to_this_thread(missed_calls=missed_calls)
        if missed_calls:
            self._registry.set_unwatched(self._trainer().parameters, False)
            self._sampling.measure_more(deep=True, steps=STEPS)

    def _on_unwatched(self) -> None:
        interceptor.stop()
        self.missed_calls, self._clock.fast_until = True, 0
        self._instrumentation.note_cap(IN_TURNS)
        self._registry.set_unwatched(self._trainer().parameters, True)
        self._cache.on_every_thread = self._before_call

    def _before_call(self, roots: Sequence[Any], optimizer: torch.optim.Optimizer | None) -> None:
        """See a backward pass or an optimizer's step on any thread, once two have trained at the same time."""
        if values.in_backward() or not values.is_real_run() or self._bus.close_reason:
            return
        threads, trainer, thread = self._clock.threads, self._trainer(), threading.current_thread()
        if thread is not threads.watched and threading.get_ident() not in threads.unwatched:
            self._clock.is_training_call()
        elif optimizer is None and not (thread is threads.watched and self._optimizers.in_step):
            threads.reconsider()
        if optimizer is not None and id(optimizer) not in trainer.optimizers and len(trainer.optimizers) < WALKS:
            trainer.optimizers.add(id(optimizer))
            self._claim(trainer, [tensor for group in optimizer.param_groups for tensor in group["params"]])
        elif optimizer is None and trainer.known != len(self._registry.active) and trainer.walks < WALKS:
            with values.unobserved():
                self._claim(
                    trainer, [leaf for leaf in map(graph.leaf_of, graph.walk(roots, MAX_NODES)) if leaf is not None]
                )
            trainer.walks, trainer.known = trainer.walks + 1, len(self._registry.active)

    def _claim(self, trainer: _Trainer, tensors: Iterable[torch.Tensor]) -> None:
        """Note that the calling thread trains these tensors. If another running thread does too, checking ends."""
        parameters = [self._registry.track(tensor) for tensor in tensors]
        trainer.parameters.update(parameters)
        unwatched = self._clock.threads.unwatched
        is_unwatched = threading.get_ident() in unwatched
        for reference in self._trainers.keyrefs():
            thread = reference()
            if thread is None or self._trainers[thread] is trainer or not thread.is_alive():
                continue
            if (is_unwatched or thread.ident in unwatched) and any(
                p in self._trainers[thread].parameters for p in parameters
            ):
                self._bus.close(SHARED)
        self._registry.set_unwatched(parameters, is_unwatched)

    def _trainer(self) -> _Trainer:
        return self._trainers.setdefault(threading.current_thread(), _Trainer())
