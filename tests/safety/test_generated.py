"""A correct generated program gets no alarm and keeps its results, and one fault that is put into it is found."""

import dataclasses

import pytest
from generating import FAULTS, examples, programs
from hypothesis import given
from programs import alarms, watched
from unharmed import assert_unharmed


@examples(12)
@given(programs())
def test_a_correct_program_is_silent_and_bit_identical(program):
    assert_unharmed(program.code)


@examples(2)
@given(programs().map(lambda program: dataclasses.replace(program, epochs=70)))
def test_a_long_correct_program_is_silent_and_bit_identical(program):
    assert_unharmed(program.code)


@examples(16)
@given(programs(FAULTS))
def test_one_fault_is_found(program):
    run = watched(program.code)
    assert {finding.rule for finding in run.findings} & FAULTS[program.fault], str(run)


LATE = """
for step, (x, y) in enumerate(batches * 25):
    late = step > 900
    if not (late and FAULT == "loop/gradients-not-cleared"):
        optimizer.zero_grad()
    loss = loss_fn(model(x), y) + 0.01 * (model[0].weight.square().sum() - 1e6 * (late and "numerics" in FAULT)).sqrt()
    loss.backward()
    if late and FAULT == "loop/zero-learning-rate":
        optimizer.param_groups[0]["lr"] = -1e-6
    optimizer.step()
"""


@pytest.mark.parametrize("rule", ["loop/gradients-not-cleared", "loop/zero-learning-rate", "numerics/born-in-forward"])
def test_a_fault_that_begins_late_on_the_same_lines_is_found(rule):
    run = watched(f"FAULT = {rule!r}\n{LATE}")
    assert rule in {finding.rule for finding in alarms(run)} and min(f.step for f in alarms(run)) > 900, str(run)
