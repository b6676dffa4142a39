"""The watched copy reaches its evaluations quickly, and its short epochs cause no finding."""

import contextlib
import types

import pytest
from programs import alarms, execute

import gradsleuth
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.patches import Patches
from gradsleuth.interventions import short_run
from gradsleuth.watcher import process

LOADERS = """
from torch.utils.data import DataLoader, TensorDataset
many = torch.randn(8000, 8)
loader = DataLoader(TensorDataset(many, many[:, :3].argmax(1)), batch_size=16)
held_out = DataLoader(TensorDataset(inputs, labels), batch_size=16)
"""
EVALUATION = """
model.eval()
with torch.no_grad():
    for x, y in held_out:
        seen.append(loss_fn(model(x), y).item())
model.train()
"""
EPOCHS = """
for epoch in range(30):
    {start}
    for index, (x, y) in enumerate(loader):
        (loss_fn(model(x), y) / {window}).backward()
        if (index + 1) % {window} == 0:
            optimizer.step()
            optimizer.zero_grad()
    seen.append(index + 1)
"""


@pytest.fixture
def shortened(monkeypatch):
    """Give a function that watches a short run, with the named limits in seconds already over and the others never."""

    def run(code, *over):
        for name in ("SECONDS", "LAST_SECONDS", "EVALUATION_SECONDS", "FIRST_EVALUATION_SECONDS"):
            monkeypatch.setattr(short_run, name, -1 if name in over else float("inf"))
        errors, seen = [], []
        patches = Patches(ErrorBoundary("short run", lambda _, error: errors.append(error)))
        short_run.ShortRun(patches, short_run.tell_watcher, cuts_epochs=True).install()
        try:
            with contextlib.suppress(SystemExit), gradsleuth.watch(quiet=True) as watched:
                written = process.current().writer.process
                execute(LOADERS + code, seen=seen)
        finally:
            patches.undo()
        assert not errors and not watched.internal_errors
        return types.SimpleNamespace(seen=seen, changes=written.changes, run=watched)

    return run


@pytest.mark.parametrize(
    ("start", "window", "lengths"),
    [
        ("pass", 1, [13, 8, 8]),
        ("optimizer.zero_grad()", 5, [35, 10, 10]),
        ("optimizer = torch.optim.Adam(model.parameters())", 1, [13, 8, 8]),
        ("model[1].register_forward_hook(lambda *_: None).remove(); torch.manual_seed(epoch)", 1, [13, 8, 8]),
    ],
)
def test_epochs_end_after_an_update_and_cause_no_finding(shortened, start, window, lengths):
    result = shortened(EPOCHS.format(start=start, window=window), "SECONDS")
    assert result.seen[:3] == lengths and len(result.seen) == 30
    assert result.changes.epochs_cut_after == lengths[0] and not result.changes.stopped
    assert not alarms(result.run), str(result.run)


def test_an_endless_loop_is_stopped(shortened):
    result = shortened("while True:\n    train_on(*batches[len(seen)])\n    seen.append(1)", "SECONDS", "LAST_SECONDS")
    assert len(result.seen) == short_run.MIN_STEPS + short_run.LAST_STEPS
    assert result.changes.stopped and result.changes.epochs_cut_after is None


@pytest.mark.parametrize(
    ("before", "limit"), [("", "FIRST_EVALUATION_SECONDS"), ("train_on(*batches[0])", "EVALUATION_SECONDS")]
)
def test_a_long_evaluation_is_ended(shortened, before, limit):
    result = shortened(before + EVALUATION, limit)
    assert len(result.seen) == 3 and result.changes.evaluation_cut


@pytest.mark.parametrize("work", ["x.mean()", "frozen(x)"])
def test_a_pass_that_prepares_the_data_is_left_whole(shortened, work):
    code = f"frozen = nn.Linear(8, 8).requires_grad_(False)\nfor x, _ in held_out:\n    seen.append({work})"
    result = shortened(code, "FIRST_EVALUATION_SECONDS")
    assert len(result.seen) == 40 and result.changes is None
