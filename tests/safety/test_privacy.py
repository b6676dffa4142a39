"""A record holds no training data, environment or pickles. Reading one runs no code, and nothing uses the network."""

import base64
import contextlib
import json
import re
import struct
import sys
import zlib

import faults
import pages
import pytest
from programs import UNCLEARED, execute

from gradsleuth.cli.main import main

SECRET = "hunter2-do-not-record"
DATA = "inputs = torch.randn(160, 8, generator=torch.Generator().manual_seed(7))\n"
TOKENS = "tokens = torch.randint(10_000, 20_000, (160, 4), generator=torch.Generator().manual_seed(7))\n"
PROGRAM = f"""{DATA}{TOKENS}
table = nn.Embedding(20_000, 8).requires_grad_(False)
data = torch.utils.data.TensorDataset(inputs, tokens, labels[:160])
for x, words, y in torch.utils.data.DataLoader(data, 16):
    loss_fn(model(x + table(words).mean(1)), y).backward()
    optimizer.step()
"""
NETWORK = ("socket.", "urllib.", "http.", "ftplib.", "smtplib.", "webbrowser.", "subprocess.", "os.system", "os.exec")

_listeners = []


@pytest.fixture(scope="module", autouse=True)
def _audit_hook():
    """Install an audit hook. Python cannot remove it, so it does nothing while there is no listener."""
    sys.addaudithook(lambda event, arguments: _listeners and _listeners[-1].append((event, arguments)))


@contextlib.contextmanager
def audited():
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


@pytest.fixture(scope="module")
def run(tmp_path_factory, _audit_hook):
    """Record a run with a faulty kernel, so that it has a reproducer too, and collect Python's audit events."""
    execute(UNCLEARED)  # This triggers the imports that PyTorch makes on first use.
    with pytest.MonkeyPatch.context() as patch, faults.planted("addmm", faults.doubles), audited() as events:
        for name in ("API_TOKEN", "RANK"):
            patch.setenv(name, SECRET)
        folder = pages.record(tmp_path_factory.mktemp("runs"), PROGRAM, trace=True)
    assert {path.name.partition("-")[0] for path in folder.iterdir()} == {
        "run.jsonl",
        "process",
        "trail",
        "reproduce_addmm.py",
    }
    return folder, events


def contents(folder):
    """Return the text of all files in the folder, and all the data that is packed in that text."""
    text, blobs = "\n".join(path.read_text() for path in folder.iterdir()), []
    for match in re.findall(r"""["']([A-Za-z0-9+/]{8,}={0,2})["']""", text):
        with contextlib.suppress(ValueError, zlib.error):
            blobs.append(base64.b64decode(match))
            blobs.append(zlib.decompress(blobs[-1]))
    return text, blobs


def test_no_sample_is_in_a_record(run):
    (text, blobs), scope = contents(run[0]), execute(DATA + TOKENS)
    packed, written = b"".join(blobs), set(map(float, re.findall(r"-?\d+\.\d{6,}", text)))
    written = {round(number, 6) for number in written}
    assert len(blobs) > 100
    for row in scope["inputs"].tolist():  # One number of a sample may be in the record by chance.
        assert sum(struct.pack("<f", each) in packed or round(each, 6) in written for each in row) <= 1
    for row in scope["tokens"].tolist():
        assert not re.search(r"\D+".join(map(str, row[:2])), text)
        assert not any(struct.pack(f"<2{kind}", *row[:2]) in packed for kind in "qif")


def test_no_environment_variable_or_pickle_is_in_a_record(run):
    folder, events = run
    assert SECRET not in contents(folder)[0]
    assert all(json.loads(line)["kind"] for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    assert not re.search(r"pickle|torch\.load|marshal", contents(folder)[0])
    assert not [event for event, _ in events if event.startswith("pickle.")]


def test_watching_uses_no_network(run):
    assert len(run[1]) > 100
    assert not [event for event, _ in run[1] if event.startswith(NETWORK)]


def test_reading_runs_no_code_and_uses_no_network(run, tmp_path, capsys):
    """Code of several kinds is put into every text that the reports show, and none of it may run."""
    code = "{{ 6007 * 7 }}${6007 * 7}{0.__class__}[bold]__import__('os').getcwd()</script><script>alert(1)</script>"
    for name in "ab":
        (tmp_path / name).mkdir()
        for path in run[0].iterdir():
            text = re.sub(r'"(message|fix|source|label|reason)": "', lambda m: m[0] + code, path.read_text())
            (tmp_path / name / path.name).write_text(text)
    files = [each for kind in ("html", "json", "sarif") for each in (f"--{kind}", tmp_path / f"report.{kind}")]
    with audited() as events:
        for arguments in (["compare", tmp_path / "a", tmp_path / "b", *files[:4]], ["report", tmp_path / "a", *files]):
            with pytest.raises(SystemExit, match="0"):
                main([*map(str, arguments)])
    page = (tmp_path / "report.html").read_text()
    assert code in capsys.readouterr().out and code in pages.Page(page).text
    assert "<script>alert" not in page and "42049" not in pages.Page(page).text
    assert not [event for event, _ in events if event.startswith((*NETWORK, "pickle."))]
    assert not [given for event, given in events if event == "compile" and "6007" in str(given[0])]
    assert not [given for event, given in events if event == "open" and "reproduce_" in str(given[0])]
