"""The parameters that have been seen, each with what we remember of it. No tensor is kept alive."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Leave, Patches, observed
from gradsleuth.capture.model.weights import Mask, Weights
from gradsleuth.facts.subjects import Parameter


@dataclass(eq=False)
class TrackedParameter:
    parameter: Parameter
    tensor: weakref.ref[Tensor] | None
    owner: weakref.ref[torch.nn.Module] | None = None
    gradient: weakref.ref[Tensor] | None = None
    """Its `.grad` at the latest look."""
    weights: Weights = field(default_factory=Weights)
    mask: Mask = field(default_factory=Mask)
    sampled: bool = True
    """Its weights are followed, and not only its gradient's norm."""
    members: list[TrackedParameter | None] = field(default_factory=list)
    """For a flat parameter of FSDP's, what each of its stretches is. None stands for padding."""

    def get(self) -> Tensor | None:
        return self.tensor() if self.tensor is not None else None

    def forget_gradient(self) -> None:
        self.gradient, self.mask = None, Mask()
        self.weights.was_restored()


class ParameterRegistry:
    def __init__(self) -> None:
        self.serials = itertools.count()
        self.active: dict[TrackedParameter, None] = {}
        """Those that a graph has reached or an optimizer holds. Only these are measured."""
        self._tracked: IdentityMap[Tensor, TrackedParameter] = IdentityMap(lambda dead: self.active.pop(dead, None))
        self._aliases: IdentityMap[Tensor, TrackedParameter] = IdentityMap()

    def install(self, patches: Patches) -> None:
        def give_up(_: str, error: Exception) -> None:
            self._forget_all()
            patches.boundary.disable(error)

        # With a fuse of its own, since our references outlive a capture that is paused or switched off.
        swap = observed(torch.utils.swap_tensors, self._let_go, ErrorBoundary("capture", give_up))
        patches.replace(torch.utils, "swap_tensors", swap)
        patches.on_undo(self._forget_all)

    def find(self, tensor: Tensor) -> TrackedParameter | None:
        return self._aliases.get(tensor) or self._tracked.get(tensor)

    def alias(self, tensor: Tensor, tracked: TrackedParameter) -> None:
        """The model computes with `tensor` in the place of a sharded parameter."""
        self._aliases.set(tensor, tracked)

    def stood_for(self, tensor: Tensor) -> TrackedParameter | None:
        return self._aliases.get(tensor)

    def track(self, tensor: Tensor) -> TrackedParameter:
        tracked = self.find(tensor)
        if tracked is None:
            parameter = Parameter(next(self.serials), declared=isinstance(tensor, torch.nn.Parameter))
            tracked = self._tracked.set(tensor, TrackedParameter(parameter, weakref.ref(tensor)))
        return tracked

    def activate(self, tensor: Tensor) -> TrackedParameter:
        tracked = self.track(tensor)
        self.active[tracked] = None
        return tracked

    def alive(self) -> Iterator[tuple[Tensor, TrackedParameter]]:
        return self._tracked.items()

    def _let_go(self, args: list[Any], kwargs: dict[str, Any]) -> Leave:
        """`swap_tensors` refuses a tensor that has a weak reference, so drop ours while it runs."""
        held = []
        for tensor in (*args, *kwargs.values()):
            if weakref.getweakrefcount(tensor):
                self._aliases.pop(tensor)
                tracked = self._tracked.pop(tensor)
                if tracked is not None:
                    tracked.tensor = None
                    held.append((tensor, tracked))
        if any(weakref.getweakrefcount(tensor) for tensor in (*args, *kwargs.values())):
            for tracked in list(self.active):
                tracked.gradient = None

        def take_back(_: object) -> None:
            for tensor, tracked in held:
                tracked.tensor = weakref.ref(tensor)
                self._tracked.set(tensor, tracked)

        return take_back

    def _forget_all(self) -> None:
        for _, tracked in self._tracked.items():
            tracked.tensor = tracked.gradient = None
        self._tracked.clear()
        self._aliases.clear()
        self.active.clear()
