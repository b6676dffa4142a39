"""A CPU copy of a tensor, from which the tensor can be rebuilt in any layout and dtype, and on any device."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, values
from gradsleuth.capture.core.readings import Readout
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
    def read(cls, name: str, tensor: Tensor, original: KernelOperand | None = None) -> Readout[HostTensor]:
        """Read a copy of the tensor. If it only stands in for a larger one, `original` describes that."""
        own, device = describe(name, tensor), tensor.device
        strides, offset = own.strides, _small_offset(own.offset)
        if not _is_cheap_to_copy(_span(tensor.shape, strides), tensor.numel()):
            strides = _compacted(tensor.shape, own)
        return Readout(lambda copy: cls(copy, strides, offset, device, original or own), begin_read(tensor))

    @property
    def layout(self) -> Layout:
        return layout_of(self.values.shape, self.strides, self.offset)

    def contiguous(self) -> HostTensor:
        return dataclasses.replace(self, strides=contiguous_strides(self.values.shape), offset=0)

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


def stand_in(part: Tensor, whole: KernelOperand) -> Tensor:
    """Return a copy of a slice on its own device, in the whole tensor's layout with the strides scaled down."""
    copy = part.detach().clone(memory_format=torch.contiguous_format)
    return HostTensor(copy, _compacted(part.shape, whole), _small_offset(whole.offset), part.device, whole).make()


def read(tensor: Tensor) -> Tensor:
    return begin_read(tensor).get()


def begin_read(tensor: Tensor) -> Readout[Tensor]:
    """Read a contiguous CPU copy. Devices copy flat memory, as their strided copies are also under test."""
    tensor, shape, strides = tensor.detach(), tensor.shape, tensor.stride()
    if not tensor.numel():
        return readings.known(torch.empty(shape, dtype=tensor.dtype, device=HOST))
    if tensor.is_cpu:
        return readings.known(_contiguous_copy(tensor))
    if not _is_cheap_to_copy(span := _span(shape, strides), tensor.numel()):
        return readings.copy_of(tensor)
    memory = tensor.as_strided((span,), (1,)).clone()
    return Readout(lambda fetched: _contiguous_copy(fetched.as_strided(shape, strides)), memory)


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST).copy_(tensor)


def _small_offset(offset: int) -> int:
    """A large offset keeps its alignment, which is all that a kernel can depend on."""
    return offset if offset < SPARE_ELEMENTS else SPARE_ELEMENTS + offset % 256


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
