"""One module in several slots, and layers that are built and lost."""

import textwrap

import pytest
from programs import watched

PROGRAM = """
class Net(nn.Module):
    def __init__(self, option=True):
        super().__init__()
{}
        self.head = nn.Linear(8, 3)
    def forward(self, x):
        return self.head({})
{}
model = Net()
{}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches[:2]:
    train_on(x, y)
"""
BLOCK = "nn.Sequential(nn.Linear(8, 8), nn.Tanh())"


def net(body, forward="self.body(x)", before="", after=""):
    return PROGRAM.format(textwrap.indent(body, " " * 8), forward, before, after)


PLAIN = f"self.body = {BLOCK}"
CASES = {
    "a multiplied list": ("warning", net(f"self.body = nn.Sequential(*3 * [{BLOCK}])  # here")),
    "batch normalisation": (
        "warning",
        net("bn = nn.BatchNorm1d(8)\nself.body = nn.Sequential(bn, nn.Linear(8, 8), bn)  # here"),
    ),
    "a named block": ("note", net(f"block = {BLOCK}\nself.body = nn.Sequential(*[block] * 3)  # here")),
    "tied on purpose": ("note", net(f"# The layers share weights.\nself.body = nn.Sequential(*[{BLOCK}] * 3)  # here")),
    "one activation": (None, net("act = nn.ReLU()\nself.body = nn.Sequential(act, nn.Linear(8, 8), act)")),
    "one name in a loop": ("warning", net(f"for _ in range(3):\n    self.body = {BLOCK}  # here")),
    "append after the loop": (
        "warning",
        net(f"self.body = nn.Sequential()\nfor _ in range(3):\n    block = {BLOCK}  # here\nself.body.append(block)"),
    ),
    "assigned and called twice": ("warning", net(f"{PLAIN}\n{PLAIN}  # here", "self.body(self.body(x))")),
    "assigned twice": ("note", net(f"{PLAIN}\n{PLAIN}  # here")),
    "a default": (None, net(f"{PLAIN}\nif option:\n    {PLAIN}")),
    "wrapped in a loop": (None, net(f"{PLAIN}\nfor _ in range(2):\n    self.body = nn.Sequential(self.body, {BLOCK})")),
    "a prototype": (None, net(f"self.body = nn.Sequential()\nfor _ in 'ab':\n    self.body += copy.deepcopy({BLOCK})")),
    "a new head": (None, net(PLAIN, after="model.head = nn.Linear(8, 3)")),
    "heads that are tried": (
        None,
        net(PLAIN, after="for _ in 'ab':\n    model.head = nn.Linear(8, 3)\n    model(inputs)"),
    ),
    "whole models": (None, net(PLAIN, before="for _ in range(3):\n    model = Net()")),
}


@pytest.mark.parametrize("name", CASES)
def test_structure(name):
    severity, code = CASES[name]
    run = watched(code, select="model/repeated-layer,model/discarded-layer")
    found = [(each.severity, each.location.source.endswith("# here")) for each in run.findings]
    assert found == ([(severity, True)] if severity else []), str(run)
