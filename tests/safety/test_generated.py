"""Generated programs: a correct one is silent and unchanged, and one fault put into it is found."""

import dataclasses

import pytest
from generating import FAULTS, examples, programs
from hypothesis import given
from programs import watched
from unharmed import assert_unharmed


@examples(usual=4, thorough=24)
@given(programs())
def test_a_correct_program_is_silent_and_bit_identical(program):
    assert_unharmed(program.code)


@pytest.mark.thorough
@examples(usual=2, thorough=3)
@given(programs().map(lambda program: dataclasses.replace(program, epochs=70)))
def test_so_is_a_long_one(program):
    assert_unharmed(program.code)


@examples(usual=4, thorough=24)
@given(programs(FAULTS))
def test_one_fault_is_found(program):
    run = watched(program.code)
    assert {finding.rule for finding in run.findings} & FAULTS[program.fault], str(run)
