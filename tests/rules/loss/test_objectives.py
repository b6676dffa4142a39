"""The laws of common objectives: a loss depends on the weights, a ratio starts at 1, and a target is no input."""

import pytest
from programs import alarms, status, watched


def judged(code, rule):
    run = watched("F = nn.functional\n" + code, select=rule)
    return run, [(each.severity, each.location.source.endswith("# here")) for each in run.findings]


PREFERENCES = """
def logp(net, x, y):
    return net(x).log_softmax(1).gather(1, y[:, None])
{setup}
for x, y in (batches * 2)[:{steps}]:
    other = (y + 1) % 3
    {each}
    with torch.no_grad():
        ref_chosen, ref_rejected = logp(ref, x, y), logp(ref, x, other)
    chosen, rejected = logp(model, x, y), logp(model, x, other)
    optimizer.zero_grad()
    ({loss}).mean().backward()
    optimizer.step()
"""
DPO = "-F.logsigmoid(0.5 * ((chosen - ref_chosen) - (rejected - ref_rejected)))"
KL = "(ref_chosen - chosen).exp() - (ref_chosen - chosen) - 1"
ALIAS, COPY = "ref = model.eval()  # here", "ref = copy.deepcopy(model)"


def preferences(loss, setup=ALIAS, each="pass", steps=8):
    return PREFERENCES.format(loss=loss, setup=setup, each=each, steps=steps)


@pytest.mark.parametrize(
    "loss",
    [
        DPO,
        "-F.logsigmoid(chosen - rejected - ref_chosen + ref_rejected) * x[:, :1].abs()",
        "((chosen - rejected) - (ref_chosen - ref_rejected) - 5) ** 2",
        f"{DPO} - 0.1 * chosen",
        f"-(chosen - chosen.detach()).exp() * x[:, :1] + 0.1 * ({KL})",
    ],
    ids=["DPO", "weighted", "IPO", "with a second term", "a KL penalty"],
)
def test_a_reference_that_is_the_policy_is_located(loss):
    run, found = judged(preferences(loss), "loss/constant")
    assert found == [("warning", True)], str(run)
    assert "is the trained model itself" in run.findings[0].message
    assert not judged(preferences(loss, COPY), "loss/constant")[1]


def test_a_reference_that_is_copied_on_every_step():
    run, _ = judged(preferences(DPO, "", COPY, steps=40), "loss/constant")
    assert "stays at 0.6931" in alarms(run)[0].message


@pytest.mark.parametrize(
    "loss",
    [
        "-(chosen - ref_chosen).exp() * x[:, :1]",
        "-(chosen - chosen.detach()).exp()",
        "(chosen - ref_chosen - x[:, :1]) ** 2",
        "F.relu(chosen - 10)",
    ],
    ids=["on-policy ratio", "surrogate", "regression on rewards", "satisfied hinge"],
)
def test_a_difference_that_is_rightly_zero(loss):
    assert not judged(preferences(loss, steps=50), "loss/constant")[1]


def test_a_loss_from_which_the_model_cancels():
    setup = f"{COPY}\noptimizer = torch.optim.AdamW(model.parameters())"
    run, _ = judged(preferences("model(x).softmax(1).sum(1)", setup, steps=50), "loss/constant")
    assert "is 1 on every batch" in alarms(run)[0].message


PPO = """
Categorical = torch.distributions.Categorical
{setup}
for x, y in batches[:3]:
    with torch.no_grad():
        policies = [Categorical(logits={old}) for part in x.split(8)]
        actions = [policy.sample() for policy in policies]
        stored = [p for policy, a in zip(policies, actions) for p in policy.log_prob(a).tolist()]
        old = {kept}
    action = torch.cat(actions)
    for epoch in range({epochs}):
        new = Categorical(logits={new}).log_prob(action)  # here
        ratio, advantage = {ratio}, (action == y).float() - 0.5
        optimizer.zero_grad()
        torch.max(-ratio * advantage, -ratio.clamp({bounds}) * advantage).mean().backward()
        optimizer.step()
"""
KEPT = "torch.cat([policy.log_prob(a) for policy, a in zip(policies, actions)])"
DROPOUT = "model.insert(1, nn.Dropout(0.3))"


def ppo(old="model(part)", new="model(x)", setup="", ratio="(new - old).exp()", bounds="0.8, 1.2", kept=KEPT, epochs=2):
    return PPO.format(old=old, new=new, setup=setup, ratio=ratio, bounds=bounds, kept=kept, epochs=epochs)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (ppo(old="model(part) / 0.5"), "the rollout has a temperature of 0.5, and the loss one of 1"),
        (ppo(new="model(x) * 2", ratio="new.exp() / old.exp()"), "the loss one of 0.5"),
        (ppo(old="model(part) / 0.5", kept="torch.tensor(stored)", epochs=8), "temperature of 0.5"),
        (ppo(setup=DROPOUT), "dropout"),
    ],
    ids=["temperature", "quotient", "a stored rollout", "dropout"],
)
def test_the_cause_of_a_ratio_is_named(code, cause):
    run, found = judged(code, "loss/importance-ratio")
    assert [severity for severity, _ in found] == ["warning"], str(run)
    assert cause in run.findings[0].message and (found[0][1] or cause == "dropout")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (ppo("model(part) / 0.5", "model(x) / 0.5", epochs=4), "passed"),
        (ppo(setup=f"{DROPOUT}.eval()"), "passed"),
        (ppo(old="model(part) / 2", bounds="max=1.0"), "not_applicable"),
        (ppo(old="part[:, :3]", setup=f"{DROPOUT}\nwith torch.no_grad():\n    model(inputs)"), "not_checked"),
    ],
    ids=["later epochs", "eval mode", "off-policy", "logged data"],
)
def test_a_ratio_that_may_differ_from_one(code, expected):
    run, found = judged(code, "loss/importance-ratio")
    assert not found and status(run, "loss/importance-ratio")[0] == expected


TABLE = """
series = torch.randn(700).cumsum(0)
windows, price = series.unfold(0, 9, 1)[torch.randperm(640)], inputs[:, 0] + 0.3 * inputs[:, 1:].sum(1)
table, target = {}
model = {}
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for x, y in list(zip(table.split(32), target.split(32)))[:7]:
    optimizer.zero_grad()
    ({}).backward()
    optimizer.step()
"""
WITH_PRICE = "torch.cat([inputs, (price[:, None] - 3) / 7], 1), price[:, None]"
MSE = "F.mse_loss(model(x), y)"


@pytest.mark.parametrize(
    ("data", "model", "loss", "expected"),
    [
        (WITH_PRICE, "nn.Linear(9, 1)", MSE, ["warning"]),
        ("windows, windows[:, -1:]", "nn.Linear(9, 1)", "((model(x) - y) ** 2).mean()", ["warning"]),
        ("windows[:, :-1], windows[:, -1:]", "nn.Linear(8, 1)", MSE, []),
        ("inputs, inputs", "nn.Linear(8, 8)", MSE, []),
        ("inputs, 2 * inputs[:, :1]", "nn.Linear(8, 1)", MSE, ["note"]),
        (WITH_PRICE, "nn.Sequential(nn.ZeroPad1d((0, -1)), nn.Linear(8, 1))", MSE, []),
    ],
    ids=["standardised column", "window", "forecast", "autoencoder", "toy", "cut out by the model"],
)
def test_a_target_among_the_inputs(data, model, loss, expected):
    run, found = judged(TABLE.format(data, model, loss), "data/target-in-input")
    assert [severity for severity, _ in found] == expected, str(run)
