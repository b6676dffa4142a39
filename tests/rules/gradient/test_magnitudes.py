"""Gradients that reach the parameters but are zero or huge are reported."""

from programs import LOOP, assert_found, assert_silent, watched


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
