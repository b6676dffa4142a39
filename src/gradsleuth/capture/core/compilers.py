"""Pause capture while `torch.compile`, `export`, `jit` or `fx` is at work, so that they find PyTorch unpatched."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.imports import ImportHook
from gradsleuth.capture.core.patches import Leave, Patches, never_compile, unobserved_function

Resume = Callable[[], None]
Pause = Callable[[], Resume]
"""A function that removes our patches, and returns a function that puts them back."""


def install(patches: Patches, pause: Pause, pause_for_dynamo: Pause) -> None:
    def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave:
        resume = pause()
        return lambda _: resume()

    # `Module.compile` would bind our wrapper of `_call_impl`, and the tracers would record our wrappers.
    patches.observe(torch.nn.Module, "compile", enter)
    patches.observe(torch.fx.Tracer, "trace", enter)
    # The private functions are patched, because a program may have imported the public ones under any name.
    if internals.find("torch.jit._trace._trace_impl") is not None:
        patches.observe(torch.jit._trace, "_trace_impl", enter)
    elif hasattr(torch.jit, "trace"):  # TorchScript is being removed, and torch 2.16 has no public tracer.
        patches.observe(torch.jit, "trace", enter)

    def patch_export(module: Any) -> None:
        if hasattr(module, "_export"):
            patches.observe(module, "_export", enter)
        else:  # The export that is importing this module has already begun, and its end cannot be seen.
            _end_capture(patches, pause, f"torch {torch.__version__} has no torch.export._trace._export")

    _on_import(patches, "torch.export._trace", pause, patch_export)
    _on_import(patches, "torch._dynamo", pause, lambda module: _patch_dynamo(patches, module, pause_for_dynamo))


def _on_import(patches: Patches, name: str, pause: Pause, then: Callable[[Any], None]) -> None:
    """Call `then` once a module is imported. Capture pauses for the import, or the module would keep our wrappers."""
    if name in sys.modules:
        then(sys.modules[name])
        return
    resumes: list[Resume | None] = []

    def after(imported: bool) -> None:
        if imported:
            patches.boundary.run(then, sys.modules[name])
        if (resume := resumes.pop()) is not None:
            patches.boundary.run(resume)

    hook = ImportHook(name, after, before=lambda: resumes.append(patches.boundary.run(pause)))
    patches.on_undo(hook.remove)


def _end_capture(patches: Patches, pause: Pause, reason: str) -> None:
    """End capture for good, because it cannot pause for a compiler. Nothing is checked after that."""

    def stop() -> None:
        pause()
        raise internals.MissingInternal(reason)

    patches.boundary.run(stop)


def _patch_dynamo(patches: Patches, dynamo: Any, pause: Pause) -> None:
    """Pause for as long as a compiled callable runs.

    The callable first asks for the guard stance, before it saves the thread's dispatch keys. It then sets the frame
    hook twice: on the way in, and as the last thing on the way out.
    """
    if reason := internals.missing_api("frames") or internals.missing_api("Dynamo"):
        backends = internals.find("torch._dynamo.eval_frame.cached_backends")
        if backends is None or any(backends.values()):
            _end_capture(patches, pause, reason)
        else:  # Every optimizer imports Dynamo, so capture ends only if the program compiles.
            patches.observe(torch, "compile", lambda args, kwargs: _end_capture(patches, pause, reason))
        return
    module = dynamo.eval_frame
    ask_stance, set_hook = module._is_skip_guard_eval_unsafe_stance, module._maybe_set_eval_frame
    running: dict[int, tuple[int, Resume]] = {}
    """For each running compiled call, by its frame: how often it has yet to set the hook, and how to resume."""

    def on_stance_asked(frame: FrameType) -> None:
        is_eager = module._stance.stance == "force_eager"  # Nothing is compiled then, so nothing has to be hidden.
        if frame.f_code.co_name == "compile_wrapper" and id(frame) not in running and not is_eager:
            running[id(frame)] = (2, pause())

    def on_hook_set(frame: FrameType) -> None:
        remaining, resume = running.pop(id(frame))
        if remaining > 1:
            running[id(frame)] = (remaining - 1, resume)
        else:
            resume()

    def stance() -> Any:
        patches.boundary.run(on_stance_asked, sys._getframe(1))
        return ask_stance()

    def hook(callback: Any) -> Any:
        if running and id(sys._getframe(1)) in running:
            patches.boundary.run(on_hook_set, sys._getframe(1))
        return set_hook(callback)

    def on_compile(args: list[Any], _: dict[str, Any]) -> None:
        """Dynamo chooses how to compile a function by its file, so it is given the original and not our wrapper."""
        args[1:] = map(unobserved_function, args[1:])

    patches.observe(module._TorchDynamoContext, "__call__", on_compile)
    for name, function in (("_is_skip_guard_eval_unsafe_stance", stance), ("_maybe_set_eval_frame", hook)):
        never_compile(function.__code__, nor_its_callees=False)
        # cloudpickle and dill copy the globals of a compiled function, but only the name of a function that has one.
        function.__module__, function.__qualname__ = module.__name__, name
        function.__name__ = name
        patches.replace(module, name, function)
