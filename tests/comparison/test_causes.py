"""Two recorded runs: their evaluations are compared, and each difference is tied to the line that changed."""

import pytest
from programs import WHOLE_PROGRAM
from recording import compared, words

BODY, HEAD = "body = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1))\n", "head = nn.Linear(16, 3)\n"
PROGRAM = f"""{WHOLE_PROGRAM}\
torch.manual_seed(0)
x = torch.randn(192, 8) / 2
y = x[:, :3].argmax(1)
held_out = x[128:]
{BODY}{HEAD}\
model = nn.Sequential(body, head)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
for inputs, labels in zip(x[:128].split(32), y[:128].split(32)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
model.eval()
with torch.no_grad():
    outputs = [model(part) for part in held_out.split(64)]
"""


def changed(tmp_path, *pairs):
    new = PROGRAM
    for old, replacement in pairs:
        new = new.replace(old, replacement)
    return compared(tmp_path, PROGRAM, new, deep=False)


@pytest.mark.parametrize(
    ("pairs", "causes"),
    [
        ([("x[128:]", "x[128:].flip(1)")], [("evaluation", "held_out = x[128:].flip(1)")]),
        ([("model.eval()\n", "")], [("evaluation", "model.eval()")]),
        ([("eval()\n", "eval()\nhead.reset_parameters()\n")], [(None, "head.reset_parameters()")]),
        (
            [(BODY + HEAD, HEAD + BODY), ("/ 2", "/ 32"), ("AdamW", "Adam"), ("seed(0)", "seed(1)")],
            [("data", "x = torch.randn(192, 8) / 32"), ("settings", "optimizer = torch.optim.Adam(")],
        ),
    ],
)
def test_each_difference_is_tied_to_its_changed_line(tmp_path, pairs, causes):
    result = changed(tmp_path, *pairs)
    differences = result.processes[0].differences
    assert len(differences) == len(causes) and "identical:" not in words(result), words(result)
    for difference, (verdict, line) in zip(differences, causes, strict=True):
        assert verdict in (None, difference.verdict)
        assert (difference.places[1] or difference.places[0]).source.startswith(line), words(result)


def test_other_batches_in_an_evaluation_and_another_evaluation_are_harmless(tmp_path):
    result = changed(
        tmp_path, ("held_out.split(64)", "held_out.flip(0).split(20)"), ("grad():\n", "grad():\n    model(x)\n")
    )
    assert not result.diverged and "their evaluations agree" in words(result), words(result)
    assert "which only run B has" in words(result)


def test_the_recorded_code_has_no_strings_or_comments(tmp_path):
    changed(tmp_path, ("held_out = ", 'connect = "db", "hunter2"  # Ann Smith\nheld_out = '))
    recorded = "".join(path.read_text() for path in tmp_path.rglob("trail-*"))
    assert "connect = " in recorded and "hunter2" not in recorded and "Ann Smith" not in recorded
