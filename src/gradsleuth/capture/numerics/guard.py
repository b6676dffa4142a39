"""The always-on guard: catch a NaN or Inf on the step that it is born, while the evidence is still there.

It tests the loss before backward, and hooks only those nodes whose gradient can fail while their result is finite.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any
from weakref import WeakSet

from torch import Tensor

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.numerics import deferred
from gradsleuth.capture.numerics.singular import Singularities
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.loop import LateLosses
from gradsleuth.facts.numerics import NodeRecord, NonFiniteGradients, NonFiniteLoss, NonFiniteWeights
from gradsleuth.facts.subjects import Optimizer, Site

MAX_AUTOPSIES = 6  # Then one for each power of two. Each reads every saved tensor once.
SUSPECT_UPDATES = 4  # After a birth, for which all weights are tested.

_ABOUT_NUMBERS = re.compile(r"\bnan|\binf|finite|invalid values|between 0 and 1|diverg|^$", re.IGNORECASE)


@dataclass(slots=True)
class GuardedPass:
    """One backward pass under guard."""

    roots: Sequence[Any]
    site: Site | None
    scaled: bool
    thorough: bool
    handles: list[Any] = field(default_factory=list)
    failed: bool = False
    """A hooked node has passed on a bad gradient."""
    node_records: list[NodeRecord] = field(default_factory=list)
    born_at: int | None = None


class NanGuard:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        instrumentation: Instrumentation,
        registry: ParameterRegistry,
        models: Models,
        boundary: ErrorBoundary,
    ) -> None:
        self._clock, self._bus, self._instrumentation, self._registry = clock, bus, instrumentation, registry
        self._models, self._boundary = models, boundary
        self._singular = Singularities()
        self._masks: WeakSet[TrackedParameter] = WeakSet()
        """Weights that start out with a -inf, as a CRF's do for forbidden transitions."""
        self._autopsies = self._suspect_updates = 0
        self._poisoned: list[TrackedParameter] = []
        self._deferred = deferred.DeferredLosses()
        self._clock.wake_ups.append(self._next_fetch)

    def defer(self, loss: Tensor, site: Site | None, scale: Tensor | None) -> None:
        self._deferred.keep(self._clock.step + 1, site, loss, scale)

    @property
    def is_at_ease(self) -> bool:
        return not self._suspect_updates or bool(self._poisoned)

    def is_due(self) -> bool:
        """Whether the step that is beginning is one on which an accelerator's losses are fetched."""
        return self._clock.step >= self._next_fetch()

    def fetch(self) -> None:
        late = self._deferred.fetch()
        if late:
            self._bus.publish(LateLosses(late))
        if not self._poisoned and not all(math.isfinite(each.loss) for each in late):
            self._test_weights(late[-1].site)

    def _next_fetch(self) -> float:
        passes = self._deferred.passes
        return deferred.next_fetch(passes[0][0] if passes else self._clock.step + 1) - 1

    def before(self, roots: Sequence[Any], site: Site | None, loss: float | None, scaled: bool) -> GuardedPass | None:
        if loss is not None and not math.isfinite(loss):
            if not self._poisoned:
                self._bad_loss(roots, site, fatal=False)
            return (
                None if self._poisoned else GuardedPass(roots, site, scaled, thorough=self._autopsies <= MAX_AUTOPSIES)
            )
        measuring = self._instrumentation.measuring
        if measuring and (self._poisoned or not self._clock.step):
            with values.unobserved():  # The program may have gone back to a checkpoint, or on to a new model.
                self._poisoned = self._ruined(self._poisoned)
                self._ruined([] if self._clock.step else self._active(), young=True)
        if self._poisoned or not (measuring or (loss is not None and self._singular.expected(site))):
            return None
        watch = GuardedPass(roots, site, scaled, thorough=measuring)
        if graph.may_hook():
            for node in self._singular.find(roots, site, afresh=measuring):
                watch.handles.append(node.register_hook(functools.partial(self._boundary.run, self._ran, watch, node)))
        return watch

    def after(self, watch: GuardedPass, succeeded: bool) -> None:
        for handle in watch.handles:
            handle.remove()
        if not succeeded or not (watch.failed or watch.thorough):
            return
        with values.unobserved():
            pairs = [(t, values.gradient_of(x)) for t in self._active() if (x := t.get()) is not None and x.is_leaf]
            bad = [tracked for tracked, gradient in pairs if gradient is not None and not _is_sound(gradient)]
            if not bad:
                return
            self._models.describe(bad)
        if not (watch.scaled or self._suspect_updates) and self._test_weights(watch.site):
            return  # Some losses stay finite on ruined weights.
        self._suspect_updates = SUSPECT_UPDATES
        parameters = [tracked.parameter for tracked in bad]
        self._bus.publish(
            NonFiniteGradients(
                self._clock.step + 1, watch.site, parameters, watch.node_records, watch.born_at, watch.scaled
            )
        )

    def updated(self, optimizer: Any, fact: Optimizer, group: list[TrackedParameter], site: Site | None) -> None:
        if self._poisoned or not (self._suspect_updates or fact.updates <= 2):
            return
        self._suspect_updates = max(self._suspect_updates - 1, 0)
        with values.unobserved():
            bad = self._poisoned = self._ruined(group, young=fact.updates == 1)
            if bad:
                self._models.describe(bad)
                gradients = [values.gradient_of(x) for t in bad if (x := t.get()) is not None and x.is_leaf]
                known = [statistics.is_finite(gradient) for gradient in gradients if gradient is not None]
                epsilon = values.number(optimizer.param_groups[0].get("eps"), anywhere=True)
                parameters = [tracked.parameter for tracked in bad]
                finite = all(known) if known else None
                self._bus.publish(NonFiniteWeights(self._clock.step, site, parameters, fact, finite, epsilon))

    def finish(self, *, crashed: bool) -> None:
        """The program may have raised at the sight of a NaN, or ended on the step that made one."""
        self.fetch()
        if self._poisoned or not self._clock.step:
            return
        error = (sys.exc_info()[1] or getattr(sys, "last_value", None)) if crashed else None
        relevant = error is not None and _ABOUT_NUMBERS.search(" ".join(a for a in error.args if isinstance(a, str)))
        suspect = _bad_tensor_in(error.__traceback__) if error is not None and relevant else None
        if suspect is not None:
            self._bad_loss([suspect], None, fatal=True)
        elif not self._autopsies:
            self._test_weights(None)

    def _active(self) -> list[TrackedParameter]:
        return [t for t in self._registry.active if t.parameter.declared or t.parameter.optimizers]

    def _bad_loss(self, roots: Sequence[Any], site: Site | None, *, fatal: bool) -> None:
        node_records = []
        self._suspect_updates, self._autopsies = SUSPECT_UPDATES, self._autopsies + 1
        if self._autopsies <= MAX_AUTOPSIES or not self._autopsies & (self._autopsies - 1):
            if self._test_weights(site):
                return
            with values.unobserved():
                nodes = graph.walk(roots)
                node_records = saved_tensors.outline(nodes, self._registry)
                for node, each in zip(nodes, node_records, strict=True):
                    saved_tensors.examine(node, each)
                if node_records:
                    node_records[0].result = statistics.extent(roots[0])
        self._bus.publish(NonFiniteLoss(self._clock.step + 1, site, node_records, fatal))

    def _test_weights(self, site: Site | None) -> bool:
        """Returns whether training has ruined any."""
        with values.unobserved():
            bad = self._poisoned = self._ruined(self._active()) if self._clock.step else []
            self._models.describe(bad)
        if bad:
            holder = next((optimizer for tracked in bad for optimizer in tracked.parameter.optimizers), None)
            self._bus.publish(NonFiniteWeights(self._clock.step, site, [t.parameter for t in bad], holder, None))
        return bool(bad)

    def _ruined(self, group: list[TrackedParameter], *, young: bool = False) -> list[TrackedParameter]:
        bad = [(t, tensor) for t in group if (tensor := t.get()) is not None and not _is_sound(tensor)]
        self._masks.update(tracked for tracked, tensor in bad if young and _only_masks(tensor))
        return [tracked for tracked, tensor in bad if tracked not in self._masks or not _only_masks(tensor)]

    def _ran(self, watch: GuardedPass, node: Any, outgoing: graph.Gradients, incoming: graph.Gradients) -> None:
        with values.unobserved():
            if watch.born_at is not None or all(gradient is None or _is_sound(gradient) for gradient in outgoing):
                return
            watch.failed = True
            result = saved_tensors.saved(node, "result") if "Softmax" in type(node).__name__ else None
            tainted = result is not None and not _is_sound(result) and not _only_masks(result)
            if not tainted and not all(gradient is None or _is_sound(gradient) for gradient in incoming):
                return
            nodes = graph.walk(watch.roots)
            if node in nodes:
                watch.node_records, watch.born_at = (
                    saved_tensors.outline(nodes, self._registry),
                    nodes.index(node),
                )
                wanted = set(graph.walk([graph.Edge(node)]) if tainted else [node])  # These have yet to run.
                for each, node_records in zip(nodes, watch.node_records, strict=True):
                    if each in wanted:
                        saved_tensors.examine(each, node_records)


def _is_sound(tensor: Tensor) -> bool:
    """A sum is the quickest test, and can only err by overflowing."""
    part = values.readable(tensor)
    return part is None or math.isfinite(part.sum()) or statistics.is_finite(tensor)


def _only_masks(tensor: Tensor) -> bool:
    part = values.readable(tensor)
    extent = None if part is None else statistics.extent(part)
    return extent is not None and math.isfinite(extent.high)


def _bad_tensor_in(trace: TracebackType | None) -> Tensor | None:
    """The latest result with a graph and a NaN among the variables of a traceback's frames."""
    found = []
    with values.unobserved():
        while trace is not None:
            tensors = [v for v in trace.tb_frame.f_locals.values() if type(v) is Tensor and v.requires_grad]
            found += [t for t in tensors if not t._is_view() and t.grad_fn is not None and not _is_sound(t)]
            trace = trace.tb_next
        found = [tensor for tensor in found if not _only_masks(tensor)]
    return max(found, key=lambda tensor: tensor.grad_fn._sequence_nr(), default=None)  # type: ignore[union-attr]
