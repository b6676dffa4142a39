"""The rules on losses, numbers and models say what they examined, and pass only where they could have failed."""

import pytest
from programs import LOOP, status, watched

NAN_RULES = ("born-in-forward", "born-in-backward", "born-in-optimizer", "divergence", "in-the-data")


def training(loss, batches="batches[:8]"):
    return f"for x, y in {batches}:\n    optimizer.zero_grad()\n    ({loss}).backward()\n    optimizer.step()\n"


STATUSES = {
    "an ordinary classifier": (
        LOOP,
        {
            "passed": "loss/broadcast loss/empty-mask loss/softmax-axis loss/squashed-twice loss/swapped-arguments "
            "model/dead-layer model/samples-mix model/stalled " + " ".join(f"numerics/{name}" for name in NAN_RULES),
            "not_applicable": "loss/label-shift loss/wrong-input loss/wrong-target numerics/half-overflow "
            "model/future-leak model/unregistered-layer model/weights-not-loaded",
        },
    ),
    "a regression by hand": (
        training("(model(x) - x[:, :3]).square().mean()"),
        {
            "not_applicable": "loss/empty-mask loss/softmax-axis loss/squashed-twice loss/swapped-arguments",
            "passed": "model/stalled",
        },
    ),
    "checkpoints, and float16": (
        "model.load_state_dict(copy.deepcopy(model.state_dict()))\nmodel.half()\n"
        + training("nn.functional.kl_div(model(x.half()).log_softmax(1), x[:, :3].half().softmax(1), reduction='sum')")
        + "model.state_dict()",
        {
            "passed": "model/weights-not-loaded model/unregistered-layer numerics/half-overflow loss/wrong-input "
            "loss/wrong-target"
        },
    ),
    "batches of two": (
        "model[1] = nn.ReLU()\n" + training("loss_fn(model(x[:2]), y[:2])"),
        {"not_checked": "model/samples-mix", "passed": "model/dead-layer"},
    ),
    "a ReLU that is off in a small batch": (
        "model[1] = nn.ReLU()\nmodel[0].bias.data -= 9\n" + training("loss_fn(model(x[:4]), y[:4])"),
        {"not_checked": "model/dead-layer"},
    ),
    "batches of one": (training("loss_fn(model(x[:1]), y[:1])"), {"not_applicable": "model/samples-mix"}),
    "a mask that has been empty for a short while": (
        training("loss_fn(model(x), y) + (model(x)[:, 0] * (y == 7)).sum()"),
        {"not_checked": "loss/empty-mask"},
    ),
    "a loss that is not one number": (
        "for x, y in batches[:8]:\n    optimizer.zero_grad()\n    model(x).backward(x[:, :3])\n    optimizer.step()",
        {"not_checked": "numerics/born-in-forward model/stalled"},
    ),
}


@pytest.mark.parametrize("name", STATUSES)
def test_statuses(name):
    code, table = STATUSES[name]
    run = watched(code)
    expected = {rule: wanted for wanted, rules in table.items() for rule in rules.split()}
    assert {rule: status(run, rule)[0] for rule in expected} == expected
