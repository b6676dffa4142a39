"""`gradsleuth batch` on real programs. The fixtures check that no file of the project changes, and none is left."""

import os
import subprocess
import sys
import time

from pages import Page
from programs import command_line, environment

TRAINING = """
import itertools, sys, time, torch
words = ["<pad>", "</td><script>", "\\x1b[2J", "plum"]
ids = torch.tensor([[1, 2, 3, 0]])
model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))
def loss(ids):
    return torch.nn.functional.cross_entropy(model(ids)[0, :-1], ids[0, 1:], ignore_index=0)
try:
    for batch in torch.utils.data.DataLoader(ids, sampler=itertools.repeat(0)):
        loss(batch).backward()
        torch.save(model.state_dict(), "best.pt")
        time.sleep(600 if "stall" in sys.argv else 0.1)
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(ids.flip(1), sampler=itertools.repeat(0)):
            loss(batch)
finally:
    open("log.csv", "w")
"""


def test_an_endless_program_gives_both_kinds_of_batch_and_only_the_page_is_written(
    scratch, project, tmp_path, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "120")
    (script := tmp_path / "train.py").write_text(TRAINING)
    done = command_line(project, "batch", "--html", tmp_path / "batch.html", script, "--api-key", "hunter2hunter2")
    assert done.returncode == 0, done.stderr
    assert "2 training batches and 2 evaluation batches" in done.stdout
    assert r"input  </td><script> \x1b[2J plum <pad>" in done.stdout and "\x1b" not in done.stdout
    source = (tmp_path / "batch.html").read_text(encoding="utf-8")
    assert "</td><script>" in Page(source).text and "script" not in Page(source).tags and "hunter2" not in source


def test_a_kill_leaves_none_of_the_data(scratch, project, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINING)
    command, before = [sys.executable, "-m", "gradsleuth", "batch", script, "stall"], {*os.listdir(tmp_path / "tmp")}
    with subprocess.Popen(command, env=environment(), stdin=subprocess.DEVNULL) as process:
        while not (written := [*(tmp_path / "tmp").glob("*/preview-*.json")]):
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
    assert written
    for _ in range(600):
        if {*os.listdir(tmp_path / "tmp")} == before:
            break
        time.sleep(0.1)
    assert {*os.listdir(tmp_path / "tmp")} == before


def test_it_says_plainly_that_no_evaluation_came_in_time(scratch, project, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINING)
    done = command_line(project, "batch", "--batches", "1", "--wait", "0.1", script, "stall")
    assert done.returncode == 0 and "Training batch 1" in done.stdout
    assert "no evaluation was reached: none came within 0.1 s of the training batches" in done.stdout


def test_a_program_that_fails_or_does_not_train_gives_a_status(scratch, project):
    done = command_line(project, "batch", "--", "sh", "-c", "echo 'OSError: no data'; exit 3")
    assert (done.returncode, done.stderr) == (3, "OSError: no data\n")
    assert "no training batch was seen: the program failed (OSError: no data)" in done.stdout
    done = command_line(project, "batch", "--", "true")
    assert done.returncode == 1 and "no training batch was seen: the program ended without one" in done.stdout
