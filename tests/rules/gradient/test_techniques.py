"""Correct programs that resemble a fault draw at most a note, and the nearest faults are still warnings."""

import textwrap

import pytest
from programs import alarms, assert_found, assert_silent, outcome, watched


def loop(*body, before=""):
    lines = ("optimizer.zero_grad()", *body, "loss.backward()", "optimizer.step()")
    head = textwrap.dedent(before) + "\nF = nn.functional\nfor i, (x, y) in enumerate(batches):\n"
    return head + "".join(f"    {line}\n" for line in lines)


def assert_note(code, rule):
    assert rule in [finding.rule for finding in assert_silent(code).findings]


SCORES = ("hidden = model[:2](x)", "out = model[2](hidden)", "loss = F.mse_loss(out, x[:, :3])")


@pytest.mark.parametrize(
    "total",
    [
        "total = loss + F.l1_loss(out, x[:, :3])",
        "total = loss + out.abs().max()",
        "total = (loss + 0.5 * (out - x[:, :3]).abs().mean()).item()",
        "shown = total.item() if i else 0; total = loss + 0.5 * F.l1_loss(out, x[:, :3])",
    ],
)
def test_a_logged_total_with_a_metric(total):
    assert_note(loop(*SCORES, total), "gradient/unused-term")


@pytest.mark.parametrize(
    "total",
    [
        "total = loss + 0.5 * F.l1_loss(out, x[:, :3])",
        "total = (loss + 0.1 * out.diff(dim=1).abs().mean()).item()",
        "total = (loss + hidden.square().mean()).item()",
        "total = (loss + F.mse_loss(model(x.flip(1)), x[:, :3])).item()",
        "total = (loss + model[2].weight.abs().sum()).item()",
    ],
)
def test_a_total_with_a_term_of_the_objective(total):
    assert_found(loop(*SCORES, f"{total}  # here"), "gradient/unused-term")


CRITIC = """
critic = nn.Linear(3, 1)
optimizer.add_param_group({"params": critic.parameters()})
"""
DRAW = (
    "real, mean = x[:, :3], model(x)",
    "fitted = torch.distributions.Normal(mean, 1.0)",
    "fake = fitted.sample()  # here",
)


@pytest.mark.parametrize(
    "loss",
    [
        "F.softplus(critic(fake)).mean() - fitted.log_prob(real).mean()",
        "F.softplus(critic(fake)).mean() + F.softplus(-critic(real)).mean() + mean.square().mean()",
        "-critic(torch.cat([real, fake])).view(2, 16).log_softmax(0)[0].mean() + mean.square().mean()",
    ],
)
def test_samples_as_negatives(loss):
    assert_note(loop(*DRAW, f"loss = {loss}", before=CRITIC), "gradient/sampling-blocks-gradient")


def test_a_divergence_from_a_prior_is_no_fit_to_data():
    divergence = "torch.distributions.kl_divergence(fitted, torch.distributions.Normal(torch.zeros(3), 1.0)).mean()"
    code = loop(*DRAW, f"loss = F.mse_loss(critic(fake), x[:, :1]) + {divergence}", before=CRITIC)
    assert_found(code, "gradient/sampling-blocks-gradient")


@pytest.mark.parametrize("register", ["model[0].weight.register_hook", "model[2].register_full_backward_hook"])
@pytest.mark.parametrize("first_update", [0, 3])
def test_a_hook_that_reads_what_has_accumulated(register, first_update):
    code = f"""
    seen = []
    {register}(lambda *_: seen.append(model[0].weight.grad is not None))
    for i, (x, y) in enumerate(batches):
        (loss_fn(model(x), y) / 4).backward()
        if i % 4 == {first_update}:
            optimizer.step()
            optimizer.zero_grad()
    """
    assert_note(code, "gradient/read-too-early")


ADAM = "optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)"
GAP = ("gap = (model(x) - 1).square()", "weight = 10.0 ** (i // 4)")


@pytest.mark.parametrize(
    "penalty", ["weight * gap.mean()", "(torch.full((3,), weight) * gap).mean()", "gap.mean() / (1 / weight)"]
)
def test_a_growing_penalty_weight(penalty):
    run = assert_silent(loop(*GAP, f"loss = loss_fn(model(x), y) + {penalty}", before=ADAM))
    assert "gradient/exploding" not in [finding.rule for finding in run.findings]


def test_without_tapes_the_parameters_tell_a_penalty_from_divergence():
    code = loop(*GAP, "loss = weight * gap.mean()", before=ADAM)
    assert not alarms(watched(code, deep=False))
    code = loop(
        "loss = (model(x) - x).square().mean()",
        before="model = nn.Linear(8, 8)\n" + ADAM.replace("Adam", "SGD").replace("1e-3", "20"),
    )
    assert [finding.rule for finding in alarms(watched(code, deep=False))] == ["gradient/exploding"]


def test_a_penalty_weight_that_makes_training_diverge():
    before = "model = nn.Linear(8, 8)\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # here"
    assert_found(loop(*GAP, "loss = min(weight, 100) * gap.mean()", before=before), "gradient/exploding")


def test_clipping_counts_only_if_it_acts():
    code = """
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=20.0)
    for x, y in batches[:12]:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), {})
        optimizer.step()
    """
    assert "gradient/exploding" in [finding.rule for finding in alarms(watched(code.format("float('inf')")))]
    assert "gradient/exploding" not in [finding.rule for finding in watched(code.format(1.0)).findings]


@pytest.mark.parametrize(
    "freeze", ["model.requires_grad_(False)", "for p in model.parameters(): p.requires_grad = False"]
)
def test_a_random_head_that_the_program_freezes(freeze):
    before = f"""
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model[2] = nn.Linear(16, 3)
    {freeze}
    model.insert(1, nn.Linear(16, 16))
    optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
    """
    assert_note(loop("loss = loss_fn(model(x), y)", before=before), "gradient/frozen-head")


TARGET = """
target = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer.add_param_group({"params": target.parameters()})
"""


@pytest.mark.parametrize(
    "loss",
    [
        "(model(x) - target(x).detach()).square().mean()",
        "F.mse_loss(model(x), target(x).data)",
        "F.mse_loss(model(x), torch.from_numpy(target(x).detach().numpy()))",
        "torch.compile(lambda x: F.mse_loss(model(x), target(x).detach()), backend='aot_eager')(x)",
    ],
)
def test_a_random_network_that_only_supplies_the_target(loss):
    assert_note(loop(f"loss = {loss}", before=TARGET), "gradient/no-gradient")


def test_detached_features_for_a_layer_without_a_bias():
    before = "model[2] = nn.Linear(16, 3, bias=False)\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
    assert_found(
        loop("loss = loss_fn(model[2](model[:2](x).detach()), y)  # here", before=before), "gradient/no-gradient"
    )


@pytest.mark.parametrize(
    "features", ["hidden = self.body(x).detach()  # here", "with torch.no_grad(): hidden = self.body(x)  # here"]
)
def test_a_cut_inside_compiled_code(features):
    before = f"""
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

        def forward(self, x):
            {features}
            return self.head(hidden.tanh())

    model = torch.compile(Network(), backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    """
    finding = assert_found(loop("loss = loss_fn(model(x), y)", before=before), "gradient/no-gradient")
    assert "torch.compile hid the line" in finding.details[-1]


def test_a_compiled_head_that_the_loss_does_not_use():
    before = """
    spare = nn.Linear(8, 5)
    optimizer.add_param_group({"params": spare.parameters()})
    both = torch.compile(lambda x: (model(x), spare(x)), backend="aot_eager")
    """
    assert_silent(loop("loss = loss_fn(both(x)[0], y)", before=before))


def test_a_crash_is_reported_although_the_source_shows_no_cut():
    code = loop("loss = loss_fn(model(x), y)", "loss = getattr(loss, 'detach' if i == 25 else 'clone')()")
    assert [finding.rule for finding in alarms(outcome(code))] == ["gradient/loss-cut"]
