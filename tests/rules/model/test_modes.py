"""Tests of the rules for train and eval mode, checkpoints, dead layers and a stalled loss."""

import pytest
from programs import LOOP, assert_found, assert_silent, watched

DROPOUT = "model.insert(2, nn.Dropout(0.3))\n"
NORM = "model.insert(1, nn.BatchNorm1d(16))\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
FRESH = "new_x, new_y = torch.randn(32, 8), torch.randint(3, (32,))\n"
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 3)
    def forward(self, x):
        hidden = self.first(x)
        hidden = {}  # here
        return self.last(hidden)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
EVALUATE = FRESH + "model.eval()\nwith torch.no_grad():\n    model(new_x)\n"
ATTENTION = "nn.functional.scaled_dot_product_attention(*[hidden.view(-1, 1, 4, 4)] * 3, dropout_p={}).flatten(1)"
RENAMED = "saved = {'net.' + key: value.clone() for key, value in model.state_dict().items()}\n"

FAULTS = {
    "a validation after many steps": (
        "trained-in-eval",
        NORM + FRESH + LOOP.replace("batches", "batches * 20") + EVALUATE.replace("eval()", "eval()  # here") + LOOP,
    ),
    "a validation before the first epoch": (
        "trained-in-eval",
        DROPOUT + FRESH + "def validate():\n    model.eval()  # here\n    with torch.no_grad():\n        model(new_x)\n"
        "validate()\n" + LOOP,
    ),
    "a loss on the test set, after many steps": (
        "evaluated-in-train",
        NORM + FRESH + LOOP.replace("batches", "batches * 20") + "with torch.inference_mode():\n"
        "    scores = model(new_x)  # here\n    loss_fn(scores, new_y).item()",
    ),
    "a layer made in forward": ("dropout-left-on", NET.format("nn.Dropout(0.2)(hidden)") + LOOP + EVALUATE),
    "attention's own dropout": ("dropout-left-on", NET.format(ATTENTION.format(0.2)) + LOOP + EVALUATE),
    "a checkpoint one level down": (
        "weights-not-loaded",
        "model.load_state_dict({'epoch': 3, 'model': model.state_dict()}, strict=False)  # here\n" + LOOP,
    ),
    "only the head's keys match": (
        "weights-not-loaded",
        "saved = {key.replace('0.', 'old.0.'): value.clone() for key, value in model.state_dict().items()}\n"
        "model.load_state_dict(saved, strict=False)  # here\n" + LOOP,
    ),
    "ReLUs under a negative bias": (
        "dead-layer",
        "model[1] = nn.ReLU()  # here\nnn.init.constant_(model[0].bias, -9)\n" + LOOP,
    ),
}

CORRECT = {
    "trained-in-eval: eval mode on purpose": DROPOUT + "model.eval()\n" + LOOP + EVALUATE + LOOP,
    "trained-in-eval: fixed batch statistics": NORM + LOOP + EVALUATE + "model.train()\nmodel[1].eval()\n" + LOOP,
    "trained-in-eval: a model without modes": LOOP + EVALUATE + LOOP,
    "trained-in-eval: an attack in eval mode": DROPOUT
    + """for x, y in batches:
    model.eval()
    x = x.clone().requires_grad_()
    (direction,) = torch.autograd.grad(loss_fn(model(x), y), x)
    model.train()
    train_on(x.detach() + 0.01 * direction.sign(), y)
""",
    "evaluated-in-train: Monte Carlo dropout": DROPOUT + FRESH + LOOP + "with torch.no_grad():\n"
    "    (torch.stack([model(new_x) for _ in range(5)]).mean(0).argmax(1) == new_y).sum().item()",
    "evaluated-in-train: recalibrated statistics": NORM + FRESH + LOOP + "with torch.no_grad():\n    model(new_x)",
    "evaluated-in-train: the training batch again": DROPOUT + LOOP + "    with torch.no_grad():\n"
    "        (model(x).argmax(1) == y).sum().item()",
    "dropout-left-on: asked for by name": NET.format("nn.functional.dropout(hidden, training=True)") + LOOP + EVALUATE,
    "dropout-left-on: attention that knows the mode": NET.format(ATTENTION.format("0.2 * self.training"))
    + LOOP
    + EVALUATE,
    "unregistered-layer: a frozen teacher kept out of the checkpoint": "model.teacher = [copy.deepcopy(model)]\n"
    + LOOP
    + "model.state_dict()",
    "weights-not-loaded: a second try with other keys": RENAMED + "model.load_state_dict(saved, strict=False)\n"
    "model.load_state_dict({key[4:]: value for key, value in saved.items()})\n" + LOOP,
    "weights-not-loaded: an old head is dropped": "saved = {k.replace('2.', 'old.'): v.clone() "
    "for k, v in model.state_dict().items()}\nmodel.load_state_dict(saved, strict=False)\n" + LOOP,
    "dead-layer: saturated on purpose, and learning": "model[0].weight.data *= 60\n" + LOOP,
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_located(name):
    assert_found(FAULTS[name][1], f"model/{FAULTS[name][0]}")


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program_is_left_alone(name):
    assert_silent(CORRECT[name])


def test_a_stall_says_what_can_be_measured():
    code = """
    labels = torch.multinomial(torch.tensor([6.0, 3, 1]), 640, replacement=True)
    for y in labels.split(16) * 4:
        train_on(torch.ones(16, 8) + 1e-3 * torch.randn(16, 8), y)
    """
    (note,) = watched(code).findings
    assert (note.rule, note.severity) == ("model/stalled", "note")
    assert note.evidence["loss"] == pytest.approx(note.evidence["baseline"], rel=0.1)
    for words in ("class prior", "almost constant", "update-to-weight ratio: model.0.weight", "ruled out"):
        assert words in " ".join(note.details)


def test_a_stall_is_not_reported_beside_its_cause():
    run = watched("for x, y in batches * 2:\n    optimizer.zero_grad()\n    loss_fn(model(x), y).backward()")
    assert [finding.rule for finding in run.findings] == ["loop/missing-step"]


def test_a_discriminator_at_chance_has_not_stalled():
    code = """
    generator = nn.Linear(8, 8)
    other = torch.optim.SGD(generator.parameters(), lr=1e-4)
    for x, y in batches * 2:
        train_on(torch.randn(16, 8), y % 2)
        other.zero_grad()
        nn.functional.mse_loss(generator(x), x).backward()
        other.step()
    """
    assert not watched(code).findings


def test_a_stall_that_ends_after_the_traced_steps_is_withdrawn():
    code = """
    for step, (x, y) in enumerate(batches * 25):
        optimizer.param_groups[0]["lr"] = 1e-6 if step < 700 else 0.1
        train_on(x, y)
    """
    assert not watched(code).findings
