"""A job on two ranks that resumes by itself. Its arguments are the kind of parallelism, and what the resume loses."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_model_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

kind, loses = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 4))
if kind == "fsdp2":
    fully_shard(model[0])
    fully_shard(model)
elif kind == "fsdp1":
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def sharded_state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


start = max((int(name.removeprefix("epoch-")) for name in os.listdir() if name.startswith("epoch-")), default=0)
if start and kind == "ddp":
    state = torch.load(f"epoch-{start}")
    model.load_state_dict(state["model"])
    if rank == 0 or loses != "optimizer":
        optimizer.load_state_dict(state["optimizer"])
elif start:
    dcp.load(state := sharded_state(), checkpoint_id=f"epoch-{start}")
    set_model_state_dict(model, state["model"])
    if loses == "optimizer":
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    else:
        set_optimizer_state_dict(model, optimizer, state["optimizer"])

for epoch in range(start, 4):
    torch.manual_seed(10 * epoch + rank)
    for _ in range(16):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()
    if kind != "ddp":
        dcp.save(sharded_state(), checkpoint_id="unfinished")
    elif rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "unfinished")
    if rank == 0:
        os.replace("unfinished", f"epoch-{epoch + 1}")
    dist.barrier()
dist.destroy_process_group()
