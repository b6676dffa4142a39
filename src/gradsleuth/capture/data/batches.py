"""Describe the batch that a model is called with."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import module_inspection, readings, statistics, values
from gradsleuth.capture.core.frames import user_stack
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data import datasets
from gradsleuth.capture.data.loaders import Loaders
from gradsleuth.capture.data.modes import Modes, ModeSensitiveLayer
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.data.batches import Batch, Model
from gradsleuth.facts.subjects import Site

MAX_ROWS = 4096  # Rows that are read of one batch. A longer batch is a whole dataset, and its start represents it.
MAX_PENDING = 8  # At most this many model calls are remembered for one backward pass.


@dataclass
class _CalledModule:
    fact: Model | None
    """This is None for a module without parameters."""
    layers: list[ModeSensitiveLayer] = field(default_factory=list)
    changes: int = -1
    """The value of `Models.changes` when the module was last inspected."""
    latest_call: tuple[int, Site | None] = (-1, None)
    latest_digest: int | None = None


class Batches:
    def __init__(
        self, clock: StepClock, registry: ParameterRegistry, models: Models, loaders: Loaders, modes: Modes
    ) -> None:
        self.modes = modes
        self.pending: collections.deque[tuple[Batch, Tensor | None]] = collections.deque(maxlen=MAX_PENDING)
        """The calls with gradients since the last backward pass, each with the rows of its first tensor."""
        self._clock, self._registry, self._models, self._loaders = clock, registry, models, loaders
        self._called: IdentityMap[nn.Module, _CalledModule] = IdentityMap()

    def is_known_model(self, module: nn.Module) -> bool:
        """Return whether `module` has been called as a whole model before."""
        called = self._called.get(module)
        return called is not None and called.fact is not None

    def model_of(self, module: nn.Module) -> Model | None:
        return self._look_up(module).fact

    def begin(self, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Batch | None:
        """Describe an outermost call of `module`. Return None if the module has no parameters."""
        called, step, grad_enabled = self._look_up(module), self._clock.step, torch.is_grad_enabled()
        if called.fact is None:
            return None
        stack = user_stack()
        site = stack[0] if stack else None
        if not grad_enabled or (called.latest_call[0] == step and called.latest_call[1] != site):
            self.modes.note_evaluation(called.layers[0], stack)
        called.latest_call = (step, site)
        delivery = self._loaders.latest(step)
        with values.unobserved():
            layers = self.modes.snapshot(called.layers)
            batch = Batch(
                called.fact, step, stack, grad_enabled, layers[0], layers[1:], delivery.loader, delivery.other_loader
            )
            batch.graphs = delivery.graphs
            table = _describe_inputs(batch, module_inspection.tensors_of((args, kwargs)), delivery.sizes)
        if grad_enabled:
            self.pending.append((batch, table))
        if grad_enabled and batch.digest is not None:
            repeats, called.latest_digest = batch.digest == called.latest_digest, batch.digest
            self._loaders.repeated_size = (batch.shape[0], math.prod(batch.shape)) if repeats else None
        return batch

    def _look_up(self, module: nn.Module) -> _CalledModule:
        called = self._called.get(module) or self._called.set(module, _CalledModule(None))
        if called.changes != self._models.changes:
            called.changes = self._models.changes
            parameters = [self._registry.track(tensor).parameter for tensor in module_inspection.parameters(module)]
            if parameters:
                called.fact = called.fact or Model(self._models.name_of(module))
                called.fact.parameters, called.layers = parameters, self.modes.find_layers(module)
        return called


def _describe_inputs(batch: Batch, tensors: list[Tensor], delivered: list[tuple[int, int]]) -> Tensor | None:
    """Fill in the shape and digests of `batch`, and return the rows of its first tensor if they were read."""
    plain = [tensor for tensor in tensors if statistics.is_plain(tensor) and tensor.dim()]
    if not plain or plain[0] is not tensors[0]:
        return None
    first = plain[0]
    batch.tensors, batch.shape, batch.floating = len(plain), tuple(first.shape), first.is_floating_point()
    batch.shaped_as_delivered = (len(first), first.numel()) in delivered
    if batch.loader is not None:
        batch.stored = batch.loader.stored.get(first.numel() // len(first)) or batch.loader.stored.get(0, 0)
    elif (stored := datasets.stored_rows(first)) > len(first):
        batch.stored = stored
    if any(tensor.requires_grad for tensor in plain):
        return None
    tables = readings.together([statistics.read_rows(tensor[:MAX_ROWS]) for tensor in plain]).get()
    digests = [statistics.digests(table) for table in tables]
    parts = [part for part in digests if len(part) == len(digests[0])]
    batch.rows = digests[0] if len(parts) == 1 else tuple(map(hash, zip(*parts, strict=True)))
    batch.digest = hash(tuple(digests))
    return tables[0]
