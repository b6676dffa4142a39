"""Register the device with PyTorch, and supply in Python what a backend in C++ would."""

import contextlib
import types

import torch
from torch.utils import _device, backend_registration

from simulator import memory, queue

generator = torch.Generator()


def _synchronize(device=None):
    queue.wait("synchronize")


def _current_stream(device=None):
    return queue.Stream(stream_id=0, device_index=0, device_type=int(torch._C._autograd.DeviceType.PrivateUse1))


def _module():
    module = types.ModuleType("torch.sim")
    vars(module).update(
        _initialized=True,  # `checkpoint` keeps the random state only of a device that has this.
        is_initialized=lambda: True,
        is_available=lambda: True,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 2,
        device=lambda device: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=lambda seed: generator.manual_seed(seed + 1),  # The device's numbers are not the host's.
        manual_seed_all=lambda seed: generator.manual_seed(seed + 1),
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        synchronize=_synchronize,
        current_stream=_current_stream,
        Event=queue.Event,
    )
    return module


def register():
    backend_registration._setup_privateuseone_for_python_backend("sim", _module())
    torch.Event = queue.Event
    torch._C._accelerator_synchronizeDevice = _synchronize
    torch._C._accelerator_getStream = _current_stream
    # A backend written in Python has no pinned allocator.
    _device._device_constructors()  # `with torch.device(...)` must cache the real functions.
    for name in ("empty", "zeros", "empty_like"):
        setattr(torch, name, memory.pinning(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor, *_: memory.pin(tensor.clone())
    torch.Tensor.is_pinned = memory.is_pinned
    torch.UntypedStorage.resizable = memory.is_resizable
    torch.UntypedStorage.__new__ = staticmethod(memory.new_storage)
