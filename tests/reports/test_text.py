from dataclasses import replace

import pytest

from gradsleuth.facts.findings import Finding, Place, Severity, Summary
from gradsleuth.record.state import Process, Record
from gradsleuth.reports import terminal, text

FINDING = Finding(
    "update/not-applied",
    Severity.ERROR,
    "hidden[0].weight did not change",
    "step it",
    20,
    "key",
    Place("/project/train.py", 141, source="    optimizer.step()  # [bold]"),
    (Place("/elsewhere/model.py", 9, "made here", "w = make()"),),
    details=("gradient norm 0.3",),
)
EXPECTED = """\
error[update/not-applied]: hidden[0].weight did not change
   --> train.py:141
141 |     optimizer.step()  # [bold]
    = gradient norm 0.3
   --> /elsewhere/model.py:9  made here
  9 | w = make()
    = fix: step it
"""
SUMMARY = """\
gradsleuth: no problems found
  watched 40 backward passes and 20 optimizer steps
  measured gradients and weights in 12 backward passes, and recorded 6 of them operator by operator
  3 of 4 parameter tensors received gradients, and 2 of those changed
  compared PyTorch's results with a reference for 161 of 166 combinations of operator, dtype, layout and size
  the loss passed to backward() {} went from 2.5 to 0.5 (means of the first and last few steps)
  no step was timed: gradsleuth times only the steps that it does not inspect, so run more steps
  1 rule: 1 passed, 0 not applicable, 0 not checked; `gradsleuth report --coverage` lists them
  `gradsleuth check` also tests the training step by experiment, for faults that watching cannot show
"""


def test_a_finding_reads_like_a_compilers_diagnostic():
    assert text.plain(text.diagnostic(FINDING, "/project")) == EXPECTED


@pytest.mark.parametrize(("file", "place"), [("/project/train.py", "at train.py:27"), (None, "on line 27")])
def test_the_summary_says_what_it_counts_and_where_the_loss_is(file, place):
    summary = Summary(40, 20, 12, 6, 4, 3, 2, 2.5, 0.5, 27, 1, "completed", 166, 161, loss_file=file)
    record = Record(
        [Process(summary=summary, lists_checked_rules=False)],
        command=["python"],
        directory="/project",
        rules=["loop/missing-step"],
        status=0,
    )
    assert text.plain(text.report(record)) == SUMMARY.format(place)


def test_the_terminal_neither_wraps_nor_reads_brackets_as_markup(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    terminal.show(text.diagnostic(FINDING, "/project"), stderr=True)
    assert capsys.readouterr().err == EXPECTED


@pytest.mark.parametrize(
    ("change", "repeated"),
    [
        ({"step": 40, "details": ("gradient norm 1.2e-05",), "message": "hidden[0].weight is still there"}, False),
        ({"details": ("gradient norm 0.3", "it is not contiguous")}, True),
        ({"fix": "step it earlier"}, True),
        ({"explains": ("the loss is flat",)}, True),
        ({"key": "another"}, True),
    ],
)
def test_a_finding_that_was_shown_is_repeated_in_full_only_if_more_than_its_figures_changed(change, repeated):
    later = replace(FINDING, **change)
    closing = text.plain(text.report(Record([Process({later.key: later})]), [FINDING]))
    assert later.message in closing and ("fix:" in closing) == repeated
