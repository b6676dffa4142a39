"""Run each operator of the device with the CPU's kernel."""

import functools

import torch
from torch import Tensor

import simulator
from simulator import backend, memory, queue, real_devices
from simulator.callers import Call, our_line

_aten = torch.ops.aten
_WITHOUT_CPU_KERNEL = ("convolution", "convolution_backward")
_UNINITIALISED = ("empty", "empty_strided")
_DOUBLES = (torch.float64, torch.complex128)
needed_by_program = set()
_library = torch.library.Library("aten", "IMPL")


class _Arguments:
    """The arguments of one call, with host tensors in place of the device's."""

    def __init__(self, args, kwargs):
        self.originals, self.devices, self.has_host_tensor, self.has_doubles = {}, set(), False, False
        self.args = [self._to_host(each) for each in args]
        self.kwargs = {key: self._to_host(each) for key, each in kwargs.items()}

    def _to_host(self, value):
        if isinstance(value, Tensor):
            if value.is_cpu:
                self.has_host_tensor |= value.dim() > 0
                return value
            alias = memory.on_host(value)
            self.originals[id(alias)] = alias, value
            self.devices.add(value.device)
            self.has_doubles |= value.dtype in _DOUBLES
            return alias
        kind = type(value)
        if kind is list or kind is tuple:
            return [self._to_host(each) for each in value]
        if kind is torch.device and value.type == "sim":
            self.devices.add(torch.device("sim", value.index or 0))
            return memory.CPU
        self.has_doubles |= kind is torch.dtype and value in _DOUBLES
        return value

    def to_device(self, value):
        if isinstance(value, Tensor):
            known = self.originals.get(id(value))
            return known[1] if known else memory.on_device(value, next(iter(self.devices), simulator.DEVICE))
        if isinstance(value, list | tuple):
            return (list if type(value) is list else tuple)(map(self.to_device, value))
        return value


def _refuse_what_is_lacking(name, has_doubles):
    """A program that itself needs what a device lacks is not running on that device, so gradsleuth may use it too."""
    for kind in simulator.strict:
        lacking = "float64" if has_doubles and kind == "mps" else name if real_devices.lacks(kind, name) else None
        if lacking is None or lacking in needed_by_program:
            continue
        if (line := our_line()) is None:
            needed_by_program.add(lacking)
            continue
        simulator.offences.append(Call(f"{name}, but {kind} lacks {lacking}", line))
        if lacking == "float64":
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as MPS doesn't support float64.")
        raise NotImplementedError(f"The operator 'aten::{name}' is not currently implemented for {kind}.")


def _begin(name, kernel, has_doubles):
    """Count a call, and return the kernel that is to run it."""
    simulator.calls[name] += 1
    queue.poll()
    _refuse_what_is_lacking(name, has_doubles)
    if name in simulator.seconds and our_line() is None:
        queue.occupy(simulator.seconds[name])
    return functools.partial(simulator.faults[name], kernel) if name in simulator.faults else kernel


def _fail_later(name, kernel, call):
    """Imitate an assert of CUDA: this call returns, and every later call raises an error."""
    simulator.failure = "sim error: device-side assert triggered"
    if line := our_line():
        simulator.offences.append(Call(f"an assert in {name}", line))

    def harmless(value):
        if isinstance(value, Tensor):
            stand_in = torch.full_like(value, 0.5 if value.is_floating_point() else 0)
            if id(value) in call.originals:
                call.originals[id(stand_in)] = stand_in, call.originals[id(value)][1]
            return stand_in
        return [harmless(each) for each in value] if type(value) is list else value

    try:
        return kernel(*harmless(call.args), **{key: harmless(each) for key, each in call.kwargs.items()})
    except RuntimeError:
        raise RuntimeError(simulator.failure) from None


def _drawing_on_the_device(kernel):
    def draw(*args, **kwargs):
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(backend.generator.get_state())
        try:
            return kernel(*args, **kwargs)
        finally:
            backend.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host)

    return draw


def _taking_numbers(operator):
    """In `x % 3` the number is a tensor in C++, but reaches Python as a number, which only another overload takes."""
    if [each.name for each in operator._schema.arguments[:2]] != ["self", "other"]:
        return operator._op

    def run(first, second, /, *args, **kwargs):
        are_tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
        return (operator._op if are_tensors else operator.overloadpacket)(first, second, *args, **kwargs)

    return run


def _enter(operator, kernel, /, *args, **kwargs):
    """gradsleuth knows the frame of a kernel written in Python, which is not the user's, by this first argument."""
    return kernel(*args, **kwargs)


def provide(operator, kernel, key="PrivateUse1"):
    _library.impl(operator, functools.partial(_enter, operator, kernel), key)


def implement(operator, host_kernel=None):
    """Give the device a kernel for the operator, which runs `host_kernel`, or else the operator, on host tensors."""
    name, family = operator.__name__, operator._opname
    host_kernel = host_kernel or _taking_numbers(operator)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        host_kernel = _drawing_on_the_device(host_kernel)
    may_block, takes_host_tensors = family in real_devices.MAY_BLOCK, family in real_devices.TAKE_HOST_TENSORS
    may_resize = operator._schema.is_mutable

    def compute(*args, **kwargs):
        call = _Arguments(args, kwargs)
        if len(call.devices) + (call.has_host_tensor and not takes_host_tensors) > 1:
            found = " and ".join([*sorted(map(str, call.devices)), "cpu"][:2])
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {found}!"
            )
        kernel = _begin(name, host_kernel, call.has_doubles)
        if may_block and real_devices.blocks(family, args, kwargs):
            queue.wait(family)
        try:
            result = kernel(*call.args, **call.kwargs)
        except (IndexError, RuntimeError) as error:
            if not real_devices.asserts(family, error):
                raise
            result = _fail_later(name, kernel, call)
        if family in _UNINITIALISED:
            memory.poison(result.as_strided((result.untyped_storage().nbytes() // result.itemsize,), (1,)))
        for alias, original in call.originals.values() if may_resize else ():
            if alias.shape != original.shape:  # An `out=` argument was resized.
                memory.on_device(alias, original.device, into=original)
        return call.to_device(result)

    provide(operator, compute)


def _copy(destination, source, non_blocking=False):
    name = "download" if destination.is_cpu else "upload" if source.is_cpu else "copy_.default"
    call = _Arguments((destination, source), {})
    kernel = _begin(name, _aten.copy_.default, call.has_doubles)
    if name == "download" and non_blocking and memory.is_pinned(destination):
        values, target = call.args[1].clone(), memory.on_host(destination)
        queue.put(lambda: _unobserved(kernel, target, values))
        return destination
    if name == "download" or (name == "upload" and not non_blocking):
        queue.wait(name)
    kernel(*call.args)
    return destination


def _unobserved(kernel, *args):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch._C._InferenceMode(True):
        kernel(*args)


def _to_copy(source, *, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
    result = _aten.empty_like.default(source, dtype=dtype, device=device, memory_format=memory_format)
    if non_blocking and result.is_cpu:
        memory.pin(memory.poison(result))
    return result.copy_(source, non_blocking)


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or name == "copy_" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in _WITHOUT_CPU_KERNEL:
            operator = getattr(getattr(_aten, name), overload or "default")
            if operator.is_view or name == "set_":
                _library.impl(operator, functools.partial(operator.redispatch, memory.CPU_KEY), "PrivateUse1")
            else:
                implement(operator)
    provide(_aten.copy_.default, _copy)
    provide(_aten._to_copy.default, _to_copy)
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # `Module.to` then sets `.data`, as it does for CUDA.
        provide(_aten._has_compatible_shallow_copy_type.default, lambda *tensors: True, key)
