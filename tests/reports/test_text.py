from dataclasses import replace

import pytest

from gradsleuth.facts.findings import Finding, Place, Severity
from gradsleuth.record.state import Process, Record
from gradsleuth.reports import terminal, text

FINDING = Finding(
    "update/not-applied",
    Severity.ERROR,
    "hidden[0].weight did not change",
    "mend it",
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
    = fix: mend it
"""


def test_a_finding_reads_like_a_compilers_diagnostic():
    assert text.plain(text.diagnostic(FINDING, "/project")) == EXPECTED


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
        ({"fix": "mend it otherwise"}, True),
        ({"explains": ("the loss is flat",)}, True),
        ({"key": "another"}, True),
    ],
)
def test_a_finding_that_was_shown_is_repeated_in_full_only_if_more_than_its_figures_changed(change, repeated):
    later = replace(FINDING, **change)
    closing = text.plain(text.report(Record([Process({later.key: later})]), [FINDING]))
    assert later.message in closing and ("fix:" in closing) == repeated
