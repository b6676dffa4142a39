"""In a distributed job one rank performs the experiments alone, and no collective waits for the others."""

import pytest
import ranks
from planted import LANGUAGE, checked_on_rank, coverage

PADDING = "loss/counts-padding"
START = (
    LANGUAGE.replace("IGNORED", "-100")
    + "import torch.distributed as dist\nfrom torch.nn.parallel import DistributedDataParallel as DDP\n"
    + "data, batches = data[dist.get_rank() :: 2], batches[dist.get_rank() :: 2]\n"
)
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for ids, labels in data:
    model.require_backward_grad_sync = True
    loss = token_loss(model(ids), labels)
    dist.all_reduce(loss.detach().clone())
    loss.backward()
    optimizer.step(); optimizer.zero_grad()
"""
SHARDED = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
for part in (*model, model):
    fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(POLICY))
"""
CONTRASTIVE = """
import torch.distributed.nn
model = DDP(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, _ in batches:
    first, second = model(x), model(x.flip(1))
    others = torch.cat(dist.nn.all_gather(second, dist.group.WORLD))
    loss_fn(first @ others.T, torch.arange(len(x)) + len(x) * dist.get_rank()).backward()
    optimizer.step(); optimizer.zero_grad()
"""
OWN_PART = CONTRASTIVE.replace(
    "others = torch.cat(dist.nn.all_gather(second, dist.group.WORLD))",
    "dist.all_gather(parts := [torch.zeros_like(second) for _ in range(2)], second)\n"
    "    parts[dist.get_rank()] = second\n    others = torch.cat(parts)",
)
EXCHANGE = """
model = DDP(nn.Linear(8, 3))
for x, y in batches:
    scores, theirs = model(x), torch.zeros(16, 3)
    for work in (dist.isend(scores.detach(), 1 - dist.get_rank()), dist.irecv(theirs, 1 - dist.get_rank())):
        work.wait()
    loss_fn(scores + theirs, y).backward()
"""
SPLIT = """
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3))
parallelize_module(model, dist.init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
for x, y in batches:
    loss_fn(model(x), y).backward()
"""
PROGRAMS = {
    "DDP": "model = DDP(model, gradient_as_bucket_view=True)" + LOOP,
    "FSDP2": SHARDED.replace("POLICY", "") + LOOP,
    "FSDP2 in mixed precision": SHARDED.replace("POLICY", "torch.bfloat16, torch.float32") + LOOP,
    "contrastive": CONTRASTIVE,
    "own part": OWN_PART,
    "exchange": EXCHANGE,
    "split": SPLIT,
}


@pytest.fixture(scope="module")
def runs():
    return ranks.launch(checked_on_rank, ({name: START + code for name, code in PROGRAMS.items()},))


@pytest.mark.parametrize("name", ["DDP", "FSDP2", "FSDP2 in mixed precision"])
def test_the_first_rank_finds_the_fault_and_the_other_writes_nothing(runs, name):
    first, second = (each[name] for each in runs)
    assert [each.rule for each in first.findings] == [PADDING], coverage(first, PADDING)
    assert first.findings[0].evidence["gradient_gap"] > 0.1
    assert first.lines[0].endswith("# here\n")
    assert not second.findings and not second.coverage


def test_a_loss_that_gathers_features_is_tested(runs):
    run = runs[0]["contrastive"]
    assert not run.findings
    assert coverage(run, "data/order-matters").status == "passed", run.coverage


def test_features_of_other_ranks_need_have_no_gradient(runs):
    run = runs[0]["own part"]
    assert not run.findings
    assert "other ranks" in coverage(run, "gradient/finite-differences").detail


def test_a_step_that_needs_another_ranks_data_is_not_run(runs):
    run = runs[0]["exchange"]
    assert not run.findings
    assert coverage(run, "data/order-matters").status == "not_checked"
    assert coverage(run, "model/reads-other-samples").status == "passed"


def test_a_model_that_is_split_between_ranks_is_declined(runs):
    assert {each.status for each in runs[0]["split"].coverage} == {"not_checked"}
    assert "split between the ranks" in runs[0]["split"].coverage[0].detail
