"""In the copy that `gradsleuth memory --estimate` starts: make the weights and all large new tensors fake."""

from __future__ import annotations

import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import dataloader

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches, argument, disguise
from gradsleuth.facts.findings import InternalError
from gradsleuth.facts.memory.profile import ESTIMATE_NOTES
from gradsleuth.facts.settings import Settings
from gradsleuth.interventions import eager
from gradsleuth.interventions.estimate import stand_ins
from gradsleuth.interventions.estimate.absent_cuda import AbsentCuda
from gradsleuth.record.writer import Writer
from gradsleuth.watcher import process

MAX_REAL_BYTES = 16_000_000  # A larger new tensor is fake. A batch of token ids or labels is far smaller.
ON_THE_CPU = "the program asks for CUDA and this machine has none, so the figures are for the CPU's kernels"
COMPILED = "compiled code was estimated in eager mode, which usually takes more memory"

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint, torch.eye)


class _LargeTensors(TorchFunctionMode):
    """Makes the large results of factory functions fake, such as a weight before it becomes a parameter."""

    def __init__(self, mode: stand_ins.StandIns) -> None:
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and kwargs.get("out") is None:
            probe = func(*args, **kwargs | {"device": "meta", "pin_memory": False})
            device = torch.empty(0, device=kwargs.get("device")).device
            if probe.layout is torch.strided and probe.nbytes > MAX_REAL_BYTES and device.type != "meta":
                return self._mode.stand_in_for(probe, device).requires_grad_(probe.requires_grad)
        return func(*args, **kwargs)


def install(patches: Patches, note: Callable[[str], None]) -> None:
    """`note` gets each remark that qualifies the estimate."""
    internals.require("estimate")
    mode = stand_ins.StandIns(note)
    stand_ins.patch_methods(patches, mode)
    _fake_parameters(patches, mode)
    large = _LargeTensors(mode).__enter__()  # type: ignore[no-untyped-call]
    patches.on_undo(lambda: large.__exit__(None, None, None))
    if not torch.cuda.is_available() and not torch.accelerator.is_available():
        AbsentCuda(lambda: note(ON_THE_CPU)).install(patches)
    eager.install(patches)
    patches.observe_function(torch, "compile", lambda *_: note(COMPILED))
    # An optimizer chooses its default kernels by the type of its parameters.
    kinds = sys.modules["torch.optim.optimizer"]._foreach_supported_types
    kinds.append(FakeTensor)
    patches.on_undo(lambda: kinds.remove(FakeTensor))
    # A fake tensor can be neither pinned nor shared with a worker.
    patches.observe(dataloader.DataLoader, "_get_iterator", lambda args, _: _load_here(args[0]))
    patches.observe_function(torch, "load", _map_checkpoint)
    # These two read a tensor through its address, which a fake one does not have.
    patches.once_imported("safetensors.torch", lambda module: patches.replace(module, "save_file", _skip))
    patches.once_imported(
        "transformers.modeling_utils", lambda module: patches.replace(module.PreTrainedModel, "save_pretrained", _skip)
    )


def _fake_parameters(patches: Patches, mode: stand_ins.StandIns) -> None:
    original = nn.Parameter.__new__

    def new(kind: type[nn.Parameter], data: Any = None, requires_grad: bool = True) -> Any:
        if kind is nn.Parameter and type(data) is Tensor and not data.is_meta and data.layout is torch.strided:
            data = mode.stand_in_for(data)
        return original(kind, data, requires_grad)

    disguise(new)
    patches.replace(nn.Parameter, "__new__", staticmethod(new))


def _load_here(loader: dataloader.DataLoader[Any]) -> None:
    vars(loader).update(num_workers=0, pin_memory=False, timeout=0)


def _map_checkpoint(args: list[Any], kwargs: dict[str, Any]) -> None:
    """Map a checkpoint into memory instead of reading it, since its weights are never used."""
    file = argument(args, kwargs, 0, "f")
    if isinstance(file, str | os.PathLike) and zipfile.is_zipfile(file):
        kwargs["mmap"] = True


def _skip(*_: object, **__: object) -> None:
    return None


def start(encoded_settings: str) -> None:
    """Call this in the copy of the program, once it has imported torch."""
    folder, noted = Path(Settings.decode(encoded_settings).folder or ""), set()

    def note(remark: str) -> None:
        if remark not in noted:
            noted.add(remark)
            with (folder / ESTIMATE_NOTES).open("a", encoding="utf-8") as file:
                file.write(remark + "\n")

    def note_error(part: str, error: Exception) -> None:
        Writer(folder).internal_error(InternalError.of(part, error))

    # transformers would convert all weights in threads, ahead of the loop that makes each one fake.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    install(Patches(ErrorBoundary("estimate", note_error)), note)
    process.start(encoded_settings)
