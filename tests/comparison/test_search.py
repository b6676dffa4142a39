"""The search among the changes between two versions, on unconfined forks. test_git.py has the real command."""

from recording import words
from revisions import searched

LEFT, RIGHT = "        self.left = nn.Linear(8, 3)\n", "        self.right = nn.Linear(8, 3)\n"
OLD = {
    "train.py": """\
import random
import torch
from torch.utils.data import DataLoader, TensorDataset
from net import Net

rate = float(open("config.yaml").readline().split()[1])
x = torch.randn(256, 8) * random.uniform(1, 2)
y = x[:, :3].argmax(1)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=rate)
for epoch in range(2):
    for a, b in DataLoader(TensorDataset(x[:192], y[:192]), 16, shuffle=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(a + torch.randn_like(a) / 10), b)
        loss.backward()
        optimizer.step()
with torch.no_grad():
    right = (model(x[192:]).argmax(1) == y[192:]).sum().item()
print(f"accuracy {right / 64:.3f}")
""",
    "net.py": f"""\
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
{LEFT}{RIGHT}
    def forward(self, x):
        return self.left(nn.functional.dropout(x, 0.1)) + self.right(x).tanh()
""",
    "config.yaml": "rate: 0.1\nname: first\n",
}
REFACTOR = [
    (LEFT + RIGHT, RIGHT + LEFT),
    ("self.left", "self.linear"),
    ("model = ", "torch.manual_seed(5)\nmodel = "),
    ("range(2):\n", "range(2):\n    list(DataLoader(x, 64, shuffle=True))\n"),
    ("name: first", "name: second"),
]
ONE_EPOCH = {name: text.replace("range(2)", "range(1)") for name, text in OLD.items()}


def edited(*pairs, files=OLD):
    for old, new in pairs:
        files = {name: text.replace(old, new) for name, text in files.items()}
    return files


def causes(result):
    places = (each.places[1] for each in result.processes[0].differences)
    return [(place.file.rpartition("/")[2], place.source.strip()) for place in places]


def test_a_refactor_of_an_unseeded_program_is_identical_even_when_it_is_cut_short(tmp_path):
    endless = ("range(2)", "range(10**6)"), ("(x[:192], y[:192]), 16", "(x[:192], y[:192]), 8")
    evaluates = ("with torch.no_grad():\n    right", "    with torch.no_grad():\n        right")
    old, new = (edited(*endless, evaluates, files=files) for files in (OLD, edited(*REFACTOR)))
    result = searched(tmp_path, old, new, {"SECONDS": 0, "LAST_SECONDS": 0})
    assert result.processes[0].verdict == "identical" and result.starts == 2, words(result)
    assert result.processes[0].steps == (20, 20) and result.processes[0].evaluations == 1
    assert "nothing that matters differs" in words(result) and "stopped early" in words(result)


def test_each_change_that_matters_is_found_among_others(tmp_path):
    new = edited(("0.1\nname: first", "0.001\nname: second"), ("right / 64", "right / 192"), files=ONE_EPOCH)
    result = searched(tmp_path, ONE_EPOCH, new)
    assert sorted(causes(result)) == [
        ("config.yaml", "rate: 0.001"),
        ("train.py", 'print(f"accuracy {right / 192:.3f}")'),
    ]
    assert result.processes[0].harmless == ["no difference: config.yaml:2"]


def test_a_late_step_is_recorded_unasked(tmp_path):
    late = "if epoch:\n            loss = loss + model.left.weight.square().sum()\n        loss.backward()"
    result = searched(tmp_path, OLD, edited(("loss.backward()", late)))
    assert causes(result) == [("train.py", "loss = loss + model.left.weight.square().sum()")], words(result)
    assert (result.processes[0].parting.step, result.processes[0].parting.operator) == (13, "aten.pow")


def test_no_change_is_blamed_for_what_the_program_does_not_repeat(tmp_path):
    signs = "torch.tensor(random.SystemRandom().choices((-1, 1), k=2048)).view(256, 8)"
    old = edited(("random.uniform(1, 2)", signs), ("with torch", "raise SystemExit\nwith torch"), files=ONE_EPOCH)
    result = searched(tmp_path, old, edited(("first", "second"), files=old))
    assert result.diverged and not any(each.changes for each in result.processes[0].differences), words(result)
    assert "two runs of A differ too" in words(result)
