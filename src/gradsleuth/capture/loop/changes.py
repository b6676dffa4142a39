"""Measure what one step of an optimizer does to its weights. Call all of it inside `Instrumentation.measurement`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.loop import formulas
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.measurements import Change, ParameterSnapshot
from gradsleuth.facts.subjects import Parameter


@dataclass
class UpdateStart:
    """A snapshot from before an update, with samples of the weights and gradients."""

    snapshot: ParameterSnapshot
    weights: dict[TrackedParameter, Tensor | None]
    gradients: dict[TrackedParameter, Tensor | None]


class UpdateMeasurer:
    def __init__(self, instrumentation: Instrumentation, registry: ParameterRegistry, models: Models) -> None:
        self._instrumentation, self._registry, self._models = instrumentation, registry, models

    def before(self, group: list[TrackedParameter]) -> UpdateStart:
        self._models.describe(tracked for tracked in group if not tracked.parameter.name)
        snapshot = self._instrumentation.snapshot(group, weights=True)
        return UpdateStart(snapshot, {tracked: tracked.weights.sample for tracked in group}, _gradient_samples(group))

    def after_closure(self, group: list[TrackedParameter], earlier: UpdateStart | None) -> UpdateStart:
        """Return the gradients that the step's closure computed, with the weights as last seen before the step."""
        snapshot, known = self._instrumentation.snapshot(group), {} if earlier is None else earlier.weights
        weights = {each: each.weights.sample if known.get(each) is None else known[each] for each in group}
        return UpdateStart(snapshot, weights, _gradient_samples(group))

    def changes(self, optimizer: Optimizer, old: UpdateStart, after: ParameterSnapshot) -> dict[Parameter, Change]:
        changes: dict[Parameter, Change] = {}
        for group in optimizer.param_groups:
            rate = values.number(group.get("lr"), anywhere=True)
            for tensor in group["params"]:
                tracked = self._registry.activate(tensor)
                change = Change(rate, tensor.requires_grad, after.moved.get(tracked.parameter))
                if changes.setdefault(tracked.parameter, change) is not change:
                    continue
                start, end, gradient = old.weights.get(tracked), tracked.weights.sample, old.gradients.get(tracked)
                if start is None or end is None or (start.shape, start.dtype) != (end.shape, end.dtype):
                    continue
                state = optimizer.state.get(tensor)
                formulas.assess(
                    change, optimizer, group, state if isinstance(state, dict) else {}, gradient, start, end
                )
                if change.distance:
                    change.moved = True
                    tracked.weights.note_update(start)
                if gradient is not None:
                    tracked.mask.note_applied(gradient, start)
        return changes

    def sharing_memory(self, group: list[TrackedParameter]) -> dict[Parameter, Parameter]:
        """Map each parameter that no optimizer holds to the parameter in `group` whose memory it shares, if any."""
        by_memory = {_memory_of(tracked.get()): tracked.parameter for tracked in group}
        by_memory.pop(None, None)
        unheld = (
            (tracked, by_memory.get(_memory_of(tensor)))
            for tensor, tracked in self._registry.alive()
            if tracked.parameter.declared and not tracked.parameter.optimizers
        )
        counterparts = {tracked: counterpart for tracked, counterpart in unheld if counterpart is not None}
        self._models.describe(counterparts)
        return {tracked.parameter: counterpart for tracked, counterpart in counterparts.items()}


def _memory_of(tensor: Tensor | None) -> tuple[int, int] | None:
    if tensor is not None and values.has_plain_storage(tensor) and tensor.numel() > 0:
        return tensor.data_ptr(), tensor.numel()
    return None


def _gradient_samples(group: list[TrackedParameter]) -> dict[TrackedParameter, Tensor | None]:
    gradients = {tracked: tracked.gradient() for tracked in group if tracked.gradient is not None and tracked.sampled}
    return {tracked: values.sample(gradient) for tracked, gradient in gradients.items() if gradient is not None}
