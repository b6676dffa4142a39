"""Each data rule locates its faults, and is silent on the correct programs that most resemble them."""

import pytest
from programs import LOOP, assert_found, assert_silent

SETUP = "from torch.utils.data import *\nimport numpy, random\ndataset = TensorDataset(inputs, labels)\n"
EPOCHS = "for epoch in range(3):\n    for x, y in loader:\n        train_on(x, y)\n"
SCORE = """
def score(x, y):
    model.eval()
    with torch.no_grad():
        return (model(x).argmax(1) == y).sum().item()
"""
AUGMENTED = """
class Augmented(TensorDataset):
    def __init__(self):
        super().__init__(inputs.clone(), labels)
        {}
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        {}
        return x, y
"""
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):  # here
        return iter(batches{})
for x, y in DataLoader(Stream(), None, num_workers=2):
    train_on(x, y)
"""
REGRESSION = """
model = nn.Linear(8, 1)
optimizer = torch.optim.{}
for x, _ in batches * 2:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), 5000 + 1000 * x[:, :1]).backward()  # here
    optimizer.step()
"""
DIFFUSION = """
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, _ in batches * 2:
    noise = torch.randn_like(x)  # here
    optimizer.zero_grad()
    nn.functional.mse_loss(model(0.6 * x + 0.8 * {}), noise).backward()
    optimizer.step()
"""
CLUSTERS = "inputs = 3 * torch.randn(3, 8)[labels] + inputs\n"

FAULTS = {
    "a loop that keeps the first batch": (
        "repeated-batch",
        "loader = DataLoader(dataset, 16)\nx, y = next(iter(loader))\nfor batch in loader:\n    optimizer.zero_grad()\n"
        "    loss_fn(model(x), y).backward()  # here\n    optimizer.step()",
    ),
    "a slice that never moves": (
        "repeated-batch",
        "start = 0\nfor step in range(30):\n    x = inputs[start : start + 16]  # here\n    train_on(x, labels[:16])",
    ),
    "a stream in every worker": ("repeated-batch", STREAM.format("")),
    "a seed in each epoch": (
        "reseeded",
        "loader = DataLoader(dataset, 64, shuffle=True)\n"
        + EPOCHS.replace(":\n", ":\n    torch.manual_seed(1)  # here\n", 1),
    ),
    "NumPy's seed in each step": (
        "reseeded",
        "for x, y in batches:\n    numpy.random.seed(1)  # here\n    train_on(x + numpy.random.rand(), y)",
    ),
    "a new generator in each step": (
        "reseeded",
        "for x, y in batches:\n    generator = torch.Generator().manual_seed(3)\n"
        "    noise = torch.randn(16, 8, generator=generator)  # here\n    train_on(x + noise, y)",
    ),
    "one worker, whose generator starts over": (
        "workers-share-seed",
        AUGMENTED.format("self.rng = numpy.random.default_rng(0)  # here", "x = x + self.rng.random()")
        + "loader = DataLoader(Augmented(), 64, num_workers=1)\n"
        + EPOCHS,
    ),
    "a fixed seed for every worker": (
        "workers-share-seed",
        AUGMENTED.format("", "x = x + random.random()")
        + "def seed(worker):  # here\n    random.seed(0)\n"
        + "for x, y in DataLoader(Augmented(), 64, num_workers=2, worker_init_fn=seed):\n    train_on(x, y)",
    ),
    "a dataloader that does not shuffle": (
        "sorted-by-class",
        "loader = DataLoader(Subset(dataset, labels.argsort().tolist()), 16)  # here\n" + EPOCHS,
    ),
    "splits from two shuffles": (
        "evaluated-on-training",
        SCORE.replace("item()", "item()  # here")
        + "loader = DataLoader(Subset(dataset, torch.randperm(640)[:480].tolist()), 32)\n"
        + EPOCHS
        + "score(inputs[480:], labels[480:])",
    ),
    "noise added to a dataset's own rows": (
        "changed-in-place",
        AUGMENTED.format("", "x += 0.1 * torch.randn(8)  # here") + "loader = DataLoader(Augmented(), 64)\n" + EPOCHS,
    ),
    "a dataset's own rows scaled through NumPy": (
        "changed-in-place",
        AUGMENTED.format("self.array = inputs.numpy().copy()", "x = self.array[index]\n        x *= 0.9  # here")
        + "loader = DataLoader(Augmented(), 64)\n"
        + EPOCHS,
    ),
    "inputs divided twice": (
        "input-scale",
        "for x, y in batches * 2:\n    optimizer.zero_grad()\n    loss_fn(model(x / 255 / 255), y).backward()  # here\n"
        "    optimizer.step()",
    ),
    "prices as targets": ("target-scale", REGRESSION.format("Adam(model.parameters())")),
    "inputs shuffled alone": (
        "uninformative-labels",
        "features = inputs.numpy()\nnumpy.random.seed(0)\nnumpy.random.shuffle(features)  # here\n"
        "loader = DataLoader(dataset, 32, shuffle=True)\n" + EPOCHS,
    ),
    "noise drawn twice": ("uninformative-labels", DIFFUSION.format("torch.randn_like(x)")),
    "targets that batching offsets": (
        "uninformative-labels",
        "def collate(samples):\n    x = torch.stack([x for x, _ in samples])\n"
        "    return x, x[:, :3].sum(1, keepdim=True) + 7 * torch.arange(len(x))[:, None]\n"
        "model = nn.Linear(8, 1)\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "for x, y in DataLoader(dataset, 16, shuffle=True, collate_fn=collate):  # here\n    optimizer.zero_grad()\n"
        "    nn.functional.mse_loss(model(x), y).backward()\n    optimizer.step()",
    ),
    "two dataloaders": (
        "uninformative-labels",
        "first = DataLoader(inputs, 16, shuffle=True)  # here\nsecond = DataLoader(labels, 16, shuffle=True)\n"
        "for epoch in range(2):\n    for x, y in zip(first, second):\n        train_on(x, y)",
    ),
}

CORRECT = {
    "repeated-batch: the whole set on each step": "for step in range(30):\n    train_on(inputs[:100], labels[:100])",
    "repeated-batch: a dataloader with one batch": "for step in range(30):\n    for x, y in DataLoader(dataset, 640):\n"
    "        train_on(x, y)",
    "repeated-batch: a fresh shuffle for each step": "loader = DataLoader(dataset, 16, shuffle=True)\n"
    "for step in range(30):\n    train_on(*next(iter(loader)))",
    "repeated-batch: a stream divided among workers": STREAM.format("[get_worker_info().id :: 2]"),
    "reseeded: a seed for each run": "for rate in (0.1, 0.2, 0.3, 0.4):\n    torch.manual_seed(0)\n"
    "    optimizer = torch.optim.SGD(model.parameters(), lr=rate)\n"
    "    for x, y in DataLoader(dataset, 64, shuffle=True):\n        train_on(x, y)",
    "reseeded: a seeded evaluation in a fork": "for x, y in batches:\n    train_on(x + torch.randn(16, 8), y)\n"
    "    with torch.random.fork_rng(), torch.no_grad():\n        torch.manual_seed(0)\n"
    "        model(torch.randn(4, 8))",
    "reseeded: training that draws nothing": "for x, y in batches:\n    train_on(x, y)\n    torch.manual_seed(0)\n"
    "    with torch.no_grad():\n        model(torch.randn(4, 8))",
    "workers-share-seed: a generator seeded in each worker": AUGMENTED.format(
        "self.rng = random.Random(0)", "x = x + self.rng.random()"
    )
    + "def seed(worker):\n    get_worker_info().dataset.rng.seed(get_worker_info().seed)\n"
    + "loader = DataLoader(Augmented(), 64, num_workers=2, worker_init_fn=seed)\n"
    + EPOCHS,
    "workers-share-seed: fixed noise for validation": AUGMENTED.format(
        "self.rng = random.Random(0)", "x = x + self.rng.random()"
    )
    + LOOP
    + "with torch.no_grad():\n    for x, y in DataLoader(Augmented(), 64, num_workers=2):\n        model(x)",
    "sorted-by-class: sorted within each batch": "for x, y in batches:\n    train_on(x[y.argsort()], y.sort().values)",
    "sorted-by-class: one update for a sorted pass": "order = labels.argsort()\nfor epoch in range(3):\n"
    "    optimizer.zero_grad()\n    for rows in order.split(32):\n"
    "        (loss_fn(model(inputs[rows]), labels[rows]) / 20).backward()\n    optimizer.step()",
    "evaluated-on-training: the training set's own score": SCORE + LOOP * 2 + "score(inputs[:200], labels[:200])",
    "evaluated-on-training: the whole dataset": SCORE
    + LOOP.replace("batches", "batches[:30] * 2")
    + "score(inputs, labels)",
    "changed-in-place: a buffer that is refilled": "buffer = torch.empty(64, 8)\nfor x, y in batches:\n"
    "    train_on(buffer[:16].copy_(x).mul_(2), y)",
    "changed-in-place: a cache that fills once": AUGMENTED.format(
        "self.done = set()", "x = x if index in self.done else x.div_(2)\n        self.done.add(index)"
    )
    + "loader = DataLoader(Augmented(), 64)\n"
    + EPOCHS,
    "input-scale: weights made small to match": "model[0].weight.data /= 500\n"
    "groups = [{'params': model[0].parameters(), 'lr': 1e-7}, {'params': model[2].parameters()}]\n"
    "optimizer = torch.optim.SGD(groups, 0.1)\n" + LOOP.replace("(x, y)", "(500 * x, y)"),
    "target-scale: large targets that are fitted": REGRESSION.format("SGD(model.parameters(), lr=0.1)"),
    "uninformative-labels: noise drawn once": DIFFUSION.format("noise"),
    "uninformative-labels: a smoke test on noise": "labels = torch.randint(3, (640,))\n"
    "loader = DataLoader(TensorDataset(inputs, labels), 32)\n" + EPOCHS,
    "uninformative-labels: a pattern that the model has yet to learn": CLUSTERS
    + "optimizer.param_groups[0]['lr'] = 1e-5\nloader = DataLoader(TensorDataset(inputs, labels), 32)\n"
    + EPOCHS,
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_located(name):
    assert_found(SETUP + FAULTS[name][1], f"data/{FAULTS[name][0]}")


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program_is_left_alone(name):
    assert_silent(SETUP + CORRECT[name])
