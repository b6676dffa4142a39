"""Read the conditions that a run trains under: PyTorch's build and flags, the seed, autocast, optimizers' options."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import frames, generators, internals, values
from gradsleuth.facts.run_trace import Plain
from gradsleuth.redaction import redact, source_files

_IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
_NOT_OPTIONS = ("params", "param_names", "initial_lr", *_IMPLEMENTATION)
_backends: Any = torch.backends


def environment(weights: Iterable[Tensor]) -> dict[str, Plain]:
    """Return the conditions that may change the rounding, and should change nothing else."""
    devices = sorted({tensor.device for tensor in weights}, key=str)
    names = (f"cuda ({torch.cuda.get_device_name(each)})" if each.type == "cuda" else each.type for each in devices)
    found: dict[str, Plain] = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "device": ", ".join(names) or None,
        "processor": f"{platform.machine()} {_backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "oneDNN": _backends.mkldnn.enabled,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.deterministic": _backends.cudnn.deterministic,
        "cudnn.benchmark": _backends.cudnn.benchmark,
    }
    # Reading the older TF32 flags raises once these newer ones have been set, but the newer ones are always readable.
    backend = "cuda" if any(device.type == "cuda" for device in devices) else "mkldnn"
    precision_of = internals.find("torch._C._get_fp32_precision_getter")
    for label, operator in (("float32 matmul", "matmul"), ("float32 convolution", "conv")):
        precision = None if precision_of is None else precision_of(backend, operator)
        found[label] = "ieee" if precision == "none" else precision
    return found


def rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else None


def seed() -> int:
    return torch.default_generator.initial_seed()


def generator() -> int | None:
    """Return a digest of the state of PyTorch's CPU generator."""
    return generators.digest(torch.default_generator)


def autocast() -> str:
    enabled = [device for device in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(device)]
    return str(torch.get_autocast_dtype(enabled[0])).removeprefix("torch.") if enabled else "off"


def options(optimizer: Any, group: dict[str, Any]) -> dict[str, Plain]:
    """Return the options of a parameter group that decide what the optimizer computes.

    A program may tag a group with any text, which is its data. Such text is kept only if it is in the source code.
    """
    declared, found = vars(optimizer).get("defaults") or (), {}
    for key, value in group.items():
        if isinstance(key, str) and key.isidentifier() and key not in _NOT_OPTIONS:
            texts = [each for each in (value if isinstance(value, tuple | list) else (value,)) if type(each) is str]
            if key in declared or all(source_files.contain(_user_files(), text) for text in texts):
                found[key] = _option(value)
    return redact(dict(sorted(found.items())))


def _user_files() -> list[str]:
    return [site.file for site in frames.user_stack()]


def implementation(group: dict[str, Any]) -> str:
    chosen = [f"{key}={group[key]}" for key in _IMPLEMENTATION[:2] if type(group.get(key)) is bool]
    return ", ".join(chosen) or "default"


def _option(value: object) -> Plain:
    if value is None or type(value) in (bool, str):
        return value  # type: ignore[return-value]
    if isinstance(value, tuple | list) and len(value) <= 4:
        return f"({', '.join(str(_option(each)) for each in value)})"
    number = values.number(value, anywhere=True)
    return None if number is None else float(f"{number:.6g}")  # A learning rate may be in a float32 tensor.
