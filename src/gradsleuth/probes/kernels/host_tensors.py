"""A copy of a tensor on the host, from which it can be made again in any layout, dtype or place."""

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
SLACK = 4096  # Elements around and between a tensor's own that are copied without a thought.

_DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


@dataclass(frozen=True, slots=True, eq=False)
class HostTensor:
    values: Tensor
    """Contiguous, and on the host."""
    strides: tuple[int, ...]
    offset: int
    device: torch.device
    original: KernelOperand

    @classmethod
    def of(cls, tensor: Tensor, original: KernelOperand) -> HostTensor:
        strides, offset = tensor.stride(), int(tensor.storage_offset())
        if not _is_modest(_span(tensor.shape, strides), tensor.numel()):
            strides = _compacted(tensor.shape, strides, gaps=original.layout is Layout.SLICED)
        # A large offset keeps its alignment, which is all that a kernel can depend on.
        offset = offset if offset < SLACK else SLACK + offset % 256
        return cls(read(tensor), strides, offset, tensor.device, original)

    @property
    def layout(self) -> Layout:
        return layout_of(self.values.shape, self.strides, self.offset)

    def contiguous(self) -> HostTensor:
        return dataclasses.replace(self, strides=contiguous_strides(self.values.shape), offset=0)

    def compacted(self) -> HostTensor:
        """For a corner of a tensor: the layout that the whole has, at this size."""
        strides = _compacted(self.values.shape, self.strides, gaps=self.original.layout is Layout.SLICED)
        return dataclasses.replace(self, strides=strides)

    def holding(self, new: Tensor) -> HostTensor:
        return dataclasses.replace(self, values=new)

    def memory(self) -> Tensor:
        """Its storage. There is room for a kernel that ignores the strides."""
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
    """Its values on the host. A device only hands over a stretch of memory, since its strided copies are on trial."""
    tensor = tensor.detach()
    if not tensor.is_cpu and tensor.numel():
        shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        span = _span(shape, strides)
        if _is_modest(offset + span, tensor.numel()):
            tensor = tensor.as_strided((offset + span,), (1,), 0).to(HOST).as_strided(shape, strides, offset)
        else:
            tensor = tensor.clone(memory_format=torch.contiguous_format).to(HOST)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST).copy_(tensor)


def is_as_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and tensor.stride() == contiguous_strides(tensor.shape)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_modest(span: int, elements: int) -> bool:
    return span <= 4 * elements + SLACK


def _compacted(shape: Sequence[int], strides: Sequence[int], *, gaps: bool) -> tuple[int, ...]:
    """Strides in the same order, with the least gap that keeps a sliced tensor sliced."""
    result, reach = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis)):
        if strides[axis]:
            result[axis] = reach + (gaps and strides[axis] > reach)
            reach = result[axis] * max(shape[axis], 1)
    return tuple(result)
