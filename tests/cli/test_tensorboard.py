"""`--tensorboard` logs findings and layers from the record. The events are read back with TensorBoard's own reader."""

import shutil
import sys

import click
import pytest
from programs import command_line
from recording import record
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from gradsleuth.cli import outputs
from gradsleuth.cli.main import commands
from gradsleuth.facts.findings import Finding, Place, Severity, Summary
from gradsleuth.facts.series import ABSENT, FROZEN, LayerReadings
from gradsleuth.record import folders, writer
from gradsleuth.record.reader import Reader
from gradsleuth.record.trace_writer import TraceWriter

TOKEN = "hf_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3f"
# This program does not import torch, and ends only once its finding has reached TensorBoard.
PROGRAM = """
import json, os, pathlib, time
from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.record.writer import Writer
os.mkdir("runs")
writer = Writer(pathlib.Path(json.loads(os.environ["GRADSLEUTH_SETTINGS"])["folder"]))
writer.findings([Finding("loop/one", Severity.ERROR, "it is wrong", "", 3, "key")])
while not any(b"it is wrong" in path.read_bytes() for path in pathlib.Path("runs").rglob("events.*")):
    time.sleep(0.05)
"""


def logged(folder):
    (run,) = folder.iterdir()
    events = EventAccumulator(str(run), size_guidance={"tensors": 0}).Reload()
    found = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    for tag in events.Tags()["tensors"]:
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == "text"
        texts = [(each.step, each.tensor_proto.string_val[0].decode()) for each in events.Tensors(tag)]
        found[tag.removesuffix("/text_summary")] = texts
    return {tag.removeprefix("gradsleuth")[1:]: entries for tag, entries in found.items()}


@pytest.fixture
def job(tmp_path):
    """Return a process's writer, its trace's writer, and a function that brings TensorBoard up to date."""
    writer.begin_run(folder := folders.create(tmp_path / "records"), ["python", "train.py"], [], [])
    board, reader, process = outputs.Board(tmp_path / "runs", [folder]), Reader(folder), writer.Writer(folder)
    process.status(Summary(steps=1), [])
    return process, TraceWriter(folder, None), lambda: board.update(reader.read())


def test_a_plain_loop_gets_its_finding_its_losses_and_its_layers(tmp_path):
    code = f"""
    for x, y in batches:
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        with open({str(tmp_path / "truth")!r}, "a") as file:
            print(loss.item(), model[0].weight.grad.norm().item(), file=file)
    """
    folder = record(tmp_path / "records", code, ("loop/gradients-not-cleared",), deep=False)
    writer.end_run(folder, 0)
    commands.main(["report", "--tensorboard", str(tmp_path / "runs"), str(folder)], standalone_mode=False)
    figures = logged(tmp_path / "runs")
    truth = [[*map(float, line.split())] for line in (tmp_path / "truth").read_text().splitlines()]
    assert [loss for _, loss in figures["loss"]] == pytest.approx([loss for loss, _ in truth])
    norms = figures["gradient_norm/model.0.weight"]
    assert len(norms) >= 10 and all(norm == pytest.approx(truth[step - 1][1], rel=1e-3) for step, norm in norms)
    assert 0 < figures["update_to_weight/model.2.bias"][0][1] < 1 and figures["share_moving"][0][1] == 1
    assert "zero_grad()" in figures["loop/gradients-not-cleared"][0][1] and figures["errors"] == [(40, 1)]
    assert "gradsleuth: 1 error" in figures["report"][0][1]


def test_run_logs_while_the_job_runs_and_takes_the_setting(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "pyproject.toml").write_text('[tool.gradsleuth]\ntensorboard = "runs"\n')
    assert command_line(tmp_path, "run", "train.py").returncode == 0
    figures = logged(tmp_path / "runs")
    assert [step for step, _ in figures["loop/one"]] == [3] and "it is wrong" in figures["report"][0][1]


def test_text_stays_text_and_secrets_stay_out(tmp_path, job):
    process, trace, update = job
    hostile = f"**a** <b>b</b>\n\n# c\r[d](e) \udce9 {TOKEN}"
    process.findings([Finding("a/b", Severity.ERROR, hostile, hostile, 1, "key", Place("f.py", 1, "", hostile))])
    trace.layers(LayerReadings(1, 1, {0: 1.0}), {0: f"heads.{TOKEN}.\udce9"})
    update()
    process.findings([])
    update()
    (_, found), (_, withdrawn) = logged(tmp_path / "runs")["a/b"]
    for page in map(markdown_to_safe_html, (found, withdrawn)):
        assert page.startswith("<pre><code>") and page.count("<") == 4 and "**a** &lt;b&gt;" in page
    assert TOKEN.encode() not in next((tmp_path / "runs").rglob("events.*")).read_bytes()


def test_each_figure_is_logged_once_even_if_the_program_clears_its_logs(tmp_path, job):
    _, trace, update = job
    trace.layers(LayerReadings(1, 1, {0: 3.0, 1: 4.0, 2: ABSENT, 3: FROZEN}), dict(enumerate("abcd")))
    update()
    shutil.rmtree(tmp_path / "runs")
    update()
    trace.layers(LayerReadings(2, 1, {0: 1.0}), {})
    update()
    figures = logged(tmp_path / "runs")
    assert figures["gradient_norm"] == [(1, 5), (2, 1)] and figures["gradient_norm/a"] == [(1, 3), (2, 1)]
    assert figures["gradient_norm/c"] == [(1, 0)] and "gradient_norm/d" not in figures
    assert figures["share_with_gradient"][0][1] == pytest.approx(2 / 3)


def test_a_folder_that_can_no_longer_be_written_gives_one_warning(tmp_path, job, capsys):
    (tmp_path / "runs").touch()
    for _ in range(2):
        job[2]()
    assert capsys.readouterr().err.count("nothing more goes to TensorBoard") == 1


@pytest.mark.parametrize(("folder", "words"), [("runs", "pip install tensorboard"), ("train.py", "takes a folder")])
def test_a_mistake_is_refused_before_the_program_starts(tmp_path, monkeypatch, folder, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    if folder == "runs":
        monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(click.UsageError, match=words):
        commands.main(["run", "--tensorboard", folder, "train.py"], standalone_mode=False)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
