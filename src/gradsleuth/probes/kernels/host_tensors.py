"""A CPU copy of a tensor, from which the tensor can be rebuilt in any layout and dtype, and on any device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.kernels import KernelOperand, Layout, contiguous_strides, layout_of

HOST = torch.device("cpu")
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
SPARE_ELEMENTS = 4096  # This many unused elements around and between a tensor's own are always cheap to copy.

_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@dataclass(frozen=True, slots=True, eq=False)
class HostTensor:
    values: Tensor  # The values are contiguous and on the CPU. The next three fields describe the rebuilt tensor.
    strides: tuple[int, ...]
    offset: int
    device: torch.device
    original: KernelOperand

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> HostTensor:
        original = describe(name, tensor)
        strides, offset = original.strides, original.offset
        if not _is_cheap_to_copy(_span(tensor.shape, strides), tensor.numel()):
            strides = _compacted(tensor.shape, original)
        # A large offset keeps its alignment, which is all that a kernel can depend on.
        offset = offset if offset < SPARE_ELEMENTS else SPARE_ELEMENTS + offset % 256
        return cls(read(tensor), strides, offset, tensor.device, original)

    @property
    def layout(self) -> Layout:
        return layout_of(self.values.shape, self.strides, self.offset)

    def contiguous(self) -> HostTensor:
        return dataclasses.replace(self, strides=contiguous_strides(self.values.shape), offset=0)

    def as_slice_of(self, whole: Tensor) -> HostTensor:
        """Return a copy that has the whole tensor's layout, with the strides scaled down to this shape."""
        original = describe(self.original.name, whole)
        return dataclasses.replace(self, strides=_compacted(self.values.shape, original), original=original)

    def with_values(self, new: Tensor) -> HostTensor:
        return dataclasses.replace(self, values=new)

    def memory(self) -> Tensor:
        """Return the tensor's storage as a flat tensor, with enough room for a kernel that ignores the strides."""
        shape = self.values.shape
        memory = self.values.new_zeros(self.offset + max(_span(shape, self.strides), self.values.numel()))
        once = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        memory.as_strided(shape, self.strides, self.offset)[once].copy_(self.values[once])
        return memory

    def make(self) -> Tensor:
        if self.device == HOST and not self.offset and self.strides == self.values.stride():
            return self.values.clone()
        return self.memory().to(self.device).as_strided(self.values.shape, self.strides, self.offset)


def can_copy(tensor: Tensor) -> bool:
    return values.has_plain_storage(tensor) and tensor.dtype in _DTYPES and not tensor.is_neg()


def describe(name: str, tensor: Tensor) -> KernelOperand:
    shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
    return KernelOperand(name, shape, tensor.stride(), offset, dtype_name(tensor.dtype), str(tensor.device))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def read(tensor: Tensor) -> Tensor:
    """Return a contiguous CPU copy. Devices transfer flat memory, as their strided copies are also under test."""
    tensor = tensor.detach()
    if not tensor.is_cpu and tensor.numel():
        shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        span = _span(shape, strides)
        if _is_cheap_to_copy(offset + span, tensor.numel()):
            tensor = tensor.as_strided((offset + span,), (1,), 0).to(HOST).as_strided(shape, strides, offset)
        else:
            tensor = tensor.clone(memory_format=torch.contiguous_format).to(HOST)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST).copy_(tensor)


def is_host_copy(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and tensor.stride() == contiguous_strides(tensor.shape)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_cheap_to_copy(span: int, elements: int) -> bool:
    return span <= 4 * elements + SPARE_ELEMENTS


def _compacted(shape: Sequence[int], original: KernelOperand) -> tuple[int, ...]:
    """Return dense strides in the original's order. If that is sliced, leave the smallest gaps that keep it so."""
    strides, gaps = original.strides, original.layout is Layout.SLICED
    result, reach = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis)):
        if strides[axis]:
            result[axis] = reach + (gaps and strides[axis] > reach)
            reach = result[axis] * max(shape[axis], 1)
    return tuple(result)
