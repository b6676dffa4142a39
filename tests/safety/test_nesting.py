"""A `watch()` block inside another works, and the outer one sees what it would without it."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from patched import snapshot
from programs import LOOP, UNCLEARED, alarms, execute

import gradsleuth

CLEARING = "loop/gradients-not-cleared"


def rules(run):
    return [finding.rule for finding in run.findings]


def reasons(run):
    return {each.rule: each.reason for each in run.not_checked}


def watch(**options):
    return gradsleuth.watch(**{"quiet": True, "select": ["loop", "update"]} | options)


def test_both_blocks_have_the_finding_and_it_is_shown_once(capsys):
    execute(LOOP)
    before = snapshot()
    with watch(quiet=False) as outer:
        execute("train_on(*batches[0])")
        with watch(quiet=False) as inner:
            execute(UNCLEARED)
            assert rules(inner) == [CLEARING]
        execute(LOOP)
    assert rules(outer) == rules(inner) == [CLEARING]
    assert "watched 40 backward passes" in str(inner) and "watched 81 backward passes" in str(outer)
    assert capsys.readouterr().err.count("gradsleuth: 1 error") == 1
    assert snapshot() == before


def test_a_block_around_a_part_of_each_step_draws_no_alarm():
    code = """
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    for x, y in batches:
        optimizer.zero_grad()
        with watch():
            loss_fn(model(x), y).backward()
        optimizer.step()
        scheduler.step()
    """
    with watch(select=()) as outer:
        execute(code, watch=watch)
    assert not alarms(outer) and not outer.internal_errors
    assert "watched 40 backward passes and 40 optimizer steps" in str(outer)


@pytest.mark.parametrize(("options", "ending"), [({"steps": 5}, "5 backward passes"), ({"stop_on": "error"}, CLEARING)])
def test_the_inner_blocks_limit_leaves_only_that_block(options, ending):
    with watch() as outer:
        execute(LOOP)
        with watch(**options) as inner:
            execute(UNCLEARED + "raise KeyError")
        execute(LOOP)
    assert "stopped early" in str(inner) and ending in str(inner)
    assert "stopped early" not in str(outer)


def test_the_outer_blocks_limit_leaves_both():
    with watch(steps=5) as outer:
        with watch(steps=30):
            execute(LOOP)
        pytest.fail("the outer block went on")
    assert "watched 5 backward passes" in str(outer)


def test_what_the_inner_block_cannot_check_is_listed():
    with watch(select="loop"):
        execute(UNCLEARED)
        with watch() as inner:
            execute(LOOP)
    assert not inner.findings
    assert reasons(inner)[CLEARING] == "the outer block has reported it already"
    assert reasons(inner)["update/not-applied"] == "not selected by the outer block"


def test_the_inner_block_passes_only_on_its_own_evidence():
    with watch(select=()) as outer:
        execute("for x, y in torch.utils.data.DataLoader(batches, None):\n    train_on(x, y)")
        before = {each.rule: each for each in outer.coverage if each.status == "passed"}
        with watch(select=()) as idle:
            pass
        with watch(select=()) as inner:
            execute("train_on(*batches[0])")
        unchanged = [each.rule for each in outer.coverage if before.get(each.rule) == each]
    assert (idle.verdict, inner.verdict) == ("unknown", "partial")
    assert {reasons(inner)[rule] for rule in unchanged} == {"all of its evidence is from before this block"}


def test_threads_that_each_open_a_block_leave_pytorch_as_it_was():
    both = Barrier(2)

    def work(trains):
        both.wait()
        with watch() as run:
            both.wait()
            execute("for x, y in batches[:4]:\n    train_on(x, y)" * trains)
            both.wait()
        return run

    execute(LOOP)
    before = snapshot()
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(work, range(2)))
    assert not any(run.findings or run.internal_errors for run in runs)
    assert snapshot() == before
