from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.rules.folding import fold

EXPLAINS = {"cause": ["link"], "link": ["symptom"]}


def finding(rule, subjects=("w",), severity=Severity.WARNING, step=1):
    return Finding(rule, severity, f"about {rule}", "", step, rule, subjects=subjects)


def test_a_chain_folds_under_its_first_cause_in_any_order():
    (kept,) = fold([finding("symptom"), finding("link"), finding("cause", step=9)], EXPLAINS)
    assert kept.rule == "cause"
    assert kept.explains == ("about symptom", "about link")


def test_a_symptom_on_other_parameters_is_not_folded():
    assert len(fold([finding("cause"), finding("link", subjects=("v",))], EXPLAINS)) == 2


def test_a_note_hides_no_warning_and_errors_come_first():
    findings = [finding("cause", severity=Severity.NOTE), finding("link"), finding("other", severity=Severity.ERROR)]
    assert [each.rule for each in fold(findings, EXPLAINS)] == ["other", "link", "cause"]
