"""Let a program that asks for CUDA run on a machine without it, by giving it the CPU under that name."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from gradsleuth.capture.core.patches import Patches, argument

_CPU = torch.device("cpu")
_WITHOUT_EFFECT = ("synchronize", "set_device", "reset_peak_memory_stats", "reset_max_memory_allocated")


class AbsentCuda(TorchFunctionMode):
    def __init__(self, note: Callable[[], None]) -> None:
        """`note` is called when the program first asks for CUDA."""
        self._note, self._is_asked = note, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.cuda:
            self._replace("cuda")
            return args[0]
        if func is Tensor.to or func is torch._C._nn._parse_to:
            args = [*map(self._replace, args)]
        if "device" in kwargs and func is not torch.device:
            kwargs["device"] = self._replace(kwargs["device"])
        return func(*args, **kwargs)

    def install(self, patches: Patches) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        patches.on_undo(lambda: self.__exit__(None, None, None))  # type: ignore[no-untyped-call]
        patches.observe(DeviceContext, "__init__", self._replace_argument(1, "device"))
        patches.observe(torch.autocast, "__init__", self._replace_autocast)
        patches.observe_function(torch, "load", self._load_on_cpu)
        for name in _WITHOUT_EFFECT:
            patches.replace(torch.cuda, name, lambda *_, **__: None)
        # These two are where CUDA's defaults take very different memory from the CPU's.
        patches.observe_function(functional, "scaled_dot_product_attention", self._drop_attention_dropout)
        optimizers: Any = sys.modules["torch.optim.optimizer"]
        devices = optimizers._get_foreach_kernels_supported_devices
        patches.replace(optimizers, devices.__name__, lambda: [*devices(), *["cpu"] * self._is_asked])

    def _replace(self, device: Any) -> Any:
        """Return the CPU in place of a CUDA device or a device's number, and anything else as it is."""
        is_named = isinstance(device, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(device))
        if not is_named and type(device) is not int:
            return device
        if not self._is_asked:
            self._is_asked = True
            self._note()
        return _CPU

    def _replace_argument(self, position: int, name: str) -> Callable[[list[Any], dict[str, Any]], None]:
        def enter(args: list[Any], kwargs: dict[str, Any]) -> None:
            _set_argument(args, kwargs, position, name, self._replace(argument(args, kwargs, position, name)))

        return enter

    def _replace_autocast(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """A program that falls back to the CPU by itself keeps its CUDA autocast switched off."""
        if self._is_asked and argument(args, kwargs, 1, "device_type") == "cuda":
            _set_argument(args, kwargs, 1, "device_type", "cpu")
            _set_argument(args, kwargs, 2, "dtype", argument(args, kwargs, 2, "dtype") or torch.float16)

    def _load_on_cpu(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        _set_argument(args, kwargs, 1, "map_location", self._replace(argument(args, kwargs, 1, "map_location")) or _CPU)

    def _drop_attention_dropout(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """With dropout, the CPU saves every attention score. CUDA's fused kernels save none."""
        if self._is_asked:
            _set_argument(args, kwargs, 4, "dropout_p", 0.0)


def _set_argument(args: list[Any], kwargs: dict[str, Any], position: int, name: str, value: object) -> None:
    if len(args) > position:
        args[position] = value
    else:
        kwargs[name] = value
