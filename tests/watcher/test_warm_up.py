"""Work before the first backward pass does not use up the deep steps."""

import pytest
from programs import LOOP, watched

from gradsleuth.capture.control import sampling
from gradsleuth.capture.core.budget import LIMITS, Work
from gradsleuth.capture.tape import recorder


@pytest.fixture(autouse=True)
def _short_tapes(monkeypatch):
    """Shorten the tapes, and make a full one count as costing as much as a full tape of the real length."""
    monkeypatch.setattr(sampling, "OPERATOR_SECONDS", sampling.OPERATOR_SECONDS * recorder.MAX_OPERATORS / 300)
    monkeypatch.setattr(recorder, "MAX_OPERATORS", 300)


def without_tapes(run):
    return {
        each.rule
        for each in run.not_checked
        if "operators" in each.reason or each.reason == "no step was recorded operator by operator"
    }


def test_acting_with_gradients_on_before_training_leaves_tapes_for_the_steps():
    assert not without_tapes(watched("for x in inputs[:200]:\n    model(x).argmax().item()\n" + LOOP))


def test_steps_that_are_too_long_say_so():
    assert "gradient/dead-term" in without_tapes(watched("model.extend(nn.Tanh() for _ in range(300))\n" + LOOP))


def test_a_later_stage_is_measured_although_the_first_has_used_up_the_budget(monkeypatch):
    monkeypatch.setitem(LIMITS, Work.SAMPLING, (0, 0))
    monkeypatch.setitem(LIMITS, Work.FIRST_UPDATES, (0, 10))
    stage = "model = nn.Linear(8, 3)\noptimizer = torch.optim.SGD([model.weight], lr=0.1)\n"
    run = watched(LOOP + stage + LOOP, ignore="kernel")
    assert [finding.rule for finding in run.findings] == ["update/not-in-optimizer"]
