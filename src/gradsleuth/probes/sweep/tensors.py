"""Make a case's tensors in one dtype and layout."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.facts.kernels import Layout, contiguous_strides
from gradsleuth.probes.kernels import host_tensors
from gradsleuth.probes.kernels.host_tensors import HOST, HostTensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LAYOUTS = (Layout.TRANSPOSED, Layout.SLICED, Layout.EXPANDED, Layout.OFFSET, Layout.CHANNELS_LAST)
IMAGES = (2, 4, 5, 7)  # This default shape covers several vector blocks and a tail, and its axes all differ.
OFFSET = 3  # This storage offset, in elements, is not a multiple of any alignment.


class LayoutTarget(enum.Enum):
    """Selects which of a case's tensors get the layout. A kernel may be wrong only when their layouts differ."""

    ALL = enum.auto()
    FIRST = enum.auto()
    OTHERS = enum.auto()


@dataclass
class Tensors:
    """Creates the random tensors of one case. Cases call it `t`."""

    device: torch.device
    dtype: torch.dtype
    layout: Layout = Layout.CONTIGUOUS
    target: LayoutTarget = LayoutTarget.ALL
    made: int = 0
    leaves: list[Tensor] = field(default_factory=list)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def __call__(self, *shape: int, low: float = -2, high: float = 2) -> Tensor:
        """Return an input that requires a gradient."""
        self.leaves.append(self.fixed(*shape, low=low, high=high).requires_grad_())
        return self.leaves[-1]

    def positive(self) -> Tensor:
        return self(low=0.5)

    def probs(self) -> Tensor:
        return self(low=0.1, high=0.9)

    def fixed(self, *shape: int, low: float = -2, high: float = 2) -> Tensor:
        return self._place(self._uniform(shape or IMAGES, low, high), writable=False)

    def out(self, *shape: int, low: float = -2, high: float = 2) -> Tensor:
        """Return a tensor to write to. It never gets the expanded layout."""
        return self._place(self._uniform(shape or IMAGES, low, high), writable=True)

    def host(self, *, writable: bool = False) -> Tensor:
        return self._place(self._uniform(IMAGES, -2, 2), writable=writable, device=HOST)

    def indices(self, limit: int, *shape: int) -> Tensor:
        return self._place(torch.randint(limit, shape, generator=self.generator), writable=False)

    def distinct(self, limit: int, count: int) -> Tensor:
        return self._place(torch.randperm(limit, generator=self.generator)[:count], writable=True)

    def mask(self) -> Tensor:
        return self._place(torch.rand(IMAGES, generator=self.generator) < 0.6, writable=False)

    def listed(self, *numbers: int) -> Tensor:
        return torch.tensor(numbers).to(self.device)

    def gradient_for(self, result: Tensor, layout: Layout) -> Tensor:
        return _laid_out(torch.randn(result.shape, generator=self.generator).to(result.dtype), layout, result.device)

    def _uniform(self, shape: Sequence[int], low: float, high: float) -> Tensor:
        with values.unobserved():
            return (low + (high - low) * torch.rand(shape, generator=self.generator)).to(self.dtype)

    def _place(self, numbers: Tensor, *, writable: bool, device: torch.device | None = None) -> Tensor:
        chosen = self.target is LayoutTarget.ALL or (self.target is LayoutTarget.FIRST) == (not self.made)
        self.made += 1
        layout = self.layout if chosen and not (writable and self.layout is Layout.EXPANDED) else Layout.CONTIGUOUS
        with values.unobserved():
            return _laid_out(numbers, layout, device or self.device)


def _laid_out(numbers: Tensor, layout: Layout, device: torch.device) -> Tensor:
    """Return the numbers on the device in this layout, or contiguous if their shape does not allow it."""
    shape = list(numbers.shape)
    strides = list(contiguous_strides(shape))
    if layout is Layout.TRANSPOSED:
        strides = list(contiguous_strides(shape[::-1])[::-1])
    elif layout is Layout.SLICED:
        strides = [2 * stride for stride in strides]
    elif layout is Layout.EXPANDED and shape:
        strides[0] = 0
    elif layout is Layout.CHANNELS_LAST and len(shape) in (4, 5):
        first, *middle, last = contiguous_strides([shape[0], *shape[2:], shape[1]])
        # The batch stride of a single sample is arbitrary. This is the stride left by permuting merged axes.
        strides = [first if shape[0] > 1 else shape[1], last, *middle]
    offset = OFFSET if layout is Layout.OFFSET else 0
    return HostTensor(numbers, tuple(strides), offset, device, host_tensors.describe("", numbers)).make().detach()
