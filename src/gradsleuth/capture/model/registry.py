"""Remember each parameter that has been seen, without keeping any tensor alive."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsleuth._weak import removed_with
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Leave, Patches, observed
from gradsleuth.capture.core.readings import Backlog
from gradsleuth.capture.model.weights import Mask, Weights
from gradsleuth.facts.measurements import Gradient, ParameterSnapshot
from gradsleuth.facts.subjects import Optimizer, Parameter

MAX_WEIGHTS = 1_000  # About this many tensors have their values compared. Each costs a measured step 0.2 ms and 16 kB.
_GOLDEN = 0.6180339887  # Multiples of the golden ratio spread evenly, and align with no repeating block of layers.


@dataclass(eq=False)
class TrackedParameter:
    parameter: Parameter
    tensor: weakref.ref[Tensor] | None
    owner: weakref.ref[torch.nn.Module] | None = None
    gradient: weakref.ref[Tensor] | None = None
    """The parameter's `.grad` at the latest snapshot."""
    weights: Weights = field(default_factory=Weights)
    mask: Mask = field(default_factory=Mask)
    sampled: bool = True
    """The parameter's values are sampled. If this is false, only the norm of its gradient is read."""
    unwatched: bool = False
    """A thread that is not watched trains the parameter, so it is not measured."""
    members: list[TrackedParameter | None] = field(default_factory=list)
    """For a flat parameter of FSDP's, the parameters that it holds, in order. None stands for padding."""

    def get(self) -> Tensor | None:
        return self.tensor() if self.tensor is not None else None

    def note_if_cleared(self, snapshot: ParameterSnapshot) -> None:
        gradient = snapshot.gradients.get(self.parameter)
        if gradient is None or gradient.norm == 0:
            self.mask.note_cleared()

    def forget_gradient(self) -> None:
        self.gradient, self.mask = None, Mask()
        self.weights.was_restored(None)


class ParameterRegistry:
    def __init__(self) -> None:
        self.serials = itertools.count()
        self.active: dict[TrackedParameter, None] = {}
        """The parameters that a graph has reached or that an optimizer holds. Only these are measured."""
        self.optimizers: IdentityMap[torch.optim.Optimizer, Optimizer] = IdentityMap()
        self.is_capped = False
        """A snapshot has left out some weights, because there are more than `MAX_WEIGHTS` tensors."""
        self.backlog = Backlog()
        """This completes the snapshots, and whatever else is read of parameters on an accelerator, in order."""
        self._tracked: IdentityMap[Tensor, TrackedParameter] = IdentityMap()
        self._aliases: IdentityMap[Tensor, TrackedParameter] = IdentityMap()

    def install(self, patches: Patches) -> None:
        def give_up(_: str, error: Exception) -> None:
            self._forget_all()
            patches.boundary.disable(error)

        # This patch has its own error boundary, because our weak references outlive a paused or disabled capture.
        swap = observed(torch.utils.swap_tensors, self._on_swap_tensors, ErrorBoundary("capture", give_up))
        patches.replace(torch.utils, "swap_tensors", swap)
        patches.on_undo(self._forget_all)

    def find(self, tensor: Tensor) -> TrackedParameter | None:
        return self._aliases.get(tensor) or self._tracked.get(tensor)

    def alias(self, tensor: Tensor, tracked: TrackedParameter) -> None:
        """Note that the model computes with `tensor` in place of the sharded parameter `tracked`."""
        self._aliases.set(tensor, tracked)

    def find_alias(self, tensor: Tensor) -> TrackedParameter | None:
        return self._aliases.get(tensor)

    def track(self, tensor: Tensor) -> TrackedParameter:
        tracked = self.find(tensor)
        if tracked is None:
            parameter = Parameter(next(self.serials), declared=isinstance(tensor, torch.nn.Parameter))
            tracked = self._tracked.set(tensor, TrackedParameter(parameter, None))
            tracked.tensor = removed_with(tensor, self.active, tracked)
        return tracked

    def activate(self, tensor: Tensor) -> TrackedParameter:
        tracked = self.track(tensor)
        if not tracked.unwatched:
            self.active[tracked] = None
        return tracked

    def set_unwatched(self, group: Iterable[TrackedParameter], unwatched: bool) -> None:
        for tracked in list(group):
            tracked.unwatched = unwatched
            if unwatched:
                self.active.pop(tracked, None)

    def in_training(self) -> list[TrackedParameter]:
        """Return the active tensors that are `nn.Parameter`s or that an optimizer holds."""
        return [t for t in list(self.active) if t.parameter.declared or t.parameter.optimizers]

    def alive(self) -> Iterator[tuple[Tensor, TrackedParameter]]:
        return self._tracked.items()

    def training_device(self) -> torch.device:
        """Return the device of the first active parameter that is on an accelerator, or else the CPU."""
        with torch._C.DisableTorchFunction():
            tensors = (tracked.get() for tracked in list(self.active))
            found = (t.device for t in tensors if t is not None and not (t.is_cpu or t.is_meta))
            return next(found, torch.device("cpu"))

    def snapshot(self, group: Iterable[TrackedParameter] | None, *, weights: bool) -> ParameterSnapshot:
        """Measure the gradients of `group`, or of all active parameters, and with `weights` see which have moved.

        The norms and `moved` are there once `backlog` is finished.
        """
        alive = [(t, t.get()) for t in (list(self.active) if group is None else group)]
        snapshot = ParameterSnapshot([tracked.parameter for tracked, _ in alive], {})
        present, share = [], MAX_WEIGHTS / max(len(self.active), 1)
        for tracked, tensor in alive:
            if tensor is None:
                continue
            gradient = values.gradient_of(tensor) if tensor.is_leaf or tensor.retains_grad else None
            if gradient is None:
                tracked.gradient = None
            else:
                present.append((tracked, gradient))
            # A parameter that no optimizer holds is never left out, because only its moving can withdraw a finding.
            if weights and tracked.parameter.serial * _GOLDEN % 1 > share and tracked.parameter.optimizers:
                tracked.sampled, tracked.weights, self.is_capped = False, Weights(), True
            if weights and tracked.sampled:
                self.backlog.add(tracked.weights.resample(tensor), functools.partial(_note_move, snapshot, tracked))
        unread = []
        for tracked, gradient in present:
            replaced = tracked.gradient is None or tracked.gradient() is not gradient
            if tracked.parameter.sharded:  # FSDP hands out a new view of the same gradient after every use.
                replaced = tracked.gradient is None
            snapshot.gradients[tracked.parameter] = fact = Gradient(None, replaced)
            unread.append(fact)
            tracked.gradient = weakref.ref(gradient)
        self.backlog.add(values.read_norms([g for _, g in present]), functools.partial(_note_norms, unread))
        return snapshot

    def _on_swap_tensors(self, args: list[Any], kwargs: dict[str, Any]) -> Leave:
        """`swap_tensors` refuses a tensor that has a weak reference, so drop ours while it runs."""
        released = []
        for tensor in (*args, *kwargs.values()):
            if weakref.getweakrefcount(tensor):
                self._aliases.pop(tensor)
                if (tracked := self._tracked.pop(tensor)) is not None:
                    tracked.tensor = None
                    released.append((tensor, tracked))
        if any(weakref.getweakrefcount(tensor) for tensor in (*args, *kwargs.values())):
            for tracked in list(self.active):
                tracked.gradient = None

        def restore(_: object) -> None:
            for tensor, tracked in released:
                tracked.tensor = removed_with(tensor, self.active, tracked)
                self._tracked.set(tensor, tracked)

        return restore

    def _forget_all(self) -> None:
        for _, tracked in self._tracked.items():
            tracked.tensor = tracked.gradient = None
        self._tracked.clear()
        self._aliases.clear()
        self.active.clear()


def _note_move(snapshot: ParameterSnapshot, tracked: TrackedParameter, moved: bool | None) -> None:
    if moved is not None:
        snapshot.moved[tracked.parameter] = moved


def _note_norms(gradients: list[Gradient], norms: list[float | None]) -> None:
    for gradient, norm in zip(gradients, norms, strict=True):
        gradient.norm = norm
