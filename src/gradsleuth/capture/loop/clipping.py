"""Observe gradient clipping. The patches sit below the public names, which programs import in many ways."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import internals, module_inspection, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import outward, user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.fsdp.shards import FSDP1
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.loop import Clip
from gradsleuth.facts.measurements import MeasuredClip
from gradsleuth.facts.subjects import Site

_ACCELERATE = "accelerate.accelerator"
_PLAIN_BACKENDS = ("NO", "MULTI_CPU", "MULTI_GPU")  # DeepSpeed, FSDP and the like clip in their own ways.


@dataclass(eq=False)
class Clipping:
    _clock: StepClock
    _bus: EventBus
    _hooks: LoopHooks
    _instrumentation: Instrumentation
    _registry: ParameterRegistry
    _boundary: ErrorBoundary
    _calls: int = 0
    _awaits_accelerate: bool = True

    def install(self, patches: Patches) -> None:
        patches.boundary.sibling("clipping").run(self._install, patches)

    def _install(self, patches: Patches) -> None:
        internals.require("clipping")
        # Each public function is a `no_grad` closure around the real one. `clip_grad_norm_` calls the first of these.
        for function, limit in (
            (clip_grad._clip_grads_with_norm_, "max_norm"),
            (clip_grad.clip_grad_value_, "clip_value"),
        ):
            (cell,) = (cell for cell in function.__closure__ or () if inspect.isfunction(cell.cell_contents))
            patches.observe_cell(cell, functools.partial(self._on_clip, limit))
        self._hooks.before_pass.append(lambda *_: self._patch_accelerate(patches))
        patches.once_imported(
            FSDP1, lambda fsdp: patches.observe(fsdp.FullyShardedDataParallel, "clip_grad_norm_", self._on_fsdp_clip)
        )

    def _patch_accelerate(self, patches: Patches) -> None:
        """This cannot be done on attaching, when Accelerate may still be importing torch and lack its class."""
        accelerator = getattr(sys.modules.get(_ACCELERATE), "Accelerator", None) if self._awaits_accelerate else None
        if accelerator is not None:
            self._awaits_accelerate = False
            patches.observe(accelerator, "clip_grad_norm_", self._on_accelerate_clip)

    def _on_clip(self, limit_name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._clock.is_training_call():
            site, limit = user_site(), argument(args, kwargs, 1, limit_name)
            self._bus.publish(Clip(site))
            own_norm = self._instrumentation.measuring and _is_inside_clip_grad_norm()
            self._with_tensors(args, kwargs, 0, lambda tensors: self._measure(site, limit, tensors, own_norm))

    def _on_fsdp_clip(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Observe FSDP1's own method. If nothing is sharded, that calls PyTorch's function, which is observed too."""
        if args[0].sharding_strategy.name != "NO_SHARD" and self._clock.is_training_call():
            self._bus.publish(Clip(user_site()))
            if self._instrumentation.measuring:
                self._measure(user_site(), argument(args, kwargs, 1, "max_norm"), module_inspection.parameters(args[0]))

    def _on_accelerate_clip(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        """If no tensor has a gradient, which is the very fault to find, Accelerate never calls PyTorch's function."""
        if getattr(args[0].distributed_type, "name", "") not in _PLAIN_BACKENDS or not self._clock.is_training_call():
            return None
        calls, limit, given = self._calls, argument(args, kwargs, 2, "max_norm"), list[list[Any]]()
        self._with_tensors(args, kwargs, 1, given.append)

        def leave(result: object) -> None:
            if result is not FAILED and self._calls == calls and given:
                self._measure(user_site(), limit, given[0])

        return leave

    def _with_tensors(
        self, args: list[Any], kwargs: dict[str, Any], position: int, callback: Callable[[list[Any]], None]
    ) -> None:
        """On a measured step, pass the call's `parameters` argument to `callback` as a list."""
        given = argument(args, kwargs, position, "parameters") if self._instrumentation.measuring else None
        if isinstance(given, Tensor | list | tuple):
            callback([given] if isinstance(given, Tensor) else list(given))
        elif given is not None:
            # An iterator runs the user's code, so PyTorch must be the one to exhaust it and to receive its errors.
            reporting = _ReportingIterable(given, lambda tensors: self._boundary.run(callback, tensors))
            if len(args) > position:
                args[position] = reporting
            else:
                kwargs["parameters"] = reporting

    def _measure(self, site: Site | None, limit: object, tensors: list[Any], own_norm: bool = False) -> None:
        number = values.number(limit, anywhere=True)
        with self._instrumentation.measurement():
            group = [self._registry.activate(tensor) for tensor in tensors if isinstance(tensor, Tensor)]
            pieces = [(x, t.parameter) for t in dict.fromkeys(group) if own_norm and (x := t.get()) is not None]
            sizes = [(x.numel(), math.prod(p.shape)) for x, p in pieces if module_inspection.is_flattened(x)]
            by_local_norm = 0 < sum(local for local, _ in sizes) < sum(whole for _, whole in sizes)
            snapshot = self._instrumentation.begin_snapshot(group)
            fact = MeasuredClip(site, math.inf if number is None else number, snapshot, by_local_norm)
            self._bus.publish_when_read(fact, self._registry.backlog)


def _is_inside_clip_grad_norm() -> bool:
    """Return False for a direct call of `clip_grads_with_norm_`, whose norm may have been summed over the ranks."""
    codes = (frame.f_code for frame in outward(sys._getframe(1)))
    return any(code.co_name == "clip_grad_norm_" and code.co_filename == clip_grad.__file__ for code in codes)


class _ReportingIterable:
    """Wraps an iterable, and passes its items to `report` when it is iterated."""

    def __init__(self, source: Any, report: Any) -> None:
        self._source, self._report = source, report

    def __iter__(self) -> Any:
        items = list(self._source)
        self._report(items)
        return iter(items)
