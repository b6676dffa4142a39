import pytest
from programs import alarms, watched

from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.rules.folding import Reported, fold

EXPLAINS = {"cause": ["link"], "link": ["symptom"]}


def finding(rule, subjects=("w",), severity=Severity.WARNING, step=1):
    return Reported(Finding(rule, severity, f"about {rule}", "", step, rule, subjects=subjects))


def folded(*findings):
    return fold(findings, EXPLAINS, one_model=True)


def test_a_chain_folds_under_its_first_cause_in_any_order():
    (kept,) = folded(finding("symptom"), finding("link"), finding("cause", step=9))
    assert kept.rule == "cause"
    assert kept.explains == ("about symptom", "about link")


def test_a_symptom_on_other_parameters_is_not_folded():
    assert len(folded(finding("cause"), finding("link", subjects=("v",)))) == 2


def test_a_note_hides_no_warning_and_errors_come_first():
    findings = [finding("cause", severity=Severity.NOTE), finding("link"), finding("other", severity=Severity.ERROR)]
    assert [each.rule for each in folded(*findings)] == ["other", "link", "cause"]


def test_a_cause_is_as_severe_as_its_worst_symptom():
    (kept,) = folded(finding("cause"), finding("link", severity=Severity.ERROR))
    assert (kept.rule, kept.severity) == ("cause", "error")


TWO_MODELS = """
def build():
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    return net, torch.optim.SGD(net.parameters(), lr=0.1)
def train(parts, loss_of):
    for x, y in batches:
        parts[1].zero_grad()
        loss_of(parts[0], x, y).backward()
        parts[1].step()
def raw_scores(net, x, y):
    return nn.functional.nll_loss(net(x).tanh(), y)
def squashed(net, x, y):
    return loss_fn(net(x).softmax(1), y)
def swapped(net, x, y):
    return loss_fn(nn.functional.one_hot(y, 3).float(), net(x))
def diverging(net, x, y):
    return (50 * net(x) - 1).square().mean()
def dead(net, x, y):
    nn.init.constant_(net[0].bias, -100.0)
    return loss_fn(net(x), y)
def logarithm(net, x, y):
    return loss_fn(net(x).log(), y)
"""


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("pair", [("raw_scores", "diverging"), ("swapped", "logarithm"), ("squashed", "dead")])
def test_a_finding_on_one_model_never_absorbs_a_fault_in_another(pair, order):
    alone = [{each.rule for each in alarms(watched(TWO_MODELS + f"train(build(), {loss})"))} for loss in pair]
    together = watched(TWO_MODELS + "".join(f"train(build(), {loss})\n" for loss in pair[::order]))
    assert all(alone) and {each.rule for each in alarms(together)} == alone[0] | alone[1], str(together)
