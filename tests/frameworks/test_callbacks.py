"""The two callbacks, with TensorBoard as the user's logger."""

import pickle

import pytest
import torch
from programs import execute, run_with_report
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradsleuth

LIGHTNING = """
import {package} as L
from gradsleuth.lightning import GradsleuthCallback

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model

    def training_step(self, batch, index):
        if index == fails_at:
            raise KeyError("the user's")
        return loss_fn(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(model[2 * faulty :].parameters())  # here

del optimizer
callback = copy.deepcopy(GradsleuthCallback(deep=False))
trainer = L.Trainer(
    accelerator="cpu", max_epochs=1, log_every_n_steps=5, enable_checkpointing=False, enable_progress_bar=False,
    logger=L.loggers.TensorBoardLogger(folder), callbacks=[callback] * used,
)
if rank:
    type(trainer.strategy).is_global_zero = False
try:
    trainer.fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None, shuffle=True))
finally:
    if rank:
        del type(trainer.strategy).is_global_zero
"""
TRAINER = """
import transformers
from gradsleuth.transformers import GradsleuthCallback

class Trainer(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        if self.state.global_step == fails_at:
            raise KeyError("the user's")
        return loss_fn(model(inputs["input"]), inputs["labels"])

    def is_world_process_zero(self):
        return not rank

optimizer = torch.optim.Adam(model[2 * faulty :].parameters())  # here
callback = copy.deepcopy(GradsleuthCallback(deep=False))
arguments = transformers.TrainingArguments(
    folder, use_cpu=True, num_train_epochs=1, per_device_train_batch_size=16, logging_steps=5, save_strategy="no",
    report_to="tensorboard", disable_tqdm=True, remove_unused_columns=False,
)
rows = [{"input": x, "labels": y} for x, y in zip(inputs, labels)]
trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, None), callbacks=[callback] * used)
trainer.train()
"""
PROGRAMS = {
    "lightning": LIGHTNING.format(package="lightning.pytorch"),
    "pytorch_lightning": LIGHTNING.format(package="pytorch_lightning"),
    "transformers": TRAINER,
}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=PROGRAMS)
def train(request, tmp_path):
    def run(**options):
        defaults = {"folder": str(tmp_path), "faulty": False, "used": True, "fails_at": None, "rank": 0}
        return execute(PROGRAMS[request.param], **defaults | options)

    return run


def logged(folder):
    """Return the figures and texts under our tags in the event files, each with its step."""
    found = {}
    for path in folder.rglob("events.*"):
        events = EventAccumulator(str(path)).Reload()
        for tag in events.Tags()["scalars"]:
            found.setdefault(tag, []).extend((each.step, each.value) for each in events.Scalars(tag))
        for tag in events.Tags()["tensors"]:
            texts = [(each.step, each.tensor_proto.string_val[0].decode()) for each in events.Tensors(tag)]
            found.setdefault(tag.removesuffix("/text_summary"), []).extend(texts)
    return {tag.partition("gradsleuth/")[2]: entries for tag, entries in found.items() if "gradsleuth/" in tag}


def is_watched():
    return "gradsleuth" in torch.optim.Optimizer.__init__.__code__.co_filename


def test_a_healthy_run_logs_figures_and_is_unchanged(train, tmp_path, capsys):
    plain, state = train(used=False), torch.get_rng_state()
    printed = len(capsys.readouterr().out.splitlines())
    scope = train()
    assert all(map(torch.equal, plain["model"].parameters(), scope["model"].parameters()))
    assert torch.equal(state, torch.get_rng_state())
    assert not scope["callback"].findings and not is_watched()
    output = capsys.readouterr()
    assert len(output.out.splitlines()) == printed and "gradsleuth" not in output.out
    assert "4 of 4 parameter tensors received gradients" in output.err and "internal error" not in output.err
    figures = logged(tmp_path)
    assert len(figures["gradient_norm"]) >= 2
    assert all(0.01 < norm < 10 for _, norm in figures["gradient_norm"])
    assert 1e-4 < figures["update_to_weight"][0][1] < 1e-2
    assert figures["share_with_gradient"][0][1] == figures["share_moving"][0][1] == 1
    assert {count for name in ("errors", "warnings") for _, count in figures[name]} == {0}


def test_a_finding_is_logged_once_and_when_it_is_found(train, tmp_path):
    (finding,) = train(faulty=True)["callback"].findings
    figures = logged(tmp_path)
    ((step, text),) = figures[finding.rule]
    assert step < 15 and finding.message in text and finding.fix in text
    assert figures[f"{finding.severity}s"][-1][1] == 1


def test_inside_watch_the_callback_only_logs(train, tmp_path, capsys):
    with gradsleuth.watch(quiet=True, deep=False) as run:
        scope = train(faulty=True)
        assert is_watched()
    assert [finding.rule for finding in run.findings] == ["update/not-in-optimizer"]
    assert [finding.key for finding in scope["callback"].findings] == [run.findings[0].key]
    assert "# here" in logged(tmp_path)["update/not-in-optimizer"][0][1]
    assert "40 backward passes" in str(run) and "gradsleuth:" not in capsys.readouterr().err


def test_an_exception_ends_the_watch(train):
    with pytest.raises(KeyError, match="the user's"):
        train(fails_at=3)
    assert not is_watched()


def test_only_the_main_rank_logs(train, tmp_path):
    assert train(faulty=True, rank=1)["callback"].findings
    assert not logged(tmp_path)


def test_a_used_callback_can_be_pickled(train):
    callback = train(faulty=True)["callback"]
    again = pickle.loads(pickle.dumps(callback))
    assert type(again) is type(callback) and callback.findings and not again.findings


def test_an_unknown_rule_is_refused_at_once():
    from gradsleuth.lightning import GradsleuthCallback

    with pytest.raises(ValueError, match="nonsense"):
        GradsleuthCallback(ignore="nonsense")


def test_no_framework_is_imported_for_the_user(tmp_path):
    (tmp_path / "train.py").write_text(
        """if True:
        import sys, gradsleuth.lightning, torch
        torch.nn.Linear(2, 1)(torch.ones(2)).backward()
        names = "lightning pytorch_lightning transformers accelerate peft torch_geometric tensorboard".split()
        print([name for name in names if name in sys.modules])
        """
    )
    result, _ = run_with_report(tmp_path, "--no-deep", "train.py")
    assert result.stdout == "[]\n" and "1 backward pass" in result.stderr
