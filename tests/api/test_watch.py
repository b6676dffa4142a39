"""`gradsleuth.watch()`, as a user calls it."""

import pytest
from patched import snapshot
from programs import LOOP, UNCLEARED, execute, status, watched

import gradsleuth


@pytest.mark.parametrize("code", [LOOP, "train_on(*batches[0])", "model(inputs)\nraise KeyError"])
def test_every_patch_is_undone(code):
    execute(LOOP)  # PyTorch patches a little of itself on first use.
    before = snapshot()
    try:
        with gradsleuth.watch(quiet=True):
            assert snapshot() != before
            execute(code)
    except KeyError:
        assert "raise" in code
    assert snapshot() == before


def test_findings_are_there_inside_the_block_and_go_to_stderr(capsys):
    with gradsleuth.watch() as run:
        execute(UNCLEARED)
        assert [finding.rule for finding in run.findings] == ["loop/gradients-not-cleared"]
        assert "error[loop/gradients-not-cleared]" in capsys.readouterr().err
    out, err = capsys.readouterr()
    assert not out
    assert "gradsleuth: 1 error" in err


def test_a_healthy_run_says_so_with_evidence():
    run = watched(LOOP * 5)
    report = str(run)
    assert run.verdict == "clean" and "no problems found" in report, report
    assert "4 of 4 parameter tensors received gradients, and 4 of those changed" in report


def test_the_verdict_and_the_coverage_are_current_inside_the_block():
    with gradsleuth.watch(quiet=True) as run:
        assert run.verdict == "unknown"
        scope = execute(LOOP * 5)
        assert run.verdict == "partial" and "watched 200 backward passes" in str(run)
        assert status(run, "loop/gradients-not-cleared")[0] == "passed"
        exec(UNCLEARED, scope)
        assert (run.verdict, status(run, "loop/gradients-not-cleared")[0]) == ("problems", "found")


def test_a_model_that_does_not_learn_is_the_headline():
    run = watched("optimizer.param_groups[0]['lr'] = 1e-5\n" + LOOP * 2)
    assert run.verdict == "partial" and "gradsleuth: partial result: the model is not learning" in str(run)


def test_a_block_that_never_trains_says_so():
    run = watched("model(inputs)")
    assert "no training was seen" in str(run)
    assert {entry.reason for entry in run.not_checked} == {"no training ran"}


def test_objects_built_before_the_block_are_watched():
    scope = execute("")
    with gradsleuth.watch(quiet=True) as run:
        exec(UNCLEARED, scope)
    assert [finding.rule for finding in run.findings] == ["loop/gradients-not-cleared"]


def test_steps_leaves_the_block():
    assert "watched 7 backward passes and 7 optimizer steps" in str(watched(LOOP + "raise KeyError", steps=7))


@pytest.mark.parametrize("options", [{"ignore": "loop"}, {"select": ["update", "dead-term"]}])
def test_rules_that_are_not_chosen_are_listed(options):
    run = watched(UNCLEARED, **options)
    assert not run.findings
    assert {entry.rule: entry.reason for entry in run.not_checked}["loop/gradients-not-cleared"] == "not selected"


def test_without_deep_steps_the_rules_that_need_them_say_so():
    run = watched(UNCLEARED, deep=False)
    assert run.findings
    assert {entry.rule: entry.reason for entry in run.not_checked}[
        "gradient/dead-term"
    ] == "no operators are recorded under --no-deep"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"select": "lop"}, "did you mean 'loop'"), ({"steps": 0}, "at least 1"), ({"deep_at": [0]}, "counted from 1")],
)
def test_misuse(options, cause):
    with pytest.raises(ValueError, match=cause):
        gradsleuth.watch(**options)


def test_one_block_cannot_be_entered_twice():
    with gradsleuth.watch(quiet=True) as run, pytest.raises(RuntimeError, match="twice"), run:
        pass
