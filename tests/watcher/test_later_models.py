"""Every model of a search is examined, and the summary says so when the budget does not allow that."""

import pytest
from programs import alarms, watched

from gradsleuth.capture.core import budget

SEARCH = """
class Net(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.body, self.head = faulty, nn.Linear(8, 16), nn.Linear(16, 3)
    def forward(self, x):
        hidden = self.body(x).tanh()
        return {faulty} if self.faulty else self.head(hidden)
for trial in range(12):
    model = Net(trial == 9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""
FAULTS = {
    "loss/squashed-twice": "self.head(hidden).softmax(1)",
    "gradient/no-gradient": "self.head(hidden.detach())",
    "model/samples-mix": "self.head(hidden.view(2, 16, 8).sum(0).repeat(1, 2))",
    "numerics/born-in-forward": "self.head(hidden.log())",
}


@pytest.mark.parametrize("rule", FAULTS)
def test_a_fault_in_the_tenth_model_is_found(rule, monkeypatch):
    monkeypatch.setitem(budget.LIMITS, budget.Work.SAMPLING, (600.0, 0.0))
    run = watched(SEARCH.format(faulty=FAULTS[rule]))
    assert [finding.rule for finding in alarms(run)] == [rule], str(run)
    assert any("self.faulty" in place.source for place in (alarms(run)[0].location, *alarms(run)[0].related)), str(run)


def test_models_and_lines_beyond_the_budget_are_named(monkeypatch):
    monkeypatch.setitem(budget.LIMITS, budget.Work.SAMPLING, (0.0, 0.0))
    later = "for x, y in batches:\n    optimizer.zero_grad()\n    loss_fn(model(x), y).backward()\n"
    run = watched(SEARCH.format(faulty="self.head(hidden)") + later)
    assert "11 of 12 models were not recorded" in str(run) and "was never measured" in str(run)


def test_a_new_optimizer_for_the_same_model_is_no_new_model(monkeypatch):
    monkeypatch.setitem(budget.LIMITS, budget.Work.SAMPLING, (0.0, 0.0))
    code = "for x, y in batches:\n    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n    train_on(x, y)\n"
    assert "models were not" not in str(watched(code))
