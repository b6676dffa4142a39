"""Observe the calls that write a checkpoint or read one, in PyTorch and in the libraries that the program imports.

`save_pretrained`, PEFT, Accelerate and the Trainer all write through `torch.save` or safetensors, one file a call.

An observer gets the object and its path. The path is empty for a stream that has no name, such as a member of an
archive, and None for a buffer in memory. `pickle` saves each tensor's storage to such a buffer. A call that another
observed call makes is not reported.
"""

from __future__ import annotations

import functools
import io
import pathlib
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.patches import FAILED, Enter, Leave, Patches, argument, observed

OnSave = Callable[[object, str | None], Leave | None]
"""This runs as a save begins. Any function that it returns runs when the save has ended, with FAILED if it raised."""
OnLoad = Callable[[object, str | None], None]
"""This runs when a load has succeeded. For `from_pretrained`, the object is the model, and the path may be a name."""

_DISTRIBUTED = "torch.distributed.checkpoint"
_LIGHTNING = ("lightning.fabric.plugins.io.torch_io", "lightning_fabric.plugins.io.torch_io")
# These bind the functions of safetensors as they are imported, which under `watch()` may be before we patch those.
_EARLY_SAVERS = ("transformers.modeling_utils", "peft.peft_model", "accelerate.utils.other")
_EARLY_LOADERS = ("peft.utils.save_and_load",)


def observe_saves(patches: Patches, on_save: OnSave) -> None:
    outermost = _Outermost()

    def saves(first: int, thing: str, target: str) -> Enter:
        return outermost(
            lambda args, kwargs: on_save(
                argument(args, kwargs, first, thing), path_of(argument(args, kwargs, first + 1, target))
            )
        )

    def patch_safetensors(module: ModuleType) -> None:
        patches.observe_function(module, "save_file", save_file)
        patches.observe_function(
            module, "save", outermost(lambda args, kwargs: on_save(argument(args, kwargs, 0, "tensors"), None))
        )

    save_file = saves(0, "tensors", "filename")
    patches.observe_function(torch, "save", saves(0, "obj", "f"))
    _observe_bound_early(patches, _EARLY_SAVERS, "safe_save_file", save_file)
    patches.once_imported("safetensors.torch", patch_safetensors)
    # By the time of this call, each `Stateful` object has given its `state_dict`. `async_save` makes it on a thread.
    patches.once_imported(
        f"{_DISTRIBUTED}.state_dict_saver",
        lambda module: patches.observe(module, "_save_state_dict", saves(0, "state_dict", "storage_writer")),
    )
    for name in _LIGHTNING:  # Lightning calls `torch.save` on a buffer, and then writes that.
        patches.once_imported(
            name, lambda module: patches.observe(module, "_atomic_save", saves(0, "checkpoint", "filepath"))
        )


def observe_loads(patches: Patches, on_load: OnLoad) -> None:
    outermost = _Outermost()

    def report(path: str | None, filled: object, result: object) -> None:
        if result is not FAILED:
            on_load(result if filled is None else filled, path)

    def loads(position: int, source: str, fills: str = "") -> Enter:
        return outermost(
            lambda args, kwargs: functools.partial(
                report,
                path_of(argument(args, kwargs, position, source)),
                argument(args, kwargs, 0, fills) if fills else None,
            )
        )

    def patch_transformers(module: ModuleType) -> None:
        function = vars(module.PreTrainedModel)["from_pretrained"].__func__
        wrapper = observed(function, loads(1, "pretrained_model_name_or_path"), patches.boundary)
        patches.replace(module.PreTrainedModel, "from_pretrained", classmethod(wrapper))

    load_file = loads(0, "filename")
    patches.observe_function(torch, "load", loads(0, "f"))
    _observe_bound_early(patches, _EARLY_LOADERS, "safe_load_file", load_file)
    patches.once_imported("safetensors.torch", lambda module: patches.observe_function(module, "load_file", load_file))
    patches.once_imported("transformers.modeling_utils", patch_transformers)
    patches.once_imported(
        f"{_DISTRIBUTED}.state_dict_loader",
        lambda module: patches.observe(module, "_load_state_dict", loads(1, "storage_reader", fills="state_dict")),
    )


def path_of(target: object) -> str | None:
    """Return the path of a file, an open file or a distributed checkpoint's folder, and run no code of the user's."""
    kind = type(target)
    if issubclass(kind, str | pathlib.PurePath):
        return str(target)
    if target is None or issubclass(kind, io.BytesIO):
        return None
    if kind in (io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO):
        name = getattr(target, "name", "")
    else:  # The files of fsspec have a `path`, and so do the writers and readers of distributed checkpoints.
        name = vars(target).get("path") if kind.__dictoffset__ else ""
    return str(name) if issubclass(type(name), str | pathlib.PurePath) else ""


def _observe_bound_early(patches: Patches, modules: tuple[str, ...], name: str, enter: Enter) -> None:
    for module in filter(None, map(sys.modules.get, modules)):
        if name in vars(module):
            patches.observe_function(module, name, enter)


class _Outermost(threading.local):
    """Makes observers skip the calls that are only a part of another save or load."""

    inside = False

    def __call__(self, enter: Enter) -> Enter:
        def enter_once(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            if self.inside or _is_for_one_tensor():
                return None
            leave, self.inside = enter(args, kwargs), True
            return functools.partial(self._leave, leave)

        return enter_once

    def _leave(self, leave: Leave | None, result: object) -> None:
        self.inside = False
        if leave is not None:
            leave(result)


def _is_for_one_tensor() -> bool:
    """A distributed checkpoint calls `torch.save` for each of its tensors, and may do so on threads of its own."""
    frames = (each for each in outward(sys._getframe(1)) if authors[each.f_code.co_filename] is not Author.GRADSLEUTH)
    return any(frame.f_globals.get("__name__") == f"{_DISTRIBUTED}.filesystem" for frame in frames)
