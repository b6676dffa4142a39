"""The fake tensors that stand in for a program's weights, and for all that is computed from them.

Data stay real, so tokenizers, samplers, masks and lengths work as they always do. Where the program needs the values of
a fake tensor, every number in it counts as 1. That is finite, a valid divisor and nearly always a valid index.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Patches

_TRUTH = "_gradsleuth_truth"  # This attribute of a fake boolean tensor says what its elements count as.
_FUSED_RECURRENT = ("mkldnn_rnn_layer.", "_cudnn_rnn.", "miopen_rnn.")  # Their fake workspace has the size 0.
_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


class StandIns(FakeTensorMode):
    """This mode is never entered. It gets only the operators that have one of its tensors as an argument."""

    def __init__(self, note: Callable[[str], None]) -> None:
        """`note` gets each remark that qualifies the estimate."""
        super().__init__(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._note, self._is_nested = note, False

    def stand_in_for(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        """Return a fake tensor like `tensor`, with no graph. A fake tensor is returned as it is."""
        if isinstance(tensor, FakeTensor):
            return tensor
        with values.unobserved():
            device, empty = device or tensor.device, torch.empty_like(tensor, device="meta")
        return FakeTensor(self, empty, device)

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_nested or func.namespace == "prim":  # PyTorch is decomposing an operator, or reading metadata.
            return super().dispatch(func, types, args, kwargs)
        self._is_nested = True
        try:
            return self._run(func, types, args, kwargs)
        finally:
            self._is_nested = False

    def _run(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.__name__.startswith(_FUSED_RECURRENT):
            self._note(f"the workspace of the recurrent layer at {_line()} is left out, and may be most of the peak")
        # An operator that writes to a real tensor writes to its stand-in, so the real one keeps its values.
        fake_args, fake_kwargs = tree_map_only(Tensor, self._convert, (args, kwargs))
        try:
            result = super().dispatch(func, types, fake_args, fake_kwargs)
        except _NEEDS_VALUES as error:
            inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, FakeTensor)]
            if isinstance(error, fake_tensor.DynamicOutputShapeException) and any(map(_is_discrete, inputs)):
                self._note(f"a size at {_line()} depends on values that fake tensors lack, so it is a guess")
            real_args, real_kwargs = tree_map_only(FakeTensor, assumed_values, (args, kwargs))
            result = func(*real_args, **real_kwargs)
            return tree_map_only(Tensor, lambda each: each if _is_discrete(each) else self.stand_in_for(each), result)
        if isinstance(result, FakeTensor) and result.dtype is torch.bool:
            setattr(result, _TRUTH, _truth(func, args, kwargs))
        return result

    def _convert(self, tensor: Tensor) -> Tensor:
        return self.stand_in_for(tensor) if tensor.layout is torch.strided else tensor


def assumed_values(tensor: Tensor) -> Tensor:
    """Return a real tensor with the values that a fake one counts as having. It takes the memory of one element."""
    return _one_element(tensor).expand(tensor.shape)


def _one_element(tensor: Tensor) -> Tensor:
    return torch.full((), vars(tensor).get(_TRUTH, True), dtype=tensor.dtype, device=tensor.device)


def _truth(func: Any, args: Any, kwargs: Any) -> bool:
    """Return what a boolean result counts as, so that `isfinite(loss)` is true and `isnan(loss).any()` is false."""
    if torch.Tag.pointwise in func.tags or (func.__name__.startswith("is") and len(args) == 1):
        small_args, small_kwargs = tree_map_only(Tensor, _one_element, (args, kwargs))
        return bool(func(*small_args, **small_kwargs))
    inputs = (each for each in tree_leaves(args) if isinstance(each, FakeTensor))
    return all(vars(each).get(_TRUTH, True) for each in inputs)


def _line() -> str:
    site = user_site()
    return "one line" if site is None else f"{os.path.basename(site.file)}:{site.line}"


def _is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def patch_methods(patches: Patches, mode: StandIns) -> None:
    """Let fake tensors be printed, converted, copied, pickled and assigned as real ones can."""
    data: Any = vars(torch._C.TensorBase)["data"]

    def set_data(tensor: FakeTensor, value: Tensor) -> None:
        data.__set__(tensor, mode.stand_in_for(value))
        tensor.fake_device = value.device

    def deep_copy(tensor: Tensor, _: object) -> Tensor:
        copied = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return torch.nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else copied

    def swap_tensors(first: Tensor, second: Tensor) -> None:
        """`Module.to` swaps fake parameters, which fails since their mode refers to them weakly."""
        if isinstance(first, FakeTensor) and isinstance(second, FakeTensor):
            first.data, second.data = second.data, first.data
        else:
            swap(first, second)  # type: ignore[no-untyped-call]

    def on_values(name: str) -> Callable[..., Any]:
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with values.unobserved():
                return getattr(assumed_values(tensor), name)(*args, **kwargs)

        return method

    for name in ("__format__", "__reduce_ex__", "numpy", "tolist"):
        patches.replace(FakeTensor, name, on_values(name))
    patches.replace(FakeTensor, "__deepcopy__", deep_copy)
    patches.replace(FakeTensor, "data", property(data.__get__, set_data))
    swap = torch.utils.swap_tensors
    patches.replace(torch.utils, "swap_tensors", swap_tensors)
