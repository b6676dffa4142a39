"""`GradScaler`: which losses carry its factor, and which steps it withholds."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradsleuth.capture.control.scene import Scene
from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument
from gradsleuth.capture.loop.optimizers import Optimizers, TorchOptimizer
from gradsleuth.facts.loop import ScalerStep
from gradsleuth.facts.measurements import SkippedUpdate, Unscale
from gradsleuth.facts.subjects import Site

MAX_SCALED_LOSSES = 64  # That wait for their backward pass at one time.


@dataclass
class _Known:
    built_at: Site | None = None
    used: bool = False


class Scalers:
    def __init__(self, scene: Scene, optimizers: Optimizers) -> None:
        self._scene, self._optimizers = scene, optimizers
        self._known: IdentityMap[GradScaler, _Known] = IdentityMap()
        self._scaled: collections.deque[tuple[int, weakref.ref[GradScaler]]] = collections.deque(
            maxlen=MAX_SCALED_LOSSES
        )
        self._scaled_on_step = self._asked_on_step = -1
        self._pauses = 0

    def install(self, patches: Patches) -> None:
        patches.observe(GradScaler, "__init__", self._building)
        patches.observe(GradScaler, "scale", self._scaling)
        patches.observe(GradScaler, "get_scale", self._asking)
        patches.observe(GradScaler, "unscale_", self._unscaling)
        patches.observe(GradScaler, "step", self._stepping)

    @property
    def is_scaling(self) -> bool:
        """A loss has been scaled during this step."""
        return self._scaled_on_step == self._scene.step

    @property
    def has_scaled(self) -> bool:
        return bool(self._scaled)

    def scale_in_use(self) -> Tensor | None:
        """The factor that a loss has been given during this step, unread."""
        scale = getattr(self._scaled[-1][1](), "_scale", None) if self.is_scaling and self._scaled else None
        return scale if isinstance(scale, Tensor) else None

    def true_loss(self, roots: Sequence[Any], *, anywhere: bool) -> float | None:
        loss = values.number(roots[0], anywhere=anywhere) if len(roots) == 1 else None
        if loss is None or self._scaled_on_step != self._scene.step or not self._scaled:
            return loss
        scale = _scale(self._scaled[-1][1](), anywhere=anywhere)
        return loss / scale if scale else None

    def factor_in(self, roots: Sequence[Any], nodes: set[int]) -> float | None:
        """The factor in the graph of `nodes`: 1 for none, None if it may have got there unseen."""
        scene = self._scene
        compiled, self._pauses = self._pauses != scene.attention.pauses, scene.attention.pauses
        for sequence, scaler in self._scaled:
            if sequence in nodes:
                return _scale(scaler(), anywhere=True)
        unseen = self._scaled_on_step != scene.step and (compiled or self._asked_on_step == scene.step)
        return None if unseen or any(not isinstance(r, Tensor) or r.numel() != 1 for r in roots) else 1.0

    def _building(self, args: list[Any], _: dict[str, Any]) -> None:
        self._known.set(args[0], _Known(user_site()))

    def _asking(self, args: list[Any], _: dict[str, Any]) -> None:
        self._asked_on_step = self._scene.step

    def _scaling(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        scaler = args[0]

        def leave(result: object) -> None:
            for output in result if isinstance(result, list | tuple) else [result]:
                node: Any = output.grad_fn if isinstance(output, Tensor) else None
                if node is not None:
                    self._scaled.append((node._sequence_nr(), weakref.ref(scaler)))
                    self._scaled_on_step = self._scene.step

        return leave if scaler.is_enabled() else None

    def _unscaling(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scene, optimizer = self._scene, argument(args, kwargs, 1, "optimizer")
        scale = _scale(args[0], anywhere=True) if scene.attention.measuring else None
        if scale is None or not isinstance(optimizer, TorchOptimizer) or not scene.is_ours():
            return None
        with scene.measurement():
            group = self._optimizers.held(optimizer).group
            before = scene.look(group)

        def leave(result: object) -> None:
            if result is not FAILED:
                with scene.measurement():
                    scene.emit(Unscale(user_site(), scale, before, scene.look(group)))

        return leave

    def _stepping(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        scene, scaler, optimizer = self._scene, args[0], argument(args, kwargs, 1, "optimizer")
        if not scaler.is_enabled() or not isinstance(optimizer, TorchOptimizer) or not scene.is_ours():
            return None
        updates, scene.in_scaler_step = scene.updates, True

        def leave(result: object) -> None:
            scene.in_scaler_step = False
            if result is FAILED:
                return
            state = scaler._per_optimizer_states.get(id(optimizer), {})
            flags = state.get("found_inf_per_device", {}).values() if scene.updates == updates else ()
            skipped = any(values.number(flag, anywhere=True) for flag in flags)
            known = self._known.get(scaler) or self._known.set(scaler, _Known())
            first_use, known.used = not known.used, True
            fact = self._optimizers.driven_by(optimizer)
            if skipped and scene.attention.measuring:
                scene.emit(SkippedUpdate(fact))
            scale = _scale(scaler, anywhere=skipped)
            scene.emit(ScalerStep(user_site(), fact, skipped, scale, known.built_at, first_use))

        return leave


def _scale(scaler: GradScaler | None, *, anywhere: bool) -> float | None:
    return values.number(getattr(scaler, "_scale", None), anywhere=anywhere)
