"""What is read from two versions of the source code, and from their output, with nothing run."""

import pytest

from gradsleuth.comparison import printed
from gradsleuth.comparison.changes import Changes
from gradsleuth.comparison.dependencies import Dependencies
from gradsleuth.facts.comparison import FileChange
from gradsleuth.facts.findings import Place

CODE = """\
import math
def load(path, scale):
    x = read(path)
    return x / scale
data = load("a.pt", 16)
model = Net(width=8)
optimizer = AdamW(
    model.parameters(),
    lr=0.1,
    weight_decay=0.01,
)
for x in data:
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()
"""


def changes(old, new, name="/p/train.py"):
    return Changes([FileChange((name, name), (old.encode(), new.encode()))])


def edited(*pairs):
    new = CODE
    for old, replacement in pairs:
        assert old in new
        new = new.replace(old, replacement)
    return new


@pytest.mark.parametrize(
    ("new", "lines"),
    [
        (edited(("0.1,", "0.2,"), ("0.01", "0.0")), [[9], [10]]),
        (edited(("16)", "16)  # Load it."), ("Net(width=8)", "Net(\n    width=8,\n)")), []),
        (edited(("import math\n", "import math\nRATE = 0.2\n"), ("0.1,", "RATE,")), [[10, 2]]),
        (edited(("    optimizer.zero_grad()\n", ""), ("step()\n", "step()\n    optimizer.zero_grad()\n")), [[15]]),
        (edited(("    model(x)", "    with autocast():\n        model(x)")), [[14]]),
        (edited(("data", "images"), ("16", "255")), [[12], [5]]),
        (edited(("AdamW", "Adam")), [[7]]),
        (edited(("import math\n", ""), ("width=8", "width=4")), [[5], [None]]),
    ],
)
def test_edits_are_grouped_into_changes_that_each_leave_a_program(new, lines):
    found = changes(CODE, new)
    order = found.in_order()
    assert [[after and after.line for _, after in change.lines()] for change in order] == lines
    versions = [next(found.version(order[:count]))[1].decode() for count in range(len(order) + 1)]
    assert all(compile(version, "train.py", "exec") for version in versions)
    assert versions[0] == CODE and (versions[-1] == new or not order)


@pytest.mark.parametrize("line", ["SEED = {}", "split(x, random_state={})", "add_argument('--seed', default={})"])
def test_another_seed_is_not_applied(line):
    found = changes(f"{line.format(1)}\nrate = 1\n", f"{line.format(2)}\nrate = 2\n")
    assert len(found.seeds) == len(found.in_order()) == 1
    assert next(found.newest())[1].decode() == f"{line.format(1)}\nrate = 2\n"


def test_one_of_two_equal_seeds_is_a_change_like_any_other():
    code = "x = shuffle(x, random_state=0)\ny = shuffle(y, random_state={})\n"
    found = changes(code.format(0), code.format(1))
    assert not found.seeds and len(found.in_order()) == 1


def test_settings_are_split_by_line_and_quoted_without_secrets():
    old = "lr: 0.1\ndecay: 0.1\napi_key: 'hunter2hunter2'\n"
    order = changes(old, old.replace("0.1", "0.2").replace("r2h", "r3h"), "/p/config.yaml").in_order()
    lines = [change.lines()[0][1].source for change in order]
    assert lines[:2] == ["lr: 0.2", "decay: 0.2"] and "hunter" not in lines[2]


def test_data_is_not_quoted():
    (change,) = changes("Ann,1\n", "Ann,2\n", "/p/patients.csv").in_order()
    assert change.lines() == [(None, Place("/p/patients.csv", 1))]


def test_a_line_is_fed_through_calls_and_not_by_a_local_of_the_same_name():
    code = Dependencies({"train.py": CODE + "def plot():\n    data = 0\n"})
    call = Place("train.py", 14)
    lines = {line for _, line in code.distances([call], without=code.called_objects(call))}
    assert lines == {2, 3, 4, 5, 12, 14}


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("epoch 1 val_acc=0.912 took 1.5", "epoch 1 val_acc=0.913 took 2.5", [(0.912, 0.913)]),
        ("val_acc: 0.9125", "val_acc: 91.3%", [(0.9125, 0.9125)]),
        ("val_acc tensor(0.5000)", "val_acc tensor(0.2500)", [(0.5, 0.25)]),
        ("val_acc 0.5\nval_acc 0.6", "val_acc 0.7", []),
        ("eval time 0.5", "eval time 0.7", []),
        ("Ann score 0.5", "Ann score 0.7", []),
    ],
)
def test_printed_results(tmp_path, first, second, values):
    (script := tmp_path / "train.py").write_text("print('val_acc', 'eval time', 'score', 'took')")
    assert [(each.first, each.second) for each in printed.results(first, second, [str(script)])] == values
