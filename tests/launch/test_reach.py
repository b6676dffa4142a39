"""A launch script that changes the environment is reached where it can be, and is otherwise named as the cause."""

import json
import shlex
import shutil
import subprocess
import sys
import venv

import pytest
from programs import ROOT, UNCLEARED, command_line, run_with_report, script

from gradsleuth.launch import obstacles

# This prints whether gradsleuth waits for torch to be imported, and then what it must leave unchanged.
PROBE = """\
import sys
print(sum(type(each).__name__ == "ImportHook" for each in sys.meta_path))
print(sys.path, getattr(sys.modules.get("sitecustomize"), "MARK", None))
"""
LAUNCHER = "import os, subprocess, sys\n{}\n"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Return a Python that has gradsleuth's `.pth` file, as one does in which the wheel is installed."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    shutil.copy(ROOT / "src/gradsleuth/inject/gradsleuth.pth", next(folder.glob("lib/*/site-packages")))
    return str(folder / "bin" / "python")


@pytest.mark.parametrize(
    ("line", "hooks"),
    [
        ("{} probe.py", 1),
        ("export PYTHONPATH=.; {} probe.py", 1),
        ("env PYTHONPATH=src {} probe.py", 1),
        ("unset PYTHONPATH; {} probe.py", 1),
        ("{} passes.py", 1),
        ("{} assigns.py", 1),
        ("{} -I probe.py", 0),
        ("{} -E probe.py", 0),
    ],
)
def test_a_replaced_pythonpath_is_reached_and_nothing_else_changes(tmp_path, installed, line, hooks):
    (tmp_path / "src").mkdir()
    start = "subprocess.run([sys.executable, 'probe.py']"
    for name, code in {
        "probe.py": PROBE,
        "src/sitecustomize.py": "MARK = 'theirs'",
        "passes.py": LAUNCHER.format(start + ", env={**os.environ, 'PYTHONPATH': 'src'})"),
        "assigns.py": LAUNCHER.format(f"os.environ['PYTHONPATH'] = 'src'\n{start})"),
    }.items():
        (tmp_path / name).write_text(code)
    command = ["sh", "-c", line.format(shlex.quote(installed))]
    plain = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (plain.stdout[0], plain.stderr) == ("0", "")
    assert command_line(tmp_path, "run", "--", *command).stdout == str(hooks) + plain.stdout[1:]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export PYTHONPATH=src", "replaces PYTHONPATH"),
        ("PYTHONPATH=$PWD python train.py", "replaces PYTHONPATH"),
        ("os.environ['PYTHONPATH'] = 'src'", "replaces PYTHONPATH"),
        ("python3.11 -u -I train.py", "starts Python with -I, -E or -S"),
        ("subprocess.run([sys.executable, '-E', 'train.py'])", "starts Python with -I, -E or -S"),
        ("env -i python train.py", "clears the environment"),
        ("subprocess.run(command, env={'PYTHONPATH': 'src'})", "clears the environment"),
        ("docker run --gpus all image python train.py", "starts a program in a container"),
        ("cd work && sbatch job.sh", "starts a program in a container or on another machine"),
        ("export PYTHONPATH=src:$PYTHONPATH", None),
        ("export PYTHONPATH=${PYTHONPATH:-}:src", None),
        ("# export PYTHONPATH=src", None),
        ("python -u train.py -I 3", None),
        ("python -m Evaluate", None),
        ("agent = PPO(policy, env=env)", None),
    ],
)
def test_the_line_that_keeps_gradsleuth_out_is_named(tmp_path, monkeypatch, line, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch").write_text(f"#!/bin/sh\n{line}\n")
    found = obstacles.find(["sh", "-c", "true && ./launch"])
    assert found is None if cause is None else found.startswith(f"./launch:2 {cause}")


def test_a_program_out_of_reach_fails_the_build_and_says_why(tmp_path):
    result, report = run_with_report(tmp_path, "--fail-on", "error", "--", sys.executable, "-I", "-c", "pass")
    assert (result.returncode, report["verdict"]) == (1, "unknown")
    assert "the command starts Python with -I" in result.stderr
    assert "the command starts Python with -I" in command_line(tmp_path, "report").stdout
    assert {each["detail"] for each in report["coverage"]} == {"no training was seen"}


def test_a_script_that_clears_its_output_folder_keeps_its_record(tmp_path):
    code = f"import shutil\nshutil.rmtree('runs')\n{UNCLEARED}shutil.rmtree('runs')\n"
    result, report = run_with_report(tmp_path, "--out", "runs", script(tmp_path, code))
    assert [finding["rule"] for finding in report["findings"]] == ["loop/gradients-not-cleared"]
    assert "may be missing" not in result.stderr and report["processes"][0]["ending"] == "completed"
    assert command_line(tmp_path, "report", "runs", "--json", "again.json").returncode == 0
    assert json.loads((tmp_path / "again.json").read_text()) == report
