"""Run `nn.DataParallel` over several replicas, all on the simulated device.

PyTorch's own `forward`, `replicate`, `Scatter`, `Broadcast` and `Gather` run, and each replica has its own thread. Only
the copies that PyTorch makes in C++ and its handling of streams are replaced.
"""

import threading

import torch
from torch import nn
from torch.nn.parallel import comm


def _broadcast(tensors, devices, *_):
    return [[tensor.detach().clone() if index else tensor for tensor in tensors] for index in range(len(devices))]


def _scatter(tensor, devices, sizes, dim, _):
    first, *others = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    return first, *(each.clone() for each in others)


def _gather(tensors, dim, _):
    joined = torch.cat(tensors, dim)
    return torch.empty_like(joined).copy_(joined)  # PyTorch also copies into a tensor that it has allocated.


def _parallel_apply(self, replicas, inputs, keywords):
    results, enabled = [None] * len(replicas), torch.is_grad_enabled()

    def work(index):
        torch.set_grad_enabled(enabled)
        results[index] = replicas[index](*inputs[index], **keywords[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(len(replicas))]
    if len(threads) == 1:
        work(0)
        return results
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def data_parallel(module, count=2):
    comm.broadcast_coalesced, comm.scatter = _broadcast, _scatter
    comm.gather = _gather
    comm.reduce_add_coalesced = lambda groups, _: tuple(sum(each[1:], each[0]) for each in zip(*groups, strict=True))
    nn.DataParallel.parallel_apply = _parallel_apply
    wrapper = nn.DataParallel(module)
    wrapper.device_ids, wrapper.output_device, wrapper.dim = [0] * count, 0, 0
    wrapper.src_device_obj = next(module.parameters()).device
    return wrapper
