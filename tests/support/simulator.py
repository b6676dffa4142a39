"""Simulate an accelerator named "sim", which is host memory under another label, with its own backward thread.

A process must import this before its first backward pass, and can never drop it, so use it only in child processes.
Views, autograd and copies between devices are PyTorch's own. LSTM and autocast do not work on it.
"""

import collections
import functools

import torch
from torch.utils import _pytree, backend_registration

backend_registration._setup_privateuseone_for_python_backend("sim")

DEVICE = torch.device("sim", 0)
CPU = torch.device("cpu")
calls = collections.Counter()
"""Call counts by operator, such as "addmm.default". A sync is "_local_scalar_dense.default" or a "download"."""
faults = {}
"""Replacements for an operator, "upload" or "download". Each runs as `fault(kernel, *args, **kwargs)` on the host."""
failure = None
"""The error that every operator raises after a bad index. Set this to None to get a fresh device."""

_aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_TENSORS = ("copy_", "index", "index_put_", "_index_put_impl_")
_WITHOUT_CPU_KERNEL = ("copy_", "convolution", "convolution_backward")
_library = torch.library.Library("aten", "IMPL")


def _relabel(tensor, device, into=None):
    """Return a tensor with the same memory and layout that claims to be on `device`."""
    if into is None:
        ours = device.type == "sim"
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if ours else torch.empty(0, dtype=tensor.dtype)
    memory = tensor.untyped_storage()
    label = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    label.keeps_alive = memory
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEY, into, label, *layout)
    return into


def _is_simulated(value):
    return isinstance(value, torch.Tensor | torch.device) and getattr(value, "device", value).type == "sim"


def _refuse_mixed_devices(operator, leaves):
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    on_host = [tensor for tensor in tensors if tensor.dim() and not _is_simulated(tensor)]
    if on_host and any(map(_is_simulated, tensors)) and operator._opname not in _TAKE_HOST_TENSORS:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, sim:0 and cpu!"
        )


def _name(operator, args):
    if operator is _aten.copy_.default and _is_simulated(args[0]) != _is_simulated(args[1]):
        return "upload" if _is_simulated(args[0]) else "download"
    return operator.__name__


def _fail_later(kernel, args, kwargs):
    """Imitate CUDA at a bad index: this call returns, and every later call raises an error."""
    global failure
    failure = "sim error: device-side assert triggered"
    harmless = _pytree.tree_map_only(torch.Tensor, lambda t: t if t.is_floating_point() else t * 0, (args, kwargs))
    return kernel(*harmless[0], **harmless[1])


def _compute(operator, *args, **kwargs):
    leaves, shape = _pytree.tree_flatten((args, kwargs))
    _refuse_mixed_devices(operator, leaves)
    originals = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and _is_simulated(leaf):
            leaves[position] = _relabel(leaf, CPU) if leaf.numel() else torch.empty(leaf.shape, dtype=leaf.dtype)
            originals[id(leaves[position])] = leaves[position], leaf
        elif _is_simulated(leaf):
            leaves[position] = CPU
    name = _name(operator, args)
    calls[name] += 1
    if failure is not None:
        raise RuntimeError(failure)
    host_args, host_kwargs = _pytree.tree_unflatten(leaves, shape)
    kernel = functools.partial(faults[name], operator) if name in faults else operator
    try:
        result = kernel(*host_args, **host_kwargs)
    except (IndexError, RuntimeError) as error:
        if "out of range" not in str(error) and "out of bounds" not in str(error):
            raise
        result = _fail_later(kernel, host_args, host_kwargs)
    if operator is _aten.copy_.default:
        return args[0]
    for stand_in, original in originals.values():
        if stand_in.shape != original.shape:  # An `out=` argument was resized.
            _relabel(stand_in, DEVICE, into=original)

    def back(tensor):
        return originals[id(tensor)][1] if id(tensor) in originals else _relabel(tensor, DEVICE)

    return _pytree.tree_map_only(torch.Tensor, back, result)


def _register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in _WITHOUT_CPU_KERNEL:
            operator = getattr(getattr(_aten, name), overload or "default")
            only_metadata = operator.is_view or name == "set_"
            run = (
                functools.partial(operator.redispatch, _CPU_KEY)
                if only_metadata
                else functools.partial(_compute, operator)
            )
            _library.impl(operator, run, "PrivateUse1")


_register()
torch.Tensor.pin_memory = lambda tensor, *_: tensor.clone()  # A backend written in Python has no pinned allocator.
