"""Say when `torch.compile`, `export`, `jit` or `fx` takes over, so that they find PyTorch unpatched."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.imports import ImportHook
from gradsleuth.capture.core.patches import Leave, Patches, never_compile

Resume = Callable[[], None]
Pause = Callable[[], Resume]


def install(patches: Patches, pause: Pause, pause_for_dynamo: Pause) -> None:
    def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave:
        resume = pause()
        return lambda _: resume()

    # `compile` binds `_call_impl`, and the others trace.
    patches.observe(torch.nn.Module, "compile", enter)
    patches.observe(torch.fx.Tracer, "trace", enter)
    # The private functions are reached however a program has imported the public ones.
    if internals.find("torch.jit._trace._trace_impl") is not None:
        patches.observe(torch.jit._trace, "_trace_impl", enter)
    elif hasattr(torch.jit, "trace"):  # TorchScript is on its way out: torch 2.16 has no public tracer.
        patches.observe(torch.jit, "trace", enter)

    def follow_export(module: Any) -> None:
        if hasattr(module, "_export"):
            patches.observe(module, "_export", enter)
        else:  # The call that is importing it is under way, so this one pause has no end.
            _give_way(patches, pause, f"torch {torch.__version__} has no torch.export._trace._export")

    on_import(patches, "torch.export._trace", pause, follow_export)
    on_import(patches, "torch._dynamo", pause, lambda module: _follow_dynamo(patches, module, pause_for_dynamo))


def on_import(patches: Patches, name: str, pause: Pause, then: Callable[[Any], None]) -> None:
    """These modules keep references to what they find as they load, so they load during a pause too."""
    if name in sys.modules:
        then(sys.modules[name])
        return
    resumes: list[Resume | None] = []

    def after(imported: bool) -> None:
        if imported:
            patches.boundary.run(then, sys.modules[name])
        resume = resumes.pop()
        if resume is not None:
            patches.boundary.run(resume)

    hook = ImportHook(name, after, before=lambda: resumes.append(patches.boundary.run(pause)))
    patches.on_undo(hook.remove)


def _give_way(patches: Patches, pause: Pause, reason: str) -> None:
    """A compiler that we cannot step aside for ends capture, and nothing is checked."""

    def stop() -> None:
        pause()
        raise internals.MissingInternal(reason)

    patches.boundary.run(stop)


def _give_way_to_dynamo(patches: Patches, pause: Pause, reason: str) -> None:
    """Only if the program compiles: every optimizer imports Dynamo."""
    backends = internals.find("torch._dynamo.eval_frame.cached_backends")
    if backends is None or any(backends.values()):
        _give_way(patches, pause, reason)
    else:
        patches.observe(torch, "compile", lambda args, kwargs: _give_way(patches, pause, reason))


def _follow_dynamo(patches: Patches, dynamo: Any, pause: Pause) -> None:
    """Pause for as long as a compiled callable runs.

    The callable asks for the guard stance first, before it saves the thread's dispatch keys. It then sets
    the frame hook twice: on the way in, and as the last thing on the way out.
    """
    if reason := internals.lacks("frames") or internals.lacks("Dynamo"):
        _give_way_to_dynamo(patches, pause, reason)
        return
    module = dynamo.eval_frame
    ask_stance, set_hook = module._is_skip_guard_eval_unsafe_stance, module._maybe_set_eval_frame
    running: dict[int, tuple[int, Resume]] = {}
    boundary: ErrorBoundary = patches.boundary

    def entering(frame: FrameType) -> None:
        if frame.f_code.co_name == "compile_wrapper" and id(frame) not in running:
            running[id(frame)] = (2, pause())

    def setting(frame: FrameType) -> None:
        remaining, resume = running.pop(id(frame))
        if remaining > 1:
            running[id(frame)] = (remaining - 1, resume)
        else:
            resume()

    def stance() -> Any:
        boundary.run(entering, sys._getframe(1))
        return ask_stance()

    def hook(callback: Any) -> Any:
        if running and id(sys._getframe(1)) in running:
            boundary.run(setting, sys._getframe(1))
        return set_hook(callback)

    never_compile(stance.__code__, nor_its_callees=False)
    never_compile(hook.__code__, nor_its_callees=False)
    patches.replace(module, "_is_skip_guard_eval_unsafe_stance", stance)
    patches.replace(module, "_maybe_set_eval_frame", hook)
