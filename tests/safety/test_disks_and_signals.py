"""A disk that is full or read-only never stops the training, and a signal loses nothing that was recorded."""

import errno
import os
import resource
import signal
import subprocess
import sys

import pages
import pytest
from programs import LOOP, UNCLEARED, environment, execute, python, script

import gradsleuth
from gradsleuth.facts.findings import Summary
from gradsleuth.record import writer
from gradsleuth.record.reader import Reader

CLEARING = "loop/gradients-not-cleared"
# Writes past this size fail as they do on a full disk: the first is cut short, and the rest raise.
FILL = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))\n"
FREE = FILL.format("resource.RLIM_INFINITY")
# Root can write to a read-only folder, so this code first gives up the process's capabilities.
DROP_CAPABILITIES = """
import ctypes
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


def rules(record):
    return [finding.rule for finding in record.findings]


@pytest.fixture
def room():
    """Restore the limit on file sizes after the test, since that limit applies to the whole test process."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_disk_that_fills_up_keeps_what_it_has_and_the_training_goes_on(tmp_path, room, capsys):
    late = "optimizer.param_groups[0]['lr'] = -1e-6\n" + LOOP
    expected = execute(UNCLEARED + late)["model"][0].weight.tolist()
    check = f"assert model[0].weight.tolist() == {expected}"
    folder = pages.record(tmp_path, UNCLEARED + FILL.format(0) + late + FREE + check)
    assert rules(Reader(folder).read()) == [CLEARING]
    assert capsys.readouterr().err.count("the record stops here") == 1


def test_nothing_is_appended_to_an_entry_that_was_cut_short(tmp_path, room, capsys):
    writer.begin_run(tmp_path, [], [], [])
    process = writer.Writer(tmp_path)
    process.status(Summary(steps=1), [])
    (path,) = tmp_path.glob("process-*")
    exec(FILL.format(path.stat().st_size + 20))
    process.status(Summary(steps=2), [])
    exec(FREE)
    process.status(Summary(steps=3), [])
    reader = Reader(tmp_path)
    assert (reader.read().processes[0].summary.steps, reader.damage) == (1, [])
    assert "the record stops here" in capsys.readouterr().err
    assert reader.read().lost == f"the record stopped being written ({os.strerror(errno.EFBIG)})"


@pytest.mark.parametrize("closed", [False, True])
def test_a_block_whose_stderr_is_full_or_closed_ends_normally(monkeypatch, closed):
    with open("/dev/full", "w", buffering=1) as full:  # Closing it raises if we have left anything in its buffer.
        monkeypatch.setattr(sys, "stderr", full)
        monkeypatch.setattr(sys, "__stderr__", full)
        if closed:
            full.close()
        with gradsleuth.watch(select="loop") as run:
            execute(UNCLEARED)
    assert (rules(run), run.internal_errors) == ([CLEARING], [])


def run_in_folder(folder, setup, *options):
    """Run the command line on a program that needs no torch and prints whether it would be watched."""
    probe = "import os; print('GRADSLEUTH_SETTINGS' in os.environ); raise SystemExit(3)"
    arguments = ["run", *options, "--", sys.executable, "-c", probe]
    return python(folder, "-c", f"{setup}from gradsleuth.cli.main import main\nmain({arguments})")


def test_a_read_only_folder_moves_the_record(tmp_path):
    (tmp_path / "locked").mkdir(0o555)
    result = run_in_folder(
        tmp_path / "locked", f"{DROP_CAPABILITIES}import tempfile\ntempfile.tempdir = {str(tmp_path)!r}\n"
    )
    assert (result.returncode, result.stdout) == (3, "True\n")
    (run,) = tmp_path.glob("gradsleuth-*/*")
    assert "cannot keep the record in .gradsleuth" in result.stderr and f"it goes to {run}" in result.stderr
    assert Reader(run).read().status == 3


def test_with_no_room_anywhere_the_program_runs_unwatched(tmp_path):
    result = run_in_folder(tmp_path, FILL.format(0))
    assert (result.returncode, result.stdout) == (3, "False\n")
    assert f"{os.strerror(errno.EFBIG)}; the program runs unwatched" in result.stderr


def test_with_no_room_anywhere_the_verdict_is_unknown(tmp_path):
    result = run_in_folder(tmp_path, FILL.format(0), "--json", "/dev/stdout")
    assert '"verdict": "unknown"' in result.stdout
    assert "the result is unknown, because the record could not be written" in result.stderr


def test_with_no_room_anywhere_a_program_that_must_be_stopped_is_not_started(tmp_path):
    result = run_in_folder(tmp_path, FILL.format(0), "--steps", "5")
    assert (result.returncode, result.stdout) == (2, "")


def test_a_job_whose_log_is_on_the_full_disk_ends_as_it_would_unwatched(tmp_path):
    name = script(tmp_path, LOOP + FILL.format(0) + UNCLEARED + "print(model[0].weight.tolist())")
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "gradsleuth", "run", name]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE, stderr=full, text=True
        )
    assert (result.returncode, result.stdout) == (0, python(tmp_path, name).stdout)


SIGNALS = [
    signal.SIGTERM,
    signal.SIGKILL,
    signal.SIGINT,
]


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_to_the_whole_job_loses_no_finding(tmp_path, number):
    name = script(
        tmp_path, f"{UNCLEARED}print(flush=True)\nwhile True:\n    train_on(*batches[0])\n    batches.reverse()"
    )
    with subprocess.Popen(
        [sys.executable, "-m", "gradsleuth", "run", "--select", "loop", name],
        cwd=tmp_path,
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        job.stdout.readline()
        os.killpg(job.pid, number)
        job.communicate(timeout=120)
    assert job.returncode == -number
    reader = Reader(next((tmp_path / ".gradsleuth").glob("2*")))
    record = reader.read()
    assert (rules(record), record.internal_errors, reader.damage) == ([CLEARING], [], [])
    assert record.status == (None if number == signal.SIGKILL else -number)
