"""gradsleuth's own errors are contained, and deep steps come when they should."""

import pytest
from programs import LOOP, execute, watched

import gradsleuth
from gradsleuth.analysis.loop.ledger import GradientLedger
from gradsleuth.capture.core import values
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.rules.loop.gradients_not_cleared import GradientsNotCleared


@pytest.mark.parametrize(
    ("owner", "name", "part", "unchecked"),
    [
        (GradientsNotCleared, "report", "loop/gradients-not-cleared", "loop/gradients-not-cleared"),
        (GradientLedger, "state", "analysis", "loop/missing-step"),
        (Recorder, "before", "tape", "gradient/dead-term"),
        (values, "read_norms", "capture", "update/not-applied"),
    ],
)
def test_an_internal_error_disables_its_component_and_training_goes_on(monkeypatch, owner, name, part, unchecked):
    code = "for x, y in batches:\n    loss_fn(model(x), y).backward()\n    optimizer.step()\n"
    expected = execute(code)["model"][0].weight
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    with gradsleuth.watch(quiet=True) as run:
        weight = execute(code)["model"][0].weight
    assert weight.equal(expected)
    assert [error.part for error in run.internal_errors] == [part]
    assert unchecked in {entry.rule for entry in run.not_checked}
    assert f"switched off {part}: ZeroDivisionError" in str(run)


LATE_DEAD_TERM = """
for step, (x, y) in enumerate(batches * 5, 1):
    optimizer.zero_grad()
    penalty = model[0].weight.square().sum()
    (loss_fn(model(x), y) + 0.01 * (penalty.detach() if 100 <= step < 110 else penalty)).backward()
    optimizer.step()
"""


def test_deep_at_records_steps_that_the_schedule_skips():
    assert not watched(LATE_DEAD_TERM).findings
    assert [finding.step for finding in watched(LATE_DEAD_TERM, deep_at=[101, 102]).findings] == [102]


def test_a_new_line_is_measured_however_late_it_comes():
    code = LOOP.replace("batches", "batches * 8") + "for x, y in batches:\n    loss_fn(model(x), y).backward()\n"
    (finding,) = watched(code + "    optimizer.step()\n").findings
    assert 320 < finding.step < 330


def test_most_steps_of_a_long_run_are_not_measured():
    run = watched(LOOP.replace("batches", "batches * 25"))
    measured = int(str(run).partition("measured gradients and weights in ")[2].split()[0])
    assert 10 <= measured < 100


def test_a_long_evaluation_between_steps_does_not_fill_the_tape():
    code = """
for x, y in batches[:4]:
    loss = loss_fn(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    with torch.no_grad():
        for _ in range(7000):
            model(x)
"""
    assert "gradient/dead-term" not in {entry.rule for entry in watched(code).not_checked}


def test_a_failed_program_is_not_called_healthy():
    with pytest.raises(KeyError), gradsleuth.watch(quiet=True) as run:
        execute(LOOP + "raise KeyError")
    assert "the program failed" in str(run)
    assert "no problems found" not in str(run)
