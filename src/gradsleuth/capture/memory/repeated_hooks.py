"""Notice hooks that pile up. Every `register_*_hook` in PyTorch makes a `RemovableHandle`, so one patch sees all."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import Author, authors, definition, global_name, outward, user_stack
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.memory import masks
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.memory.retention import RepeatedHooks
from gradsleuth.facts.subjects import Site

MIN_HOOKS = 3  # An object's hooks are examined only once it has this many.
MAX_EXAMINED = 32  # Up to this many hooks, each registration is examined. After that, only each power of two is.
MIN_ROUND_STEPS = 2  # Hooks that are added at least this many steps apart, on average, are added in rounds.


@dataclass
class _Registrations:
    """The hooks that one line has registered on one object."""

    handles: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The step and the count of model calls at which each handle was made, by the handle's id."""
    reported: int = 0


@dataclass(eq=False)
class HookCounter:
    _clock: StepClock
    _bus: EventBus
    _registry: ParameterRegistry
    _models: Models
    _model_calls: Callable[[], int]
    _boundary: ErrorBoundary
    _registrations: IdentityMap[dict[int, Any], dict[Site, _Registrations]] = field(default_factory=IdentityMap)

    def install(self, patches: Patches) -> None:
        patches.observe(RemovableHandle, "__init__", self._on_handle)

    def _on_handle(self, args: list[Any], _: dict[str, Any]) -> None:
        if len(args) > 1 and isinstance(args[1], dict) and len(args[1]) >= MIN_HOOKS - 1:
            self._boundary.run(self._examine, args[1], RemovableHandle.next_id)

    def _examine(self, hooks: dict[int, Any], handle: int) -> None:
        if len(hooks) > MAX_EXAMINED and len(hooks) & (len(hooks) + 1):
            return
        method, stack = _registering_frame(), user_stack()
        if method is None or not stack or type(hooks) is dict or not self._clock.on_training_thread():
            return
        by_line = self._registrations.get(hooks) or self._registrations.set(hooks, {})
        line = by_line.setdefault(stack[0], _Registrations())
        line.handles = {each: moment for each, moment in line.handles.items() if each in hooks}
        line.handles[handle] = (self._clock.step, self._model_calls())
        arguments = method.f_locals
        hook: Any = arguments.get("hook")
        alike = 1 + sum(_code(each) is _code(hook) for each in hooks.values())
        # The first registrations on this object were not examined.
        occasions = min(len(set(line.handles.values())) + MIN_HOOKS - 1, alike)
        if occasions > MIN_HOOKS and alike > line.reported:
            line.reported = alike
            defined = definition(hook) if hasattr(type(hook), "__code__") or hasattr(type(hook), "__func__") else None
            owner = self._name_of(arguments.get("self"))
            steps = self._clock.step - min(line.handles.values())[0]
            masking = steps >= MIN_ROUND_STEPS * (alike - MIN_HOOKS) and masks.has_mask(hook, arguments.get("self"))
            self._bus.publish(RepeatedHooks(stack, method.f_code.co_name, owner, alike, occasions, defined, masking))

    def _name_of(self, owner: object) -> str:
        if isinstance(owner, nn.Module):
            return self._models.name_of(owner)
        tracked = self._registry.find(owner) if isinstance(owner, Tensor) else None
        if tracked is not None and tracked.parameter.name:
            return tracked.parameter.name
        return "every module" if owner is None else global_name(owner) or f"one {type(owner).__name__}"


def _registering_frame() -> FrameType | None:
    """Return the frame of the `register_*` method that is making the handle, or None if another function is."""
    outside = (each for each in outward(sys._getframe(1)) if authors[each.f_code.co_filename] is not Author.GRADSLEUTH)
    frame = next(outside, None)
    return frame if frame is not None and frame.f_code.co_name.startswith("register_") else None


def _code(hook: Any) -> object:
    """Return an object that is the same for two hooks if the same code made them."""
    for name in ("hook", "func", "__func__"):  # These unwrap PyTorch's wrapper, a partial and a bound method.
        if name in vars(type(hook)) or (type(hook).__name__ == "_WrappedHook" and name == "hook"):
            hook = getattr(hook, name)
    return hook.__code__ if "__code__" in vars(type(hook)) else type(hook)
