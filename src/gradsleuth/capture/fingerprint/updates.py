"""Sketch an optimizer's step as a whole, so that two ways of computing it can be compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.fingerprint import conditions
from gradsleuth.capture.fingerprint.sketches import FEW_SUMS, LARGEST, SMALL_CHUNK, SUMS, Sketcher
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.run_trace import TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase

MAX_PARAMETERS = 768  # At most this many parameter tensors are sketched at one time, evenly spread.
MAX_IN_DETAIL = 192  # With more parameter tensors, each gets fewer sums, so that one snapshot stays under 50 kB.
# Of a larger model, evenly spread tensors with this many elements in all are sketched. A processor takes 3 ns for each.
MAX_FIRST_ELEMENTS, MAX_ELEMENTS = 1 << 27, 1 << 24
MAX_UPDATE_ELEMENTS = 1 << 23  # An update is sketched five times over, with its gradients and state.

T = TypeVar("T")


class WeightSketches:
    """Sketches the parameters in training. The `first` sketches, of the starting weights, cover more tensors."""

    def __init__(self, registry: ParameterRegistry, models: Models, *, first: bool) -> None:
        self._sketcher = Sketcher()
        self._operands: list[TracedTensor] = []
        group = _thin_out(sorted(registry.in_training(), key=lambda tracked: tracked.parameter.serial))
        sums = SUMS if len(group) <= MAX_IN_DETAIL else FEW_SUMS
        with values.unobserved():
            models.describe(tracked for tracked in group if not tracked.parameter.name)
            alive = {tracked: tensor for tracked in group if (tensor := tracked.get()) is not None}
            chosen = _spread([*alive.values()], MAX_FIRST_ELEMENTS if first else MAX_ELEMENTS)
            for (tracked, tensor), is_chosen in zip(alive.items(), chosen, strict=True):
                operand = (
                    self._sketcher.take_weight(tensor, sums) if is_chosen else self._sketcher.take(tensor, largest=0)
                )
                operand.name = tracked.parameter.name
                self._operands.append(operand)
        self.environment = conditions.environment([*alive.values()]) if first else {}

    def finish(self) -> list[TracedTensor]:
        with values.unobserved():
            self._sketcher.fetch()
        return self._operands


class WholeStep:
    """Sketches each parameter's weights, gradient and state before an optimizer's step, and its weights after."""

    def __init__(self, registry: ParameterRegistry, optimizer: Any) -> None:
        self._sketcher = Sketcher()
        self._found: list[tuple[Any, TracedOperation]] = []
        name = f"{type(optimizer).__name__}.step"
        # Any other optimizer may depend on more than is sketched, so it is treated as if it drew random numbers.
        is_known = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS)
        with values.unobserved():
            groups = [(group, _thin_out(group["params"])) for group in optimizer.param_groups]
            chosen = _spread([tensor for _, tensors in groups for tensor in tensors], MAX_UPDATE_ELEMENTS)
            for group, tensors in groups:
                options = conditions.options(optimizer, group)
                arguments = tuple(f"{key}={value}" for key, value in options.items() if value)
                for tensor in [each for each in tensors if next(chosen)][: MAX_PARAMETERS - len(self._found)]:
                    gradient = values.gradient_of(tensor) if tensor.is_leaf else None
                    if gradient is not None:
                        given = (tensor, gradient, *_state(optimizer, tensor))
                        inputs = [self._sketcher.take(each) for each in given]
                        operation = TracedOperation(name, Phase.OPTIMIZER, arguments, inputs, in_place=True)
                        operation.random = not is_known
                        self._found.append((registry.track(tensor), operation))

    def note_result(self) -> None:
        with values.unobserved():
            for tracked, operation in self._found:
                if (tensor := tracked.get()) is not None:
                    operation.outputs.append(self._sketcher.take(tensor))
                operation.inputs[0].name = tracked.parameter.name

    def finish(self) -> list[TracedOperation]:
        with values.unobserved():
            self._sketcher.fetch()
        return [operation for _, operation in self._found]


def _state(optimizer: Any, tensor: Tensor) -> list[Tensor]:
    state = getattr(optimizer, "state", {}).get(tensor)
    entries = sorted(state.items(), key=lambda entry: str(entry[0])) if isinstance(state, dict) else []
    return [value for _, value in entries if isinstance(value, Tensor)]


def _spread(tensors: list[Tensor], most: int) -> Iterator[bool]:
    """Choose every small tensor, and evenly spread larger ones with at most `most` elements. Only the sizes matter."""
    sizes = [0 if torch.nn.parameter.is_lazy(each) else min(values.shard(each).numel(), LARGEST) for each in tensors]
    total, credit = sum(size for size in sizes if size > SMALL_CHUNK), 0
    for size in sizes:
        if size <= SMALL_CHUNK or total <= most:
            yield True
            continue
        credit += size * most // total
        yield (is_chosen := credit >= size)
        credit -= size * is_chosen


def _thin_out(items: Sequence[T]) -> Sequence[T]:
    return items[:: max(-(-len(items) // MAX_PARAMETERS), 1)]
