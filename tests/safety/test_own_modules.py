"""A file of the user's that has the name of a standard module is run only if the program imports it."""

import importlib.util
import json
import sys
import textwrap

from programs import IMPORTS, PRELUDE, UNCLEARED, command_line, environment, python

TRAP = "print('ran', __name__)\nOWN = True\n"
# Building an optimizer imports many more standard modules, so this program has none.
PROGRAM = IMPORTS + PRELUDE.replace("torch.optim.SGD(model.parameters(), lr=0.1)", "None")
BACKWARD = "for x, y in batches * 2:\n    loss_fn(model(x), y).backward()\n"
LOADED = "import sys\nprint(*sys.modules)\n"


def set_traps(folder, code):
    """Write a file for every standard module that `code` does not import."""
    used = python(folder, "-c", code + LOADED).stdout.split()
    for name in sys.stdlib_module_names.difference(used):
        if importlib.util.find_spec(name):  # The standard library itself tries to import those of other systems.
            (folder / f"{name}.py").write_text(TRAP)


def test_the_watched_process_runs_none_and_the_program_gets_its_own(tmp_path):
    set_traps(tmp_path, PROGRAM)
    (tmp_path / "later").mkdir()
    (tmp_path / "fractions.py").rename(tmp_path / "later" / "fractions.py")
    (tmp_path / "pyproject.toml").write_text("[tool.gradsleuth]\n")
    (tmp_path / "train.py").write_text(
        f"import html\n{PROGRAM}{BACKWARD}sys.path.insert(0, 'later')\nimport statistics, fractions\n"
        "assert statistics.OWN and fractions.OWN and sys.modules['html'] is html\n"
        f"import gradsleuth\nwith gradsleuth.watch(quiet=True) as run:\n{textwrap.indent(BACKWARD, '    ')}"
        "assert run.findings and not run.internal_errors and run._repr_html_()\n"
        "gradsleuth.check_gradients(model, lambda: loss_fn(model(x), y))\n"
    )
    result = command_line(tmp_path, "run", "--json", "report.json", "--html", "report.html", "train.py")
    assert (result.returncode, result.stdout) == (0, "ran html\nran statistics\nran fractions\n"), result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["findings"] and not report["internal_errors"]


def test_the_command_line_runs_none(tmp_path):
    set_traps(tmp_path, "import runpy, importlib.util\n")
    for name in ("click", "rich", "msgspec"):
        (tmp_path / f"{name}.py").write_text(TRAP)
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "train.py").write_text(IMPORTS + PRELUDE + UNCLEARED)
    result = command_line(tmp_path, "run", "--html", "report.html", "job/train.py")
    assert (result.returncode, result.stdout) == (0, "") and "gradients-not-cleared" in result.stderr, result.stderr
    for name in ("click", "rich", "msgspec"):
        (tmp_path / f"{name}.py").unlink()
    result = command_line(tmp_path, "report", env=environment(PYTHONPATH=str(tmp_path)))
    assert "ran " not in result.stdout and "gradients-not-cleared" in result.stdout, result.stderr
