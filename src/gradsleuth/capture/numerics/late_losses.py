"""Publish the losses that arrive from an accelerator, at once if one is unusual, and what was read of a NaN's graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.call_cache import MAX_LOSS_RATIO
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.numerics.deferred import DeferredLosses, DeferredPass
from gradsleuth.capture.numerics.singular import MAX_SITES
from gradsleuth.capture.numerics.weak_points import PassReadings, WeakPoints
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.loop import LateLoss, LateLosses
from gradsleuth.facts.numerics import LateGraph
from gradsleuth.facts.subjects import Site


class LateLossPoller:
    def __init__(self, clock: StepClock, bus: EventBus, registry: ParameterRegistry, boundary: ErrorBoundary) -> None:
        self._clock, self._bus, self._registry, self._boundary = clock, bus, registry, boundary
        self._losses = DeferredLosses()
        self._weak_points: dict[Site | None, WeakPoints] = {}
        self._latest: dict[Site | None, float] = {}
        self._bad_gradient: DeferredPass | None = None
        """The first pass since the weights were last known to be sound in which a node's gradient was not finite."""
        self._drops_bad_gradients = False
        self._arrived = LateLosses([])

    def choose_nodes(self, loss: Tensor, site: Site | None, singular: list[Any]) -> None:
        """Choose, on a measured step, the nodes that are read on this line's ordinary steps."""
        nodes, known = graph.walk([loss]), self._weak_points.get(site)
        if (known is not None and not known.fits(nodes)) or (known is None and len(self._weak_points) < MAX_SITES):
            with values.unobserved():
                self._weak_points[site] = WeakPoints(nodes, singular, saved_tensors.outline(nodes, self._registry))

    def read_nodes(self, loss: Tensor, site: Site | None) -> tuple[PassReadings, list[Any]]:
        """Begin to read the chosen nodes of a graph. Return the readings, and the handles of their hooks."""
        points = self._weak_points.get(site)
        return points.read(loss, self._boundary) if points else (PassReadings(loss.device), [])

    def begin(
        self, loss: Tensor, site: Site | None, scale: Tensor | None, *, is_read: bool
    ) -> tuple[Callable[[], None], Sequence[Any]]:
        """Begin to read a pass. Return the function that sends it off once it has run, and the handles of its hooks."""
        readings, handles = self.read_nodes(loss, site)
        sent = DeferredPass(self._clock.step + 1, site, self._clock.updates, scale is not None, readings, is_read)
        return functools.partial(self._losses.send, sent, loss, scale), handles

    def poll(self, *, wait: bool) -> LateLoss | None:
        """Take in what has arrived, and return a loss with which a line has newly stopped being finite.

        Publishing ends the fast path, so the usual losses are only collected for as long as that lasts.
        """
        failure, is_urgent = None, False
        for arrived in self._losses.receive(wait=wait):
            before, late = self._latest.get(arrived.site), LateLoss(arrived.step, arrived.site, arrived.loss)
            if before is not None or len(self._latest) < MAX_SITES:
                self._latest[arrived.site] = abs(arrived.loss)
            self._arrived.losses += [] if arrived.is_read else [late]
            if math.isfinite(arrived.loss):
                self._note_gradients(arrived)
                is_urgent |= before is not None and not arrived.is_read and abs(arrived.loss) > MAX_LOSS_RATIO * before
            elif failure is None and (before is None or math.isfinite(before)):
                failure, is_urgent, self._arrived.graph = late, True, self._graph_of(arrived)
        if self._arrived.losses and (is_urgent or self._clock.step >= self._clock.fast_until):
            fact, self._arrived = self._arrived, LateLosses([])
            self._bus.publish(fact)
        return failure

    def note_finite_loss(self, site: Site | None, updates: int) -> None:
        """A finite loss after an update shows that an earlier bad gradient was dropped on its way to the weights."""
        earlier = self._bad_gradient
        if earlier is not None and earlier.site == site and earlier.updates < updates:
            self._bad_gradient, self._drops_bad_gradients = None, True

    def publish_bad_gradient(self) -> None:
        """Call this when a loss that was read at once is not finite. An ordinary step before it may be the cause."""
        if (cause := self._take_bad_gradient(self._clock.updates)) is not None:
            self._bus.publish(LateLosses([], cause))

    def _note_gradients(self, arrived: DeferredPass) -> None:
        self.note_finite_loss(arrived.site, arrived.updates)
        if self._bad_gradient is None and not arrived.scaled and arrived.readings.failed_node() is not None:
            self._bad_gradient = arrived

    def _graph_of(self, failed: DeferredPass) -> LateGraph:
        return self._take_bad_gradient(failed.updates) or LateGraph(failed.step, failed.site, failed.readings.records())

    def _take_bad_gradient(self, updates: int) -> LateGraph | None:
        """Return the graph whose bad gradient has reached the weights, if one of the first `updates` has applied it."""
        cause, self._bad_gradient = self._bad_gradient, None
        if cause is None or cause.updates == updates or self._drops_bad_gradients:
            return None
        return LateGraph(cause.step, cause.site, cause.readings.records(), cause.readings.failed_node())
