"""An operator call that is about to run, and what can be known about it without copying its tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.kernels import KernelOperand, Layout, layout_of
from gradsleuth.probes.kernels import formulas, host_tensors
from gradsleuth.probes.kernels.calls import CopiedCall, by_name, items_of, map_items
from gradsleuth.probes.kernels.host_tensors import HostTensor
from gradsleuth.probes.kernels.operators import Traits, traits_of

_SMALL_INTEGER = 8  # A smaller integer is taken for an axis, a mode or a window size, and any other for a length.


@dataclass(frozen=True)
class OpCall:
    operator: Any
    traits: Traits
    arguments: Mapping[str, Any]
    positional: int
    items: tuple[int, ...] | None = None
    """For a part of a foreach or fused call, these are the positions of its tensors in the whole call's lists."""
    identity: object = None
    """This identifies the called function when `operator` is a new object on every call."""

    @classmethod
    def of(cls, operator: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> OpCall | None:
        """Return the call, or None if it has no result to check or its tensors cannot be copied."""
        traits = traits_of(operator)
        if traits is None:
            return None
        op_call = cls(operator, traits, by_name(traits, args, kwargs), len(args))
        return op_call if op_call.is_plain() else None

    @property
    def tensors(self) -> list[Tensor]:
        return [item for _, item in items_of(self.arguments) if isinstance(item, Tensor)]

    def copied(self) -> CopiedCall:
        return self.read().get()

    def read(self, wholes: Sequence[KernelOperand] = ()) -> Readout[CopiedCall]:
        """Read a copy of the call. If its tensors stand in for larger ones, `wholes` describes those, in order."""
        originals, operator, traits, positional = iter(wholes), self.operator, self.traits, self.positional

        def begin(name: str, item: Any) -> Any:
            return HostTensor.read(name, item, next(originals, None)) if isinstance(item, Tensor) else item

        def finish(*_: HostTensor) -> CopiedCall:
            copies = map_items(lambda _, item: item.get() if isinstance(item, Readout) else item, arguments)
            return CopiedCall(operator, traits, copies, positional, shrunk=bool(wholes))

        arguments = map_items(begin, self.arguments)
        return Readout(finish, *(item for _, item in items_of(arguments) if isinstance(item, Readout)))

    def is_plain(self) -> bool:
        others = (item for _, item in items_of(self.arguments) if isinstance(item, torch.device | torch.layout))
        special = any(item is not torch.strided and getattr(item, "type", "meta") == "meta" for item in others)
        return not special and all(map(host_tensors.can_copy, self.tensors))

    def parts(self) -> list[OpCall]:
        """Split a foreach or fused call into one call for each position in its lists. Any other call stays whole."""
        if not self.traits.listwise:
            return [self]
        count = max(len(value) for value in self.arguments.values() if isinstance(value, list))
        return [self.only((position,)) for position in range(count)]

    def only(self, items: tuple[int, ...]) -> OpCall:
        arguments = {
            name: [value[item] for item in items] if isinstance(value, list) and value else value
            for name, value in self.arguments.items()
        }
        return OpCall(self.operator, self.traits, arguments, self.positional, items)

    def kind(self) -> Hashable:
        """Return a key that is equal for calls that should take the same code path through a kernel."""
        arguments = ((name, _kind(item)) for name, item in items_of(self.arguments))
        return (self.identity or self.operator, self.overlaps(), *arguments)

    def overlaps(self) -> bool:
        """Return whether a destination and a source are different views of one storage."""
        if not self.traits.written or self.traits.listwise or not self.traits.builtin:
            return False
        views = {
            (t.untyped_storage().data_ptr(), t.data_ptr(), t.stride()): name
            for name, t in items_of(self.arguments)
            if isinstance(t, Tensor)
        }
        written = [storage for (storage, *_), name in views.items() if name in self.traits.written]
        return any(storage in written for (storage, *_), name in views.items() if name not in self.traits.written)

    def sums_in_half(self) -> bool:
        return self.traits.sums and any(t.is_floating_point() and t.element_size() == 2 for t in self.tensors)

    def has_odd_layout(self) -> bool:
        return any(_layout(tensor) is not Layout.CONTIGUOUS for tensor in self.tensors)

    def is_unusual(self) -> bool:
        """Return whether the call is anything but contiguous full precision on the CPU, which PyTorch tests best."""
        unusual = any(not t.is_cpu or (t.is_floating_point() and t.element_size() < 4) for t in self.tensors)
        moves = any(isinstance(item, torch.device) and item.type != "cpu" for item in self.arguments.values())
        return unusual or moves or self.has_odd_layout()

    def has_other_form(self) -> bool:
        """Return whether a reference exists that differs from the call itself."""
        if self.traits.random_fill:
            return self.has_odd_layout()
        narrow = any(tensor.dtype is torch.float32 for tensor in self.tensors)
        return narrow or self.is_unusual() or formulas.find(self.operator) is not None


def _layout(tensor: Tensor) -> Layout:
    return layout_of(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _kind(item: Any) -> Hashable:
    if isinstance(item, Tensor):
        singletons = tuple(size == 1 for size in item.shape)
        return item.dtype, item.device.type, _layout(item), singletons, item.numel().bit_length() // 3
    if isinstance(item, float):
        return item if item in (0.0, 1.0) else math.copysign(0.5, item)
    if isinstance(item, int):
        return item if abs(item) < _SMALL_INTEGER else _SMALL_INTEGER
    is_option = isinstance(item, str | torch.dtype | torch.device | torch.memory_format | None)
    return item if is_option else type(item).__name__
