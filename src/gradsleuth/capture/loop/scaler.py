"""Observe `GradScaler`, to learn which losses are scaled and which updates it skips."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.loop.optimizers import Optimizers, TorchOptimizer
from gradsleuth.facts.loop import ScalerStep
from gradsleuth.facts.measurements import SkippedUpdate, Unscale
from gradsleuth.facts.subjects import Site

MAX_SCALED_LOSSES = 64  # At most this many scaled losses are remembered while they wait for their backward pass.


class Scalers:
    def __init__(
        self, clock: StepClock, bus: EventBus, instrumentation: Instrumentation, optimizers: Optimizers
    ) -> None:
        self._clock, self._bus, self._instrumentation, self._optimizers = clock, bus, instrumentation, optimizers
        self._built_at: IdentityMap[GradScaler, Site | None] = IdentityMap()
        self._used: IdentityMap[GradScaler, bool] = IdentityMap()
        self._scaled: deque[tuple[int, weakref.ref[GradScaler]]] = deque(maxlen=MAX_SCALED_LOSSES)
        """The latest scaled losses, each as the sequence number of its graph node, with its scaler."""
        self._scaled_on_step = self._read_on_step = -1
        self._compiler_runs = 0

    def install(self, patches: Patches) -> None:
        patches.observe(GradScaler, "__init__", self._on_init)
        patches.observe(GradScaler, "scale", self._on_scale)
        patches.observe(GradScaler, "get_scale", self._on_get_scale)
        patches.observe(GradScaler, "unscale_", self._on_unscale)
        patches.observe(GradScaler, "step", self._on_step)

    @property
    def is_scaling(self) -> bool:
        """Whether a loss has been scaled during this step."""
        return self._scaled_on_step == self._clock.step

    @property
    def has_scaled(self) -> bool:
        return bool(self._scaled)

    def scale_in_use(self) -> Tensor | None:
        """Return the tensor by which a loss was scaled during this step, without reading its value."""
        scale = getattr(self._scaled[-1][1](), "_scale", None) if self.is_scaling and self._scaled else None
        return scale if isinstance(scale, Tensor) else None

    def true_loss(self, roots: Sequence[Any], *, anywhere: bool) -> float | None:
        """Return the unscaled loss, or None. A value on an accelerator is read only if `anywhere` is true."""
        loss = values.number(roots[0], anywhere=anywhere) if len(roots) == 1 else None
        if loss is None or self._scaled_on_step != self._clock.step or not self._scaled:
            return loss
        scale = _scale(self._scaled[-1][1](), anywhere=anywhere)
        return loss / scale if scale else None

    def factor_in(self, roots: Sequence[Any], nodes: set[int]) -> float | None:
        """Return the loss scale in the graph of `nodes`: 1 if it has none, and None if one may have entered unseen."""
        compiled = self._compiler_runs != self._instrumentation.compiler_runs
        self._compiler_runs = self._instrumentation.compiler_runs
        for sequence, scaler in self._scaled:
            if sequence in nodes:
                return _scale(scaler(), anywhere=True)
        unseen = self._scaled_on_step != self._clock.step and (compiled or self._read_on_step == self._clock.step)
        return None if unseen or any(not isinstance(r, Tensor) or r.numel() != 1 for r in roots) else 1.0

    def _on_init(self, args: list[Any], _: dict[str, Any]) -> None:
        self._built_at.set(args[0], user_site())
        self._used.pop(args[0])

    def _on_get_scale(self, args: list[Any], _: dict[str, Any]) -> None:
        self._read_on_step = self._clock.step

    def _on_scale(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        scaler = args[0]

        def leave(result: object) -> None:
            for output in result if isinstance(result, list | tuple) else [result]:
                node: Any = output.grad_fn if isinstance(output, Tensor) else None
                if node is not None:
                    self._scaled.append((node._sequence_nr(), weakref.ref(scaler)))
                    self._scaled_on_step = self._clock.step

        return leave if scaler.is_enabled() else None

    def _on_unscale(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        optimizer = argument(args, kwargs, 1, "optimizer")
        scale = _scale(args[0], anywhere=True) if self._instrumentation.measuring else None
        if scale is None or not isinstance(optimizer, TorchOptimizer) or not self._clock.is_training_call():
            return None
        with self._instrumentation.measurement():
            group = self._optimizers.track(optimizer).group
            before = self._instrumentation.snapshot(group)

        def leave(result: object) -> None:
            if result is not FAILED:
                with self._instrumentation.measurement():
                    self._bus.publish(Unscale(user_site(), scale, before, self._instrumentation.snapshot(group)))

        return leave

    def _on_step(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scaler, optimizer = args[0], argument(args, kwargs, 1, "optimizer")
        if not scaler.is_enabled() or not isinstance(optimizer, TorchOptimizer) or not self._clock.is_training_call():
            return None
        updates, self._optimizers.in_scaler_step = self._clock.updates, True

        def leave(result: object) -> None:
            self._optimizers.in_scaler_step = False
            if result is FAILED:
                return
            state = scaler._per_optimizer_states.get(id(optimizer), {})
            flags = state.get("found_inf_per_device", {}).values() if self._clock.updates == updates else ()
            skipped = any(values.number(flag, anywhere=True) for flag in flags)
            first_use = not self._used.get(scaler)
            self._used.set(scaler, True)
            fact = self._optimizers.driven_by(optimizer)
            if skipped and self._instrumentation.measuring:
                self._bus.publish(SkippedUpdate(fact))
            scale = _scale(scaler, anywhere=skipped)
            self._bus.publish(ScalerStep(user_site(), fact, skipped, scale, self._built_at.get(scaler), first_use))

        return leave


def _scale(scaler: GradScaler | None, *, anywhere: bool) -> float | None:
    return values.number(getattr(scaler, "_scale", None), anywhere=anywhere)
