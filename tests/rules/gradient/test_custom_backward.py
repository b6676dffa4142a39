"""Measurements tell a wrong custom backward from one that departs from the derivative on purpose."""

import pytest
from programs import assert_found, assert_silent, status, watched

RULE = "gradient/custom-backward"
FUNCTION = """
class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return {}

    @staticmethod
    def backward(ctx, g):  # here
        (x,) = ctx.saved_tensors
        return {}

for x, y in batches[:8]:
    optimizer.zero_grad()
    loss_fn(5 * Function.apply(model(x)), y).backward()
    optimizer.step()
"""
CENTRES = """
class Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, y, centres):
        ctx.save_for_backward(features - centres[y], y)
        return (features - centres[y]).square().sum() / 2

    @staticmethod
    def backward(ctx, g):  # here
        gap, y = ctx.saved_tensors
        return g * gap, None, {} * torch.zeros(3, 3).index_add_(0, y, gap) / (1 + y.bincount(minlength=3))[:, None]

centres = nn.Parameter(torch.randn(3, 3))
optimizer.add_param_group({{"params": [centres]}})
for x, y in batches[:8]:
    x, y = {}
    optimizer.zero_grad()
    (loss_fn(model(x), y) + 0.01 * Distance.apply(model(x), y, centres)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("x.sin()", "x.cos()"),
        ("x.sin()", "-g * x.cos()"),
        ("x * x", "g * x"),
        ("x.sigmoid()", "g * x * (1 - x)"),
        ("x.sin()", "(-g * x.cos()).clamp(-1e4, 1e4)"),
        ("x.sin()", "-g.clamp(-0.01, 0.01) * x.cos()"),
        ("x.sin()", "-(g * x.cos()).sign() * 0.05"),
        ("x * x", "(g * x).nan_to_num().clamp(-1e4, 1e4)"),
        ("x * x", "g * x * (0.01 / g.norm()).clamp(max=1)"),
        ("x * x", "g * x if g.isfinite().all() else 0 * g"),
        ("x.relu()", "g * (g > 0)"),
        ("x.sign() * x * x", "g * 2 * x"),
        ("x.sort(1).values", "3 * g"),
        ("x * (x > 0.1)", "-g * (x > 0.1)"),
    ],
)
def test_wrong_backward(forward, backward):
    assert len(assert_found(FUNCTION.format(forward, backward), RULE).subjects) == 4


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("x.sin()", "g * x.cos()"),
        ("x.sign()", "g * (x.abs() < 1)"),
        ("x.view_as(x)", "-0.1 * g"),
        ("(x > 0).float()", "g / (1 + x.abs()) ** 2"),
        ("x.clamp(-0.1, 0.1)", "g"),
        ("x.sin()", "(g * x.cos()).clamp(-0.01, 0.01)"),
        ("x.sin()", "g.clamp_(-0.01, 0.02) * x.cos()"),
        ("x.sin()", "g * x.cos() * (0.01 / g.norm()).clamp(max=1)"),
        ("x.sin()", "torch.where(g.abs() > 0.01, 0.01 * g.sign(), g) * x.cos()"),
        ("x.sign() * x.abs().mean()", "g * (x.abs() < 1)"),
        ("(x / x.abs().max() * 127).round() * x.abs().max() / 127", "g"),
    ],
)
def test_right_or_deliberate_backward_passes(forward, backward):
    run = watched(FUNCTION.format(forward, backward))
    assert status(run, RULE)[0] == "passed" and not run.findings, str(run)


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        ("x.sin()", "1.08 * g * x.cos()", "approximation"),
        ("(3 * x).tanh()", "g", "straight-through"),
        ("(x > 0) * x.abs().mean()", "g / (1 + x * x)", "jumps"),
        ("x.sin()", "g * x.cos() * torch.linspace(0.1, 2, 16)[:, None]", "each row"),
        ("x.sin()", "g * x.cos() / g.norm()", "normalised"),
        ("x.sin()", "g * x.cos() * min(1, 0.01 / g.norm().item())", "clips"),
        ("x.sin()", "g * x.cos() + 0.05 * torch.randn_like(g)", "noise"),
        ("(x + 9 * (torch.arange(48).view(16, 3) == 0)).exp()", "g * x.exp()", "limit on the slope"),
    ],
)
def test_what_a_technique_would_also_do_is_a_note(forward, backward, words):
    (note,) = [each for each in assert_silent(FUNCTION.format(forward, backward)).findings if each.rule == RULE]
    assert words in note.details[-1]


@pytest.mark.parametrize(("factor", "batch"), [("-1", "x, y"), ("-g", "x[:15], torch.arange(15) % 3")])
def test_centre_loss(factor, batch):
    assert_silent(CENTRES.format(factor, batch))
    assert_found(CENTRES.format(factor[1:], batch), RULE)


def test_a_factor_that_is_passed_only_for_the_backward():
    code = FUNCTION.replace("(ctx, x)", "(ctx, x, factor)").replace("(model(x))", "(model(x), 0.1)")
    assert_silent(code.format("x.sin()", "0.1 * g * x.cos(), None"))
    assert_found(code.format("x.sin() / factor", "g * x.cos(), None"), RULE)


def test_a_function_that_saves_its_output_is_audited():
    code = FUNCTION.replace("backward(x)", "backward(x := x.sigmoid())")
    assert_silent(code.format("x", "g * x * (1 - x)"))
    assert_found(code.format("x", "g * x"), RULE)


def test_the_name_of_a_function_exempts_nothing():
    assert_found(FUNCTION.format("x * x", "g * x").replace(" Function", " CheckpointedSquare"), RULE)


@pytest.mark.parametrize("name", ["Checkpoint", "Recompute"])
def test_a_checkpoint_of_the_programs_own(name):
    code = """
    class {0}(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return model[:2](x)

        @staticmethod
        def backward(ctx, g):
            x = ctx.x.detach().requires_grad_()
            with torch.enable_grad():
                model[:2](x).backward(g)
            return x.grad

    for x, y in batches[:8]:
        optimizer.zero_grad()
        loss_fn(model[2]({0}.apply(x.clone().requires_grad_({1}))), y).backward()  # here
        optimizer.step()
    """
    assert status(assert_silent(code.format(name, True)), RULE)[0] == "passed"
    rule = "gradient/checkpoint-starves-parameters" if name == "Checkpoint" else "gradient/no-gradient"
    assert_found(code.format(name, False), rule)


def test_a_function_that_cannot_be_replayed_is_listed_as_not_checked():
    run = assert_silent(FUNCTION.format("torch.from_numpy(x.detach().numpy() * 2)", "torch.from_numpy(g.numpy() * 2)"))
    assert status(run, RULE)[0] == "not_checked" and "outside PyTorch" in status(run, RULE)[1]
