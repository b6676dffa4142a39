"""Every rule's docstring is its manual page, and its examples do what it says."""

import graphlib
import re

import pytest
import rule_pages
import torch
from programs import alarms, on_device, outcome
from ranks import on_ranks

from gradsleuth.rules import catalogue

RULES = catalogue.rules()
EXAMPLES = {code: name for name, rule in RULES.items() for code in rule_pages.parts(rule.manual())[2:]}
NEED_RANKS = tuple(code for code, name in EXAMPLES.items() if name.startswith("distributed/"))
NEED_A_DEVICE = tuple(
    code for code in EXAMPLES if code not in NEED_RANKS and re.search(r"(?<![.\w])device\b(?!=)", code)
)


def run_example(code):
    """One that uses the name `device` runs on the simulator, in a child that all of them share. So with two ranks."""
    if code in NEED_RANKS:
        return on_ranks(NEED_RANKS)[code]
    return on_device("sim", NEED_A_DEVICE)[code] if code in NEED_A_DEVICE else outcome(code)


def overlapping_copies_smear():
    rows = torch.arange(128.0).view(16, 8)
    expected = rows[:, :-1].clone()
    rows[:, 1:] = rows[:, :-1]
    return not rows[:, 1:].equal(expected)


@pytest.mark.parametrize("name", RULES)
def test_bad_example_draws_this_finding_alone(name):
    if name == "kernel/overlapping-arguments" and not overlapping_copies_smear():
        pytest.skip("this torch copies correctly between views that overlap")
    title, _, bad, _ = rule_pages.parts(RULES[name].manual())
    run = run_example(bad)
    assert (run.error is not None) == ("raised" in title), run.error
    (finding,) = alarms(run) or run.findings
    assert finding.rule == name
    assert finding.location.file.startswith("/project/")
    assert finding.location.source and finding.fix and finding.details and finding.evidence


@pytest.mark.parametrize("name", RULES)
def test_good_example_draws_nothing(name):
    run = run_example(rule_pages.parts(RULES[name].manual())[3])
    assert not run.findings and run.error is None


def test_pages_are_up_to_date():
    on_disk = {path.name: path.read_text(encoding="utf-8") for path in rule_pages.FOLDER.iterdir()}
    assert on_disk == rule_pages.pages(), "run `make docs`"


def test_causes_name_real_rules_and_form_no_cycle():
    order = graphlib.TopologicalSorter(catalogue.symptoms()).static_order()
    assert set(order) == set(RULES)
