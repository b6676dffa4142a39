"""Gradients that reach the parameters but are zero, huge or wrong are reported."""

import pytest
from programs import LOOP, assert_found, assert_silent, watched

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

for x, y in batches:
    optimizer.zero_grad()
    loss_fn(5 * Function.apply(model(x)), y).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("forward", "backward"),
    [("x.sin()", "x.cos()"), ("x.sin()", "-g * x.cos()"), ("x * x", "g * x"), ("x.sigmoid()", "g * x * (1 - x)")],
)
def test_wrong_backward(forward, backward):
    assert_found(FUNCTION.format(forward, backward), "gradient/custom-backward")


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        ("x.sin()", "g * x.cos()"),
        ("x.sign()", "g * (x.abs() < 1)"),
        ("x.view_as(x)", "-0.1 * g"),
        ("(x > 0).float()", "g / (1 + x.abs()) ** 2"),
        ("x.clamp(-0.1, 0.1)", "g"),
        ("torch.from_numpy(x.detach().numpy() * 2)", "torch.from_numpy(g.numpy() * 2)"),
    ],
)
def test_right_or_deliberate_backward(forward, backward):
    assert_silent(FUNCTION.format(forward, backward))


def test_a_function_that_saves_its_output_is_audited():
    code = FUNCTION.replace("backward(x)", "backward(x := x.sigmoid())")
    assert_silent(code.format("x", "g * x * (1 - x)"))
    assert_found(code.format("x", "g * x"), "gradient/custom-backward")


def test_a_function_that_cannot_be_replayed_is_listed_as_not_checked():
    run = watched(FUNCTION.format("torch.from_numpy(x.detach().numpy() * 2)", "g * 3"))
    assert "outside PyTorch" in {entry.rule: entry.reason for entry in run.not_checked}["gradient/custom-backward"]


def test_softmax_over_one_element():
    code = """
    gate = nn.Linear(8, 1)
    optimizer.add_param_group({"params": gate.parameters()})
    for x, y in batches:
        optimizer.zero_grad()
        weight = gate(x).softmax(1)  # here
        loss_fn(model(x) * weight, y).backward()
        optimizer.step()
    """
    assert assert_found(code, "gradient/always-zero").evidence["operator"] == "softmax"


def test_zero_initialisation_is_a_fault_only_if_training_never_leaves_it():
    assert_silent("nn.init.zeros_(model[2].weight)\n" + LOOP)
    run = watched("for p in model.parameters():\n    nn.init.zeros_(p)\n" + LOOP)
    assert [(f.rule, f.severity) for f in run.findings] == [("gradient/always-zero", "warning")]


def test_explosion_with_depth_names_the_layer():
    code = """
layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(12))  # here
optimizer.add_param_group({"params": layers.parameters()})
for layer in layers:
    nn.init.normal_(layer.weight, std=2.0)
for x, y in batches:
    for layer in layers:
        x = layer(x).sin()
    train_on(x, y)
"""
    assert "layers." in assert_found(code, "gradient/exploding").message


def test_hook_finding_gives_the_true_norm():
    code = """
    seen = []
    model[2].register_full_backward_hook(lambda *_: seen.append(model[0].weight.grad))  # here
    for x, y in batches:
        train_on(x, y)
    """
    finding = assert_found(code, "gradient/read-too-early")
    assert finding.evidence["norm_in_hook"] == 0 < finding.evidence["true_norm"]
