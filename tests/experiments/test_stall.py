"""The trials on a model that does not learn name the setting that holds it back, and spare a run that is only slow."""

import math

import pytest
import rule_pages
from experimenting import checked
from programs import alarms, status

from gradsleuth.experiments import stall
from gradsleuth.facts.settings import Stall
from gradsleuth.rules import catalogue

LOOP = "for epoch in range(5):\n    for x, y in batches:\n        train_on(x, y)\n"
SLOW = "optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)  # here\n"
ADAM = "optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)\n"
NOISE = "batches = [(x, torch.randint(3, (16,))) for x, _ in batches[:8]] * 5\n"


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(stall, "MAX_STEPS", 40)


def tried(code, updates=200, *, is_whole=True, is_at_chance=True, seconds=math.inf):
    return checked(code, select=[stall.NAME], steps=(1, 32), stall=Stall(updates, is_whole, is_at_chance, seconds))


def loop(loss="loss_fn(model(x), y)", before_step="pass", head="for step in range(200):"):
    return f"""
{head}
    x, y = batches[step % 40]
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    {before_step}
    optimizer.step()
"""


FAULTS = {
    "a low rate in a config": (
        "learning rate of 1e-06 is far too low",
        """
import dataclasses
@dataclasses.dataclass
class Config:
    pace: float = 1e-6  # here
def build(rate):
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9)
optimizer = build(Config().pace)
"""
        + LOOP,
    ),
    "a low rate in a group": (
        "far too low",
        'optimizer = torch.optim.AdamW([\n    {"params": model.parameters(), "lr": 1e-6},  # here\n])\n' + LOOP,
    ),
    "a high rate in an option": (
        "learning rate of 3 is far too high",
        """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--step-size", type=float, default=3.0)  # here
model = nn.Sequential(nn.Linear(8, 16), nn.Sigmoid(), nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=parser.parse_args([]).step_size)
"""
        + LOOP,
    ),
    "coupled decay": (
        "adds its weight decay of 2 to the gradient",
        'config = {"decay": 2.0}  # here\n'
        'optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=config["decay"])\n' + LOOP,
    ),
    "decay under SGD": (
        "weight decay of 5 is too strong",
        "optimizer = torch.optim.SGD(\n    model.parameters(),\n    lr=0.1,\n    weight_decay=5,  # here\n)\n" + LOOP,
    ),
    "clipping, which a higher rate makes up for": (
        "clipping the gradients to 0.0001",
        "LIMIT = 1e-4  # here" + loop(before_step="nn.utils.clip_grad_norm_(model.parameters(), LIMIT)"),
    ),
    "a dropout layer": ("dropout of 0.99", "model.insert(2, nn.Dropout(0.99))  # here\n" + LOOP),
    "a dropout function": (
        "dropout of 0.99",
        "keep = 0.99  # here\n"
        "model[1].register_forward_hook(lambda layer, given, result: nn.functional.dropout(result, p=keep))\n" + LOOP,
    ),
    "inputs with an offset": ("inputs are not standardised", loop("loss_fn(model(x + 60), y)  # here")),
    "a large output layer": (
        "outputs of the last Linear layer",
        "model[2] = nn.Sequential(nn.Linear(16, 3), nn.Softmax(1))\n"
        "nn.init.normal_(model[2][0].weight, std=3000)  # here\n"
        + ADAM
        + loop("nn.functional.mse_loss(model(x), torch.eye(3)[y])"),
    ),
    "weights in 16 bits": (
        "weights in 16 bits",
        "model = nn.Sequential(nn.Linear(8, 3)); model[0].weight.data += 16\n"
        "model.bfloat16()  # here\n"
        "optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)"
        + loop("loss_fn(model((x - x.mean(1, True)).bfloat16()), y)"),
    ),
    "a loss with a mask": (
        "far too low",
        SLOW + loop("((model(x) - x[:, :3]).square() * (x[:, 3:6] > 0)).mean()"),
    ),
    "all samples in each step": ("far too low", SLOW + "for step in range(200):\n    train_on(inputs, labels)\n"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_on_the_line_that_sets_it(name):
    words, code = FAULTS[name]
    run = tried(code, is_at_chance="mask" not in name)
    assert alarms(run), (run.coverage, [each.details for each in run.findings])
    (finding,) = run.findings
    assert words in finding.message and finding.location.source.endswith("# here"), finding
    assert finding.evidence["rescued_loss"] < 0.8 * finding.evidence["loss"]
    assert len(finding.picture.curves) == 2 and len(finding.picture.values) == 2 * finding.evidence["steps"]
    assert "makes up" not in name or "these make it learn too: a learning rate" in " ".join(finding.details)


WARM_UP = "schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 1e6)\n"
BY_HAND = 'optimizer.param_groups[0]["lr"] = 1e-6 if step < 150 else 1e-2'
SLOW_RUNS = {
    "a short test": ("only 60 updates", SLOW + LOOP, {"updates": 60}),
    "the start of a long job": ("may do as much", SLOW + LOOP.replace("(5)", "(5000)"), {"is_whole": False}),
    "a warm-up": ("warming up", ADAM + WARM_UP + loop(before_step="schedule.step()"), {}),
    "a warm-up by hand": ("warming up", SLOW + loop(before_step=BY_HAND), {"is_whole": False}),
    "a rate for fine-tuning": ("a usual one", SLOW.replace("1e-6", "2e-5") + LOOP, {}),
    "a modest rate": ("a usual one", "optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)\n" + LOOP, {}),
}


@pytest.mark.parametrize("name", SLOW_RUNS)
def test_a_run_that_could_be_faster_gets_a_note(name):
    reason, code, watched = SLOW_RUNS[name]
    run = tried(code, **watched)
    assert [each.severity for each in run.findings] == ["note"], run.coverage
    assert reason in run.findings[0].details[-1], run.findings


def test_the_length_of_a_run_that_was_cut_short_is_read_from_its_loops():
    assert alarms(tried(SLOW + LOOP, 50, is_whole=False))


def test_noise_that_is_learnt_by_heart_is_no_rescue():
    (note,) = tried(NOISE + SLOW + LOOP).findings
    assert note.severity == "note" and "none of" in note.message
    assert "did not make it learn in 40 steps: a learning rate of" in note.details[1]


def test_fine_tuning_from_a_good_start_passes():
    start = "model = nn.Linear(8, 3)\n"
    start += "model.weight.data = torch.linalg.lstsq(inputs, 4 * torch.eye(3)[labels]).solution.T.clone()\n"
    run = tried(start + SLOW + LOOP, is_at_chance=False)
    assert status(run, stall.NAME)[0] == "passed" and not run.findings


def test_a_large_constant_in_the_loss_is_no_stall():
    run = tried(ADAM + loop("loss_fn(model(x), y) + 100"), is_at_chance=False)
    assert not run.findings and status(run, stall.NAME)[0] == "not_applicable"


def test_a_stall_that_the_step_does_not_repeat_is_left_open():
    run = tried(loop(before_step="[each.grad.zero_() for each in model.parameters()]"))
    assert not run.findings and "the rest of the loop" in status(run, stall.NAME)[1]


def test_without_time_no_change_is_ruled_out():
    run = tried(SLOW + LOOP, seconds=-1.0)
    assert not run.findings and status(run, stall.NAME)[0] == "not_checked" and "--time-limit" in run.coverage[0].detail


def test_the_examples_of_the_manual():
    bad, good = rule_pages.parts(catalogue.experiments()[stall.NAME].manual)[2:]
    assert [each.rule for each in alarms(tried(bad, 120))] == [stall.NAME]
    assert status(tried(good, 120, is_at_chance=False), stall.NAME)[0] == "passed"
