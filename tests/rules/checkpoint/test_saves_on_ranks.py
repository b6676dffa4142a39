"""Saves of sharded and replicated models hold the trained weights, on whichever rank they are made."""

import pytest
from programs import LOOP, alarms, status
from ranks import on_ranks

TRAIN = "batches = batches[rank:8:2]\noptimizer = torch.optim.Adam(model.parameters())\n" + LOOP
FSDP2 = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
"""
FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel
model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
"""
PROGRAMS = {
    "DDP": "model = DistributedDataParallel(model)\n"
    + TRAIN
    + "state = model.module.state_dict()\ntorch.save({} if rank else state, f'{rank}.pt')",
    "shards": FSDP2 + TRAIN + "dcp.save(dict(zip('mo', get_state_dict(model, optimizer))), checkpoint_id='shards')",
    "gathered on rank 0": FSDP2
    + TRAIN
    + "state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))\n"
    "torch.save([state, optimizer.state_dict()], f'{rank}.pt')",
    "flat parameters": FSDP1 + TRAIN + "torch.save([model.state_dict(), optimizer.state_dict()], f'{rank}.pt')",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_weights_count_as_saved(name):
    run = on_ranks(tuple(PROGRAMS.values()))[PROGRAMS[name]]
    assert run.error is None and not alarms(run)
    assert status(run, "checkpoint/weights-not-saved")[0] == "passed"
