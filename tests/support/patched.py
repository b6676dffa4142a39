"""Take a snapshot of what gradsleuth patches, to test that PyTorch has been left as it was."""

import random

import numpy
import torch
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import dataloader


def snapshot():
    owners = [torch, torch.autograd, torch.utils, torch.Tensor, torch.nn.Module, torch.nn.Parameter, torch.no_grad]
    owners += [torch.inference_mode, torch.set_grad_enabled, torch.optim.Optimizer, torch.amp.GradScaler]
    owners += [torch.optim.lr_scheduler.LRScheduler, torch.optim.lr_scheduler.StepLR, torch.fx.Tracer]
    owners += [random, numpy.random, torch.random, dataloader.DataLoader, dataloader._BaseDataLoaderIter]
    owners += [dataloader._DatasetKind]
    clips = (torch.nn.utils.clip_grad._clip_grads_with_norm_, torch.nn.utils.clip_grad_value_)
    hooks = (_global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    hooks += (module_hooks._global_parameter_registration_hooks, module_hooks._global_module_registration_hooks)
    return (
        [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
        [id(cell.cell_contents) for clip in clips for cell in clip.__closure__],
        [len(each) for each in hooks],
        torch._C._len_torch_dispatch_stack(),
        str(torch._C._dispatch_tls_local_include_set()),
    )
