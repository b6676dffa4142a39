"""An internal error on one rank changes no rank's training, and causes no false alarm on the other ranks."""

import pytest
from injection import on_one_rank
from ranks import launch
from sharded import STATE, program

from gradsleuth.record.state import Record

DDP = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
model[0].bias.requires_grad = False
model[2].bias.requires_grad_(False)
model = DistributedDataParallel(model)
model.register_comm_hook(None, allreduce_hook)
model.float()
for x, y in batches[rank::2][:6]:
    optimizer.zero_grad()
    with model.no_sync():
        loss_fn(model(x[:8]), y[:8]).backward()
    loss = loss_fn(model(x[8:]), y[8:])
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
"""
SHARDED = "model = shard(Net())\ntrain(model, then=lambda: clip(model, 1.0))"


@pytest.mark.exhaustive
def test_an_error_on_one_rank():
    sharded = [program(kind, SHARDED) for kind in ("flat", "orig", "fsdp2")]
    codes = [f"{code}\nresult = {STATE}" for code in (DDP, *sharded)]
    trials = list(zip(*launch(on_one_rank, (codes,)), strict=True))
    for on_each in trials:
        targets, raised, unwatched, outcomes = zip(*on_each, strict=True)
        assert [(each.error, each.result) for each in outcomes] == [(None, each.result) for each in unwatched], targets
        record = Record([outcome.process for outcome in outcomes])
        assert [error.part for error in record.internal_errors] == [targets[0][0]] * any(raised), targets
        assert not [finding for finding in record.findings if finding.severity != "note"], targets
    failed = {part for on_each in trials for (part, _), raised, *_ in on_each if raised}
    assert {"capture", "ranks", "the exchange between ranks", "FSDP wrapping"} <= failed
