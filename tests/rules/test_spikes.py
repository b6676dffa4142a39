"""A jump or an upward turn of the loss is put down to its true cause, and what may be meant draws no warning."""

import programs
import pytest
from programs import alarms

from gradsleuth.reports.html import plots

SETUP = """\
from torch.optim.lr_scheduler import *
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset
rule = torch.randn(8, 3)
inputs = torch.randn(9000, 8)
inputs = inputs[(inputs @ rule).topk(2).values.diff().abs().squeeze(1) > 0.5][:2560]
labels = (inputs @ rule).argmax(1)
batches = list(zip(inputs.split(16), labels.split(16)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
"""
LOOP = "for x, y in batches:\n    train_on(x, y)\n    scheduler.step()\n"
STEPS = "for step, (x, y) in enumerate(batches):\n"
SHIFT = "labels[1920:1968] = (labels[1920:1968] + 1) % 3  # here\n"
LOADER = "loader = DataLoader(TensorDataset(inputs, labels), batch_size=16)\n"
ACCUMULATE = """\
    (loss_fn(model(x), y) / 2).backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""
RULES = ("update/rate-jump", "data/bad-batches", "loss/spike")


def watched(code, *more):
    return programs.watched(code, select=(*RULES, *more), deep=bool(more))


def assert_found(code, rule):
    (finding,) = alarms(watched(code))
    assert finding.rule == rule and finding.location.source.endswith("# here")
    return finding


RATE_JUMPS = {
    "a lambda": "scheduler = LambdaLR(optimizer, lambda n: 300 if 120 <= n < 124 else 1)  # here\n" + LOOP,
    "a milestone": "scheduler = MultiStepLR(optimizer, [120], gamma=300)  # here\n" + LOOP,
    "in a decay": "scheduler = LambdaLR(optimizer, lambda n: 0.995**n * (900 if n == 120 else 1))  # here\n" + LOOP,
    "by hand, with accumulation": STEPS
    + "    optimizer.param_groups[0]['lr'] = 200 if 120 <= step < 126 else 0.6  # here\n"
    + ACCUMULATE,
}


@pytest.mark.parametrize("name", RATE_JUMPS)
def test_a_jump_of_the_rate_is_found_on_the_line_that_sets_it(name):
    finding = assert_found(SETUP + RATE_JUMPS[name], "update/rate-jump")
    rose_on = 122 if "accumulation" in name else 121
    assert finding.evidence["rate_rose_on_step"] == rose_on < finding.evidence["began_on_step"] < 128
    assert f"times on step {rose_on}" in finding.message


BAD_BATCHES = {
    "plain": SHIFT + LOADER + "for x, y in loader:\n    train_on(x, y)\n",
    "workers": SHIFT + LOADER.replace("16", "16, num_workers=1") + "for x, y in loader:\n    train_on(x, y)\n",
    "one batch fetched ahead": SHIFT
    + LOADER
    + "import itertools\nfor (x, y), _ in itertools.pairwise(loader):\n    train_on(x, y)\n",
    "a whole accumulation fetched ahead": SHIFT
    + LOADER
    + "def in_pairs(each):\n    for pair in zip(each, each):\n        yield from pair\n"
    + "for step, (x, y) in enumerate(in_pairs(iter(loader))):\n"
    + ACCUMULATE,
    "in every epoch": SHIFT + LOADER + "for epoch in range(2):\n    for x, y in loader:\n        train_on(x, y)\n",
    "corrupt inputs": "inputs[1920:1968] = -inputs[1920:1968]\n"
    + "class Samples(Dataset):\n    def __len__(self):\n        return len(labels)\n"
    + "    def __getitem__(self, index):  # here\n        return inputs[index], labels[index]\n"
    + "for x, y in DataLoader(Samples(), batch_size=16):\n    train_on(x, y)\n",
}


@pytest.mark.parametrize("name", BAD_BATCHES)
def test_bad_batches_are_named_by_their_indices(name):
    finding = assert_found(SETUP + BAD_BATCHES[name], "data/bad-batches")
    assert "samples 1920 to 1967 of the dataset" in finding.message
    assert finding.evidence["indices"] == "1920-1967" and finding.evidence["recovered_on_step"]


def test_bad_batches_without_a_dataloader_are_named_by_their_steps():
    loop = "for at in range(0, 2560, 16):\n    x, y = inputs[at : at + 16], labels[at : at + 16]\n"
    step = "    optimizer.zero_grad()\n    loss_fn(model(x), y).backward()\n    optimizer.step()\n"
    assert "steps 121 to 123" in assert_found(SETUP + SHIFT + loop + step, "data/bad-batches").message


NOTES = {
    "checkpoint loaded": "start = copy.deepcopy(model.state_dict())\n"
    + STEPS
    + "    if step == 120:\n        model.load_state_dict(start)  # here\n    train_on(x, y)\n",
    "train/eval mode": "model.insert(2, nn.Dropout(0.9))\nmodel.eval()\n"
    + STEPS
    + "    if step == 120:\n        model.train()  # here\n    train_on(x, y)\n",
    "another dataloader": "datasets = [TensorDataset(inputs[:1280], (labels[:1280] + turn) % 3) for turn in range(2)]\n"
    + "for dataset in datasets:\n    for x, y in DataLoader(dataset, 16):  # here\n"
    + "        train_on(x, y)\n",
    "new epoch": "loader = DataLoader(TensorDataset(inputs[:1280], labels[:1280]), 16)\nfor turn in range(2):\n"
    + "    for x, y in loader:  # here\n        train_on(x, (y + turn) % 3)\n",
    "optimizer state": STEPS
    + "    if step == 120:\n"
    + "        optimizer = torch.optim.Adam(model.parameters(), lr=3)  # here\n    train_on(x, y)\n",
    "learning rate": "scheduler = LambdaLR(optimizer, lambda n: 1.09**n / 1e3)  # here\n" + LOOP,
    "batches": "inputs[1920:1936] *= -1\nloader = DataLoader(TensorDataset(inputs * 1, labels), 16)\n"
    + "for x, y in loader:\n    train_on(x, y)\n",
    "layers unfrozen": "model[0].requires_grad_(False)\noptimizer = torch.optim.SGD(model[2].parameters(), lr=0.3)\n"
    + "optimizer.add_param_group({'params': model[0].parameters(), 'lr': 300})\n"
    + STEPS
    + "    model[0].requires_grad_(step >= 120)\n    train_on(x, y)\n",
    "loss scale": "scaler = torch.amp.GradScaler('cpu', 1.0, growth_factor=1000, growth_interval=120)  # here\n"
    + STEPS
    + "    optimizer.zero_grad()\n    scaler.scale(loss_fn(model(x), y)).backward()\n"
    + "    optimizer.step()\n    optimizer.zero_grad(False)\n    scaler.step(optimizer)\n    scaler.update()\n",
    "one layer": "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)\n"
    + STEPS
    + "    if 120 <= step < 126:\n        optimizer.state[model[2].weight]['exp_avg'] += 30 * torch.randn(3, 16)\n"
    + "    train_on(x, y)\n",
    "no cause found": STEPS + "    train_on(x * (1 - max(step - 80, 0) / 80), y)\n",
}


@pytest.mark.parametrize("cause", NOTES)
def test_what_may_be_meant_is_a_note_with_its_cause(cause):
    run = watched(SETUP + NOTES[cause])
    (finding,) = [each for each in run.findings if "began_on_step" in each.evidence]
    assert (finding.severity, finding.evidence["cause"]) == ("note", cause), str(run)
    assert finding.location.source.endswith("# here") == ("# here" in NOTES[cause])
    assert (cause in ("one layer", "no cause found")) == any(each.startswith("ruled out") for each in finding.details)


CORRECT = {
    "warm restarts": "optimizer.param_groups[0]['lr'] = 5\nscheduler = CosineAnnealingWarmRestarts(optimizer, 40)\n"
    + LOOP,
    "cycles": "scheduler = CyclicLR(optimizer, 0.01, 8, 25, cycle_momentum=False)\n" + LOOP,
    "a search in stairs": "scheduler = LambdaLR(optimizer, lambda n: 10 ** (n // 40) / 10)\n" + LOOP,
    "a loss whose weight grows during a warm-up": "scheduler = LambdaLR(optimizer, lambda n: min(n + 1, 110) / 110)\n"
    + STEPS
    + "    optimizer.zero_grad()\n    penalty = 0.05 * max(step - 60, 0) * (1 + model[0].bias.mean().square())\n"
    + "    (loss_fn(model(x), y) + penalty).backward()\n    optimizer.step()\n    scheduler.step()\n",
    "tasks in turn": STEPS + "    train_on(x, (y + (step % 20 > 15)) % 3)\n",
    "a rare task with its own head": "head = nn.Linear(16, 200)\n"
    + "optimizer.add_param_group({'params': head.parameters()})\n"
    + STEPS
    + "    optimizer.zero_grad()\n    net = nn.Sequential(*model[:2], head) if 120 <= step < 123 else model\n"
    + "    loss_fn(net(x), y).backward()\n    optimizer.step()\n",
    "a rare regression task on the same outputs": STEPS
    + "    optimizer.zero_grad()\n    out = model(x)\n"
    + "    (nn.functional.mse_loss(out, out.detach() + 3) if 120 <= step < 124 else loss_fn(out, y)).backward()\n"
    + "    optimizer.step()\n",
    "a few batches of new classes": "labels[labels == 2] = 0\nlabels[1920:1968] = 2\n"
    + "optimizer.param_groups[0]['lr'] = 0.1\nmodel[2].bias.data[2] = -9\n"
    + STEPS
    + "    train_on(x, y)\n",
    "a volatile stretch": "loss_fn = nn.MSELoss()\noptimizer.param_groups[0]['lr'] = 0.02\n"
    + STEPS
    + "    train_on(x, x[:, :3] + torch.randn(16, 3) * (6 if 120 <= step < 126 else 0.3))\n",
    "mined hard samples": STEPS
    + "    if 120 <= step < 124:\n        x = torch.randn(9000, 8)\n"
    + "        y = (x @ rule + torch.randn(9000, 3)).argmax(1)\n"
    + "        losses = nn.functional.cross_entropy(model(x).detach(), y, reduction='none')\n"
    + "        hard = (losses - 2.2).abs().argsort()[:16]\n        x, y = x[hard], y[hard]\n    train_on(x, y)\n",
    "single samples with noisy labels": "labels[::23] = 0\nfor x, y in zip(inputs[:400].split(1), labels.split(1)):\n"
    + "    train_on(x, y)\n",
    "a shorter last accumulation": STEPS
    + "    (loss_fn(model(x), y) / (3 if 128 <= step < 131 else 32)).backward()\n"
    + "    if step in (31, 63, 95, 127, 130):\n        optimizer.step()\n        optimizer.zero_grad()\n",
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs_draw_no_warning(name):
    assert not alarms(watched(SETUP + CORRECT[name]))


@pytest.mark.parametrize(("climb", "severity"), [(160, "note"), (60, "warning")])
def test_a_layer_that_a_climbing_rate_saturates_is_a_warning_only_if_the_training_goes_on(climb, severity):
    code = "model[1] = nn.Tanh()\n"
    code += f"scheduler = LambdaLR(optimizer, lambda n: 1e4 ** min(n / {climb}, 1) / 10)\n"
    (finding,) = programs.watched(SETUP + code + LOOP, select=("model/dead-layer",)).findings
    assert finding.severity == severity


def test_a_new_model_is_no_spike_of_the_old_one():
    trial = (
        "for trial in range(2):\n    model = nn.Linear(8, 3)\n    optimizer = torch.optim.SGD(model.parameters(), 1)\n"
    )
    assert not watched(SETUP + trial + "    for x, y in batches[:80]:\n        train_on(x, y)\n").findings


def test_a_warm_up_to_too_high_a_rate_is_found_although_the_loss_stays_finite():
    code = "scheduler = LambdaLR(optimizer, lambda n: 1 + 300 * min(n / 110, 1) ** 8)  # here\n" + LOOP
    finding = assert_found(SETUP + code, "update/rate-jump")
    assert finding.evidence["recovered_on_step"] is None and "has not recovered" in finding.details[-1]


def test_the_overflow_after_a_jump_of_the_rate_is_its_symptom():
    code = """\
model, loss_fn = nn.Linear(8, 3), nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = MultiStepLR(optimizer, [60], gamma=1e4)  # here
batches = [(x, x @ rule) for x, _ in batches[:100]]
"""
    run = watched(SETUP + code + LOOP, "numerics/divergence", "gradient/exploding")
    (finding,) = alarms(run)
    assert finding.rule == "update/rate-jump" and finding.explains


def test_batches_that_last_until_the_model_has_learnt_them_end_with_a_second_jump():
    code = SHIFT.replace("1920:1968", "2080:2272") + LOADER + "for x, y in loader:\n    train_on(x, y)\n"
    finding = assert_found(SETUP + code, "data/bad-batches")
    assert finding.evidence["indices"] == "2080-2271"


def test_one_sample_that_makes_the_loss_jump_in_every_shuffled_epoch_is_named():
    code = """\
model, loss_fn, targets = nn.Linear(8, 3), nn.MSELoss(), inputs[:1024] @ rule
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
targets[77] = 100
for epoch in range(4):
    for x, y in DataLoader(TensorDataset(inputs[:1024], targets), 16, shuffle=True):
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 3)
        optimizer.step()
        optimizer.zero_grad()
"""
    (finding,) = watched(SETUP + code).findings
    assert finding.severity == "note" and "every such jump has sample 77 in its batch" in finding.details


def test_a_model_whose_loss_has_blown_up_is_neither_flat_nor_overfitted_and_the_plot_shows_why():
    code = "scheduler = LambdaLR(optimizer, lambda n: 300 if 120 <= n < 124 else 1)\n" + LOOP
    code += "with torch.no_grad():\n    x = torch.randn(640, 8)\n"
    code += "    (model(x).argmax(1) == (x @ rule).argmax(1)).float().mean().item()\n"
    (stalled,) = programs.watched(SETUP + code, select=("model/overfits", "model/stalled")).findings
    assert "has risen again" in stalled.message
    (finding,) = watched(SETUP + code).findings
    layout = plots.marked([plots.mark_of(finding, 160, 1)], 160)
    assert [each["text"] for each in layout["annotations"]] == [" 1: learning rate "]
    assert [(each["x0"], each["x1"]) for each in layout["shapes"]] == [(122, 122), (122, 160)]


def test_losses_that_arrive_late_from_an_accelerator_are_matched_with_their_steps():
    loop = "model.to(device)\nfor x, y in loader:\n    train_on(x.to(device), y.to(device))\n"
    code = SETUP + SHIFT + LOADER + loop
    (finding,) = alarms(programs.on_device("sim", (code,))[code])
    assert finding.evidence["indices"] == "1920-1967"
