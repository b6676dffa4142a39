"""Give one piece of memory two tensors, of which one claims to be on the device, and mark memory as pinned."""

import functools
import math

import torch

CPU = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_empty = torch.empty
_set = functools.partial(torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed, CPU_KEY)
_storage_at = torch._C._construct_storage_from_data_pointer


def on_host(tensor):
    alias = _empty(0, dtype=tensor.dtype, device=CPU)
    if not tensor.numel():
        return alias.resize_(tensor.shape)
    memory = tensor.untyped_storage()
    label = _storage_at(memory.data_ptr(), CPU, memory.nbytes())
    label.keeps_alive = memory
    alias.set_(label, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(alias, True)
    if tensor.is_neg():
        torch._C._set_neg(alias, True)
    return alias


def on_device(tensor, device, into=None):
    if into is None:
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    memory = tensor.untyped_storage()
    label = _storage_at(memory.data_ptr(), device, memory.nbytes())
    label.keeps_alive = memory
    _set(into, label, tensor.storage_offset(), tensor.shape, tensor.stride())
    return into


def poison(tensor):
    """Fill a host tensor with values that show when they are used: an index of them is out of any range."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(math.nan)
    return tensor.fill_(True if tensor.dtype is torch.bool else torch.iinfo(tensor.dtype).max)


def pin(tensor):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().simulated_pin = True
    return tensor


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "simulated_pin")


def pinning(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        return pin(factory(*args, **kwargs)) if kwargs.pop("pin_memory", False) else factory(*args, **kwargs)

    return make
