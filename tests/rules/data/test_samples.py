"""The ledger of samples: what training misses, what it repeats, and what leaks into an evaluation."""

import tracemalloc

import pytest
from programs import alarms, assert_found, status, watched

from gradsleuth.facts.data.ledger import MAX_KEPT, SampleCounts

SETUP = """
from torch.utils.data import *
dataset = TensorDataset(inputs[:256], labels[:256])
def fit(loader, epochs=1):
    for epoch in range(epochs):
        for x, y in loader:
            train_on(x, y)
def score(loader):
    with torch.no_grad():
        return sum((model(x).argmax(1) == y).sum().item() for x, y in loader)
class Noisy(Dataset):
    def __init__(self, x, y, transform=lambda x: x + 0.1 * torch.randn(8)):
        self.x, self.y, self.transform = x, y, transform
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        return self.transform(self.x[index]), self.y[index]
noisy, plain = Noisy(*dataset.tensors), Noisy(*dataset.tensors, lambda x: x)
"""
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):  # here
        worker = get_worker_info().id
        return ((inputs[index], labels[index]) for index in {})
fit(DataLoader(Stream(), 24, num_workers=2, drop_last=True))
"""
SPLITS = "fit(DataLoader(Subset(noisy, range(192)), 32, True), 2)\n"
WRAPPER = """
class Changed(Dataset):
    def __init__(self, part):
        self.part = part
    def __len__(self):
        return len(self.part)
    def __getitem__(self, index):
        return self.part[index][0] + 0.1 * torch.randn(8), self.part[index][1]
"""
LINKS = """
edges = torch.randint(640, (2, 600))
both = lambda pairs: torch.cat([pairs, pairs.flip(0)], 1)
def predict(graph, pairs):
    z = model(inputs)
    z = z.index_add(0, graph[1], z[graph[0]])
    return (z[pairs[0]] * z[pairs[1]]).sum(1)
{}
for step in range(6):
    optimizer.zero_grad()
    pairs = torch.cat([a, torch.randint(640, a.shape)], 1)
    targets = (torch.arange(pairs.shape[1]) < a.shape[1]).float()
    nn.functional.binary_cross_entropy_with_logits(predict(graph, {}), targets).backward()
    optimizer.step()
with torch.no_grad():
    {}
"""
NODES = """
{}
for step in range(6):
    optimizer.zero_grad()
    loss_fn(model(inputs)[a], labels[a]).backward()
    optimizer.step()
def accuracy(rows):
    return (model(inputs).argmax(1)[rows] == labels[rows]).float().mean()
with torch.no_grad():
    {}
"""
HELD_OUT = "a, b = edges[:, :500], edges[:, 500:]  # here\n"


def links(split, evaluation="predict(graph, b)", trained="pairs"):
    return LINKS.format(split, trained, evaluation)


WARNINGS = {
    "missed-samples: a sampler for another dataset": "sampler = SequentialSampler(range(128, 256))  # here\n"
    "fit(DataLoader(dataset, 16, sampler=sampler, num_workers=1))",
    "missed-samples: a weight for each class": "sampler = WeightedRandomSampler([1.0] * 64, 256)  # here\n"
    "fit(DataLoader(noisy, 32, sampler=sampler))",
    "missed-samples: a loop that never sees the end": "sampler = RandomSampler(Subset(dataset, range(128)))  # here\n"
    "batches = iter(DataLoader(dataset, 16, sampler=sampler))\nfor step in range(8):\n    train_on(*next(batches))",
    "missed-samples: a large tail": "fit(DataLoader(dataset, 96, drop_last=True), 3)  # here",
    "missed-samples: restarts under augmentation": "loader = DataLoader(noisy, 16)\n"
    "for step in range(20):\n    train_on(*next(iter(loader)))  # here",
    "duplicated-samples: workers that shuffle on their own": STREAM.format("torch.randperm(256)"),
    "evaluated-on-training: two copies of one dataset": SPLITS
    + "val_loader = DataLoader(Subset(plain, torch.arange(160, 256)), 32)\nscore(val_loader)  # here",
    "evaluated-on-training: samplers that overlap": "sampler = SubsetRandomSampler(torch.arange(192))\n"
    "fit(DataLoader(noisy, 32, sampler=sampler), 2)\nwith torch.no_grad():\n"
    "    for x, y in DataLoader(noisy, 32, sampler=range(160, 256)):\n        (model(x).argmax(1) == y).sum()  # here",
    "evaluated-on-training: through a wrapper and a concatenation": WRAPPER
    + "parts = [Subset(dataset, range(96)), Changed(Subset(dataset, list(range(96, 192))))]\n"
    "fit(DataLoader(Changed(ConcatDataset(parts)), 32), 2)\n"
    "test_loader = DataLoader(Subset(dataset, range(160, 256)), 32)\nscore(test_loader)  # here",
    "graph-leak: both directions are split": links(
        "edges = both(edges)[:, torch.randperm(1200)]\na, b = edges[:, :1000], edges[:, 1000:]  # here\ngraph = a"
    ),
    "graph-leak: messages pass along all edges": links(HELD_OUT + "graph = both(edges)"),
    "graph-leak: beside a score on the training edges": links(
        HELD_OUT + "graph = both(edges)", "predict(graph, a), predict(graph, b)"
    ),
    "graph-leak: slices that overlap": links(
        "a, test_edges = edges[:, :500], edges[:, 400:]  # here\ngraph = both(a)", "predict(graph, test_edges)"
    ),
    "graph-leak: masks that are drawn apart": NODES.format(
        "a, b = torch.rand(640) < 0.6, torch.rand(640) < 0.2  # here", "accuracy(a), accuracy(b)"
    ),
    "graph-leak: one of two masks overlaps": NODES.format(
        "a, val_rows, test_rows = torch.arange(300), torch.arange(250, 400), torch.arange(400, 640)  # here",
        "accuracy(val_rows)\n    accuracy(test_rows)",
    ),
    "graph-leak: a loop over the splits": NODES.format(
        "a = torch.arange(640) < 300\ntrain_mask, test_mask, val_mask = a, ~a, torch.rand(640) < 0.3  # here",
        "for mask in (train_mask, val_mask, test_mask):\n        accuracy(mask)",
    ),
}
NOTES = {
    "a small tail": "fit(DataLoader(dataset, 48, drop_last=True), 2)",
    "epochs that are cut short": "loader = DataLoader(dataset, 16)\nfor epoch in range(4):\n"
    "    fit(batch for _, batch in zip(range(3), loader))",
    "a share of a job that is not seen": "fit(DataLoader(dataset, 16, sampler=DistributedSampler(dataset, 2, 0)))",
    "a sampler that stops early": "class Half(Sampler):\n    def __iter__(self):\n        return iter(range(128))\n"
    "fit(DataLoader(dataset, 32, sampler=Half()), 2)",
}
SILENT = {
    "samplers that select": "for sampler in (SubsetRandomSampler(range(64)), RandomSampler(dataset, num_samples=64),\n"
    "        WeightedRandomSampler(torch.arange(256) % 2, 64), RandomSampler(range(64)), list(range(64))):\n"
    "    fit(DataLoader(dataset, 32, sampler=sampler), 2)",
    "another tail in each epoch": "fit(DataLoader(dataset, 96, True, drop_last=True), 3)",
    "restarts with a new shuffle": "loader = DataLoader(noisy, 16, True)\n"
    "for step in range(20):\n    train_on(*next(iter(loader)))",
    "a trial before the whole epoch": "loader = DataLoader(noisy, 16)\n"
    "for step in range(18):\n    train_on(*next(iter(loader)))\nfit(loader)",
    "a stream drawn with replacement": STREAM.format("torch.randint(64, (256,))"),
    "a divided stream that runs twice": STREAM.format("[*range(worker, 256, 2)] * 2"),
    "the training part beside a held-out one": SPLITS + "score(DataLoader(Subset(plain, range(96)), 32))\n"
    "score(DataLoader(Subset(plain, range(192, 256)), 32))",
    "the same indices of another dataset": SPLITS + "other = Noisy(inputs[256:512], labels[256:512])\n"
    "val_loader = DataLoader(Subset(other, range(96)), 32)\nscore(val_loader)",
    "folds with samplers": "for fold in range(2):\n    model = nn.Linear(8, 3)\n"
    "    optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
    "    fit(DataLoader(noisy, 32, sampler=SubsetRandomSampler(range(fold, 256, 2))), 2)\n"
    "    val_loader = DataLoader(noisy, 32, sampler=range(1 - fold, 256, 2))\n    score(val_loader)",
    "held-out edges beside trained ones": links(
        HELD_OUT + "graph = both(a)", "predict(graph, b), predict(graph, a), predict(graph, both(a))"
    ),
    "the whole graph is reconstructed": links("a = edges\ngraph = b = both(edges)"),
    "known edges are labelled": links(HELD_OUT + "graph = both(edges)", trained="a.repeat(1, 2)"),
    "disjoint masks": NODES.format("a = torch.rand(640) < 0.6", "accuracy(a), accuracy(~a)"),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_fault_is_found_on_its_line(name):
    assert_found(SETUP + WARNINGS[name], f"data/{name.partition(':')[0]}")


@pytest.mark.parametrize("name", NOTES)
def test_samples_that_may_be_left_out_on_purpose_draw_a_note(name):
    run = watched(SETUP + NOTES[name], select="data")
    assert [(each.rule, each.severity) for each in run.findings] == [("data/missed-samples", "note")], str(run)


@pytest.mark.parametrize("name", SILENT)
def test_correct_program_draws_nothing(name):
    run = watched(SETUP + SILENT[name], select="data")
    assert not run.findings, str(run)


def test_a_group_of_nodes_beside_held_out_ones_draws_a_note():
    code = NODES.format("a = torch.rand(640) < 0.6", "accuracy(~a), accuracy(inputs[:, 0] > 0)")
    assert [each.severity for each in watched(SETUP + code, select="data/graph-leak").findings] == ["note"]


def test_passed_rules_give_the_figures_of_the_ledger():
    code = "loader = DataLoader(Subset(noisy, range(192)), 32, True, num_workers=1, persistent_workers=True)\n"
    run = watched(SETUP + code + "fit(loader, 3)\nscore(loader)\nscore(DataLoader(Subset(plain, range(192, 256)), 32))")
    for rule in ("missed-samples", "repeated-batch", "evaluated-on-training"):
        found, detail = status(run, f"data/{rule}")
        assert found == "passed" and "192 of 192 samples, each 3 times, and never on 0" in detail, (rule, detail)


def test_a_length_that_does_more_than_read_is_not_asked_for():
    code = """
calls = []
class Counting(Noisy):
    def __len__(self):
        calls.append(1)
        return 64
fit(DataLoader(Counting(inputs, labels), 16, sampler=range(64)), 2)
assert not calls
"""
    assert status(watched(SETUP + code, select="data"), "data/missed-samples")[0] != "passed"


def test_counts_of_100_million_samples_stay_small_and_close():
    """Only the chosen indices change what is kept, so a run over 100 million is counted from those alone."""
    size, level = 100_000_000, 14
    multiplier, counts = 0x9E3779B97F4A7C15, SampleCounts()
    tracemalloc.start()
    for start in range(0, 65_536, 4096):
        counts.add(range(start, start + 4096))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts.distinct == 65_536 and len(counts.times) <= MAX_KEPT and peak < 3 << 20
    # The gaps between the chosen indices are Fibonacci numbers.
    chosen, gaps = [0], (4181, 6765, 10946, 17711, 28657, 46368)
    while chosen[-1] < size:
        following = (chosen[-1] + gap for gap in gaps)
        chosen.append(next(each for each in following if each * multiplier % 2**64 >> (64 - level) == 0))
    counts.merge(SampleCounts(dict.fromkeys(chosen[:-1], 1), level, size))
    half = SampleCounts(dict.fromkeys([each for each in chosen[:-1] if each % 2], 1), level, size // 2)
    assert len(counts.times) <= MAX_KEPT and counts.distinct == pytest.approx(size, rel=0.01)
    assert counts.share_in(half) == pytest.approx(0.5, abs=0.02) and half.share_in(counts) == 1


def test_a_dataset_of_100_million_samples_is_followed():
    code = """
class Huge(Dataset):
    def __len__(self):
        return 100_000_000
    def __getitem__(self, index):
        return batches[index[0] // 10_000_000]
loader = DataLoader(Huge(), None, sampler=BatchSampler(range(0, 100_000_000, 2000), 5000, False))
fit(loader, 2)
"""
    run = watched(SETUP + code, select="data/repeated-batch")
    assert not alarms(run)
    assert "about 50,000 of 100,000,000 samples, each 2 times" in status(run, "data/repeated-batch")[1]
