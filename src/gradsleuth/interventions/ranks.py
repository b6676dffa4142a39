"""Let the first rank of a distributed job perform the experiments alone, so that no collective can hang.

The ranks meet once the loop has been seen, and gather what FSDP2 has sharded. All but the first then end. For the one
that is left, a collective gives what it would give if every rank had the same batch. Where that cannot be known, it
raises `CannotRun`.
"""

from __future__ import annotations

import datetime
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradsleuth.capture.core.patches import Patches
from gradsleuth.interventions.step import CannotRun, as_cannot_run

MEETING_TIME = datetime.timedelta(seconds=60)  # Ranks that train together are never a whole step apart.
MAX_GATHERED_SHARE = 0.25  # Whole weights may take this much of a device. Gradients and activations need the rest.
MAX_GATHERED_AXES = 2  # Features and labels are gathered along the batch. A longer shape may be a split sequence.

answered = Counter[str]()
"""How many collectives have been answered from this rank's own data."""


def leave_one(modules: Sequence[nn.Module], patches: Patches) -> bool:
    """Return whether this process is to perform the experiments. If so, it needs no other rank from now on."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return True
    if len(set(_meet("found", str(len(_sharded(modules)))))) > 1:
        raise CannotRun("the ranks hold different parts of the model")
    _gather_shards(modules, patches)
    parameters = [each for module in modules for each in module.parameters() if each.requires_grad]
    is_split = any(hasattr(each, "device_mesh") for each in parameters)
    weights = _meet("gathered", "" if is_split else repr([float(each.detach().sum().real) for each in parameters]))
    if is_split:
        raise CannotRun("the model's layers are split between the ranks, so no rank can run the step alone")
    if dist.get_rank():
        return False
    _cut_off(patches, are_replicas=len(set(weights)) == 1)
    return True


def _meet(name: str, text: str) -> list[str]:
    """Wait for every rank, and return the text of each. The store is used, since a collective cannot be given up."""
    store = dist.distributed_c10d._get_default_store()
    keys = [f"gradsleuth/check/{name}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], text)
    try:
        store.wait(keys, MEETING_TIME)
    except RuntimeError as error:
        raise CannotRun("the ranks do not all run the same steps, as in a pipeline") from error
    return [store.get(key).decode() for key in keys]


def _sharded(modules: Sequence[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    inner = dict.fromkeys(each for module in modules for each in module.modules())
    return [each for each in inner if fsdp is not None and isinstance(each, fsdp.FSDPModule)]


def _gather_shards(modules: Sequence[nn.Module], patches: Patches) -> None:
    if not (units := _sharded(modules)):
        return
    parameters = {each for unit in units for each in unit.parameters()}
    size, device = sum(each.numel() * each.element_size() for each in parameters), next(iter(parameters)).device
    if device.type == "cuda" and size > MAX_GATHERED_SHARE * torch.cuda.get_device_properties(device).total_memory:
        raise CannotRun("the model that FSDP shards is too large for one device")
    # In mixed precision, FSDP would move each gradient out of `.grad`, to add up later ones in float32.
    shard = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"].FSDPParam
    patches.replace(shard, "to_accumulated_grad_if_needed", lambda _: None)
    with as_cannot_run():
        for unit in units:
            unit.reshard()  # Ranks must agree on which units need gathering.
            unit.set_reshard_after_forward(False, recurse=False)
            unit.set_reshard_after_backward(False, recurse=False)
            unit.set_requires_gradient_sync(False, recurse=False)
            unit.unshard()


def _cut_off(patches: Patches, *, are_replicas: bool) -> None:
    # The step's own statements may ask DDP to synchronise, so these flags are made to stay off.
    never = property(lambda _: False, lambda *_: None)
    for flag in ("require_backward_grad_sync", "require_forward_param_sync"):
        patches.replace(nn.parallel.DistributedDataParallel, flag, never)
    patches.replace(nn.SyncBatchNorm, "forward", nn.modules.batchnorm._BatchNorm.forward)
    library = torch.library.Library("c10d", "IMPL")
    patches.on_undo(library._destroy)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::") and "check_for_nan" not in name:
            library.impl(name, _refuse, "BackendSelect")
    for name, function in _ALONE.items() if are_replicas else ():
        patches.replace(dist.ProcessGroup, name, _as_collective(function))
    if (functional := sys.modules.get("torch.distributed.nn.functional")) is not None:
        # Gloo has no reduce_scatter, so this backward pass would otherwise send each part by itself.
        patches.replace(functional._AllGather, "backward", staticmethod(lambda _, *parts: (None, sum(parts))))


def _refuse(*_: object, **__: object) -> NoReturn:
    raise CannotRun("the step needs data that only another rank has")


def _as_collective(function: Callable[..., None]) -> Callable[..., object]:
    def collective(*args: Any, **kwargs: Any) -> object:
        answered[function.__name__] += 1
        with torch.no_grad():
            function(*args, **kwargs)
        done = torch.futures.Future[None]()
        done.set_result(None)
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    return collective


def _reduce(group: Any, tensors: Sequence[Tensor], options: Any) -> None:
    if options.reduceOp == dist.ReduceOp.SUM:
        for tensor in tensors:
            tensor.copy_(tensor * group.size())
    elif options.reduceOp not in (dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
        _refuse()


def _gather(_: Any, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], *__: object) -> None:
    for output in outputs[0]:
        _gather_into(None, output, inputs[0])


def _gather_into(_: Any, output: Tensor, own: Tensor, *__: object) -> None:
    if own.ndim > MAX_GATHERED_AXES:
        _refuse()
    rows = own.reshape(1, -1).expand(output.numel() // max(own.numel(), 1), -1)
    output.copy_(rows.reshape(output.shape))


def _reduce_scatter(group: Any, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], options: Any) -> None:
    _reduce_scatter_from(group, outputs[0], torch.stack(list(inputs[0])), options)


def _reduce_scatter_from(group: Any, output: Tensor, parts: Tensor, options: Any) -> None:
    """This is the backward pass of a gather. What another rank has for this one, this one has for that one."""
    if options.reduceOp != dist.ReduceOp.SUM:
        _refuse()
    output.copy_(parts.reshape(group.size(), *output.shape).sum(0))


_ALONE: dict[str, Callable[..., None]] = {
    "allreduce": _reduce,
    "reduce": _reduce,
    "allgather": _gather,
    "_allgather_base": _gather_into,
    "all_gather_single": _gather_into,
    "reduce_scatter": _reduce_scatter,
    "_reduce_scatter_base": _reduce_scatter_from,
    "reduce_scatter_single": _reduce_scatter_from,
    "broadcast": lambda _, __, options: _refuse() if options.rootRank else None,
    "barrier": lambda *_, **__: None,
}
