"""`make test-gpu` bounds its parts, fails where it should, and prints nothing of the user's."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from programs import ROOT, environment

accelerator = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "accelerator.py")))


def make(*variables):
    command = ["make", "--silent", "test-gpu", f"PYTHON={sys.executable}", *variables]
    return subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_without_an_accelerator_it_says_so_and_fails():
    result = make()
    assert result.returncode and not result.stdout
    assert "finds no accelerator" in result.stderr and "DEVICE=cpu" in result.stderr


@pytest.mark.exhaustive
def test_every_part_passes_on_the_cpu():
    result = make("DEVICE=cpu", "GPU_FLAGS=--tiny")
    assert (result.returncode, result.stdout.count("| passed")) == (0, 4), result.stdout + result.stderr
    assert torch.__version__ in result.stdout and str(ROOT) not in result.stdout


def test_a_part_that_never_ends_is_ended():
    assert accelerator.start([sys.executable, "-c", "import signal; signal.pause()"], 0.05) == ([], None)


@pytest.mark.parametrize(
    ("entries", "error", "result"),
    [
        ([{"total": 2}, {"done": 2}], "", "passed"),
        ([{"total": 2}, {"done": 1}], None, "out of time"),
        ([{"total": 2}], None, "NOT RUN"),
        ([{"total": 2}, {"done": 1, "item": "mm", "problem": "its bits differ"}], None, "FAILED"),
        ([{"total": 2}, {"done": 1, "item": "mm"}], "signal 11", "FAILED"),
    ],
)
def test_a_part_passes_only_if_it_finished_without_a_problem(entries, error, result):
    assert accelerator.summarise("exactness", entries, error, 1.0).result == result


def test_the_table_names_a_failure_without_its_paths_and_secrets():
    token = "hf_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3f"
    code = f"raise OSError('cannot open /home/Ada Byron/venv/lib/libcudnn.so with {token}')"
    part = accelerator.summarise("sweep", *accelerator.start([sys.executable, "-c", code], None), 1.0)
    text = accelerator.table({"torch": "2.13.0"}, [part])
    assert "FAILED" in text and "OSError: cannot open .../libcudnn.so" in text
    assert "Ada" not in text and token not in text
