"""Sketch an optimizer's step as a whole, so that two ways of computing it can be compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.fingerprint import conditions
from gradsleuth.capture.fingerprint.sketches import FEW_SUMS, SUMS, Sketcher
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.run_trace import TracedOperation, TracedTensor
from gradsleuth.facts.tape import Phase

MAX_PARAMETERS = 768  # At most this many parameter tensors are sketched at one time, evenly spread.
MAX_IN_DETAIL = 192  # With more parameter tensors, each gets fewer sums, so that one snapshot stays under 50 kB.

T = TypeVar("T")


def weights(registry: ParameterRegistry, models: Models) -> tuple[list[TracedTensor], list[Tensor]]:
    """Return the sketches of the parameters in training, and their tensors."""
    group = _thin_out(sorted(registry.in_training(), key=lambda tracked: tracked.parameter.serial))
    sketcher, operands, tensors = Sketcher(), [], []
    with values.unobserved():
        models.describe(tracked for tracked in group if not tracked.parameter.name)
        for tracked in group:
            if (tensor := tracked.get()) is not None:
                operands.append(sketcher.take_weight(tensor, SUMS if len(group) <= MAX_IN_DETAIL else FEW_SUMS))
                operands[-1].name = tracked.parameter.name
                tensors.append(tensor)
        sketcher.fetch()
    return operands, tensors


class WholeStep:
    """Sketches each parameter's weights, gradient and state before an optimizer's step, and its weights after."""

    def __init__(self, registry: ParameterRegistry, optimizer: Any) -> None:
        self._sketcher = Sketcher()
        self._found: list[tuple[Any, TracedOperation]] = []
        name = f"{type(optimizer).__name__}.step"
        # Any other optimizer may depend on more than is sketched, so it is treated as if it drew random numbers.
        is_known = type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS)
        with values.unobserved():
            for group in optimizer.param_groups:
                options = conditions.options(optimizer, group)
                arguments = tuple(f"{key}={value}" for key, value in options.items() if value)
                for tensor in _thin_out(group["params"])[: MAX_PARAMETERS - len(self._found)]:
                    gradient = values.gradient_of(tensor) if tensor.is_leaf else None
                    if gradient is not None:
                        given = (tensor, gradient, *_state(optimizer, tensor))
                        inputs = [self._sketcher.take(each) for each in given]
                        operation = TracedOperation(name, Phase.OPTIMIZER, arguments, inputs, in_place=True)
                        operation.random = not is_known
                        self._found.append((registry.track(tensor), operation))

    def finish(self) -> list[TracedOperation]:
        with values.unobserved():
            for tracked, operation in self._found:
                if (tensor := tracked.get()) is not None:
                    operation.outputs.append(self._sketcher.take(tensor))
                operation.inputs[0].name = tracked.parameter.name
            self._sketcher.fetch()
        return [operation for _, operation in self._found]


def _state(optimizer: Any, tensor: Tensor) -> list[Tensor]:
    state = getattr(optimizer, "state", {}).get(tensor)
    entries = sorted(state.items(), key=lambda entry: str(entry[0])) if isinstance(state, dict) else []
    return [value for _, value in entries if isinstance(value, Tensor)]


def _thin_out(items: Sequence[T]) -> Sequence[T]:
    return items[:: max(-(-len(items) // MAX_PARAMETERS), 1)]
