"""Faults and their lookalikes, which measurements separate into a warning, a note or nothing, under any names."""

import pytest
from programs import WHOLE_PROGRAM, watched
from renaming import renamed

HALF = """
class Compensated(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            master = self.state[p].setdefault("master", p.float())
            p.copy_(master.sub_(1e-4 * p.grad.sign()))
model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 3)).to(torch.{})
optimizer = {}
for x, y in batches[:14]:
    train_on(x.to(model[0].weight.dtype), y)
"""
WARM_UP = """
model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 3)).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr={})
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.001, total_iters=25)
for x, y in batches:
    train_on(x.bfloat16(), y)
    scheduler.step()
"""
OUTSIDE = """
other = {}
head = nn.Linear(128, 3)
optimizer = torch.optim.SGD({}.parameters(), lr=0.1)
for x, y in batches[:8]:
    optimizer.zero_grad()
    {}.backward()
    optimizer.step()
"""
NETWORK = "nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))"
ALIAS = """
other = model
for x, y in batches[:8]:
    {}
    with torch.no_grad():
        goal = {}
    optimizer.zero_grad()
    {}.backward()
    optimizer.step()
"""
SQUARED = "(model(x) - goal).square().mean()"
SHARED_MEMORY = """
pair = nn.ModuleList([model, copy.deepcopy(model)])
for theirs, ours in zip(pair[1].parameters(), model.parameters()):
    theirs.data = ours.data
for x, y in batches[:8]:
    with torch.no_grad():
        goal = pair[1](-x).softmax(1)
    train_on(x, goal)
"""
ADAM, RMSPROP = "torch.optim.Adam(model.parameters(), lr={})", "torch.optim.RMSprop(model.parameters(), lr=1e-4)"
CASES = {
    "only the gains never move": ("lost-to-rounding", "warning", HALF.format("bfloat16", ADAM.format(1e-3))),
    "they never move under RMSprop": ("lost-to-rounding", "warning", HALF.format("bfloat16", RMSPROP)),
    "they never move after a warm-up": ("lost-to-rounding", "warning", WARM_UP.format(1e-3)),
    "they move after a warm-up": ("lost-to-rounding", None, WARM_UP.format(0.05)),
    "they seldom move": ("lost-to-rounding", "note", HALF.format("bfloat16", ADAM.format(2.5e-3))),
    "their master weights move": (
        "lost-to-rounding",
        "note",
        HALF.format("bfloat16", "Compensated(model.parameters(), dict(lr=1e-4))"),
    ),
    "they are in float32": ("lost-to-rounding", None, HALF.format("float32", ADAM.format(1e-3))),
    "a random target": (
        "not-in-optimizer",
        "note",
        OUTSIDE.format(NETWORK, "model", "(model(x) - other(-x)).pow(2).sum()"),
    ),
    "a random target of a built-in loss": (
        "not-in-optimizer",
        "note",
        OUTSIDE.format(NETWORK, "model", "nn.functional.mse_loss(model(x), other(-x))"),
    ),
    "random features": (
        "not-in-optimizer",
        "note",
        OUTSIDE.format("nn.Linear(8, 128)", "head", "loss_fn(head(other(x).cos()), y)"),
    ),
    "a forgotten encoder": (
        "not-in-optimizer",
        "warning",
        OUTSIDE.format("nn.Sequential(model, nn.Linear(3, 128))", "head", "loss_fn(head(other(x)), y)"),
    ),
    "a forgotten branch": (
        "not-in-optimizer",
        "warning",
        OUTSIDE.format(NETWORK, "model", "loss_fn(model(x) + other(x), y)"),
    ),
    "a forgotten tower": (
        "not-in-optimizer",
        "warning",
        OUTSIDE.format(NETWORK, "model", "loss_fn(model(x) @ other(x).T, torch.arange(16))"),
    ),
    "forgotten class centres": (
        "not-in-optimizer",
        "warning",
        OUTSIDE.format("nn.Embedding(3, 3)", "model", "(model(x) - other(y)).pow(2).mean()"),
    ),
    "self-training": ("copy-shares-weights", "note", ALIAS.format("", "other(x).argmax(1)", "loss_fn(model(x), goal)")),
    "a consistency loss": ("copy-shares-weights", "note", ALIAS.format("", "other(x + torch.randn_like(x))", SQUARED)),
    "bootstrapping": ("copy-shares-weights", "warning", ALIAS.format("", "y[:, None] + 0.9 * other(-x)", SQUARED)),
    "a reference that is the model": ("copy-shares-weights", "warning", ALIAS.format("", "other(x)", SQUARED)),
    "a teacher is refreshed from itself": (
        "copy-shares-weights",
        "warning",
        ALIAS.format("other.load_state_dict(model.state_dict())", "other(-x)", SQUARED),
    ),
    "a teacher in the same module shares memory": ("copy-shares-weights", "warning", SHARED_MEMORY),
}


@pytest.mark.parametrize("case", CASES)
def test_severity(case):
    rule, severity, code = CASES[case]
    run = watched(renamed(code), select=rule)
    assert [finding.severity for finding in run.findings] == [severity] * bool(severity), str(run)


def test_the_warning_names_only_the_tensors_that_never_move():
    (finding,) = watched(HALF.format("bfloat16", ADAM.format(1e-3)), select="update").findings
    assert finding.subjects == ("model.1.weight",)


@pytest.mark.parametrize(("update", "notes"), [("p = p - 0.1 * p.grad", 1), ("p.data -= 0.1 * p.grad", 0)])
def test_an_update_by_hand_that_changes_nothing_is_a_note(update, notes):
    code = f"""{WHOLE_PROGRAM}
model = nn.Linear(8, 1)
for _ in range(20):
    model.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    for p in model.parameters():
        {update}
"""
    run = watched(code)
    assert [(each.rule, each.severity) for each in run.findings] == [("update/not-applied", "note")] * notes
