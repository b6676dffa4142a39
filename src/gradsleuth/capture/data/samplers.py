"""Observe each epoch of a dataloader whose order comes from a `DistributedSampler`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core.frames import construction_site, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data.loaders import Loaders
from gradsleuth.facts.ranks import SamplerStarted
from gradsleuth.facts.subjects import Site


class Samplers:
    def __init__(self, clock: StepClock, bus: EventBus, loaders: Loaders) -> None:
        self._clock, self._bus, self._loaders = clock, bus, loaders
        self._built_at: IdentityMap[Any, Site | None] = IdentityMap()

    def install(self, patches: Patches) -> None:
        patches.observe(DistributedSampler, "__init__", self._on_sampler_init)
        patches.observe(DataLoader, "__iter__", self._on_loader_iter)

    def _on_sampler_init(self, args: list[Any], _: dict[str, Any]) -> None:
        self._built_at.set(args[0], construction_site(args[0]))

    def _on_loader_iter(self, args: list[Any], _: dict[str, Any]) -> None:
        loader = vars(args[0])
        sampler = getattr(loader.get("batch_sampler"), "sampler", loader.get("sampler"))
        if not isinstance(sampler, DistributedSampler) or not self._clock.on_training_thread():
            return
        state = vars(sampler)
        order = tuple(state.get(name) for name in ("seed", "epoch", "total_size"))
        # A subclass may shuffle by other means, and so may a batch sampler of the program's own.
        is_standard = (
            type(sampler).__iter__ is DistributedSampler.__iter__
            and type(loader.get("batch_sampler")).__module__.startswith(("torch.", "builtins"))
            and all(type(part) is int for part in order)
        )
        numbers = tuple(int(part or 0) for part in order) if is_standard and state.get("shuffle") else None
        fact = self._loaders.describe(args[0])
        self._bus.publish(
            SamplerStarted(fact, user_site(), self._built_at.get(sampler), numbers, state.get("num_replicas", 1))
        )
