"""`gradsleuth compare --git` on real repositories. Only one test imports torch in its copies."""

import contextlib
import json
import py_compile
import subprocess

import pytest
from confined import snapshot
from programs import command_line, environment

from gradsleuth.confinement import risks
from gradsleuth.confinement.layer import Scratch

TRAIN = """\
import torch
from lab.data import load

x, y = load("../data/numbers.txt")
model = torch.nn.Linear(4, 2)
for _ in range(8):
    rows = torch.randint(32, (16,))
    model.zero_grad()
    torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
    for weight in model.parameters():
        weight.data -= weight.grad
torch.save(model.state_dict(), "last.pt")
with torch.no_grad():
    print("accuracy", (model(x[32:]).argmax(1) == y[32:]).float().mean().item())
"""
DATA = """\
import torch

def load(path):
    x = torch.tensor([float(each) for each in open(path)]).view(-1, 4) / 16
    return x, x[:, :2].argmax(1)
"""


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Scratch()) as scratch:
        if risk := risks.of_machine(scratch):
            pytest.skip(risk)
    (folder := tmp_path / "project").mkdir()
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files):
    write(folder, files)
    for words in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "a"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)


def refusal(folder, *arguments):
    done = command_line(folder, "compare", *arguments, env=environment(GIT_CEILING_DIRECTORIES=str(folder.parent)))
    assert done.returncode == 2 and not done.stdout
    return done.stderr


def test_a_regression_in_an_editable_package_with_a_renamed_script_and_ignored_data(project, tmp_path):
    commit(project, {"scripts/train.py": TRAIN, "src/lab/data.py": DATA, ".gitignore": "data/\n__pycache__/\n"})
    numbers = "".join(f"{index * 7 % 17}\n" for index in range(256))
    write(project, {"data/numbers.txt": numbers, "src/lab/data.py": DATA.replace("16", "64")})
    py_compile.compile(str(project / "src/lab/data.py"))
    (project / "scripts/train.py").rename(project / "scripts/fit.py")
    before, reports = snapshot(project), ("--json", tmp_path / "out.json", "--html", tmp_path / "out.html")
    variables = environment(PYTHONPATH=str(project / "src"))
    done = command_line(project / "scripts", "compare", "--git", "HEAD", *reports, "fit.py", env=variables)
    assert done.returncode == 1 and "inputs are 4 times smaller in B" in done.stdout, done.stdout + done.stderr
    document = json.loads((tmp_path / "out.json").read_text())
    (difference,) = document["differences"]
    assert [(each["line"], each["source"][-4:]) for each in difference["places"]] == [(4, "/ 16"), (4, "/ 64")]
    assert document["parting"] == difference and document["starts"] == 2 and not document["not_checked"]
    assert "src/lab/data.py:4" in (tmp_path / "out.html").read_text()
    assert snapshot(project) == before


def test_misuse(project):
    write(project, {"train.py": ""})
    assert "must be run in a git repository" in refusal(project, "--git", "HEAD", "train.py")
    commit(project, {})
    assert "has no revision 'yesterday'" in refusal(project, "--git", "yesterday", "train.py")
    assert "only with --git" in refusal(project, "a", "b", "--wait", "3")


def test_an_old_revision_that_crashes_is_named_and_finds_its_own_files(project):
    old = {"train.py": "raise KeyError(print(open('gone/a.txt').read()))"}
    commit(project, old | {"gone/a.txt": "deleted since"})
    (project / "gone/a.txt").unlink()
    (project / "gone").rmdir()
    commit(project, {"train.py": "", "new.py": ""})
    output = refusal(project, "--git", "HEAD~1", "-m", "train")
    assert "deleted since" in output and "failed before its first step (KeyError: None)" in output
    assert "error: HEAD~1 (" in output
