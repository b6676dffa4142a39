"""Every signal reaches the program once, whether it is sent to the process group or only to gradsleuth."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

# The program prints the number of each signal that it receives, and ends with status 7 when its stdin does.
PROGRAM = """
import os, select, signal, sys
reading, writing = os.pipe()
os.set_blocking(writing, False)
signal.set_wakeup_fd(writing)
for number in map(int, sys.argv[2:]):
    signal.signal(number, lambda *_: None)
exec(sys.argv[1])
print(os.getpid(), flush=True)
while reading in select.select([0, reading], [], [], 60)[0]:
    print(*os.read(reading, 100), sep="\\n", flush=True)
sys.exit(7)
"""
UNCAUGHT = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD}
LAST = int(signal.SIGRTMAX)  # Unlike the standard signals, a real-time one is never merged with an earlier one.
EVERY = sorted(map(int, signal.valid_signals() - UNCAUGHT))
# The kernel discards a waiting SIGCONT when a signal to stop comes, and the other way round.
IN_A_BURST = [number for number in EVERY if number != signal.SIGCONT]


@contextlib.contextmanager
def started(folder, numbers, setup="", **options):
    """Yield the running job and the program's process id."""
    program = [sys.executable, "-c", PROGRAM, setup, *map(str, numbers)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "gradsleuth", "run", "--json", "report.json", "--", *program]
    options.setdefault("preexec_fn", os.setpgrp)
    with subprocess.Popen(command, cwd=folder, text=True, **pipes, **options) as job:
        try:
            yield job, int(job.stdout.readline())
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def received(job, count):
    """Return the next `count` signals, after a last one that shows that no other was on its way."""
    numbers = [int(job.stdout.readline()) for _ in range(count)]
    os.kill(job.pid, LAST)
    assert int(job.stdout.readline()) == LAST
    return sorted(numbers)


def assert_ends_normally(job, folder):
    assert (job.communicate("", timeout=120)[0], job.returncode) == ("", 7)
    assert (folder / "report.json").exists()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_arrives_once(tmp_path, send):
    with started(tmp_path, EVERY) as (job, _):
        for burst in (IN_A_BURST, [signal.SIGCONT], [signal.SIGRTMIN] * 20):
            for number in burst:
                send(job.pid, number)
            assert received(job, len(burst)) == burst
        assert_ends_normally(job, tmp_path)


def test_a_signal_that_was_ignored_at_the_start_is_forwarded_too(tmp_path):
    def like_nohup():
        os.setpgrp()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    setup = "assert signal.signal(signal.SIGHUP, lambda *_: None) is signal.SIG_IGN"
    with started(tmp_path, [LAST], setup, preexec_fn=like_nohup) as (job, _):
        assert received(job, 0) == []
        os.kill(job.pid, signal.SIGHUP)
        assert received(job, 1) == [signal.SIGHUP]


def test_a_program_that_makes_its_own_group_still_gets_the_groups_signals(tmp_path):
    with started(tmp_path, EVERY, "os.setpgrp()") as (job, _):
        os.killpg(job.pid, signal.SIGINT)
        assert received(job, 1) == [signal.SIGINT]
        assert_ends_normally(job, tmp_path)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_z_stops_the_whole_job(tmp_path, send):
    with started(tmp_path, [LAST]) as (job, _):
        send(job.pid, signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
        send(job.pid, signal.SIGCONT)
        assert received(job, 0) == []
        assert_ends_normally(job, tmp_path)


def test_a_signal_that_ends_the_program_and_keeps_coming_does_not_prevent_the_report(tmp_path):
    with started(tmp_path, [LAST], "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))") as (
        job,
        _,
    ):
        assert received(job, 0) == []
        while job.poll() is None:
            os.killpg(job.pid, signal.SIGXCPU)
            time.sleep(0.01)
        assert job.returncode == -signal.SIGXCPU and "ended by SIGXCPU" in job.stderr.read()
