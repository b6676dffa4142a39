"""Measure what one step of an optimizer does to its weights. Call all of it inside `Instrumentation.measurement`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.loop import formulas
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.measurements import Change, ParameterSnapshot
from gradsleuth.facts.subjects import Parameter


@dataclass
class UpdateStart:
    """A snapshot from before an update, with samples of the weights and gradients."""

    snapshot: ParameterSnapshot
    weights: dict[TrackedParameter, Readout[Tensor | None]]
    gradients: dict[TrackedParameter, Readout[Tensor | None]]


class UpdateMeasurer:
    def __init__(self, instrumentation: Instrumentation, registry: ParameterRegistry, models: Models) -> None:
        self._instrumentation, self._registry, self._models = instrumentation, registry, models

    def before(self, group: list[TrackedParameter]) -> UpdateStart:
        self._models.describe(tracked for tracked in group if not tracked.parameter.name)
        snapshot = self._instrumentation.begin_snapshot(group, weights=True)
        return UpdateStart(snapshot, {tracked: tracked.weights.reading for tracked in group}, _gradient_samples(group))

    def after_closure(self, group: list[TrackedParameter], earlier: UpdateStart | None) -> UpdateStart:
        """Return the gradients that the step's closure computed, with the weights as last seen before the step."""
        snapshot, known = self._instrumentation.begin_snapshot(group), {} if earlier is None else earlier.weights
        weights = {each: Readout(_first, known.get(each), each.weights.reading) for each in group}
        return UpdateStart(snapshot, weights, _gradient_samples(group))

    def after(
        self, optimizer: Optimizer, members: list[TrackedParameter], old: UpdateStart
    ) -> tuple[ParameterSnapshot, dict[Parameter, Change]]:
        """Return a snapshot from after the update, and what the update has done to each parameter."""
        changes: dict[Parameter, Change] = {}
        groups = []
        for group in optimizer.param_groups:
            rate, states = values.read_number(group.get("lr")), {}
            for tensor in group["params"]:
                tracked = self._registry.activate(tensor)
                if tracked.parameter not in changes:
                    changes[tracked.parameter] = Change(None, tensor.requires_grad, None)
                    states[tracked] = formulas.read_state(optimizer, tensor) if tracked.sampled else None
            groups.append((group, rate, states))
        snapshot = self._instrumentation.snapshot(dict.fromkeys(members), weights=True)
        for group, rate, states in groups:
            sampled = {}
            for tracked, state in states.items():
                change = changes[tracked.parameter]
                change.rate, change.moved = rate.get(), snapshot.moved.get(tracked.parameter)
                start, end = _value(old.weights.get(tracked)), tracked.weights.reading.get()
                if (
                    state
                    and start is not None
                    and end is not None
                    and (start.shape, start.dtype) == (end.shape, end.dtype)
                ):
                    sampled[tracked] = formulas.Sampled(change, start, end, _value(old.gradients.get(tracked)), state)
            formulas.assess(optimizer, group, rate.get(), sampled.values())
            for tracked, each in sampled.items():
                if each.change.distance:
                    each.change.moved = True
                    tracked.weights.note_update(each.before)
                if each.gradient is not None:
                    tracked.mask.note_applied(each.gradient, each.before, has_zeros=each.has_zeros)
        return snapshot, changes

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


def _first(sample: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if sample is None else sample


def _value(reading: Readout[Tensor | None] | None) -> Tensor | None:
    return None if reading is None else reading.get()


def _memory_of(tensor: Tensor | None) -> tuple[int, int] | None:
    if tensor is not None and values.has_plain_storage(tensor) and tensor.numel() > 0:
        return tensor.data_ptr(), tensor.numel()
    return None


def _gradient_samples(group: list[TrackedParameter]) -> dict[TrackedParameter, Readout[Tensor | None]]:
    gradients = {tracked: tracked.gradient() for tracked in group if tracked.gradient is not None and tracked.sampled}
    return {tracked: values.read_sample(each) for tracked, each in gradients.items() if each is not None}
