"""The rules on stalls and labels judge each term of a loss, whether it is built in, weighted or written by hand."""

import math

import pytest
from programs import alarms, status, watched

RULES = "model/stalled,data/uninformative-labels,data/sorted-by-class"
TRAINING = """
F = nn.functional
{setup}
for epoch in range(2):
    for x, y in zip(inputs.split(16), labels.split(16)):
        optimizer.param_groups[0]["lr"] = {rate}
        optimizer.zero_grad()
        out = model(x)
        ({loss}).backward()
        optimizer.step()
"""
LOSSES = {
    "squared error": "((out - x[:, :3]) ** 2).sum(1).mean()",
    "absolute error": "(out - x[:, :3]).abs().mean()",
    "gathered": "-out.log_softmax(-1).gather(1, y[:, None]).mean()",
    "unreduced": "F.cross_entropy(out, y, reduction='none').mean()",
    "class weights": "F.cross_entropy(out, y, torch.tensor([1.0, 2, 9]))",
    "pos_weight": "F.binary_cross_entropy_with_logits(out[:, 0], (y == 0).float(), pos_weight=torch.tensor(4.0))",
    "two terms": "F.cross_entropy(out, y) + F.mse_loss(out[:, 0], (y == 0).float())",
    "pairs": "-F.logsigmoid(out.gather(1, y[:, None]) - out.gather(1, (y[:, None] + 1) % 3)).mean()",
}
TWO_HEADS = """
inputs = torch.randn(3, 8)[labels] + 0.1 * inputs
labels = torch.stack([labels, labels{}], 1)
model = nn.Linear(8, 6)
optimizer = torch.optim.SGD(model.parameters())
"""
TWO_LOSSES = "F.cross_entropy(out[:, :3], y[:, 0]) + F.cross_entropy(out[:, 3:], y[:, 1])"


def train(loss, rate=0.2, setup=""):
    return watched(TRAINING.format(loss=loss, rate=rate, setup=setup), select=RULES)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_compared_with_guessing(name):
    learning = train(LOSSES[name])
    assert not learning.findings
    assert [status(learning, rule)[0] for rule in RULES.split(",")[:2]] == ["passed", "passed"]
    assert status(learning, "data/sorted-by-class")[0] in ("passed", "not_applicable")
    assert status(train(LOSSES[name], 1e-6, "model[2].weight.data.zero_()"), "model/stalled")[0] == "found"


def test_class_weights_change_the_loss_of_guessing():
    setup = "labels = (torch.arange(640) % 4 == 0).long()"
    run = train("F.cross_entropy(out[:, :2], y, torch.tensor([1.0, 3]))", 1e-6, setup)
    (finding,) = [each for each in run.findings if each.rule == "model/stalled"]
    assert finding.evidence["baseline"] == pytest.approx(math.log(2), rel=1e-3)


def test_one_head_with_scrambled_labels_is_seen_beside_one_that_learns():
    run = train(TWO_LOSSES, setup=TWO_HEADS.format("[torch.randperm(640)]"))
    assert "labels of one term" in "".join(each.message for each in run.findings)
    assert status(run, "model/stalled")[0] == "found"
    assert not train(TWO_LOSSES, setup=TWO_HEADS.format("")).findings


def test_sorted_classes_are_seen_in_one_of_two_terms():
    setup = "order = labels.argsort()\ninputs, labels = inputs[order], labels[order]"
    assert [each.rule for each in alarms(train(LOSSES["two terms"], setup=setup))] == ["data/sorted-by-class"]


@pytest.mark.parametrize(
    "loss",
    [
        "0.98 * F.cross_entropy(out, y) + 0.02 * F.cross_entropy(out, y[torch.randperm(16)])",
        "-(out.log_softmax(1).gather(1, torch.randint(3, (16, 1))) * torch.randn(16, 1)).mean()",
    ],
    ids=["mixup", "policy gradient"],
)
def test_labels_that_are_not_meant_to_be_predicted_are_not_judged(loss):
    run = train(loss)
    assert not run.findings and status(run, "model/stalled")[0] == "not_checked"


def test_a_stall_is_hidden_only_by_a_warning_on_its_own_model():
    uncleared = "for x, y in batches{}:\n    loss_fn(model(x), y).backward()\n    optimizer.step()\n"
    slow = "model = nn.Linear(8, 3)\noptimizer = torch.optim.SGD(model.parameters(), lr=1e-7)\n"
    select = "model/stalled,loop/gradients-not-cleared"
    other = watched(uncleared.format("") + slow + "for x, y in batches * 2:\n    train_on(x, y)", select=select)
    assert [each.rule for each in other.findings] == ["loop/gradients-not-cleared", "model/stalled"]
    own = watched(slow + uncleared.format(" * 2"), select=select)
    assert [each.rule for each in own.findings] == ["loop/gradients-not-cleared"]
