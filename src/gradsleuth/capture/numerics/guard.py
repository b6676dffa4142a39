"""The NaN guard, which is always on. It catches a NaN or Inf on the step where it first appears, with the evidence.

It tests the loss before the backward pass, and hooks only the nodes whose gradient can fail while the loss is finite.
"""

from __future__ import annotations

import functools
import math
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsleuth._weak import WeakKeyDictionary, WeakSet
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.capture.numerics import deferred
from gradsleuth.capture.numerics.late_losses import LateLossPoller
from gradsleuth.capture.numerics.singular import Singularities
from gradsleuth.capture.numerics.weak_points import PassReadings
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts.measurements import ParameterSnapshot
from gradsleuth.facts.numerics import NodeRecord, NonFiniteGradients, NonFiniteLoss, NonFiniteWeights
from gradsleuth.facts.subjects import Optimizer, Site

MAX_GRAPH_READS = 6  # Saved tensors are read for this many non-finite losses, and then at each power of two.
SUSPECT_UPDATES = 4  # After a non-finite loss or gradient, all weights are tested for this many updates.

_ABOUT_NUMBERS = re.compile(r"\bnan|\binf|finite|invalid values|between 0 and 1|diverg|^$", re.IGNORECASE)


@dataclass(slots=True)
class GuardedPass:
    roots: Sequence[Any]
    site: Site | None
    scaled: bool
    thorough: bool
    """All gradients are tested after the pass, even if no hook has seen a non-finite one."""
    handles: list[Any] = field(default_factory=list)
    failed: bool = False
    """A hooked node has produced a non-finite gradient."""
    node_records: list[NodeRecord] = field(default_factory=list)
    origin_node: int | None = None
    send: Callable[[], None] | None = None
    """This sends the loss from an accelerator to the host, if it was not read before the pass."""
    readings: PassReadings | None = None
    """What a measured step has read of the nodes on an accelerator. It is fetched only if a gradient is not finite."""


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
        self._singularities = Singularities()
        self._masks: WeakSet[TrackedParameter] = WeakSet()
        """Weights that hold -inf from the start, as a CRF's do for forbidden transitions."""
        self._suspect_updates = 0
        self._bad_losses: WeakKeyDictionary[TrackedParameter, int] = WeakKeyDictionary()
        """How many non-finite losses each parameter's graph has had."""
        self._bad_weights: list[TrackedParameter] = []
        self._spoiled: WeakSet[TrackedParameter] = WeakSet()
        """The bad weights and those that are trained with them, about which there is nothing more to report."""
        self._updated: Readout[list[TrackedParameter]] | None = None
        self._late = LateLossPoller(clock, bus, registry, boundary)

    @property
    def allows_caching(self) -> bool:
        """Whether updates may skip `after_update`, because no test of the weights is pending."""
        return not self._suspect_updates

    def defer(self, loss: Tensor, site: Site | None, scale: Tensor | None, *, is_read: bool) -> GuardedPass:
        """Guard a pass on an accelerator without waiting. `scale` is a `GradScaler`'s factor.

        If the loss `is_read` already, only the gradients are left to guard.
        """
        self.fetch(wait=False)
        send, handles = self._late.begin(loss, site, scale, is_read=is_read)
        return GuardedPass([loss], site, scale is not None, thorough=False, handles=list(handles), send=send)

    def fetch(self, *, wait: bool) -> None:
        """Publish the losses that have come from an accelerator, or with `wait` all that are on their way."""
        if (failure := self._late.poll(wait=wait)) is not None:
            self._suspect_updates = SUSPECT_UPDATES
            self._test_weights(failure.site)

    def before(self, roots: Sequence[Any], site: Site | None, loss: float | None, scaled: bool) -> GuardedPass | None:
        """Test the loss, and hook the nodes that can fail. Return None if `after` will have nothing to do."""
        if loss is not None and not math.isfinite(loss):
            self._late.publish_bad_gradient()
            count = self._on_bad_loss(roots, site, fatal=False)
            return GuardedPass(roots, site, scaled, thorough=count <= MAX_GRAPH_READS) if count else None
        measuring = self._instrumentation.measuring
        if loss is not None:
            self._late.note_finite_loss(site, self._clock.updates)
        if measuring and (self._bad_weights or not self._clock.step):
            with values.unobserved():  # The program may have gone back to a checkpoint, or on to a new model.
                self._bad_weights = self._non_finite(self._bad_weights)
                if not self._bad_weights:
                    self._spoiled.clear()
                initial = _read_non_finite([] if self._clock.step else self._registry.in_training())
                self._registry.backlog.add(initial, functools.partial(self._without_masks, initial=True))
        if not (measuring or (loss is not None and self._singularities.expected(site))):
            return None
        guarded = GuardedPass(roots, site, scaled, thorough=measuring)
        if graph.may_hook():
            singular = self._singularities.find(roots, site, afresh=measuring)
            if measuring and len(roots) == 1 and deferred.is_on_device(roots[0]):
                self._late.choose_nodes(roots[0], site, singular)
                guarded.readings, guarded.handles = self._late.read_nodes(roots[0], site)
            for node in singular if _is_on_cpu(roots) else ():  # Each of these hooks would wait for an accelerator.
                hook = functools.partial(self._boundary.run, self._on_node, guarded, node)
                guarded.handles.append(node.register_hook(hook))
        return guarded

    def after(self, guarded: GuardedPass, measured: ParameterSnapshot | None, *, succeeded: bool) -> None:
        """Remove the hooks, and publish any non-finite gradients. `measured` has their norms on a measured step."""
        for handle in guarded.handles:
            handle.remove()
        if succeeded and guarded.send is not None:
            guarded.send()
        if not succeeded or not (guarded.failed or guarded.thorough):
            return
        with values.unobserved():
            if not (bad := self._with_bad_gradients(measured)):
                return
            self._models.describe(bad)
            if guarded.readings is not None and (queued := guarded.readings.take_queued()):
                guarded.readings.numbers = Readout(Tensor.tolist, torch.stack(queued)).get()
                guarded.node_records, guarded.origin_node = guarded.readings.records(), guarded.readings.failed_node()
        if not (guarded.scaled or self._suspect_updates):
            self._test_weights(guarded.site)
        if self._spoiled and self._is_spoiled(self._leaves(graph.walk(guarded.roots))):
            return  # The weights are the cause. Some losses stay finite on non-finite weights.
        self._suspect_updates = SUSPECT_UPDATES
        step, parameters, records = self._clock.step + 1, [t.parameter for t in bad], guarded.node_records
        fact = NonFiniteGradients(step, guarded.site, parameters, records, guarded.origin_node, guarded.scaled)
        self._bus.publish(fact)

    def _with_bad_gradients(self, measured: ParameterSnapshot | None) -> list[TrackedParameter]:
        group = self._unspoiled(self._registry.in_training())
        if measured is not None:
            self._registry.backlog.finish()
            known = ((t, measured.gradients.get(t.parameter)) for t in group)
            group = [t for t, gradient in known if gradient is not None and not math.isfinite(gradient.norm or 0.0)]
        return _read_non_finite(group, gradients=True).get()

    def update_ends(self, fact: Optimizer, group: list[TrackedParameter]) -> None:
        """Begin the test of `after_update` early, so that it is fetched along with a measurement of the update."""
        if self._suspect_updates or fact.updates <= 2:
            self._updated = _read_non_finite(self._unspoiled(group))

    def after_update(self, optimizer: Any, fact: Optimizer, group: list[TrackedParameter], site: Site | None) -> None:
        """Test the weights after an optimizer's first two updates, and after a non-finite loss or gradient."""
        updated, self._updated = self._updated, None
        if not (self._suspect_updates or fact.updates <= 2):
            return
        self._suspect_updates = max(self._suspect_updates - 1, 0)
        with values.unobserved():
            updated = updated or _read_non_finite(self._unspoiled(group))
            bad = self._without_masks(updated.get(), initial=fact.updates == 1)
            if bad:
                self._note_bad_weights(bad)
                gradients = [values.gradient_of(x) for t in bad if (x := t.get()) is not None and x.is_leaf]
                known = [math.isfinite(norm or 0.0) for norm in values.norms([g for g in gradients if g is not None])]
                epsilon = values.number(optimizer.param_groups[0].get("eps"), anywhere=True)
                parameters = [tracked.parameter for tracked in bad]
                finite = all(known) if known else None
                self._bus.publish(NonFiniteWeights(self._clock.step, site, parameters, fact, finite, epsilon))

    def finish(self, *, crashed: bool) -> None:
        """Test once more, since the program may have raised on seeing a NaN, or ended on the step that made one."""
        self.fetch(wait=True)
        if not self._clock.step:
            return
        error = (sys.exc_info()[1] or getattr(sys, "last_value", None)) if crashed else None
        relevant = error is not None and _ABOUT_NUMBERS.search(" ".join(a for a in error.args if isinstance(a, str)))
        suspect = _bad_tensor_in(error) if error is not None and relevant else None
        if suspect is not None:
            self._on_bad_loss([suspect], None, fatal=True)
        else:
            self._test_weights(None)

    def _on_bad_loss(self, roots: Sequence[Any], site: Site | None, *, fatal: bool) -> int:
        """Publish a non-finite loss. Return how many its model has had, or 0 if bad weights are the cause."""
        nodes = graph.walk(roots)
        leaves = self._leaves(nodes)
        if self._is_spoiled(leaves):
            return 0
        count = 1 + min((self._bad_losses.get(tracked, 0) for tracked in leaves), default=0)
        self._bad_losses.update(dict.fromkeys(leaves, count))
        self._suspect_updates, node_records = SUSPECT_UPDATES, []
        if count <= MAX_GRAPH_READS or not count & (count - 1):
            self._test_weights(site)
            if self._is_spoiled(leaves):
                return 0
            with values.unobserved():
                self._models.describe(leaves)
                node_records = saved_tensors.outline(nodes, self._registry)
                for node, record in zip(nodes, node_records, strict=True):
                    saved_tensors.examine(node, record)
                if node_records:
                    node_records[0].result = statistics.extent(roots[0])
        parameters = [tracked.parameter for tracked in leaves]
        self._bus.publish(NonFiniteLoss(self._clock.step + 1, site, node_records, parameters, fatal))
        return count

    def _leaves(self, nodes: list[Any]) -> list[TrackedParameter]:
        with values.unobserved():
            leaves = [self._registry.track(leaf) for leaf in map(graph.leaf_of, nodes) if leaf is not None]
        return [t for t in leaves if t.parameter.declared or t.parameter.optimizers] or leaves

    def _is_spoiled(self, leaves: list[TrackedParameter]) -> bool:
        """Return whether a graph with these leaves reaches spoiled weights, in which case it spoils the rest."""
        spoiled = any(tracked in self._spoiled for tracked in leaves)
        self._spoiled.update(leaves if spoiled else ())
        return spoiled

    def _unspoiled(self, group: list[TrackedParameter]) -> list[TrackedParameter]:
        return [tracked for tracked in group if tracked not in self._spoiled] if self._spoiled else group

    def _note_bad_weights(self, bad: list[TrackedParameter]) -> None:
        self._models.describe(bad)
        self._bad_weights += bad
        self._spoiled.update(bad)

    def _test_weights(self, site: Site | None) -> None:
        """Publish the weights that training has newly made non-finite, separately for each optimizer."""
        with values.unobserved():
            bad = self._non_finite(self._unspoiled(self._registry.in_training())) if self._clock.step else []
            self._note_bad_weights(bad)
        holders = {tracked: next(iter(tracked.parameter.optimizers), None) for tracked in bad}
        for holder in dict.fromkeys(holders.values()):
            parameters = [tracked.parameter for tracked in bad if holders[tracked] is holder]
            self._bus.publish(NonFiniteWeights(self._clock.step, site, parameters, holder, None))

    def _non_finite(self, group: list[TrackedParameter]) -> list[TrackedParameter]:
        return self._without_masks(_read_non_finite(group).get(), initial=False)

    def _without_masks(self, bad: list[TrackedParameter], *, initial: bool) -> list[TrackedParameter]:
        """Of non-finite parameters, one that had only -inf when `initial` was true is a mask, and is allowed."""
        pairs = [(t, tensor) for t in bad if (tensor := t.get()) is not None]
        self._masks.update(tracked for tracked, tensor in pairs if initial and _has_only_minus_inf(tensor))
        return [tracked for tracked, tensor in pairs if tracked not in self._masks or not _has_only_minus_inf(tensor)]

    def _on_node(self, guarded: GuardedPass, node: Any, outgoing: graph.Gradients, incoming: graph.Gradients) -> None:
        with values.unobserved():
            if guarded.origin_node is not None or all(grad is None or _is_finite(grad) for grad in outgoing):
                return
            guarded.failed = True
            result = saved_tensors.saved(node, "result") if "Softmax" in type(node).__name__ else None
            bad_softmax = result is not None and not _is_finite(result) and not _has_only_minus_inf(result)
            if not bad_softmax and not all(grad is None or _is_finite(grad) for grad in incoming):
                return
            nodes = graph.walk(guarded.roots)
            if node in nodes:
                guarded.node_records = saved_tensors.outline(nodes, self._registry)
                guarded.origin_node = nodes.index(node)
                wanted = set(graph.walk([graph.Edge(node)]) if bad_softmax else [node])  # These have yet to run.
                for each, record in zip(nodes, guarded.node_records, strict=True):
                    if each in wanted:
                        saved_tensors.examine(each, record)


def _read_non_finite(group: list[TrackedParameter], *, gradients: bool = False) -> Readout[list[TrackedParameter]]:
    """Read which parameters have weights, or gradients, that are not all finite."""
    alive = [(t, x) for t in group if (x := t.get()) is not None and (x.is_leaf or not gradients)]
    tensors = {t: read for t, x in alive if (read := values.gradient_of(x) if gradients else x) is not None}
    group, norms = list(tensors), values.read_norms(list(tensors.values()))
    return Readout(lambda found: [t for t, n in zip(group, found, strict=True) if not math.isfinite(n or 0.0)], norms)


def _is_on_cpu(roots: Sequence[Any]) -> bool:
    with torch._C.DisableTorchFunction():
        return all(root.is_cpu for root in roots if isinstance(root, Tensor))


def _is_finite(tensor: Tensor) -> bool:
    """Return whether all elements are finite. A sum is the quickest test, and errs only by overflowing."""
    part = values.readable(tensor)
    return part is None or math.isfinite(part.sum()) or statistics.is_finite(tensor)


def _has_only_minus_inf(tensor: Tensor) -> bool:
    """Return whether the largest element is finite, which means that any non-finite element is -inf."""
    part = values.readable(tensor)
    extent = None if part is None else statistics.extent(part)
    return extent is not None and math.isfinite(extent.high)


def _bad_tensor_in(error: BaseException) -> Tensor | None:
    """Return the latest non-finite tensor with a graph among the variables of the error's frames."""
    variables = (each for frame, _ in traceback.walk_tb(error.__traceback__) for each in frame.f_locals.values())
    with values.unobserved():
        tensors = [each for each in variables if type(each) is Tensor and each.requires_grad and not each._is_view()]
        found = [t for t in tensors if t.grad_fn is not None and not _is_finite(t) and not _has_only_minus_inf(t)]
    return max(found, key=lambda tensor: tensor.grad_fn._sequence_nr(), default=None)  # type: ignore[union-attr]
