"""The origin of a NaN is found on a deep step and on a late step with no tape. Deliberate NaNs are not reported."""

import textwrap

import pytest
from programs import alarms, assert_found, assert_silent, execute, watched

import gradsleuth

TAPED, LATE = 2, 100


def training(body, when=LATE, after="optimizer.step()", setup=""):
    """Return a training loop in which `body` computes `loss`, and `bad` is true only on step `when`."""
    lines = [textwrap.dedent(body).strip(), "optimizer.zero_grad()", "loss.backward()", textwrap.dedent(after).strip()]
    head = f"F = nn.functional\n{setup}\nfor step, (x, y) in enumerate(batches * 3, 1):\n    bad = step == {when}\n"
    return head + textwrap.indent("\n".join(lines), "    ")


FORWARD = {
    "log": """
        p = (model(x) * (1e4 if bad else 1)).softmax(1)
        logs = p.log()  # here
        loss = -(logs * F.one_hot(y, 3)).mean()
    """,
    "softmax": """
        hidden = model[0](x)
        keep = torch.ones(16, 16, dtype=torch.bool)
        keep[3] = not bad
        scores = hidden.masked_fill(~keep, -torch.inf)
        weights = scores.softmax(1)  # here
        loss = loss_fn(model[2](weights), y)
    """,
    "div": """
        chosen = (y < (-1 if bad else 9)).float()
        losses = F.cross_entropy(model(x), y, reduction="none")
        loss = (losses * chosen).sum() / chosen.sum()  # here
    """,
    "exp": """
        scale = (model(x) + (200 if bad else 0)).exp()  # here
        loss = (scale / scale.sum(1, keepdim=True)).square().mean()
    """,
    "std": """
        x, y = (x[:1], y[:1]) if bad else (x, y)
        spread = x[:, 0].std()  # here
        weights = x[:, 0].abs() / (spread + 1e-8)
        loss = (F.cross_entropy(model(x), y, reduction="none") * weights).mean()
    """,
}
BACKWARD = {
    "sqrt": """
        out = model(x)
        squares = (out - (out.detach() if bad else x[:, :3])).square().sum(1)
        loss = squares.sqrt().mean()  # here
    """,
    "acos": """
        cosine = (model(x) * 0.1 + (9 if bad else 0)).tanh() * 1.0
        angle = (cosine + (1 - cosine).detach() * bad).acos()  # here
        loss = angle.square().mean()
    """,
    "log": """
        out = model(x).sigmoid() * (torch.arange(3) >= bad)
        logs = out.log()  # here
        loss = -torch.where(out > 0, logs, 0.0).mean()
    """,
}


@pytest.mark.parametrize("when", [TAPED, LATE])
@pytest.mark.parametrize("operator", FORWARD)
def test_born_in_forward(operator, when):
    finding = assert_found(training(FORWARD[operator], when), "numerics/born-in-forward")
    assert (finding.evidence["operator"], finding.evidence["born_on_step"]) == (operator, when)
    assert finding.evidence["inferred"] == (operator == "std" and when == LATE)
    assert finding.severity == "error"


@pytest.mark.parametrize("when", [TAPED, LATE])
@pytest.mark.parametrize("operator", BACKWARD)
def test_born_in_backward(operator, when):
    clipped = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)\noptimizer.step()"
    finding = assert_found(training(BACKWARD[operator], when, clipped), "numerics/born-in-backward")
    assert (finding.evidence["operator"], finding.evidence["born_on_step"]) == (operator, when)
    assert ("select" in finding.fix) == (operator == "log")


@pytest.mark.parametrize("when", [TAPED, LATE])
def test_a_selection_is_not_blamed_for_the_root_of_zero(when):
    body = BACKWARD["sqrt"].replace("squares.sqrt()", "torch.where(y > 0, squares.sqrt(), 1.0)")
    finding = assert_found(training(body, when), "numerics/born-in-backward")
    assert "epsilon" in finding.fix and not any("selection" in place.label for place in finding.related)


@pytest.mark.parametrize("when", [TAPED, LATE])
def test_a_masked_row_that_the_loss_ignores(when):
    body = FORWARD["softmax"].replace("weights), y)", "weights), y.index_fill(0, torch.tensor(3), -100))")
    assert "masked everywhere" in assert_found(training(body, when), "numerics/born-in-forward").message


@pytest.mark.parametrize("when", [TAPED, LATE])
def test_a_bad_column_of_the_batch_is_named(when):
    setup = f"batches = [(x.clone(), y) for x, y in batches * 3]\nbatches[{when - 1}][0][:, 5] = torch.nan"
    code = training("loss = loss_fn(model(x), y)  # here", setup=setup)
    assert "every value of column 5" in assert_found(code, "numerics/in-the-data").details[0]


def test_an_update_by_hand_that_divides_by_zero_late():
    after = """
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad / weight.grad.norm()  # here
    """
    assert_found(training("loss = loss_fn(model(x), y) * (not bad)", after=after), "numerics/born-in-optimizer")


def test_weights_that_were_never_finite():
    code = "model[0] = nn.Linear(8, 16)  # here\nmodel[0].weight.data[0] = torch.nan\n"
    code += "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\nfor x, y in batches: train_on(x, y)"
    assert "before any update" in assert_found(code, "numerics/born-in-forward").message


def test_a_program_that_raises_on_a_non_finite_loss():
    with pytest.raises(AssertionError), gradsleuth.watch(quiet=True) as run:
        execute(training(FORWARD["log"] + "    assert loss.isfinite()"))
    (finding,) = alarms(run)
    assert finding.location.source.endswith("# here")


def test_the_step_is_named_without_deep_steps():
    (finding,) = alarms(watched(training(FORWARD["log"]), deep=False))
    assert (finding.evidence["operator"], finding.evidence["born_on_step"]) == ("log", LATE)


def test_a_step_that_the_program_skips_is_a_note():
    after = "if nn.utils.clip_grad_norm_(model.parameters(), 9.0).isfinite():\n    optimizer.step()"
    (note,) = assert_silent(training(BACKWARD["sqrt"], after=after)).findings
    assert note.rule == "numerics/born-in-backward"


CORRECT = {
    "born-in-forward: a mask of -inf": """
        scores = model(x).masked_fill(F.one_hot((y + 1) % 3, 3).bool(), -torch.inf)
        loss = loss_fn(scores, y)
    """,
    "born-in-forward: a NaN that is only logged": "loss = loss_fn(model(x), y)\nratio = (loss * 0) / 0",
    "born-in-backward: a safe input for the dropped branch": """
        out = model(x)
        loss = torch.where(out > 0, torch.where(out > 0, out, 1.0).sqrt(), -out).mean()
    """,
    "born-in-backward: a NaN that ReLU's backward removes": "loss = (model(x).relu().sqrt() - 1).square().mean()",
    "in-the-data: missing targets selected away first": """
        target = torch.where(x[:, :3] > 1, torch.nan, x[:, :3])
        known = ~target.isnan()
        loss = F.mse_loss(model(x)[known], target[known])
    """,
    "half-overflow: an overflow that is clamped": """
        loss = loss_fn(model(x), y) * 6e4 / torch.full((9,), 6e4).half().sum().clamp(max=6e4)
    """,
    "divergence: one spike": "loss = loss_fn(model(x), y) + (1e9 if bad else 0)",
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program_is_left_alone(name):
    assert not assert_silent(training(CORRECT[name], TAPED)).findings


def test_a_scaler_that_skips_steps_is_left_alone():
    code = """
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_fn(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**24
    """
    assert not assert_silent(code).findings


def test_weights_that_hold_a_mask_are_left_alone():
    setup = "model[2].bias.data[2] = -torch.inf"
    assert not assert_silent(training("loss = loss_fn(model(x), y % 2)", setup=setup)).findings


def test_a_search_for_the_learning_rate_is_a_note():
    code = """
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.5)
    for x, y in batches:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        scheduler.step()
    """
    (note,) = assert_silent(code).findings  # The notes on the overflow and the gradients fold under this one.
    assert note.rule == "update/rate-jump" and "range test" in " ".join(note.details)


def test_half_weights_under_sgd_are_left_alone():
    assert_silent("model.half()\nfor x, y in batches:\n    train_on(x.half(), y)")


TWO_MODELS = """
F = nn.functional
def fit(net, optimizer, steps, when):
    for step in steps:
        x, y = batches[step % 40]
        logs = (net(x) * (1e4 if step == when else 1)).softmax(1).log()
        optimizer.zero_grad()
        (-logs * F.one_hot(y, 3)).mean().backward()
        optimizer.step()
def fit_other(net, optimizer, steps, when):
    for step in steps:
        x, y = batches[step % 40]
        out = net(x)
        optimizer.zero_grad()
        (out - (out.detach() if step == when else x[:, :3])).square().sum(1).sqrt().mean().backward()
        optimizer.step()
other = copy.deepcopy(model)
first, second = (model, optimizer), (other, torch.optim.SGD(other.parameters(), lr=0.1))
"""
IN_TURN = "for step in range(120):\n    fit(*first, [step], {})\n    {}(*second, [step], {})"
IN_ORDER = "fit(*first, range(120), {})\n{}(*second, range(120), {})"


def owners(finding):
    return {name.partition(".")[0] for name in finding.subjects}


@pytest.mark.parametrize("loop", [IN_TURN, IN_ORDER])
@pytest.mark.parametrize("first", [50, None])
def test_each_model_has_its_own_nan(loop, first):
    found = {each.rule: each for each in alarms(watched(TWO_MODELS + loop.format(first, "fit_other", 100)))}
    expected = {"numerics/born-in-backward": {"other"}} | ({"numerics/born-in-forward": {"model"}} if first else {})
    assert {rule: owners(finding) for rule, finding in found.items()} == expected
    assert all(finding.severity == "error" for finding in found.values())


@pytest.mark.parametrize("loop", [IN_TURN, IN_ORDER])
def test_two_models_that_fail_on_one_line_share_a_finding(loop):
    (finding,) = alarms(watched(TWO_MODELS + loop.format(50, "fit", 100)))
    assert owners(finding) == {"model", "other"}


@pytest.mark.parametrize("when", [3, 100])
def test_a_nan_that_spreads_to_another_model_is_one_finding(when):
    code = f"""
    critic = nn.Linear(3, 3)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
    for step, (x, y) in enumerate(batches * 4):
        logs = (model(x) * (1e4 if step == {when} else 1)).softmax(1).log()  # here
        optimizer.zero_grad()
        (-logs * nn.functional.one_hot(y, 3)).mean().backward()
        optimizer.step()
        critic_optimizer.zero_grad()
        loss_fn(critic(model(x).detach()), y).backward()
        critic_optimizer.step()
    """
    assert_found(code, "numerics/born-in-forward")


@pytest.mark.parametrize(
    ("weights", "severity"),
    [
        ("1 / (1 + far.square())", "note"),
        ("torch.ones_like(far) / (1 + far * far)", "note"),
        ("far * far.square().rsqrt()", "warning"),
        ("far / far.square().sqrt()", "warning"),
    ],
)
def test_an_overflow_under_a_tiny_quotient_is_a_note(weights, severity):
    body = f"""
        far = torch.linspace(1, 400, 16).half()
        loss = (F.cross_entropy(model(x), y, reduction="none") * ({weights})).mean()
    """
    (finding,) = watched(training(body)).findings
    assert (finding.rule, finding.severity) == ("numerics/half-overflow", severity)
