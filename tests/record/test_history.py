"""A later run says which findings are fixed, new or still there, and calls none fixed without the evidence."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from programs import LOOP, UNCLEARED
from recording import record as record_program

from gradsleuth.facts.findings import CopyChanges, Finding, Place, RuleCoverage, Severity, Status, Summary
from gradsleuth.facts.series import LayerReadings
from gradsleuth.record import folders, history, liveness, writer
from gradsleuth.record.entries import EARLIER_FILE, EXPERIMENT_FILES
from gradsleuth.record.reader import Reader
from gradsleuth.record.trace_writer import TraceWriter
from gradsleuth.reports import html, json_report, text

RULE, OTHER, EXPERIMENT = "loop/one", "loss/other", "data/tested"


def finding(line=10, source="optimizer.step()", rule=RULE, message="the norm is 3.5", file="/p/train.py", **more):
    found = Finding(rule, Severity.ERROR, message, "", 30, f"{rule}@{file}:{line}", Place(file, line, "", source))
    return dataclasses.replace(found, **more)


def run(parent, *findings, command=("python", "train.py"), steps=40, ending="completed", status=0, **more):
    """Write the record of a run in which every rule without a finding passes, and return it with its comparison."""
    folder, skipped = folders.create(parent), more.get("skipped", [])
    rules = [each for each in (RULE, OTHER) if each not in skipped]
    writer.begin_run(folder, [*command], rules, skipped, owner=more.get("owner"))
    history.begin(folder)
    statuses = dict.fromkeys([*rules, EXPERIMENT], Status.PASSED) | {each.rule: Status.FOUND for each in findings}
    coverage = [RuleCoverage(*each, "its reason") for each in (statuses | more.get("statuses", {})).items()]
    process = writer.Writer(folder)
    process.findings([each for each in findings if each.rule != EXPERIMENT])
    process.status(Summary(steps, steps, ending=ending, ignored=more.get("ignored", 0)), coverage[:-1])
    if "rank" in more:
        process.rank(*more["rank"])
    if "trained" in more:
        TraceWriter(folder, None).layers(LayerReadings(1, 1, {0: 1.0}), {0: more["trained"]})
    if more.get("check"):
        process.figures(CopyChanges(epochs_cut_after=more.get("cut")))
        tester = writer.Writer(folder, files=EXPERIMENT_FILES)
        tester.findings([each for each in findings if each.rule == EXPERIMENT])
        tester.experiments(coverage[-1:])
        writer.plan_experiments(folder, [EXPERIMENT], [])
    if status is not None:
        writer.end_run(folder, status)
    record = Reader(folder).read()
    history.compare(record, folder)
    return record


def changes(record):
    return [(each.status, each.finding.location.line) for each in record.earlier.changes]


def test_every_report_says_what_is_fixed_new_and_still_there(tmp_path):
    first = run(tmp_path, finding(), finding(20, "loss = f(x)", OTHER, "<b> is 2"), command=["python", "train.py", "a"])
    assert first.earlier is None and "Since" not in text.plain(text.report(first))
    record = run(tmp_path, finding(14, message="the norm is 7e-3"), finding(30, "clip(weights)", message="no clipping"))
    words, page = text.plain(text.report(record)), html.of_run(record, {})
    for shown in (words, page):
        assert "1 fixed, 1 new, 1 still there" in shown and "arguments differ: `a` then, and none now" in shown
    assert "fixed        loss/other at /p/train.py:20: <b> is 2" in words and "&lt;b&gt; is 2" in page
    earlier = json.loads(json_report.render(record))["earlier"]
    assert earlier["arguments_differ"] and earlier["arguments"] == ["a"]
    statuses = [(each["status"], each["location"]["line"]) for each in earlier["findings"]]
    assert statuses == [("still_there", 14), ("new", 30), ("fixed", 20)]
    assert changes(run(tmp_path)) == [("fixed", 14), ("fixed", 30)]
    assert changes(run(tmp_path)) == []


@pytest.mark.parametrize(
    "later",
    [
        finding(50, "  optimizer.step( )  # moved", message="other words"),
        finding(50, "self.optimizer.step()", message="other words"),
        finding(50, "update()", message="the norm is 1,200", file="/p/engine.py"),
        finding(50, "update()", message="other words", subjects=("fc.weight", "fc.bias")),
        finding(10, "update()", message="other words"),
    ],
)
def test_a_finding_is_the_same_after_an_edit_that_leaves_the_fault(tmp_path, later):
    run(tmp_path, finding(subjects=("fc.weight",)))
    assert changes(run(tmp_path, later)) == [("still_there", later.location.line)]


def test_of_two_alike_findings_the_right_one_is_fixed(tmp_path):
    run(tmp_path, finding(10, "first.step()"), finding(12, "second.step()"))
    assert changes(run(tmp_path, finding(10, "second.step()"))) == [("still_there", 10), ("fixed", 10)]


def test_a_symptom_is_still_there_under_its_cause_and_after_it(tmp_path):
    run(tmp_path, finding())
    cause = finding(20, "loss = f(x)", OTHER, "the cause", explains=("the norm is 9",))
    assert changes(run(tmp_path, cause, statuses={RULE: Status.FOUND})) == [("new", 20), ("still_there", 10)]
    assert changes(run(tmp_path, finding())) == [("still_there", 10), ("fixed", 20)]


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        ({"skipped": [RULE]}, "not selected"),
        ({"statuses": {RULE: Status.NOT_CHECKED}}, "its reason"),
        ({"statuses": {RULE: Status.NOT_APPLICABLE}}, "does not apply"),
        ({"statuses": {RULE: Status.FOUND}, "ignored": 1}, "comment"),
        ({"statuses": {RULE: Status.FOUND}}, "still found"),
        ({"ending": "crashed", "status": 1}, "failed"),
        ({"status": 3}, "failed"),
        ({"ending": "running", "status": -9}, "killed"),
        ({"ending": "running"}, "unfinished"),
        ({"ending": "running", "status": None}, "has not reached its end"),
        ({"steps": 29, "ending": "stopped"}, "found at step 30, and this run ended at step 29"),
        ({"steps": 29}, "found at step 30"),
        ({"steps": 0}, "no training"),
        ({"rank": (0, 2)}, "lacks a rank"),
        ({"check": True, "cut": 20}, "cut short after step 20"),
    ],
)
def test_nothing_is_fixed_by_a_run_that_could_not_have_found_it(tmp_path, later, reason):
    run(tmp_path, finding())
    (change,) = run(tmp_path, **later).earlier.changes
    assert change.status == "not_checked_again" and reason in change.detail
    is_dropped = reason in ("does not apply", "comment")
    assert changes(run(tmp_path)) == ([] if is_dropped else [("fixed", 10)])


def test_a_run_that_is_interrupted_after_the_step_is_evidence(tmp_path):
    run(tmp_path, finding())
    assert changes(run(tmp_path, ending="stopped", status=-2)) == [("fixed", 10)]


def test_only_a_check_fixes_what_only_a_check_has_found(tmp_path):
    run(tmp_path, finding())
    both = finding(), finding(20, "loss = f(x)", OTHER), finding(30, "pad(x)", EXPERIMENT)
    checked = run(tmp_path, *both, check=True)
    assert [each.detail for each in checked.earlier.changes] == ["", "", "the earlier run did not check this"]
    assert changes(run(tmp_path)) == [("fixed", 10), ("not_checked_again", 20), ("not_checked_again", 30)]
    assert changes(run(tmp_path, check=True, steps=30)) == [("fixed", 20), ("fixed", 30)]


def test_a_finding_that_is_never_checked_again_is_forgotten(tmp_path):
    run(tmp_path, finding())
    counts = [len(changes(run(tmp_path, skipped=[RULE]))) for _ in range(history.MAX_UNCHECKED_RUNS + 1)]
    assert counts == [1] * history.MAX_UNCHECKED_RUNS + [0]


def test_a_model_that_was_not_trained_is_not_fixed_until_its_line_changes(tmp_path):
    (file := tmp_path / "train.py").write_text("model = Wide()\n")
    run(tmp_path, finding(1, "model = Wide()", file=str(file), subjects=("wide.weight",)), trained="wide.weight")
    assert changes(run(tmp_path, trained="deep.weight")) == [("not_checked_again", 1)]
    file.write_text("model = Deep()\n")
    assert changes(run(tmp_path, trained="deep.weight")) == [("fixed", 1)]


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("python train.py", "/env/bin/python3.12 -u ./train.py --lr 1", True),
        ("python train.py", "python -m torch.distributed.run --nproc-per-node 2 train.py", True),
        ("python -m pkg.train a.py", "torchrun -m pkg.train b.py", True),
        ("trainer fit --lr 1", "trainer fit --lr 2", True),
        ("python train.py", "python other/train.py", False),
        ("python -m pkg.train a.py", "python -m pkg.tune a.py", False),
        ("python -c one", "python -c two", False),
        ("python -", "python -", False),
    ],
)
def test_which_commands_run_the_same_script(tmp_path, first, second, is_same):
    run(tmp_path, finding(), command=first.split())
    assert (run(tmp_path, command=second.split()).earlier is not None) == is_same


def test_a_run_that_is_still_going_is_not_an_earlier_one(tmp_path):
    run(tmp_path, finding())
    run(tmp_path, finding(20, "loss = f(x)", OTHER), ending="running", status=None, owner=liveness.this_process())
    assert changes(run(tmp_path)) == [("fixed", 10)]


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]\n", b'{"kind": "run", "format": 99}\n', b'{"kind": "run"}\n'])
@pytest.mark.parametrize("name", ["run.jsonl", EARLIER_FILE])
def test_a_damaged_earlier_record_does_no_harm(tmp_path, name, content):
    run(tmp_path, finding())
    run(tmp_path, finding())
    (folders.find(tmp_path) / name).write_bytes(content)
    assert changes(run(tmp_path)) == [("fixed", 10)]


@pytest.mark.parametrize("sample", sorted((Path(__file__).parent / "samples").iterdir()), ids=lambda path: path.name)
def test_a_released_record_can_be_the_earlier_one(tmp_path, sample):
    old = Reader(Path(shutil.copytree(sample, tmp_path / "20200101-000000"))).read()
    record = run(tmp_path, command=["python", history.split_command(old.command, old.directory)[0]])
    statuses = {each.finding.key: each.status for each in record.earlier.changes}
    assert {statuses[each.key] for each in old.findings} == {"not_checked_again"}


def test_a_real_fault_is_still_there_when_it_moves_and_fixed_when_it_is_mended(tmp_path, monkeypatch):
    begin_run = writer.begin_run
    monkeypatch.setattr(writer, "begin_run", lambda folder, *more: (begin_run(folder, *more), history.begin(folder)))
    statuses = []
    for code in (UNCLEARED, "\n\nbatches.reverse()\n" + UNCLEARED, LOOP):
        folder = record_program(tmp_path, code, ("loop/gradients-not-cleared",), deep=False)
        writer.end_run(folder, 0)
        history.compare(record := Reader(folder).read(), folder)
        statuses.append(record.earlier and [each.status for each in record.earlier.changes])
    assert statuses == [None, ["still_there"], ["fixed"]]
