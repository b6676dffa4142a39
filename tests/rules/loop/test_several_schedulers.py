"""Each scheduler is judged by itself, and so is the number of its steps in each update."""

import pytest
from programs import alarms, watched

PROGRAM = """
S = torch.optim.lr_scheduler
{}
for step, (x, y) in enumerate(batches * 2):
    train_on(x, y)
    {}
"""
WARM, DECAY = "warm = S.LinearLR(optimizer, 0.1, total_iters=10)", "decay = S.CosineAnnealingLR(optimizer, 70)"
BY_HAND = "optimizer.param_groups[0]['lr'] = 0.1 + 0.01 * min(step, 10)"
TWICE = "[s.step() for _ in 'ab' if s.last_epoch < {}]  # here"
CASES = {
    "a warm-up that never ends": (
        "never decays",
        f"{WARM}\n{DECAY}  # here",
        "warm.step() if step >= 0 else decay.step()",
    ),
    "a decay without a call": ("never decays", f"{WARM}\n{DECAY}  # here", "step < 10 and warm.step()"),
    "a warm-up by hand": ("never decays", f"{DECAY}  # here", BY_HAND),
    "a warm-up without a call": ("never rises", f"{WARM}  # here\n{DECAY}", "decay.step()"),
    "a hand-over": (None, f"{WARM}\n{DECAY}", "warm.step() if step < 10 else decay.step()"),
    "a decay not yet due": (None, f"{WARM}\n{DECAY}", "warm.step() if step < 10 else step > 999 and decay.step()"),
    "a part not yet due": (None, f"{WARM}\n{DECAY}\ns = S.SequentialLR(optimizer, [warm, decay], [999])", "s.step()"),
    "a choice": (None, f"{DECAY}\n{WARM}\ns = warm if True else decay", "s.step()"),
    "a cycle stopped at its end": ("ended at update 40", "s = S.OneCycleLR(optimizer, 0.1, 80)", TWICE.format(80)),
    "a function": ("2 times", "s = S.LambdaLR(optimizer, lambda i: max(1 - i / 80, 0))", TWICE.format(999)),
    "a length in steps": (None, "s = S.LinearLR(optimizer, 1.0, 0.01, 160)", TWICE.format(999)),
    "milestones in steps": (None, "s = S.MultiStepLR(optimizer, [48, 96])", TWICE.format(999)),
}


@pytest.mark.parametrize("name", CASES)
def test_schedulers(name):
    words, *parts = CASES[name]
    run = watched(PROGRAM.format(*parts), select="loop/scheduler-never-stepped,loop/scheduler-rhythm")
    found = [(words in each.message, each.location.source.endswith("# here")) for each in alarms(run) if words]
    assert found == [(True, True)] if words else not alarms(run), str(run)
