"""Give one piece of memory two tensors, of which one claims to be on the device, and mark memory as pinned."""

import ctypes
import functools
import math

import torch

CPU = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_empty = torch.empty
_set = functools.partial(torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed, CPU_KEY)
_storage_at = torch._C._construct_storage_from_data_pointer
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DLPACK_EXTENSION_DEVICE = 12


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
        into = (
            _on_second_device(tensor.dtype) if device.index else torch._C._acc.create_empty_tensor((0,), tensor.dtype)
        )
    memory = tensor.untyped_storage()
    label = _storage_at(memory.data_ptr(), device, memory.nbytes())
    label.keeps_alive = memory
    _set(into, label, tensor.storage_offset(), tensor.shape, tensor.stride())
    return into


def _on_second_device(dtype):
    """PyTorch makes tensors only on a Python backend's first device, but believes the device that DLPack states."""
    capsule = torch._C._to_dlpack(_empty(1, dtype=dtype, device=CPU))
    device = (ctypes.c_int32 * 2).from_address(_address_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    device[:] = _DLPACK_EXTENSION_DEVICE, 1
    return torch._C._from_dlpack(capsule)


def new_storage(kind, *args, device=None, **kwargs):
    """Stand in for `UntypedStorage.__new__`, which needs an allocator. `copy.deepcopy` and `torch.load` call it."""
    if device is not None and torch.device(device).type == "sim":
        return _empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(kind, *args, **kwargs, **({} if device is None else {"device": device}))


def is_resizable(storage):
    """The device's memory is borrowed from the host, which on a real one would mean that it is NumPy's."""
    return storage.device.type == "sim" or torch._C.StorageBase.resizable(storage)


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
