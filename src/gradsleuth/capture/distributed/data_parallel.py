"""`DistributedDataParallel`: which parameters each wrapper reduces, and whether a forward pass armed it."""

from __future__ import annotations

import re
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.frames import construction_site, definition, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.crash import variables
from gradsleuth.capture.distributed import store
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.ranks import DdpMembership, RankEvent, RankEventKind, ReductionUnfinished, Usage
from gradsleuth.facts.subjects import Site

_UNFINISHED = "Expected to have finished reduction in the prior iteration"
_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")
_NAMES = re.compile(r"Parameters which did not receive grad for rank \d+: (.+)")


@dataclass(eq=False)
class DdpWrapper:
    number: int
    site: Site | None
    ranks: tuple[int, ...]
    itself: weakref.ref[nn.Module]
    held: list[TrackedParameter]
    """In the reducer's order."""
    standing: dict[TrackedParameter, tuple[DdpMembership, Site | None] | None]
    """Of each parameter that was there when it was built. None for one that it was told to ignore."""
    forwards: int = 0
    """With gradients, as for the rest."""
    synchronised: int = 0
    forward_step: int = -1
    unsynchronised: RankEvent | None = None
    """If the latest forward pass was."""
    no_sync_at: Site | None = None
    hook: RankEvent | None = None
    exempt: str = ""
    """Why its replicas cannot be expected to agree."""


class DdpWrappers:
    def __init__(
        self, clock: StepClock, registry: ParameterRegistry, models: Models, on_forward: Callable[[DdpWrapper], None]
    ) -> None:
        """`on_forward` is called before each forward pass that is to be synchronised."""
        self.built = 0
        self.seconds = 0.0
        """Spent in the wrappers' own collectives, ahead of a forward pass."""
        self._clock, self._registry, self._models = clock, registry, models
        self._on_forward = on_forward
        self._wrappers: IdentityMap[nn.Module, DdpWrapper] = IdentityMap()
        self._by_module: IdentityMap[nn.Module, DdpWrapper] = IdentityMap()

    def install(self, patches: Patches) -> None:
        patches.observe(DistributedDataParallel, "_ddp_init_helper", self._building)
        patches.observe(DistributedDataParallel, "_pre_forward", self._forwarding)
        patches.observe(DistributedDataParallel, "no_sync", self._pausing)
        patches.observe(DistributedDataParallel, "register_comm_hook", self._hooking)
        patches.observe(nn.Module, "_apply", self._converting)

    def standings(self) -> dict[TrackedParameter, tuple[DdpWrapper, tuple[DdpMembership, Site | None] | None]]:
        """Of the parameters that wrapped modules have now. A wrapper that was used and then dropped has let go."""
        found = {}
        for module, wrapper in sorted(self._by_module.items(), key=lambda pair: pair[1].number):
            for tensor in (
                module_inspection.parameters(module) if wrapper.itself() is not None or not wrapper.forwards else ()
            ):
                tracked = self._registry.track(tensor)
                added = DdpMembership.ADDED, tracked.parameter.attached_at or tracked.parameter.made_at
                found[tracked] = wrapper, wrapper.standing.get(tracked, added)
        return found

    def explain(self, error: BaseException) -> ReductionUnfinished | None:
        message = error.args[0] if isinstance(error, RuntimeError) and error.args else None
        if not isinstance(message, str) or _UNFINISHED not in message:
            return None
        stack = variables.running(error)
        owners = (frame.f_locals.get("self") for frame, _ in stack)
        owner = next((each for each in owners if isinstance(each, DistributedDataParallel)), None)
        wrapper = None if owner is None else self._wrappers.get(owner)
        if owner is None or wrapper is None:
            return None
        indices, names = _INDICES.search(message), _NAMES.search(message)
        unused = [wrapper.held[int(index)] for index in indices[1].split()] if indices else []
        if names and not unused:
            named = dict(module_inspection.named_parameters(owner.module))
            unused = [self._registry.track(named[name]) for name in names[1].split(", ") if name in named]
        with values.unobserved():
            self._models.describe(wrapper.held)
        return ReductionUnfinished(
            next(iter(variables.user_lines(stack)), None),
            wrapper.site,
            [tracked.parameter for tracked in unused],
            len(wrapper.held),
            _usages(owner.module, unused[0].get()) if unused else [],
            wrapper.forward_step == self._clock.step,
            owner.find_unused_parameters,
        )

    def _building(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        owner, track = args[0], self._registry.track
        held = [track(tensor) for tensor in argument(args, kwargs, 1, "parameters")]
        standing: dict[TrackedParameter, tuple[DdpMembership, Site | None] | None] = {
            track(tensor): None if name in owner.parameters_to_ignore else (DdpMembership.THAWED, None)
            for name, tensor in module_inspection.named_parameters(owner.module)
        }
        standing |= dict.fromkeys(held, (DdpMembership.HELD, None))
        self.built += 1
        site, ranks = construction_site(owner), store.members(owner.process_group)
        wrapper = self._wrappers.set(owner, DdpWrapper(self.built, site, ranks, weakref.ref(owner), held, standing))
        self._by_module.set(owner.module, wrapper)

    def _forwarding(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        owner, step = args[0], self._clock.step
        wrapper = self._wrappers.get(owner)
        if wrapper is None or not torch.is_grad_enabled():
            return None
        if owner._join_config.enable:
            wrapper.exempt = "under Join, ranks take different numbers of steps"
        if owner.require_backward_grad_sync:
            wrapper.synchronised, wrapper.unsynchronised = wrapper.synchronised + 1, None
            self._on_forward(wrapper)
        else:
            wrapper.unsynchronised = RankEvent(RankEventKind.NO_SYNC, wrapper.no_sync_at or user_site(), step + 1)
        start = time.perf_counter()

        def leave(result: object) -> None:
            self.seconds += time.perf_counter() - start
            if result is not FAILED:
                wrapper.forwards, wrapper.forward_step = wrapper.forwards + 1, step

        return leave

    def _pausing(self, args: list[Any], _: dict[str, Any]) -> None:
        if (wrapper := self._wrappers.get(args[0])) is not None:
            wrapper.no_sync_at = user_site()

    def _hooking(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        if (wrapper := self._wrappers.get(args[0])) is not None:
            hook = argument(args, kwargs, 2, "hook")
            wrapper.hook = RankEvent(RankEventKind.HOOK, definition(hook) or user_site(), self._clock.step)
            if getattr(hook, "__name__", "") == "post_localSGD_hook":
                wrapper.exempt = "local SGD lets the ranks differ"

    def _converting(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        """A new dtype or device gives a parameter a new gradient accumulator, without the reducer's hook."""
        if not self._by_module:
            return None
        with values.unobserved():
            before = [(t, t.dtype, t.device) for t in args[0]._parameters.values() if t is not None]

        def leave(_: object) -> None:
            with values.unobserved():
                moved = [self._registry.track(t) for t, *place in before if place != [t.dtype, t.device]]
            for _, wrapper in self._by_module.items():
                for tracked in moved:
                    if wrapper.standing.get(tracked) == (DdpMembership.HELD, None):
                        wrapper.standing[tracked] = DdpMembership.MOVED, user_site()

        return leave


def _usages(top: nn.Module, tensor: Tensor | None) -> list[Usage]:
    name = next((name for name, each in module_inspection.named_parameters(top) if each is tensor), "")
    found, module = [], top
    for attribute in name.split("."):
        forward_at = definition(type(module).forward)
        if forward_at is not None:
            found.append(Usage(attribute, forward_at))
        child = module._modules.get(attribute)
        module = module if child is None else child
    return found[::-1]
