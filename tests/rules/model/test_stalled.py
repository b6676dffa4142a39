"""A run that ends at chance says so, and one whose loss has no known baseline is not said to have passed."""

import pytest
from programs import status, watched


def training(steps, loss="loss_fn(model(x), y)", rate="1e-6", change="pass"):
    return f"""
F = nn.functional
for step in range({steps}):
    x, y = batches[step % 40]
    optimizer.param_groups[0]["lr"] = {rate}
    {change}
    optimizer.zero_grad()
    ({loss}).backward()
    optimizer.step()
"""


PENALTY = "loss_fn(model(x), y) + 1e-3 * sum(p.square().sum() for p in model.parameters())"
WIPE = "[p.data.zero_() for p in model.parameters() if step == {}]"
SEARCH = """
for rate in {}:
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for x, y in batches * 2:
        train_on(x, y)
"""
RUNS = {
    "a short run": ("found", training(50)),
    "a loss with a penalty": ("found", training(300, PENALTY)),
    "a fall back to chance near the end": ("found", training(300, rate="0.1 * (step < 280)", change=WIPE.format(280))),
    "a fall back late in a long run": ("found", training(1500, rate="0.1 * (step < 1470)", change=WIPE.format(1470))),
    "a second stage at chance": (
        "found",
        training(80, rate="0.1") + training(80, "loss_fn(model(x), torch.randint(3, (16,)))", "0.1"),
    ),
    "an L1 loss": ("found", training(100, "F.l1_loss(model(x), x[:, :3])")),
    "an L1 loss that falls": ("passed", training(100, "F.l1_loss(model(x), x[:, :3])", "0.1")),
    "a first stage at chance": ("passed", training(80) + training(80, rate="0.1")),
    "a search that ends well": ("passed", SEARCH.format((1e-6, 1e-6, 1e-6, 0.1))),
    "learning that starts near the end": ("passed", training(400, rate="1e-6 if step < 370 else 0.5")),
    "a short run that learns": ("passed", training(25, rate="0.3")),
    "too few steps": ("not_checked", training(10)),
    "a loss with a mask": ("not_checked", training(80, "((model(x) - x[:, :3]).square() * (x[:, :3] > 0)).mean()")),
    "a minor term at chance": ("not_checked", training(80, "0.1 * loss_fn(model(x), y) + model(x).exp().mean()")),
}


@pytest.mark.parametrize("name", RUNS)
def test_status_of_a_run(name):
    expected, code = RUNS[name]
    run = watched(code)
    assert status(run, "model/stalled")[0] == expected, status(run, "model/stalled")
    notes = [each for each in run.findings if each.rule == "model/stalled"]
    assert len(notes) == (expected == "found"), str(run)
    assert "fall back" not in name or "risen again" in notes[0].message


def test_a_sum_over_a_varying_number_of_samples_is_not_taken_for_a_stall():
    run = watched("""
        for step in range(700):
            size = 2 if step < 300 and step % 7 else 64
            x, y = inputs[step % 500 :][:size], labels[step % 500 :][:size]
            optimizer.zero_grad()
            (nn.functional.cross_entropy(model(x), y, reduction="sum") / 32).backward()
            optimizer.step()
    """)
    assert "model/stalled" not in [each.rule for each in run.findings]


def test_the_entropy_of_two_tokens_is_no_baseline():
    run = watched("""
        model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for step in range(500):
            ids = torch.randint(16, (1, 2))
            optimizer.zero_grad()
            loss_fn(model(ids)[0], (ids[0] + torch.randint(3, (2,))) % 16).backward()
            optimizer.step()
    """)
    assert "model/stalled" not in [each.rule for each in run.findings]
