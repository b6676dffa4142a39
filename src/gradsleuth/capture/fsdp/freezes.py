"""Note the line that freezes each parameter, in case FSDP refuses a mix of frozen and trainable ones.

This sees every assignment to an attribute of a parameter, so it is on only in a distributed program, and only until
the first backward pass or compiled call.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import internals
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Patches, argument
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.model.registry import ParameterRegistry


@dataclass(eq=False)
class Freezes:
    _clock: StepClock
    _hooks: LoopHooks
    _instrumentation: Instrumentation
    _registry: ParameterRegistry
    _patches: Patches
    """The patches of `nn.Parameter`, which are undone before the others."""

    def install(self, patches: Patches) -> None:
        if not dist.is_available() or internals.missing_api("ranks"):
            return
        patches.on_undo(self._patches.undo)
        self._hooks.before_pass.append(lambda site, roots: self._patches.undo())
        patches.observe(dist.distributed_c10d, "_update_default_pg", lambda args, kwargs: self._begin())
        if "WORLD_SIZE" in os.environ or dist.is_initialized():
            self._begin()

    def _begin(self) -> None:
        if not (self._patches or self._clock.step or self._instrumentation.compiler_runs):
            self._patches.observe(nn.Parameter, "__setattr__", self._on_setattr)
            self._patches.observe(nn.Parameter, "requires_grad_", self._on_requires_grad)
            self._instrumentation.until_compiled.on_undo(self._patches.undo)

    def _on_setattr(self, args: list[Any], _: dict[str, Any]) -> None:
        if args[1] == "requires_grad":
            self._note(args[0], args[2])

    def _on_requires_grad(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._note(args[0], argument(args, kwargs, 1, "requires_grad"))

    def _note(self, tensor: nn.Parameter, requires_grad: object) -> None:
        if requires_grad is False:
            self._registry.track(tensor).parameter.frozen_at = user_site()
