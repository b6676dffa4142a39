import contextlib
import os
import tempfile

import pytest
from confined import snapshot

from gradsleuth.confinement import risks
from gradsleuth.confinement.layer import Scratch


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, which is also the home folder. No test may change anything in it."""
    folder = tmp_path / "project"
    (folder / "runs" / "old").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in ("best.pt", "log.csv", "runs/old/1.pt", "runs/old/2.pt"):
        (folder / name).write_text(f"{name}\n")
    (folder / "latest").symlink_to("runs/old")
    (folder / "last.pt").symlink_to(folder / "best.pt")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before


@pytest.fixture
def scratch(project, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with contextlib.closing(Scratch()) as space:
        if risk := risks.of_machine(space):
            assert "trial" not in risk and "Error" not in risk
            pytest.skip(risk)
        yield space
    assert os.listdir(tmp_path / "tmp") == []


@pytest.fixture
def layer(scratch):
    return scratch.new_layer()
