"""Publish what each loaded file holds, and whether training then starts from its weights."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from gradsleuth.capture.checkpoint import contents
from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.core import saving, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import is_within, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.checkpoints import FirstUpdateAfterLoad, Loaded, ScalerRestored, StatePart
from gradsleuth.facts.loop import StateRead
from gradsleuth.facts.subjects import Site

MAX_LOADS_PER_LINE = 32  # A line that loads more files than this reads samples, and not the parts of a checkpoint.
MAX_FILES = 64  # At most this many of the latest files are remembered.
MAX_COMPARED = 512  # This many tensors of a file with an optimizer's state are compared with the model's.
STEP_FRAMES = 16  # The caller of `optimizer.step()` is within this many frames of our hook.
FEW_COMPARED = 4  # This many are compared for any other file, which may be mapped and not have been read yet.


@dataclass
class _File:
    fact: Loaded
    keys: dict[int, int]
    """The size of each of some weight matrices, by a hash of its values."""
    is_whole: bool
    """Whether `keys` has all of the file's matrices."""


class Loads:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        registry: ParameterRegistry,
        has_scaled: Callable[[], bool],
        boundary: ErrorBoundary,
    ) -> None:
        self._clock, self._bus, self._hooks, self._registry = clock, bus, hooks, registry
        self._has_scaled, self._boundary = has_scaled, boundary
        self._loads: Counter[Site | None] = Counter()
        self._files: list[_File] = []
        """The files that were loaded between the same two backward passes."""
        self._started: IdentityMap[torch.optim.Optimizer, bool] = IdentityMap()

    def install(self, patches: Patches) -> None:
        saving.observe_loads(patches, self._on_load)
        patches.observe_return(GradScaler, "load_state_dict", lambda args, kwargs: self._bus.publish(ScalerRestored()))
        self._hooks.before_update.append(functools.partial(self._boundary.run, self._before_update))

    def _on_load(self, thing: object, path: str | None) -> None:
        self._publish_optimizer_state(thing)
        site = user_site()
        self._loads[site] += 1
        if self._loads[site] <= MAX_LOADS_PER_LINE and values.is_real_run():
            self._boundary.run(self._publish_load, thing, path or "", site)

    def _publish_optimizer_state(self, checkpoint: object) -> None:
        parts = list(checkpoint.values()) if type(checkpoint) is dict else []
        for part in (each for each in parts if type(each) is dict and each.keys() == {"state", "param_groups"}):
            if isinstance(part["state"], dict) and part["state"] and isinstance(part["param_groups"], list):
                groups = [group for group in part["param_groups"] if isinstance(group, dict)]
                rates = tuple(values.number(group.get("lr"), anywhere=True) or 0.0 for group in groups)
                self._bus.publish(StateRead(user_site(), sum(len(group.get("params", ())) for group in groups), rates))

    def _publish_load(self, thing: object, path: str, site: Site | None) -> None:
        with values.unobserved():
            found = contents.contents_of(thing)
            own: Any = (tensor for module in found.modules for tensor in module._parameters.values())
            parameters = tuple(self._registry.track(tensor).parameter for tensor in own if tensor is not None)
            matrices = [tensor for tensor in found.tensors if tensor.dim() > 1 and tensor.is_floating_point()]
            most = MAX_COMPARED if StatePart.OPTIMIZER in found.parts else FEW_COMPARED
            keys, sizes = _keys(matrices[:most]), Counter(tensor.numel() for tensor in found.tensors)
        fact = Loaded(site, path, self._clock.step, found.parts, sizes, found.optimizer_sizes, parameters)
        self._files = [each for each in self._files[-MAX_FILES:] if each.fact.step == fact.step]
        self._files.append(_File(fact, keys, len(matrices) <= most))
        self._bus.publish(fact)

    def _before_update(self, optimizer: torch.optim.Optimizer) -> None:
        fact, files = self._registry.optimizers.get(optimizer), self._files
        if fact is None or fact.updates > 1 or not files or self._started.get(optimizer):
            return
        if is_within("_init_optim_state", STEP_FRAMES):
            return  # A distributed checkpoint steps the optimizer once before it loads, only to create the state.
        self._started.set(optimizer, True)
        with values.unobserved():
            sizes = {size for file in files for size in file.keys.values()}
            tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
            own = _keys([tensor for tensor in tensors if tensor.dim() > 1 and tensor.numel() in sizes][:MAX_COMPARED])
        equal = next((file.fact for file in reversed(files) if not own.keys().isdisjoint(file.keys)), None)
        fitting = (file.fact for file in files if file.is_whole and own and {*own.values()} <= {*file.keys.values()})
        differs = None if equal else next(fitting, None)
        self._bus.publish(FirstUpdateAfterLoad(fact, [each.fact for each in files], equal, differs, self._has_scaled()))


def _keys(tensors: list[torch.Tensor]) -> dict[int, int]:
    """Values are rounded to bfloat16, since the model may have another dtype than the file."""
    keys = {}
    for tensor, digest in zip(tensors, contents.digests(tensors), strict=True):
        if digest is not None and not contents.is_constant(digest):
            keys[contents.value_keys(tensor.numel(), digest, [torch.bfloat16])[0]] = tensor.numel()
    return keys
