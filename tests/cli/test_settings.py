"""`[tool.gradsleuth]`, the flags that override it, and the comments that suppress findings."""

import codecs
import json

import pytest
from programs import IMPORTS, PRELUDE, alarms, run_with_report, watched

import gradsleuth
from gradsleuth import _project
from gradsleuth.cli import run as run_command
from gradsleuth.cli.main import main
from gradsleuth.rules import catalogue

NO_STEP = "for x, y in batches:\n    optimizer.zero_grad()\n    loss_fn(model(x), y).backward(){}\n"
TABLE = '# réglages\n[tool.gradsleuth]\nignore = ["data"]\nfail-on = "error"\nsteps = 7\njson = "out/é.json"\n'


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """Return a function that gives what `gradsleuth run` would start with, in a subfolder of the project."""
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    calls = []
    monkeypatch.setattr(run_command, "watch", lambda _, *given: calls.append(given) or (0, False))

    def choose(table, *flags):
        (tmp_path / "pyproject.toml").write_text(table, encoding="utf-8")
        with pytest.raises(SystemExit) as left:
            main(["run", *flags, "train.py"])
        return calls.pop() if left.value.code == 0 else None

    return choose


def test_the_table_sets_the_options(chosen, tmp_path):
    settings, _, files, fail_on = chosen(TABLE)
    assert (settings.steps, fail_on, files.json) == (7, "error", tmp_path / "out" / "é.json")
    assert set(catalogue.rules()) - set(settings.rules) == set(catalogue.matching("data"))


def test_flags_override_the_table(chosen):
    settings, _, _, fail_on = chosen(TABLE, "--steps", "3", "--fail-on", "never", "--select", "DATA/Input_Scale")
    assert (settings.steps, fail_on, settings.rules) == (3, None, ("data/input-scale",))
    assert chosen("[tool.gradsleuth]\ndeep = false", "--deep")[0].deep
    assert chosen("[tool.gradsleuth]\ndeep-at = [5, '8-9']")[0].deep_at == (5, 8, 9)
    assert not chosen("[tool.gradsleuth]\ndeep-at = 5\naudit = 'all'", "--no-deep")[0].audit


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ignroe = []", "no key 'ignroe'; did you mean 'ignore'?"),
        ("ignore = ['mising-step']", "did you mean 'missing-step'?"),
        ("fail-on = 'warnings'", "did you mean 'warning'?"),
        ("steps = true", "steps takes a whole number, not true"),
        ("select = [1]", "select takes a list of names"),
        ("steps = ", "line 2"),
    ],
)
def test_a_mistake_is_named_with_its_file(chosen, capsys, line, words):
    assert chosen(f"[tool.gradsleuth]\n{line}\n") is None
    output = capsys.readouterr().err
    assert words in output and "pyproject.toml" in output and output.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_bytes(
        TABLE.replace("\n", "\r\n").replace("fail-on", "Fail_On").encode(encoding)
    )
    assert _project.settings(tmp_path) == {
        "ignore": ["data"],
        "fail-on": "error",
        "steps": 7,
        "json": tmp_path / "out" / "é.json",
    }


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "latin-1"])
def test_a_file_that_is_not_utf_8_is_refused_with_a_remedy(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_bytes(TABLE.encode(encoding))
    with pytest.raises(ValueError, match=r"pyproject.toml: the file is not UTF-8 \(see line 1\).*save it as UTF-8"):
        _project.settings(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_without_the_table_is_skipped(tmp_path, encoding):
    (tmp_path / "sub").mkdir()
    (tmp_path / "pyproject.toml").write_text("[tool.gradsleuth]\nsteps = 7")
    (tmp_path / "sub" / "pyproject.toml").write_text("[not toml", encoding=encoding)
    assert _project.settings(tmp_path / "sub") == {"steps": 7}


def test_watch_takes_its_rules_from_the_project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.gradsleuth]\nignore = 'loop'")
    monkeypatch.chdir(tmp_path)
    unselected = [entry.rule for entry in gradsleuth.watch().not_checked if entry.reason == "not selected"]
    assert unselected == catalogue.matching("loop")
    assert alarms(watched(NO_STEP.format(""), select="missing-step"))


@pytest.mark.parametrize(
    "ending",
    [
        "  # gradsleuth: ignore[loop/missing-step]",
        "  # noqa  # GradSleuth: Ignore[data, Missing-Step] on purpose",
        "  # gradsleuth: ignore",
        "; print(\n        end='',\n    )  # gradsleuth: ignore[loop]",
    ],
)
def test_a_comment_suppresses_a_finding_and_the_summary_says_so(ending):
    run = watched(NO_STEP.format(ending))
    assert not alarms(run)
    assert "1 finding suppressed" in str(run)


@pytest.mark.parametrize(
    "ending", ["  # gradsleuth: ignore[data]", "; '# gradsleuth: ignore'", "\n    pass  # gradsleuth: ignore"]
)
def test_other_comments_suppress_nothing(ending):
    assert [finding.rule for finding in alarms(watched(NO_STEP.format(ending)))] == ["loop/missing-step"]


def test_a_misspelt_comment_gets_the_nearest_rule():
    (finding,) = alarms(watched(NO_STEP.format("  # gradsleuth: ignore[mising-step]")))
    assert "did you mean 'missing-step'?" in finding.details[-1]


def test_scripts_as_people_save_them(tmp_path):
    """One program imports all the scripts, since each start takes seconds."""
    code = "# one\n" + IMPORTS + PRELUDE + NO_STEP.format("  # é") + "\f\n"
    forms = {
        "clean": code.encode(),
        "marked": codecs.BOM_UTF8 + code.replace("\n", "\r\n").encode(),
        "declared": code.replace("# one", "# -*- coding: latin-1 -*-").encode("latin-1"),
    }
    folder = tmp_path / "mes données"
    folder.mkdir()
    for name, data in forms.items():
        (folder / f"{name}.py").write_bytes(data)
    (folder / "all é.py").write_text(f"import {', '.join(forms)}")
    result, report = run_with_report(tmp_path, "--out", "mes runs", folder / "all é.py")
    places = [json.dumps({**finding["location"], "file": ""}) for finding in report["findings"]]
    assert len(places) == 3 and len(set(places)) == 1
    assert result.stderr.count("backward()  # é\n") >= 3
    assert "mes données/marked.py:" in result.stderr and "gradsleuth report 'mes runs/" in result.stderr
