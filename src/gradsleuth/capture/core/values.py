"""Read numbers from the user's tensors without being noticed by autograd, modes or subclasses."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import internals, readings
from gradsleuth.capture.core.readings import Readout

SAMPLE_SIZE = 2048  # This many elements are sampled from a tensor, which gives shares to about 1% for 16 kB.

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_WIDENED = {torch.bfloat16: torch.float32, torch.float16: torch.float32}
SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_internals: Any = torch._C

gradient_of: Callable[[Tensor], Tensor | None] = internals.find("torch._C.TensorBase.grad.__get__")
"""Returns `tensor.grad`, bypassing our property that notices the user's reads."""

next_sequence_number: Callable[[], int] = internals.find("torch._C._autograd._get_sequence_nr") or (lambda: 0)
"""Returns the sequence number that this thread's next graph node will get."""

set_grad_enabled: Callable[[bool], None] = internals.find("torch._C._set_grad_enabled")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide our reads of tensors from PyTorch's machinery. This module's tensor functions must be called inside it."""
    enabled = torch.is_grad_enabled()
    with (
        _internals.DisableTorchFunction(),
        _internals._DisableTorchDispatch(),
        _internals._DisableAutocast(),
        _internals._DisableFuncTorch(),
    ):
        _internals._set_grad_enabled(False)
        try:
            yield
        finally:
            _internals._set_grad_enabled(enabled)


def is_real_run() -> bool:
    """Return False under fake tensors, and while a CUDA graph is being captured, which a read would break."""
    if _internals._get_dispatch_mode(_internals._TorchDispatchModeKey.FAKE) is not None:
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def has_ranks() -> bool:
    """Return whether this process is one of several in a process group."""
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def in_backward() -> bool:
    return bool(_internals._current_graph_task_id() != -1)


def running_node() -> int | None:
    """Return the sequence number of the graph node that the backward pass is running, if there is one."""
    node = _internals._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def has_plain_storage(tensor: Tensor) -> bool:
    """Return whether the tensor is safe to read. Reading a wrapper subclass, or memory that FSDP freed, can crash."""
    return (
        (type(tensor) in _PLAIN_TYPES or _is_plain_subclass(tensor))
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor._is_zerotensor())
        and _internals._has_storage(tensor)
        and not _internals._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
        and (tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0)
    )


def _is_plain_subclass(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not torch.nn.parameter.is_lazy(tensor)


def shard(parameter: Tensor) -> Tensor:
    """Return this rank's shard of a parameter, even while FSDP has gathered the whole of a flat parameter."""
    part: Tensor = vars(parameter).get("_local_shard", parameter)
    return part._local_tensor if type(part).__name__ == "DTensor" else part  # type: ignore[attr-defined]


def readable(tensor: Tensor) -> Tensor | None:
    """Return this process's part of `tensor` as real floating-point numbers, or None if that is not safe to read."""
    if type(tensor) in _PLAIN_TYPES and tensor.dtype in _FLOATS and has_plain_storage(tensor):
        return tensor
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    if tensor.layout is torch.sparse_coo and type(tensor) in _PLAIN_TYPES:
        tensor = tensor._values()
    if not has_plain_storage(tensor):
        return None
    if tensor.dtype in (torch.complex64, torch.complex128):
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in _FLOATS else None


def norms(tensors: Sequence[Tensor]) -> list[float | None]:
    return read_norms(tensors).get()


def read_norms(tensors: Sequence[Tensor]) -> Readout[list[float | None]]:
    """Read the L2 norms. A norm is 0 only if every element is, and is not finite only if some element is not."""
    parts, groups = list(map(readable, tensors)), defaultdict(list)
    found: list[float | None] = [None if part is None else 0.0 for part in parts]
    for position, part in enumerate(parts):
        if part is not None and part.numel():
            groups[part.device, part.dtype].append(position)

    def in_order(*results: list[float]) -> list[float | None]:
        for positions, result in zip(groups.values(), results, strict=True):
            for position, norm in zip(positions, result, strict=True):
                found[position] = norm
        return found

    return Readout(in_order, *[_read_alike_norms([parts[at] for at in positions]) for positions in groups.values()])


def _read_alike_norms(parts: list[Any]) -> Readout[list[float]]:
    """Squares underflow from 1e-23 and overflow from 1e19. The largest element then stands in for the norm."""
    roots = torch.stack(torch._foreach_norm(parts, 2, dtype=_WIDENED.get(parts[0].dtype)))
    if roots.is_cpu:
        pairs = zip(roots.tolist(), parts, strict=True)
        return readings.known([_largest(part) if root in (0.0, math.inf) else root for root, part in pairs])
    largest = torch.stack(torch._foreach_norm(parts, math.inf))
    return Readout(lambda roots, largest: roots.where((roots != 0) & ~roots.isinf(), largest).tolist(), roots, largest)


def _largest(tensor: Tensor) -> float:
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high)) + 0.0


def number(value: object, *, anywhere: bool) -> float | None:
    """Return `value` as a float, or None. A tensor on an accelerator is read, and waited for, only if `anywhere`."""
    if value is None or type(value) is float:
        return value
    if type(value) is Tensor and _no_mode_is_active() and value.is_cpu and not value.ndim and value.dtype in _FLOATS:
        return float(value.item())  # This shortcut is for the loss, which is read on every step.
    if isinstance(value, Tensor):
        with unobserved():
            part = readable(value)
            if part is None or part.numel() != 1 or not (anywhere or part.is_cpu):
                return None
            return float(part.item())
    if isinstance(value, int | float) or type(value).__module__ == "numpy":
        with contextlib.suppress(TypeError, ValueError):  # The value is an array, not a number.
            return float(value)  # type: ignore[arg-type]
    return None


def read_number(value: object) -> Readout[float | None]:
    """Read what `number` returns, from any device."""
    if isinstance(value, Tensor):
        with unobserved():
            part = readable(value)
            if part is not None and part.numel() == 1 and not part.is_cpu:
                return Readout(float, part.clone())
    return readings.known(number(value, anywhere=False))


def sample(tensor: Tensor) -> Tensor | None:
    return read_sample(tensor).get()


def read_sample(tensor: Tensor, size: int = SAMPLE_SIZE) -> Readout[Tensor | None]:
    """Read a fixed choice of `size` elements, or all elements of a smaller tensor."""
    part = readable(tensor) if tensor.layout is torch.strided else None
    if part is None or not (count := part.numel()):
        return readings.known(None)
    if count <= size:
        chosen = part.clone() if part.dim() == 1 else part.flatten().clone()
    else:
        offsets, span = _offsets(part.shape, part.stride(), size, part.device)
        chosen = part.as_strided((span,), (1,)).index_select(0, offsets)
    return readings.known(chosen) if chosen.is_cpu else Readout(lambda fetched: fetched, chosen)


def checksum(tensor: Tensor) -> int | None:
    return read_checksum(tensor).get()


def read_checksum(tensor: Tensor) -> Readout[int | None]:
    """Read a sum of all the bits, which needs no copy, or None if a sample covers the whole tensor anyway."""
    part = readable(tensor)
    if part is None or part.numel() <= SAMPLE_SIZE:
        return readings.known(None)
    bits = part.detach().view(SAME_WIDTH[part.element_size()])
    return Readout(int, bits.sum(dtype=bits.dtype))


def same(first: Tensor, second: Tensor) -> bool:
    """Return whether two samples hold the same bits, so that NaN equals NaN."""
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    bits = SAME_WIDTH[first.element_size()]
    return torch.equal(first.view(bits), second.view(bits))


def _no_mode_is_active() -> bool:
    modes = _internals._len_torch_dispatch_stack() + _internals._len_torch_function_stack()
    return not modes and not _internals._are_functorch_transforms_active()


@functools.lru_cache(maxsize=256)
def _offsets(shape: torch.Size, strides: tuple[int, ...], size: int, device: torch.device) -> tuple[Tensor, int]:
    """Return where in a tensor's memory its sample lies, and the length of that memory.

    One element comes from each of `size` equal ranges, at a place that lines up with no row length. The choice does not
    depend on the strides. It is computed on the device, since an upload would wait for it.
    """
    count, order = shape.numel(), torch.arange(size, dtype=torch.int64, device=device)
    positions, offsets = order * count // size + _divmod(order * 7919, count // size)[1], torch.zeros_like(order)
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        positions, index = _divmod(positions, length)
        offsets += index * stride
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return offsets.clamp_(0, last), last + 1


def _divmod(numbers: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    quotients = numbers // divisor
    return quotients, numbers - quotients * divisor
