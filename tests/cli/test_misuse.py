"""A usage error gives one line and status 2, before the program starts."""

import pytest

from gradsleuth.cli.main import main


def call(*arguments):
    with pytest.raises(SystemExit) as leaving:
        main(list(arguments))
    return leaving.value.code


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run", "nothing to run"),
        ("run missing.py", "no such script: missing.py"),
        ("run sh train.sh", "gradsleuth run -- sh train.sh"),
        ("run -m no_such_module", "no module named no_such_module"),
        ("run -- no-such-command", "no-such-command was not found"),
        ("run .", "no __main__.py"),
        ("run --select loop/mising-step train.py", "did you mean 'loop/missing-step'"),
        ("run --select loop --ignore loop train.py", "nothing would be checked"),
        ("run --json nowhere/report.json train.py", "cannot write nowhere/report.json"),
        ("run --json . train.py", "cannot write ."),
        ("run --json train.py", "would overwrite train.py"),
        ("run --out train.py/runs train.py", "cannot keep the record in train.py/runs"),
        ("run --steps 0 train.py", "at least 1"),
        ("run --steps many train.py", "'many'"),
        ("run --deep-at 5-2 train.py", "'5-2'"),
        ("run --deep-at 5 --no-deep train.py", "both asked for and switched off"),
        ("run --frobnicate train.py", "--frobnicate"),
        ("report", "no run has been recorded"),
        ("report nowhere", "nowhere does not exist"),
        ("rule nonsense", "no rule or family is called 'nonsense'"),
        ("train.py", "gradsleuth run train.py"),
    ],
)
def test_misuse(tmp_path, monkeypatch, capfd, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('started')")
    assert call(*arguments.split()) == 2
    out, err = capfd.readouterr()
    assert not out
    assert cause in err
    assert err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_rule_lists_and_explains(capsys):
    assert not call("rule")
    assert "update/not-applied" in capsys.readouterr().out
    assert not call("rule", "missing-step")
    assert "Good:" in capsys.readouterr().out
