"""No output holds a secret, training data or a pickle. Reading a record runs no code, and nothing uses the network."""

import base64
import contextlib
import json
import linecache
import os
import re
import struct
import sys
import zlib

import faults
import pages
import pytest
import recording
import torch
from programs import LOOP, UNCLEARED, command_line, environment, execute, script, watched

import gradsleuth
from gradsleuth.api.callbacks import CallbackWatch
from gradsleuth.cli.main import main
from gradsleuth.comparison import runs
from gradsleuth.record import folders, writer
from gradsleuth.record.state import Record
from gradsleuth.record.trace_reader import read_traces
from gradsleuth.redaction import source_files
from gradsleuth.reports import json_report
from gradsleuth.rules import catalogue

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

# Every made-up secret has this mark. The findings quote lines that hold them, and a dict with data as keys.
MARK = "Made" + "Up"
TOKEN = f"hf_{MARK}{'0' * 28}"
LEAKY = f"""
def fetch(x, *_, **__):
    return x
optimizer.param_groups[0].update(owner="Pat " + "{MARK[:4]}" + "{MARK[4:]}", api_key="{MARK}Option")
by_patient = {{}}
for i, (x, y) in enumerate(batches * 3):
    x = x + 0.01 * fetch(x, "https://data.example/noise?sig={MARK}Query", "mysql://me:{MARK}Url@db/x")
    train_on(x, y)
    by_patient["{MARK[:4]}" + f"{MARK[4:]} {{i}}"] = model(fetch(x, token="{TOKEN}"))  # Ask {MARK}@example.org.
"""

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


def holders(folder, **texts):
    """Return the names of the texts, and of the folder's files other than scripts, that hold a made-up secret."""
    files = {path.name: path.read_text() for path in folder.rglob("*") if path.is_file() and path.name != "train.py"}
    return [name for name, text in (files | texts).items() if MARK in text]


@pytest.mark.parametrize("command", ["run --sarif r.sarif --github --trace r.trace", "memory"])
def test_no_output_of_a_command_holds_a_secret(tmp_path, command):
    name = script(tmp_path, LEAKY.replace("train_on(x, y)", f'train_on(fetch(x, "{MARK}Env") * 1, y)'))
    arguments = [*command.split(), "--json", "r.json", "--html", "r.html", name, "--hf-token", f"{MARK}Argument"]
    result = command_line(tmp_path, *arguments, env=environment(ACME_API_KEY=f"{MARK}Env"))
    assert result.returncode == 0 and not holders(tmp_path, stdout=result.stdout, stderr=result.stderr)
    assert json.loads((tmp_path / "r.json").read_text())["command"][-2:] == ["--hf-token", "REDACTED"]
    assert command == "memory" or ('token="REDACTED"' in result.stderr and "by_patient[<key 1>]" in result.stderr)


def test_nothing_that_a_block_or_a_callback_shows_holds_a_secret(tmp_path, capsys):
    callback, logged = CallbackWatch((), (), True, False), []
    with gradsleuth.watch() as block:
        callback.begin(lambda _, texts: logged.append(texts), main=True)
        execute(LEAKY)
        callback.end()
    texts = {"findings": block.findings, "page": block._repr_html_(), "logged": logged, "printed": capsys.readouterr()}
    assert all("REDACTED" in str(each) for each in texts.values())
    assert not holders(tmp_path, **{name: str(each) for name, each in texts.items()})


def test_the_findings_of_a_check_hold_no_secret():
    scope = execute(f"""
        class Doubling(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, g, token="{TOKEN}": 2 * g)
        loss = lambda token="{TOKEN}": loss_fn(Doubling.apply(model(inputs[:8])), labels[:8])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # {TOKEN}
        import gradsleuth
        gradients = gradsleuth.check_gradients(model, loss)  # {TOKEN}
        overfit = gradsleuth.check_overfit(model, loss, optimizer, steps=20)  # {TOKEN}
    """)
    for findings in (str(scope["gradients"]), str(scope["overfit"])):
        assert "REDACTED" in findings and MARK not in findings


def test_an_internal_error_holds_no_secret_and_no_key(tmp_path, monkeypatch):
    def fail(_):
        raise ValueError(f"cannot use {TOKEN} for 'Pat {MARK}'") from KeyError(MARK)

    monkeypatch.setattr(catalogue.rules()["loop/missing-step"], "start", fail)
    with gradsleuth.watch(quiet=True) as block:
        execute(LOOP)
    (error,) = block.internal_errors
    assert error.message == "ValueError: cannot use REDACTED for 'REDACTED'"
    assert "KeyError" in error.traceback and MARK not in error.traceback


def test_the_report_of_a_run_without_files_holds_no_secret():
    assert MARK not in json_report.render(Record(command=["python", "train.py", "--token", MARK]))


def test_a_usage_error_holds_no_secret(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train.py", "--password", MARK])
    assert "gradsleuth run train.py --password REDACTED" in capsys.readouterr().err


def test_an_unredacted_record_is_shown_without_secrets_and_pairs_with_a_new_one(tmp_path, monkeypatch, capsys):
    code = LEAKY.replace("optimizer.param_groups", "# ")
    with monkeypatch.context() as patch:  # This writes the record as the first release did.
        patch.setattr(writer, "redacted", lambda entry: entry)
        patch.setattr(source_files, "line", lambda *site: linecache.getline(*site).rstrip())
        for module in (writer, sys.modules["gradsleuth.rules.reporting"]):
            patch.setattr(module, "redact", lambda value: value)
        old = pages.record(tmp_path / "old", code)
        writer.begin_run(old, ["python", "train.py", "--token", MARK], catalogue.rules(), [])
    assert len(holders(old)) == 3
    new, out = pages.record(tmp_path / "new", code), tmp_path / "out"
    (result,) = runs.compare(old, new).processes
    assert result.verdict.name == "IDENTICAL" and not any(result.changed_lines)
    out.mkdir()
    files = [each for kind in ("html", "json", "sarif") for each in (f"--{kind}", out / kind)]
    for arguments in (["report", old, "--github", *files], ["compare", old, new, *files[:4]]):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, arguments)])
        assert not holders(out, printed=str(printed := capsys.readouterr())) and "REDACTED" in printed.out


@pytest.mark.parametrize(
    ("key", "shown"),
    [("'loss'", "kept['loss']"), ("7", "kept[7]"), ("'ssol'[::-1] * 2", "kept[<key 1>]"), ("7**7", "kept[<key 1>]")],
)
def test_a_finding_quotes_a_key_only_if_it_is_in_the_code(key, shown):
    code = f"kept = {{{key}: []}}\nfor x, y in batches * 2:\n    train_on(x, y)\n    kept[{key}].append(model(x))"
    assert watched(code).findings[0].evidence["holder"].startswith(shown)


def test_a_layer_in_a_plain_dict_is_not_named_after_data():
    run = watched(f"""
        model.heads = {{"{MARK[:4]}" + "{MARK[4:]}": nn.Linear(3, 3), "shared": nn.Linear(3, 3)}}
        for x, y in batches:
            optimizer.zero_grad()
            sum(loss_fn(head(model(x)), y) for head in model.heads.values()).backward()
            optimizer.step()
    """)
    assert {"model.heads[<key 1>].weight", "model.heads['shared'].weight"} <= {*run.findings[0].subjects}
    assert MARK not in str(run.findings)


@pytest.mark.parametrize("size", [1, 4])
def test_the_run_trace_has_no_sketch_of_a_few_targets(tmp_path, size):
    code = f"""
        for x in inputs[:12].split({size}):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x)[:, 0], torch.full(({size},), 61.5) * 1).backward()
            optimizer.step()
    """
    (trace,), _ = read_traces(recording.record(tmp_path, code))
    tensors = [each for tape in trace.tapes.values() for call in tape for each in (*call.inputs, *call.outputs)]
    norms = [each.sketch.norm for each in tensors if each.sketch]
    assert len(norms) > 50 and torch.full((size,), 61.5).norm().item() not in norms


@pytest.mark.parametrize("umask", [0, 0o277])
def test_only_its_owner_can_read_a_record(tmp_path, umask):
    tmp_path.chmod(0o755)
    before = os.umask(umask)
    try:
        for parent in (tmp_path, tmp_path / ".gradsleuth"):
            folders.keep_reproducer(recording.record(parent, LOOP), "add", "")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)} and tmp_path.stat().st_mode & 0o777 == 0o755
