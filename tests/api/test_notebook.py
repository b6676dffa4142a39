"""The report in a notebook, which a real kernel runs, and beside a progress bar in a terminal."""

import io
import sys

import nbclient
import nbformat
import pytest
from programs import IMPORTS, PRELUDE, execute

import gradsleuth

NO_STEP = "for x, y in batches:\n    optimizer.zero_grad()\n    loss_fn(model(x), y).backward()  # <b>$x$"
EVALUATE = "with torch.no_grad(): loss_fn(model(inputs), labels)"
CELLS = {
    "start": f"%load_ext gradsleuth\n{IMPORTS}{PRELUDE}",
    "magic": f"%%gradsleuth --as run --ignore DATA\n{NO_STEP}\nmade = 6\nmade * 7",
    "result": "run",
    "variables": "made, run.findings[0].rule",
    "definition": "def train():\n    " + NO_STEP.replace("\n", "\n    "),
    "block": "import gradsleuth\nwith gradsleuth.watch():\n    train()",
    "steps": "%%gradsleuth --steps 5\nwhile True:\n    train_on(*batches[0])",
    "misuse": "%%gradsleuth --ignore mising-step\nmade = 0",
    "crash": "%%gradsleuth\nloss_fn(model(inputs), labels + 1)",
    "batch": f"%%gradsleuth batch --batches 1\nwhile True:\n    train_on(*batches[0])\n    {EVALUATE}",
    "batch, no evaluation": "%%gradsleuth batch\ntrain_on(*batches[0])",
    "batch of a command": "%gradsleuth batch --allow-unconfined -- true",
    "batch misuse": "%gradsleuth batch missing.py",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    client = nbclient.NotebookClient(book, timeout=600, startup_timeout=300, allow_errors=True)
    client.execute(cwd=tmp_path_factory.mktemp("book"))
    return {name: cell.outputs for name, cell in zip(CELLS, book.cells, strict=True)}


def test_the_magic_shows_one_rich_report_that_names_the_cell(outputs):
    report, value = outputs["magic"]
    page = report.data["text/html"]
    assert "loop/missing-step" in page and "Cell In[2]:4" in page and "watched 40 backward passes" in page
    assert "# &lt;b&gt;$x$" in page and "<b>" not in page
    assert value.data["text/plain"] == "42"


def test_the_cell_keeps_its_variables_and_the_result(outputs):
    assert outputs["variables"][0].data["text/plain"] == "(6, 'loop/missing-step')"
    assert outputs["result"][0].data == outputs["magic"][0].data


def test_a_block_names_the_cell_that_defines_the_loop(outputs):
    (report,) = outputs["block"]
    assert "Cell In[5]:4" in report.data["text/html"]


def test_steps_end_the_cell_quietly(outputs):
    (report,) = outputs["steps"]
    assert "watched 5 backward passes" in report.data["text/plain"]


def test_batch_shows_a_cells_batches_and_stops_it(outputs):
    (shown,) = outputs["batch"]
    assert "Training batch 1" in shown.data["text/html"] and "float32 [640, 8]" in shown.data["text/html"]
    assert "the cell was stopped" in shown.data["text/plain"]
    assert "no evaluation was reached" in outputs["batch, no evaluation"][0].data["text/plain"]


def test_batch_runs_the_command_line_for_a_program(outputs):
    assert "No training batch was seen" in outputs["batch of a command"][-1].data["text/html"]
    assert "no such script: missing.py" in outputs["batch misuse"][0].text


def test_misuse_and_crashes_are_explained(outputs):
    assert "did you mean 'missing-step'?" in outputs["misuse"][0].text
    report, error = outputs["crash"]
    assert "data/index-out-of-range" in report.data["text/html"] and error.ename == "IndexError"


def test_a_finding_does_not_garble_a_progress_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    with gradsleuth.watch():
        execute("from tqdm import tqdm\n" + NO_STEP.replace("batches", "tqdm(batches)"))
    seen = [line.rpartition("\r")[2] for line in sys.stderr.getvalue().split("\n")]
    assert seen[0].startswith(("error[loop/missing-step]", "warning[loop/missing-step]"))
    assert [line for line in seen if "it/s" in line] == [line for line in seen if line.startswith("100%")] != []
