"""The pytest fixture, run inside a user's test suite."""

import xml.etree.ElementTree as ET

import pytest
from programs import environment, python

SUITE = """
import pytest, torch

@pytest.fixture
def model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3)

def train(model, step=True, batches=30):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(batches, 16, 4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        if step:
            optimizer.step()

def test_faulty(watched_training, model):
    train(model, step=False)

def test_healthy(watched_training, model):
    train(model)

@pytest.mark.gradsleuth(ignore="loop")
def test_ignored(watched_training, model):
    train(model, step=False)

@pytest.mark.gradsleuth(steps=5)
def test_short(watched_training, model):
    train(model)
    assert False

def test_own_failure(watched_training, model):
    train(model)
    assert 1 == 2

def test_idle(watched_training):
    pass

@pytest.mark.gradsleuth(fail_on="never")
def test_idle_and_allowed(watched_training):
    pass

def test_unwatched(model):
    train(model, step=False)
"""
UNRELATED = """
import sys
def test_little_is_loaded():
    loaded = {name for name in sys.modules if name.startswith(("torch", "gradsleuth"))}
    assert loaded == {"gradsleuth", "gradsleuth._imports", "gradsleuth._version", "gradsleuth._pytest_plugin"}
"""


def run_suite(folder, code):
    (folder / "test_suite.py").write_text(code)
    flags = "-p", "gradsleuth._pytest_plugin", "--strict-markers", "--junitxml", "results.xml"
    result = python(folder, "-m", "pytest", *flags, env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"))
    cases = ET.parse(folder / "results.xml").iter("testcase")
    return result.stdout, {case.get("name"): [(each.tag, each.get("message")) for each in case] for case in cases}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), SUITE)


def test_a_finding_fails_the_test_and_shows_the_report(suite):
    shown, results = suite
    ((outcome, message),) = results["test_faulty"]
    assert outcome == "failure" and "[loop/missing-step]" in message
    assert "--> test_suite.py:13" in shown


def test_other_tests_keep_their_outcome(suite):
    shown, results = suite
    assert [name for name, outcomes in results.items() if outcomes] == ["test_faulty", "test_own_failure", "test_idle"]
    assert "gradsleuth saw no training in this test" in results["test_idle"][0][1]
    assert results["test_own_failure"] == [("failure", "assert 1 == 2")]
    assert shown.count("gradsleuth: no training ran in this test") == 1


def test_a_suite_that_does_not_use_it_loads_next_to_nothing(tmp_path):
    assert run_suite(tmp_path, UNRELATED)[1] == {"test_little_is_loaded": []}
