"""What the run shows decides between a warning, a note and silence, under names that say nothing."""

import pytest
from programs import LOOP, assert_found, status, watched

SETUP = """
from torch.utils.data import *
import numpy
dataset = TensorDataset(inputs, labels)
def run(a, b, epochs=3, size=16):
    for epoch in range(epochs):
        for x, y in zip(a.split(size), b.split(size)):
            train_on(x, y)
def score(a, b):
    model.eval()
    with torch.no_grad():
        return (model(a).argmax(1) == b).sum().item()  # here
def renew(*layers):
    global model, optimizer
    model = nn.Sequential(*layers) if layers else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
FIRST = "run(inputs[:480], labels[:480])\n"
BITS = "a = torch.randint(2, (1400, {0})).float()\nb = a[:, :2].sum(1).long()\nrenew(nn.Linear({0}, 3))\n"
HELD_OUT = "test_x, test_y = a[-200:], b[-200:]\nrun(a[:-200], b[:-200], 2, {})\nscore(test_x, test_y)\n"
DOUBLED = "rows = torch.cat([torch.arange(640), {}])\nrows = rows[torch.randperm(len(rows))]\n"
DOUBLED += "a, b = inputs[rows], labels[rows]\n" + HELD_OUT.format(32).replace("test_", "some_")
FOLDS = """
for fold in range(2):
    {}
    renew()
    rows = torch.arange(640) % 4 == fold
    run(inputs[~rows], labels[~rows], 2)
    val_x = inputs[rows]
    score(val_x, labels[rows])  # here
"""
SEARCH = """
model.register_parameter("alpha", nn.Parameter(torch.ones(3)))
model.register_forward_hook(lambda module, _, output: output * module.alpha)
second = torch.optim.Adam({}, 0.01)
val_x, val_y = inputs[320:], labels[320:]
for (x, y), (u, v) in zip(batches[:20] * 2, batches[20:] * 2):
    second.zero_grad()
    loss_fn(model(u), v).backward()
    second.step()
    train_on(x, y)
score(val_x, val_y)  # here
"""
AUDIT = FIRST + "model.eval()\nwith torch.no_grad():\n    a, b = inputs[320:], labels[320:]\n    "
STREAM = """
class Stream(IterableDataset):
    def __iter__(self):  # here
        generator = torch.Generator().manual_seed({seed})
        for count in range(100_000):
            index = {index}
            yield inputs[index] + 0.1 * torch.randn(8), {target}
for step, (x, y) in zip(range(100), DataLoader(Stream(), {size}, num_workers={workers})):
    train_on(x, y)
"""
ONE_SAMPLE = """
class One(Dataset):
    def __init__(self):
        self.a, self.b = {}
    def __len__(self):
        return 60
    def __getitem__(self, index):  # here
        return {}
for x, y in DataLoader(One(), {}):
    train_on(x, y)
"""
CLUSTERS = "inputs = 3 * torch.randn(3, 8)[labels] + inputs\n"
BOUNDED = """
renew(nn.Linear(8, 1), nn.{}())
for x, _ in batches * 8:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), {}).backward()  # here
    optimizer.step()
"""
PROJECTED = "renew(nn.Linear(8, 3))\nfor x, y in batches:\n    {}\n    train_on(x @ p.T @ p / 16, y)\n"
SORTED = "order = labels.argsort()\nloader = DataLoader(Subset(dataset, order.tolist()), 16)  # here\n"
EPOCHS = "for epoch in range({}):\n    for x, y in loader:\n        train_on(x, y)\n"


def stream(seed=0, index="int(torch.randint(640, (), generator=generator))", target="labels[index]", size=8, workers=2):
    return STREAM.format(**locals())


WARNINGS = {
    "evaluated-on-training: the front is scored in place of the back": FIRST + "score(inputs[:160], labels[:160])",
    "evaluated-on-training: the same, with subsets": "loader = DataLoader(Subset(dataset, range(480)), 32, True)\n"
    + EPOCHS.format(3)
    + "for x, y in DataLoader(Subset(dataset, range(160)), 80):\n    score(x, y)",
    "evaluated-on-training: slices that overlap": FIRST + "score(inputs[400:], labels[400:])",
    "evaluated-on-training: a name with eval": FIRST + "eval_x = inputs[:99]\nscore(eval_x, labels[:99])  # here",
    "evaluated-on-training: batches drawn with replacement": "for rows in torch.randint(480, (240, 32)):\n"
    "    train_on(inputs[rows], labels[rows])\nscore(inputs[380:], labels[380:])",
    "evaluated-on-training: one class oversampled first": DOUBLED.format("(labels == 0).nonzero()[:, 0].repeat(2)"),
    "evaluated-on-training: folds that keep the weights": FOLDS.format("pass"),
    "evaluated-on-training: every weight steps on both sets": SEARCH.format("model.parameters()").replace(
        "model.reg", "optimizer = torch.optim.Adam(model.parameters())\nmodel.reg", 1
    ),
    "repeated-batch: a slice from the start": "for step in range(30):\n    x = inputs[:16]  # here\n"
    "    train_on(x, labels[:16])",
    "repeated-batch: the first of a split": "for step in range(30):\n    x = inputs.split(32)[0]  # here\n"
    "    train_on(2 * x, labels[:32])",
    "repeated-batch: the start of each epoch's order": "for epoch in range(3):\n    order = torch.randperm(640)\n"
    "    for step in range(20):\n        rows = order[:32]  # here\n        train_on(inputs[rows], labels[rows])",
    "repeated-batch: a slice of an array": "a, n = inputs.numpy(), 16\nfor i in range(0, 640, n):\n"
    "    x = a[:n]  # here\n    train_on(torch.from_numpy(x), labels[:n])",
    "repeated-batch: workers that only augment differently": stream(),
    "repeated-batch: the same, one sample at a time": stream(size=1),
    "repeated-batch: the same, in the order of a file": stream(index="count % 640", workers=3),
    "repeated-batch: the same, with dense targets": "model = nn.Linear(8, 8)\nloss_fn = nn.MSELoss()\nrenew()\n"
    + stream(target="inputs[index]"),
    "repeated-batch: a dataset that ignores its index": ONE_SAMPLE.format("inputs, labels", "self.a[0], self.b[0]", 2),
    "sorted-by-class: after a look at the first batch": SORTED + "next(iter(loader))\n" + EPOCHS.format(2),
    "target-scale: standardised targets under a sigmoid": BOUNDED.format("Sigmoid", "x[:, :1]"),
    "target-scale: a tanh that is pushed to its bounds": BOUNDED.format("Tanh", "5 * x[:, :1]").replace(
        "batches * 8:", "batches * 2:\n    optimizer.param_groups[0]['lr'] = 0.5"
    ),
    "reseeded: correlated noise": "for x, y in batches:\n    generator = torch.Generator().manual_seed(3)\n"
    "    noise = torch.randn(16, 8, generator=generator) @ torch.eye(8)  # here\n    train_on(x + noise, y)",
}

NOTES = {
    "evaluated-on-training: only a trained part is scored": FIRST + "score(inputs[:100], labels[:100])",
    "evaluated-on-training: only the whole dataset is scored": FIRST + "score(inputs, labels)",
    "evaluated-on-training: an architecture search": SEARCH.format("[model.alpha]"),
    "evaluated-on-training: a search that tunes the biases": SEARCH.format("[model.alpha, model[0].bias]"),
    "evaluated-on-training: an audit of losses": AUDIT
    + "(nn.functional.cross_entropy(model(a), b, reduction='none') < 0.5)[:160].sum().item()",
    "evaluated-on-training: an audit of confidences": AUDIT + "model(a).softmax(1).max(1).values.numpy()",
    "evaluated-on-training: a dataset with duplicates": DOUBLED.format("torch.arange(200)"),
    "repeated-batch: a small training set": "for step in range(30):\n    train_on(inputs[:100], labels[:100])",
    "repeated-batch: a few labels, and the rest held out": "for step in range(30):\n"
    "    train_on(inputs[:30], labels[:30])\nscore(inputs[30:], labels[30:])",
    "repeated-batch: a dataset of one sample": ONE_SAMPLE.format("inputs.clone(), labels", "self.a, self.b", None),
    "repeated-batch: one sample made on demand": ONE_SAMPLE.format("1, 2", "torch.ones(8), self.b", 1),
    "sorted-by-class: a stream from a dataloader": SORTED + EPOCHS.format(1),
    "sorted-by-class: a stream of tasks": "for task in range(3):\n"
    "    run(inputs[labels == task], labels[labels == task], 1)",
    "uninformative-labels: adversarial validation": CLUSTERS + "run(inputs, torch.arange(640) % 2)",
    "uninformative-labels: a randomised trial": CLUSTERS + "run(inputs, (torch.rand(640) < 0.5).long())",
    "uninformative-labels: one permutation": CLUSTERS + "null = labels[torch.randperm(640)]\nrun(inputs, null)",
    "uninformative-labels: several permutations": CLUSTERS + "b = labels\nfor trial in range(2):\n"
    "    b = b[torch.randperm(640)]\n    renew(nn.Linear(8, 3))\n    run(inputs, b, 2)",
    "uninformative-labels: a smoke test": "run(inputs, torch.randint(3, (640,)))",
    "input-scale: -999 for what is missing": "inputs[::5, 3] = -999\n"
    "renew(nn.Linear(8, 16), nn.Sigmoid(), nn.Linear(16, 3))\nrun(inputs, labels)",
    "input-scale: 9999 in one column": "inputs[::4, 0] = 9999\nrenew()\nrun(inputs, labels)",
    "target-scale: pseudo-outcomes": BOUNDED.format("Sigmoid", "(2 * x[:, :1]).sigmoid() + 2 * (50 * x[:, 1:2]).sin()"),
    "target-scale: weighted outcomes": BOUNDED.format(
        "Tanh", "0.3 * x[:, :1].tanh() + 2 * (50 * x[:, 1:2]).sin().sign()"
    ),
    "reseeded: a projection from the global seed": PROJECTED.format("torch.manual_seed(1); p = torch.randn(16, 8)"),
}

SILENT = {
    "the training set is scored beside held-out data": FIRST
    + "score(inputs[:160], labels[:160])\nscore(inputs[480:], labels[480:])",
    "a copy scores the held-out data": FIRST
    + "score(inputs[:160], labels[:160])\nmodel = copy.deepcopy(model)\nscore(inputs[480:], labels[480:])",
    "there is no other data": "run(inputs, labels)\nscore(inputs[:160], labels[:160])",
    "8 bits recur by chance": BITS.format(8) + HELD_OUT.format(32),
    "12 bits recur by chance": BITS.format(12) + HELD_OUT.format(32),
    "states recur, one at a time": "b = torch.randint(30, (350,))\na, b = torch.eye(30)[b], b % 3\n"
    + "renew(nn.Linear(30, 3))\n"
    + HELD_OUT.format(1),
    "folds whose weights are reset": FOLDS.format("model[0].reset_parameters(), model[2].reset_parameters()"),
    "a trial on one batch before training": "for step in range(30):\n    train_on(inputs[:16], labels[:16])\n" + LOOP,
    "many steps on each batch": "for i in range(0, 96, 32):\n    for step in range(20):\n"
    "        train_on(inputs[i : i + 32], labels[i : i + 32])",
    "workers with their own seeds": stream(seed="get_worker_info().id"),
    "workers that cycle through the classes": stream(
        index="numpy.random.choice(numpy.flatnonzero(labels.numpy() == count % 3))"
    ),
    "a projection with as many rows as the batch": PROJECTED.format(
        "p = torch.randn(16, 8, generator=torch.Generator().manual_seed(1)) * 0.9"
    ),
}


def program(code):
    """Leave the mark `# here` in `score` only if the code has none of its own."""
    return (SETUP.replace("  # here", "") if "# here" in code else SETUP) + code


@pytest.mark.parametrize("name", WARNINGS)
def test_fault_is_a_warning_under_any_names(name):
    assert_found(program(WARNINGS[name]), f"data/{name.partition(':')[0]}")


@pytest.mark.parametrize("name", NOTES)
def test_what_may_be_meant_is_a_note(name):
    run = watched(program(NOTES[name]))
    assert {finding.severity for finding in run.findings} == {"note"}, str(run)
    assert f"data/{name.partition(':')[0]}" in [finding.rule for finding in run.findings], str(run)


@pytest.mark.parametrize("name", SILENT)
def test_correct_program_draws_no_finding_on_its_data(name):
    run = watched(program(SILENT[name]))
    assert not [finding for finding in run.findings if finding.rule.startswith("data/")], str(run)


ALWAYS = "changed-in-place index-out-of-range input-scale repeated-batch reseeded uninformative-labels"
MODES = "evaluated-in-train dropout-left-on trained-in-eval"
STATUSES = {
    "a classifier with dropout and an evaluation": (
        "model.insert(2, nn.Dropout(0.1))\n" + FIRST + "score(inputs[480:], labels[480:])",
        {
            "passed": f"{ALWAYS} {MODES} evaluated-on-training sorted-by-class",
            "not_applicable": "target-scale workers-share-seed",
        },
    ),
    "a regression with workers and no evaluation": (
        "renew(nn.Linear(8, 1))\nloss_fn = nn.MSELoss()\n"
        "loader = DataLoader(TensorDataset(inputs, inputs[:, :1]), 16, num_workers=2)\n" + EPOCHS.format(2),
        {
            "passed": f"{ALWAYS} target-scale workers-share-seed",
            "not_applicable": f"{MODES} evaluated-on-training sorted-by-class",
        },
    ),
    "a loss written by hand": (
        "loss_fn = lambda z, y: (1 - z.softmax(1).gather(1, y[:, None])).mean()\n"
        + FIRST
        + "score(inputs[480:], labels[480:])",
        {"not_checked": "evaluated-on-training sorted-by-class uninformative-labels"},
    ),
    "augmented inputs": (
        "loader = DataLoader(Subset(dataset, range(480)), 16)\n"
        + EPOCHS.format(3).replace("(x, y)", "(x + 0.1 * torch.randn_like(x), y)")
        + "score(inputs[400:], labels[400:])",
        {"not_checked": "evaluated-on-training"},
    ),
    "a stream": (stream(seed="get_worker_info().id"), {"not_checked": "workers-share-seed"}),
    "too few steps": (
        "run(inputs[:32], labels[:32], 1)",
        {"not_checked": "repeated-batch reseeded sorted-by-class uninformative-labels"},
    ),
}


@pytest.mark.parametrize("name", STATUSES)
def test_statuses(name):
    code, expected = STATUSES[name]
    run = watched(program(code))
    for wanted, rules in expected.items():
        for rule in rules.split():
            found = status(run, f"{'model' if rule in MODES.split() else 'data'}/{rule}")
            assert found[0] == wanted, (rule, found)
