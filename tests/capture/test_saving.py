"""Each library's way to save and to load is reported once, with its object and its path."""

import io
import pickle
import sys

import pytest
import torch
from torch import nn

from gradsleuth.capture.core import saving
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import FAILED, Patches


@pytest.fixture
def patches():
    errors = []
    patches = Patches(ErrorBoundary("test", lambda part, error: errors.append(error)))
    yield patches
    patches.undo()
    assert not errors


@pytest.fixture
def calls(patches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = []

    def keys(thing):
        return list(thing) if isinstance(thing, dict) else None

    def on_save(thing, path):
        return lambda result: calls.append(("failed" if result is FAILED else "saved", keys(thing), path))

    saving.observe_saves(patches, on_save)
    saving.observe_loads(patches, lambda thing, path: calls.append(("loaded", keys(thing), path)))
    return calls


def test_torch(calls, tmp_path):
    state = {"w": torch.ones(2)}
    with pytest.raises(RuntimeError):
        torch.save(state, "absent/a.pt")
    with open("a.pt", "wb") as file:
        torch.save(obj=state, f=file)
    torch.load(tmp_path / "a.pt")
    torch.save(state, io.BytesIO())
    pickle.dumps(state)
    assert calls == [
        ("failed", ["w"], "absent/a.pt"),
        ("saved", ["w"], "a.pt"),
        ("loaded", ["w"], str(tmp_path / "a.pt")),
        ("saved", ["w"], None),
        ("saved", None, None),
    ]


def test_safetensors(calls):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(nn.Linear(2, 2, bias=False), "a.safetensors")
    safetensors.load_file("a.safetensors")
    assert calls == [("saved", ["weight"], "a.safetensors"), ("loaded", ["weight"], "a.safetensors")]


@pytest.mark.filterwarnings("ignore")
def test_distributed_checkpoint(calls):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    state = {"model": nn.Linear(2, 2), "step": 3}
    dcp.save(state, storage_writer=dcp.FileSystemWriter("a", thread_count=2))
    dcp.load(state, checkpoint_id="a")
    assert calls == [("saved", ["model", "step"], "a"), ("loaded", ["model", "step"], "a")]


def test_two_observers_wait_for_one_module(patches, tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    patches.once_imported("imported_late", lambda module: seen.append("first"))
    patches.once_imported("imported_late", lambda module: seen.append("second"))
    __import__("imported_late")
    del sys.modules["imported_late"]
    assert seen == ["first", "second"]
