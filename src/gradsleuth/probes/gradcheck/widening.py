"""Run the user's forward pass in a wider dtype, on stand-ins for the parameters, whatever casts it makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsleuth.capture.tape.recorder import tensors_in

Observer = Callable[[str, list[Tensor], dict[str, Any], Any], Any]
"""An observer receives a call's name, tensors, keywords and result, and returns the result to use."""

_HALVES = (torch.float16, torch.bfloat16)
_WIDER = {
    torch.float64: {**dict.fromkeys((*_HALVES, torch.float32), torch.float64), torch.complex64: torch.complex128},
    torch.float32: dict.fromkeys(_HALVES, torch.float32),
}
_CASTS = frozenset({"float", "half", "bfloat16"})
_WRITERS = frozenset({"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"})
_BY_IDENTITY = frozenset({"grad", "backward", "register_hook", "retain_grad", "__hash__", "size", "dim", "__len__"})
# These options make a gradient differ from the derivative by definition, and leave the forward pass alone.
_PLAIN_EMBEDDING = {"scale_grad_by_freq": False, "sparse": False}


class Widening(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype, observer: Observer) -> None:
        super().__init__()
        self.stand_ins: dict[int, Tensor] = {}
        """The stand-ins, keyed by the `id` of the original, because the loss may hold a reference to the original."""
        self.used_16_bits = False
        """Whether something, such as autocast, computed in 16 bits despite the widening."""
        self._dtype, self._wider, self._observer = dtype, _WIDER[dtype], observer

    def wider(self, dtype: torch.dtype) -> torch.dtype:
        return self._wider.get(dtype, dtype)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            args = (self._convert(args[0], widen=False),)
            result = func(*args)
            if name == "dtype":
                return self.wider(result)
            return self._observer(name, [args[0]], {}, result) if name == "data" else result
        widen = name not in _BY_IDENTITY
        writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        keeps_first = writes or name == "__getitem__"  # A batch may be a slice of a large dataset.
        args = tuple(self._convert(item, widen and not (keeps_first and index == 0)) for index, item in enumerate(args))
        kwargs = {key: self._convert(item, widen and key != "out") for key, item in kwargs.items()}
        if func is torch.nn.functional.embedding:
            kwargs |= _PLAIN_EMBEDDING | {"padding_idx": None}
        elif func is torch.nn.functional.embedding_bag:
            kwargs |= _PLAIN_EMBEDDING
        if name in _CASTS and args[0].dtype in (self._dtype, torch.float64):
            return args[0]
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and widen and not writes and kwargs.get("out") is None:
            self.used_16_bits |= result.dtype in _HALVES and result.grad_fn is not None
            if not (result.is_leaf and result.requires_grad):
                result = self._convert(result, widen=True)
        return self._observer(name, list(tensors_in((*args, *kwargs.values()))), kwargs, result)

    def _convert(self, item: Any, widen: bool) -> Any:
        if isinstance(item, Tensor):
            item = self.stand_ins.get(id(item), item)
            return item.to(self._wider[item.dtype]) if widen and item.dtype in self._wider else item
        if type(item) in (list, tuple):
            return type(item)(self._convert(each, widen) for each in item)
        return self.wider(item) if isinstance(item, torch.dtype) else item
