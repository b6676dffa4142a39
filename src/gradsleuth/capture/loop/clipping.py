"""Gradient clipping, hooked below its public names, which programs import in many ways."""

from __future__ import annotations

import functools
import inspect
import math
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import internals, module_inspection, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import FAILED, Enter, Leave, Patches, argument, observed
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.fsdp.shards import FSDP1
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.loop import Clip
from gradsleuth.facts.measurements import MeasuredClip
from gradsleuth.facts.subjects import Site

_ACCELERATE = "accelerate.accelerator"
_PLAIN_BACKENDS = ("NO", "MULTI_CPU", "MULTI_GPU")  # DeepSpeed, FSDP and the like clip in their own ways.


class Clipping:
    def __init__(
        self,
        clock: StepClock,
        bus: EventBus,
        hooks: LoopHooks,
        instrumentation: Instrumentation,
        registry: ParameterRegistry,
        boundary: ErrorBoundary,
    ) -> None:
        self._clock, self._bus, self._hooks, self._instrumentation = clock, bus, hooks, instrumentation
        self._registry, self._boundary = registry, boundary
        self._calls = 0
        self._follows_accelerate = False

    def install(self, patches: Patches) -> None:
        patches.boundary.sibling("clipping").run(self._install, patches)

    def _install(self, patches: Patches) -> None:
        internals.require("clipping")
        # Each public function is a `no_grad` closure around the real one. `clip_grad_norm_` ends in the first.
        for function, limit in (
            (clip_grad._clip_grads_with_norm_, "max_norm"),
            (clip_grad.clip_grad_value_, "clip_value"),
        ):
            _observe_inner(patches, function, functools.partial(self._clipping, limit))

        self._hooks.before_pass.append(lambda *_: self._follow_accelerate(patches))

        patches.once_imported(
            FSDP1, lambda fsdp: patches.observe(fsdp.FullyShardedDataParallel, "clip_grad_norm_", self._clipping_shards)
        )

    def _follow_accelerate(self, patches: Patches) -> None:
        """Not as we attach: it may be Accelerate that is importing torch, with its class not yet defined."""
        kind = None if self._follows_accelerate else getattr(sys.modules.get(_ACCELERATE), "Accelerator", None)
        if kind is not None:
            self._follows_accelerate = True
            patches.observe(kind, "clip_grad_norm_", self._accelerating)

    def _clipping(self, limit_name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._clock.is_training_call():
            site, limit = user_site(), argument(args, kwargs, 1, limit_name)
            self._bus.publish(Clip(site))
            own_norm = self._instrumentation.measuring and _takes_its_own_norm()
            self._take_tensors(args, kwargs, 0, lambda tensors: self._measure(site, limit, tensors, own_norm))

    def _clipping_shards(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """FSDP1's own method. Where nothing is sharded, it calls PyTorch's function."""
        if args[0].sharding_strategy.name != "NO_SHARD" and self._clock.is_training_call():
            self._bus.publish(Clip(user_site()))
            if self._instrumentation.measuring:
                self._measure(user_site(), argument(args, kwargs, 1, "max_norm"), module_inspection.parameters(args[0]))

    def _accelerating(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        """Where no tensor has a gradient, which is the fault to be found, Accelerate never calls PyTorch."""
        if getattr(args[0].distributed_type, "name", "") not in _PLAIN_BACKENDS or not self._clock.is_training_call():
            return None
        calls, limit, given = self._calls, argument(args, kwargs, 2, "max_norm"), list[list[Any]]()
        self._take_tensors(args, kwargs, 1, given.append)

        def leave(result: object) -> None:
            if result is not FAILED and self._calls == calls and given:
                self._measure(user_site(), limit, given[0])

        return leave

    def _take_tensors(
        self, args: list[Any], kwargs: dict[str, Any], position: int, then: Callable[[list[Any]], None]
    ) -> None:
        given = argument(args, kwargs, position, "parameters") if self._instrumentation.measuring else None
        if isinstance(given, Tensor | list | tuple):
            then([given] if isinstance(given, Tensor) else list(given))
        elif given is not None:
            # An iterator is the user's code, so PyTorch must be the one to run it and meet its errors.
            relay = _Relay(given, lambda tensors: self._boundary.run(then, tensors))
            if len(args) > position:
                args[position] = relay
            else:
                kwargs["parameters"] = relay

    def _measure(self, site: Site | None, limit: object, tensors: list[Any], own_norm: bool = False) -> None:
        number = values.number(limit, anywhere=True)
        with self._instrumentation.measurement():
            group = [self._registry.activate(tensor) for tensor in tensors if isinstance(tensor, Tensor)]
            pieces = [(t.get(), t.parameter) for t in dict.fromkeys(group) if own_norm]
            sizes = [
                (t.numel(), math.prod(p.shape))
                for t, p in pieces
                if t is not None and module_inspection.is_flattened(t)
            ]
            in_part = 0 < sum(here for here, _ in sizes) < sum(whole for _, whole in sizes)
            self._bus.publish(
                MeasuredClip(
                    site, math.inf if number is None else number, self._instrumentation.snapshot(group), in_part
                )
            )


def _takes_its_own_norm() -> bool:
    """Not so `clip_grads_with_norm_`, to which a program may bring a norm that it has summed over the ranks."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(code.co_name == "clip_grad_norm_" and code.co_filename == clip_grad.__file__ for code in frames)


def _observe_inner(patches: Patches, function: Any, enter: Enter) -> None:
    (cell,) = (cell for cell in function.__closure__ if inspect.isfunction(cell.cell_contents))
    inner = cell.cell_contents
    cell.cell_contents = observed(inner, enter, patches.boundary)
    patches.on_undo(lambda: setattr(cell, "cell_contents", inner))


class _Relay:
    """Passes an iterable on, and reports its items when they run out."""

    def __init__(self, source: Any, report: Any) -> None:
        self._source, self._report = source, report

    def __iter__(self) -> Any:
        items = list(self._source)
        self._report(items)
        return iter(items)
