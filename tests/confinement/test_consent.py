"""Where harmlessness cannot be guaranteed, nothing starts without consent."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest

from gradsleuth.cli import main
from gradsleuth.confinement import kernel, risks
from gradsleuth.confinement.layer import Scratch


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    """A mock of a command that leaves the process tree. It fails, so that what it prints is shown."""
    (tmp_path / "srun").write_text("#!/bin/sh\necho submitted; exit 5")
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    return [sys.executable, "-m", "gradsleuth", "check", "--", "./srun", "train"]


def test_without_a_terminal_the_flag_is_needed(launcher, tmp_path):
    done = subprocess.run(launcher, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "srun starts its work where" in line and "--allow-unconfined" in line
    assert os.listdir(tmp_path) == ["srun"]
    done = subprocess.run([*launcher[:4], "--allow-unconfined", *launcher[4:]], capture_output=True, text=True)
    assert done.returncode == 5
    assert done.stderr.index("srun starts its work where") < done.stderr.index("submitted")


@pytest.mark.parametrize(("answer", "status"), [(b"y\n", 5), (b"\n", 2)])
def test_a_terminal_is_asked(launcher, answer, status):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    assert subprocess.run(launcher, stdin=terminal, stdout=terminal, stderr=terminal).returncode == status
    assert b"Start the program anyway" in os.read(keyboard, 1 << 16)


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [(sys, "platform", "darwin", "only Linux"), (kernel, "landlock_version", lambda: 0, "without Landlock")],
)
def test_a_machine_without_the_means_is_named(project, monkeypatch, capsys, owner, name, value, words):
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(SystemExit, match="2"):
        main.main(["check", "--", "touch", "new"])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("cd /work && CUDA_VISIBLE_DEVICES=0 docker run \\\n image python train.py", "docker"),
        ("for host in a b; do ssh $host python train.py; done", "ssh"),
        ("#SBATCH -N 2\nexec /usr/bin/srun python train.py", "srun"),
        ("# srun python train.py\npython train.py --launcher ssh --note 'a; sbatch b'", None),
        ("docker --version", None),
    ],
)
def test_a_launch_script_is_read(tmp_path, script, name):
    file = tmp_path / "job"
    file.write_text(f"#!/bin/bash\n{script}\n")
    file.chmod(0o755)
    for command in (["bash", "-c", script], ["bash", str(file)], [str(file)]):
        risk = risks.of_command(command)
        assert (risk and risk.split()[0]) == name


def test_a_failure_after_a_refusal_is_not_blamed_on_the_program(launcher, tmp_path):
    (tmp_path / "train.py").write_text("import subprocess; subprocess.run(['./srun'])")
    done = subprocess.run([*launcher[:4], "train.py"], capture_output=True, text=True)
    assert done.returncode == 0
    assert "only because gradsleuth held back starting srun" in done.stderr


def test_a_sandbox_that_forbids_tracing_is_named(scratch):
    """A process can have only one tracer, so a debugger is such a sandbox."""
    debugger = (
        "import subprocess, sys; from gradsleuth.confinement import tracer;"
        "job = subprocess.Popen(sys.argv[1:]); tracer.attach(job.pid); sys.exit(tracer.follow(job.pid, print))"
    )
    check = [sys.executable, "-m", "gradsleuth", "check", "--", "touch", "new"]
    done = subprocess.run([sys.executable, "-c", debugger, *check], capture_output=True, text=True)
    assert done.returncode == 2
    assert "(ptrace: Operation not permitted); pass --allow-unconfined" in done.stderr


def test_with_consent_another_system_runs_the_command_as_it_is(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with contextlib.closing(Scratch()) as scratch:
        layer = scratch.new_layer()
        assert layer.confine(["python", "train.py"]) == ["python", "train.py"]
        assert layer.environment()["WANDB_MODE"] == "disabled"
        assert not layer.refusals()
