"""The rules for train and eval mode go by what happens to a model's output, and give a note where it may be meant."""

import pytest
from programs import LOOP, assert_found, watched

SETUP = """
def build():
    return nn.Sequential(nn.Linear(8, 16), nn.Unflatten(1, (4, 4)), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(16, 3))
a, b = torch.randn(32, 8), torch.randint(3, (32,))
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
TRAINED = "model = build()\n" + OPTIMIZER + LOOP
DROPOUT = "model.insert(2, nn.Dropout(0.3))\n"
LOADED = "del optimizer\nnet = build()\nnet.load_state_dict(copy.deepcopy(build().state_dict()))\n"
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 8)
    def forward(self, x):
        h = self.first({})
        h = {}  # here
        return self.last(h)
model, f = Net(), nn.functional.dropout
"""
EVALUATE = "model.eval()\nwith torch.no_grad():\n    model(a)\n"
FRAMES = """
for x in inputs.cumsum(0).div(20).view(20, 4, 8, 8):
    optimizer.zero_grad()
    nn.functional.mse_loss(model({}), {}).backward()
    optimizer.step()
a = a.view(4, 8, 8)
"""


def masked(expression):
    return NET.format("x", expression) + OPTIMIZER + LOOP + EVALUATE


WARNINGS = {
    "evaluated-in-train: a score with gradients on": TRAINED + "(model(a).argmax(1) == b).sum().item()  # here",
    "evaluated-in-train: a loss with gradients on, in each epoch": DROPOUT
    + "for epoch in range(2):\n    for x, y in batches:\n        train_on(x, y)\n"
    "    for u, v in zip(a.split(8), b.split(8)):\n        loss_fn(model(u), v).item()  # here",
    "evaluated-in-train: single samples after training": TRAINED
    + "[model(u[None]).argmax().item() for u in a]  # here",
    "evaluated-in-train: no training, with gradients on": LOADED
    + "for u in a:\n    net(u[None]).softmax(1).detach().numpy()  # here",
    "evaluated-in-train: no training, one call": LOADED + "net(a).topk(2)  # here",
    "evaluated-in-train: no training, under no_grad": LOADED + "with torch.no_grad():\n    net(a).tolist()  # here",
    "evaluated-in-train: no training, frozen": LOADED + "net.requires_grad_(False)\nnet(a).argmax(1)  # here",
    "dropout-left-on: under another name": masked("f(h, 0.3)"),
    "dropout-left-on: a mask by hand": masked("h * (torch.rand_like(h) > 0.3) / 0.7"),
    "dropout-left-on: a Bernoulli mask": masked("h * torch.empty_like(h).bernoulli_(0.7).div_(0.7)"),
    "trained-in-eval: the mode is computed": DROPOUT
    + "def look(flag):\n    model.train(flag)  # here\n    with torch.no_grad():\n        model(a)\n"
    + LOOP
    + "look(1 > 2)\n"
    + LOOP,
}

NOTES = {
    "evaluated-in-train: train mode is asked for": TRAINED
    + "model.train()\nwith torch.no_grad():\n    (model(a).argmax(1) == b).sum().item()",
    "evaluated-in-train: labels are guessed between epochs": DROPOUT
    + LOOP
    + "with torch.no_grad():\n    guesses = model(a).argmax(1).tolist()\n"
    + LOOP,
    "dropout-left-on: asked for": masked("nn.functional.dropout(h, training=True)"),
    "dropout-left-on: a prenet on the previous frames": NET.format("x", "f(h.relu(), 0.5)")
    + OPTIMIZER
    + FRAMES.format("x[:, :-1]", "x[:, 1:]")
    + EVALUATE,
    "dropout-left-on: a prenet that shifts its input": NET.format(
        "torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)", "f(h.relu())"
    )
    + OPTIMIZER
    + FRAMES.format("x", "x")
    + EVALUATE,
    "trained-in-eval: from the start": DROPOUT + "model.eval()\n" + LOOP,
    "trained-in-eval: for the last steps": DROPOUT
    + "for step, (x, y) in enumerate(batches):\n    model.train(step < 20)\n    train_on(x, y)",
}

SILENT = {
    "inference in eval mode": LOADED + "net.eval()\nnet(a).argmax(1)",
    "a look at a new model": "net = build()\nnet(a).argmax(1)\nloss_fn(net(a), b).item()",
    "a first loss before training": "model = build()\nloss_fn(model(a), b).item()\n" + OPTIMIZER + LOOP,
    "recalibration with gradients on": TRAINED + "for u in a.split(8):\n    model(u)",
    "Monte Carlo dropout with gradients on": DROPOUT + LOOP + "[model(a).detach().numpy() for _ in range(5)]",
    "a saliency map": TRAINED + "u = a.requires_grad_()\ntorch.autograd.grad(model(u).max(1).values.sum(), u)",
    "a generator that is sampled": DROPOUT
    + LOOP
    + "net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32))\nwith torch.no_grad():\n    net(a).numpy()",
    "an agent that learns from whole episodes": DROPOUT
    + """
for episode in inputs.split(40):
    outputs = [model(u[None]) for u in episode]
    chosen = torch.tensor([output.argmax().item() for output in outputs])
    optimizer.zero_grad()
    loss_fn(torch.cat(outputs), chosen).backward()
    optimizer.step()
""",
    "a second view as a fixed target": DROPOUT
    + """
for x, y in batches:
    optimizer.zero_grad()
    scores = model(x)
    other = model(x + 0.1).detach()
    (loss_fn(scores, y) + nn.functional.mse_loss(scores, other)).backward()
    optimizer.step()
""",
    "a generator of points, from more noise than that": "model = build()\n"
    + OPTIMIZER
    + LOOP.replace("(x, y)", "(torch.randn(16, 8), y * 0)")
    + "model(a).detach().numpy()",
    "a batch that is scored before it is trained on": DROPOUT
    + "for step, (x, y) in enumerate(batches):\n    if step % 10 == 5:\n"
    "        (model(x).argmax(1) == y).sum().item()\n    train_on(x, y)",
    "noise that is not a mask": masked("h + 0.1 * torch.randn_like(h)"),
    "a mask that knows the mode": masked("h * (torch.rand_like(h) > 0.3) / 0.7 if self.training else h"),
}


@pytest.mark.parametrize("name", WARNINGS)
def test_fault_is_located(name):
    assert_found(SETUP + WARNINGS[name], f"model/{name.partition(':')[0]}")


@pytest.mark.parametrize("name", NOTES)
def test_what_may_be_meant_is_a_note(name):
    run = watched(SETUP + NOTES[name])
    assert {finding.severity for finding in run.findings} == {"note"}, str(run)
    assert f"model/{name.partition(':')[0]}" in [finding.rule for finding in run.findings], str(run)


@pytest.mark.parametrize("name", SILENT)
def test_correct_program_draws_no_finding_on_its_model(name):
    run = watched(SETUP + SILENT[name])
    assert not [finding for finding in run.findings if finding.rule.startswith("model/")], str(run)
