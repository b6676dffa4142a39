"""The samples of an epoch are counted over all ranks."""

import pytest
from programs import alarms, status
from ranks import on_ranks

SETUP = """
from torch.utils.data import *
model = DistributedDataParallel(model)
dataset = TensorDataset(inputs[:256], labels[:256])
def fit(loader):
    for x, y in loader:
        train_on(x, y)
def divided(part, **options):
    sampler = DistributedSampler(part, **options)  # here
    fit(DataLoader(part, 16, sampler=sampler))
"""
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):  # here
        order = torch.randperm(128, generator=torch.Generator().manual_seed({}))
        return ((inputs[index], labels[index]) for index in order[{}])
fit(DataLoader(Stream(), 16))
"""
FAULTS = {
    "divided among the ranks twice": """
class Shard:
    def __init__(self, batch_sampler):
        self.batch_sampler, self.num_processes = batch_sampler, 2
    def __iter__(self):
        return iter(list(self.batch_sampler)[rank::2])
sampler = DistributedSampler(dataset)  # here
fit(DataLoader(dataset, batch_sampler=Shard(BatchSampler(sampler, 16, False))))
""",
    "has its own data, in a subset": "divided(Subset(dataset, range(rank, 256, 2)))",
    "has its own data, in a view": "divided(TensorDataset(inputs.chunk(2)[0 + rank], labels.chunk(2)[0 + rank]))",
    "has its own data, in a list": "divided(list(zip(inputs, labels))[rank::2])",
    "divided among 4 ranks": "divided(dataset, num_replicas=4)",
    "shares of the ranks overlap": "divided(dataset, seed=rank)",
    "gives the whole dataset": STREAM.format("rank", ":"),
}
HEALTHY = {
    "a sampler": "divided(Subset(dataset, range(255)))",
    "a split by hand": "fit(DataLoader(Subset(dataset, range(rank, 256, 2)), 16, True))",
    "a divided stream": STREAM.format(0, "rank::2"),
    "made-up data on each rank": "divided(TensorDataset((inputs + rank)[:256], labels[:256]))",
}


def run(code):
    codes = tuple(SETUP + each for each in (*FAULTS.values(), *HEALTHY.values()))
    return on_ranks(codes, select="data,distributed")[SETUP + code]


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_with_its_cause(name):
    (finding,) = alarms(run(FAULTS[name]))
    assert name.partition(",")[0] in finding.message and finding.location.source.endswith("# here"), finding


@pytest.mark.parametrize("name", HEALTHY)
def test_correct_program_raises_no_alarm(name):
    assert run(HEALTHY[name]).error is None and not alarms(run(HEALTHY[name]))
    assert status(run(HEALTHY[name]), "data/duplicated-samples")[0] == "passed"


def test_ranks_that_reach_every_sample_pass():
    assert status(run(HEALTHY["a sampler"]), "data/missed-samples")[0] == "passed"
