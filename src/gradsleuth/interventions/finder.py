"""Watch the program's loop until its step can be run again: find its statements, and keep its variables.

The step is what lies between the first call of a model and the backward call. The frames on the way from the one that
makes both calls down to the model are traced for a few passes, and their variables are kept at each statement at which
the step might begin.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import Author, authors, outward, user_site
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, as_hook
from gradsleuth.facts.subjects import Site
from gradsleuth.interventions import nesting, statements
from gradsleuth.interventions.statements import Statements

PASSES = 4  # Passes whose variables are kept. Two show which variables are new in each step.
MAX_WINDOW = 8  # Passes of one accumulation window that are kept.
MAX_COPIED_BYTES = 256 << 20  # A larger tensor is a dataset, and not a batch.

AutocastState = dict[str, torch.dtype]


@dataclass
class Variables:
    """The variables of a frame at one statement, or the arguments of a model's call."""

    values: dict[str, Any]
    module_values: dict[str, Any]
    originals: dict[str, list[object]]
    """For the variables that were copied, the program's own tensors in them. They show which are new in a step."""
    autocast: AutocastState


@dataclass(eq=False)
class SeenPass:
    update: int
    """The number of optimizer steps before the pass."""
    variables: dict[Statements, Variables] = field(default_factory=dict)
    model: nn.Module | None = None
    """The first model that the pass called with gradients on, with the line and the arguments of that call."""
    call_site: Site | None = None
    arguments: Variables | None = None
    modules: dict[int, nn.Module] = field(default_factory=dict)
    """Every module that the pass called from outside any module."""


@dataclass
class SeenLoop:
    passes: list[SeenPass]
    starts: list[Statements]
    site: Site | None
    """The line that calls backward."""
    window: int
    """The number of backward passes on that line for each update."""
    optimizers: list[torch.optim.Optimizer]


class StepFinder:
    """Calls `found` inside a backward call, once the loop has been seen. `found` is not expected to return."""

    def __init__(self, first_step: int, last_step: int, patches: Patches, found: Callable[[SeenLoop], None]) -> None:
        self._first_step, self._last_step, self._patches, self._found = first_step, last_step, patches, found
        self._step = self._depth = self._updates = 0
        self._thread: int | None = None
        self._pass = SeenPass(0)
        self._call_stack: list[tuple[FrameType, int]] = []
        self._loop: SeenLoop | None = None
        self._starts: dict[CodeType, dict[int, Statements]] = {}
        self._copies: dict[tuple[int, int], tuple[object, Tensor]] = {}
        self._windows = Counter[tuple[Site | None, int]]()
        self._optimizers: dict[int, torch.optim.Optimizer] = {}
        self._optimised: set[int] = set()

    def install(self) -> None:
        self._patches.observe(torch.autograd, "_engine_run_backward", self._on_backward)
        self._patches.observe(nn.Module, "_call_impl", self._on_call)
        hook = as_hook(self._on_update, self._patches.boundary)
        self._patches.on_undo(register_optimizer_step_post_hook(hook).remove)

    def _is_foreign(self) -> bool:
        return self._thread not in (None, threading.get_ident()) or values.in_backward()

    def _on_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._updates += 1
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = optimizer
            self._optimised.update(id(tensor) for group in optimizer.param_groups for tensor in group["params"])

    def _on_call(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        if self._step + 1 < self._first_step or self._is_foreign():
            return None
        module, seen = args[0], self._pass
        if not self._depth and next(module.parameters(), None) is not None:
            seen.modules[id(module)] = module
            if seen.model is None and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
                seen.model, seen.call_site = module, user_site()
                seen.arguments = self._keep({"args": tuple(args[1:]), "kwargs": dict(kwargs)}, {}, {"args", "kwargs"})
                if self._loop is None:
                    self._call_stack = [(frame, frame.f_lineno) for frame in outward(sys._getframe())]
        self._depth += 1
        return self._on_return

    def _on_return(self, _: object) -> None:
        self._depth -= 1

    def _on_backward(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        if not kwargs.get("accumulate_grad") or self._is_foreign():
            return None
        return lambda result: None if result is FAILED else self._after_backward()

    def _after_backward(self) -> None:
        self._step += 1
        site, seen, loop = user_site(), self._pass, self._loop
        self._windows[site, self._updates] += 1
        if loop is None and self._step >= self._first_step and seen.model is not None:
            self._thread = threading.get_ident()
            self._loop = loop = SeenLoop([], self._trace_frames(), site, 1, [])
        elif loop is not None and site == loop.site and seen.model is not None:
            loop.passes.append(seen)
        if loop is None or site == loop.site:  # Another loss's backward call may lie within the step.
            seen.update, self._pass, self._copies, self._call_stack = self._updates, SeenPass(0), {}, []
        if loop is not None and loop.passes and site == loop.site:
            loop.window = (
                max(count for (line, _), count in self._windows.items() if line == site) if self._updates else 1
            )
            has_window = sum(each.update == seen.update for each in loop.passes) >= min(loop.window, MAX_WINDOW)
            if (len(loop.passes) >= PASSES and has_window) or self._step >= self._last_step:
                self._stop_tracing()
                loop.optimizers = list(self._optimizers.values())
                self._found(loop)

    def _trace_frames(self) -> list[Statements]:
        """Find the frames that lead to the model's call, and begin to keep their variables."""
        running = set(outward(sys._getframe()))
        starts: list[Statements] = []
        for frame, line in self._call_stack:
            if authors[frame.f_code.co_filename] in (Author.USER, Author.PACKAGE):
                starts[:0] = statements.starts(frame.f_code, line, frame.f_lineno if frame in running else None)
            if frame in running:
                frame.f_trace = self._on_line
                break
        for each in starts:
            self._starts.setdefault(each.code, {}).setdefault(each.body[0].lineno, each)
        sys.settrace(lambda frame, *_: self._on_line if frame.f_code in self._starts else None)
        return starts

    def _stop_tracing(self) -> None:
        sys.settrace(None)
        self._patches.undo()

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        start = self._starts.get(frame.f_code, {}).get(frame.f_lineno)
        seen = self._pass
        # A line is met again when a call on it returns, and when a `with` block ends.
        is_new_round = seen.model is None or start not in seen.variables
        if event == "line" and start is not None and not self._depth and is_new_round:
            kept = self._patches.boundary.run(self._keep, frame.f_locals, frame.f_globals, start.reads | start.given)
            if kept is not None:
                seen.variables[start] = kept
        return self._on_line

    def _keep(self, variables: Any, module_values: dict[str, Any], names: frozenset[str] | set[str]) -> Variables:
        """Keep the variables as they are now. Those that are named have their containers and tensors copied."""
        kept = Variables(dict(variables), module_values, {}, autocast_state())
        for holder in [name for name in kept.values if name in names]:
            kept.originals[holder] = [source for _, _, source in nesting.tensors_in(kept.values[holder])]
            kept.values[holder] = nesting.replaced(kept.values[holder], self._copy)
        return kept

    def _copy(self, tensor: Tensor, _: str, source: object) -> Tensor:
        """Copy a tensor once for each pass. One that is being optimised stays itself, and a result loses its graph."""
        if tensor.nbytes > MAX_COPIED_BYTES or (tensor.requires_grad and id(tensor) in self._optimised):
            return tensor
        key = (id(source), 0 if tensor.is_inference() else tensor._version)
        if key not in self._copies:
            self._copies[key] = (
                source,
                tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf),
            )
        return self._copies[key][1]


def autocast_state() -> AutocastState:
    accelerator = torch.accelerator.current_accelerator()
    devices = [
        "cpu",
        *([accelerator.type] if accelerator and torch.amp.is_autocast_available(accelerator.type) else []),
    ]
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}
