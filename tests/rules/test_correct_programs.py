"""Correct programs that lie close to a fault draw no error or warning."""

import pytest
from programs import LOOP, assert_silent

TRAINED = "batches = batches[:12]\n" + LOOP
SCORE = """
def score(net):
    net.eval()
    with torch.no_grad():
        for x, y in zip(inputs[480:].split(32), labels[480:].split(32)):
            (net(x).argmax(1) == y).sum().item()
"""
TARGET = """
target = copy.deepcopy(model).requires_grad_(False)
for x, y in batches[:12]:
    optimizer.zero_grad()
    (loss_fn(model(x), y) + (model(x) - target(x)).pow(2).mean()).backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), model.parameters()):
            slow.lerp_(fast, 0.005)
"""

CORRECT = {
    "update_bn, and then an evaluation": """
model.insert(1, nn.BatchNorm1d(16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
""" + TRAINED + """
average = torch.optim.swa_utils.AveragedModel(model)
average.update_parameters(model)
torch.optim.swa_utils.update_bn(torch.utils.data.DataLoader(inputs[:192], 32, shuffle=True), average)
average.eval()
with torch.no_grad():
    loss_fn(average(inputs[480:]), labels[480:]).item()
""",
    "a sweep over blends of the first and last weights": SCORE + """
first, blend = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
for x, y in batches[:30] * 2:
    train_on(x, y)
for share in (1.0, 0.5, 0.0):
    blend.load_state_dict({key: first[key].lerp(value, share) for key, value in model.state_dict().items()})
    score(blend)
""",
    "a target network in a file of its own": TARGET + """
for name, net in {"model.pt": model, "target.pt": target}.items():
    torch.save(net.state_dict(), name)
""",
    "a target network in the validation loss": TARGET + """
with torch.no_grad():
    (model.eval()(inputs[480:]) - target.eval()(inputs[480:])).pow(2).mean()
""",
    "a summary with an empty entry": TRAINED + """
torch.save({"size": sum(each.numel() for each in model.state_dict().values()), "extra": {}}, "summary.pt")
""",
    "a temperature that is saved as a number": SCORE + """
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = torch.ones(())
    def forward(self, x):
        return x / self.temperature
model.append(Scale())
for x, y in batches[:8]:
    train_on(x, y)
    model[3].temperature *= 0.9
score(model)
torch.save({"model": model.state_dict(), "temperature": model[3].temperature.item()}, "a.pt")
""",
    "one tower for two views": """
class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        tower = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))
        self.views = nn.ModuleDict({"left": tower, "right": tower})
    def forward(self, x):
        return self.views["left"](x) + self.views["right"](x + 0.1 * torch.randn_like(x))
model = Siamese()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
""" + TRAINED,
    "sampling at another temperature between the epochs of PPO": """
for x, y in batches[:3]:
    with torch.no_grad():
        logits = model(x)
        actions = torch.multinomial(logits.softmax(1), 1)
        old, advantage = logits.log_softmax(1).gather(1, actions), (actions == y[:, None]).float() - 0.3
    for _ in range(3):
        ratio = (model(x).log_softmax(1).gather(1, actions) - old).exp()
        optimizer.zero_grad()
        (-torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()).backward()
        optimizer.step()
        with torch.no_grad():
            torch.multinomial((model(torch.randn(8, 8)) / 0.3).softmax(1), 1)
""",
}  # fmt: skip


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_silent(CORRECT[name])
