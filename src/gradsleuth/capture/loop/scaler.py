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
from gradsleuth.capture.core.readings import Readout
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
        self._scales: IdentityMap[GradScaler, tuple[int, int, Readout[float | None]]] = IdentityMap()
        """The latest reading of each factor, after the id and the version of its tensor."""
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

    def loss_on_host(self, roots: Sequence[Any]) -> float | None:
        """Return the unscaled loss, or None if it is not a number on the CPU."""
        loss = values.number(roots[0], anywhere=False) if len(roots) == 1 else None
        if loss is None or self._scaled_on_step != self._clock.step or not self._scaled:
            return loss
        return _unscaled(loss, _scale(self._scaled[-1][1](), anywhere=False))

    def read_loss(self, roots: Sequence[Any]) -> Readout[float | None]:
        """Read the unscaled loss from any device, or None."""
        loss = values.read_number(roots[0] if len(roots) == 1 else None)
        is_scaled = self.is_scaling and self._scaled
        return Readout(_unscaled, loss, self._read_scale(self._scaled[-1][1]())) if is_scaled else loss

    def _read_scale(self, scaler: GradScaler | None) -> Readout[float | None]:
        """A measured step needs the factor three times, so it is read again only once it has been written to."""
        scale = getattr(scaler, "_scale", None)
        if scaler is None or type(scale) is not Tensor or scale.is_inference():
            return values.read_number(scale)
        known = self._scales.get(scaler)
        if known is None or known[:2] != (id(scale), scale._version) or scale.is_cpu:
            known = self._scales.set(scaler, (id(scale), scale._version, values.read_number(scale)))
        return known[2]

    def factor_in(self, roots: Sequence[Any], nodes: set[int]) -> float | None:
        """Return the loss scale in the graph of `nodes`: 1 if it has none, and None if one may have entered unseen."""
        compiled = self._compiler_runs != self._instrumentation.compiler_runs
        self._compiler_runs = self._instrumentation.compiler_runs
        for sequence, scaler in self._scaled:
            if sequence in nodes:
                return self._read_scale(scaler()).get()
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
        scale = self._read_scale(args[0]).get() if self._instrumentation.measuring else None
        if scale is None or not isinstance(optimizer, TorchOptimizer) or not self._clock.is_training_call():
            return None
        with self._instrumentation.measurement():
            group = self._optimizers.track(optimizer).group
            before = self._instrumentation.begin_snapshot(group)

        def leave(result: object) -> None:
            if result is not FAILED:
                with self._instrumentation.measurement():
                    fact = Unscale(user_site(), scale, before, self._instrumentation.begin_snapshot(group))
                    self._bus.publish_when_read(fact, self._instrumentation.backlog)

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


def _unscaled(loss: float | None, scale: float | None) -> float | None:
    return loss / scale if loss is not None and scale else None


def _scale(scaler: GradScaler | None, *, anywhere: bool) -> float | None:
    return values.number(getattr(scaler, "_scale", None), anywhere=anywhere)
