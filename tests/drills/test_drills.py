"""A program is stopped after a save and started again, and is told what it has lost."""

import json
import sys
from pathlib import Path

import pytest
import rule_pages
from programs import alarms, command_line, script, status
from restarting import NAMES, drilled

from gradsleuth.rules import catalogue

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these experiments need Linux")
RESUME, ROUND_TRIP, KILL = "checkpoint/resume-differs", "checkpoint/round-trip-differs", "checkpoint/interrupted-save"

TEMPLATE = """\
import os
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
parts, start, step = {{"model": model, "optimizer": optimizer}}, 0, 0
{setup}
if {resumes}:
    state = torch.load("last.pt")  # load
    {load}
{before}
for epoch in range(start, 4):
    {epoch}
    for x, y in {data}:
        {train}
        step += 1
        {after_step}
    {after_epoch}
    torch.save({saved} | {{"epoch": epoch, "step": step}}, "last.tmp")
    os.replace("last.tmp", "last.pt")
"""
LOAD_ALL = "[part.load_state_dict(state[name]) for name, part in parts.items()]; "
COUNTS = "start, step = state['epoch'] + 1, state['step']"
SCHEDULER = "scheduler = torch.optim.lr_scheduler.{}  # here"
AVERAGE = "for a, p in zip({}, model.parameters()): a.data.lerp_(p.data, 0.05)"
SPLIT = """\
generator = torch.Generator(); generator.{}
dataset = torch.utils.data.TensorDataset(inputs, labels)
train, held = torch.utils.data.random_split(dataset, [128, 512], generator)  # here
"""
EVALUATES = {
    "data": "torch.utils.data.DataLoader(train, 8)",
    "after_epoch": "with torch.no_grad(): [model(x) for x, _ in torch.utils.data.DataLoader(held, 64)]",
}
TOKENS = "((torch.randint(50, (16, 8)), labels[:16]) for _ in range(16))"
BY_HAND = "optimizer.param_groups[0]['lr'] = 0.01 * min(1, (step + 1) / 100); train_on(x, y)"
WEIGHTED = "optimizer.zero_grad(); (loss_fn(model(x), y) * weight).backward(); optimizer.step(); weight += 0.05"


def program(**changes):
    defaults = dict.fromkeys(("setup", "before", "epoch", "after_step", "after_epoch"), "")
    defaults |= {"resumes": "os.path.exists('last.pt')", "load": LOAD_ALL + COUNTS, "data": "batches[:16]"}
    defaults |= {"train": "train_on(x, y)", "saved": "{name: part.state_dict() for name, part in parts.items()}"}
    return TEMPLATE.format(**defaults | changes)


FAULTS = {
    "weights only": ("optimizer", "and the step count", {"load": "model.load_state_dict(state['model'])"}),
    "optimizer built again": (
        "optimizer",
        "the state of `optimizer`",
        {"before": "optimizer = parts['optimizer'] = torch.optim.Adam(model.parameters(), lr=0.01)"},
    ),
    "a decay that is far off": (
        "schedule",
        "`scheduler` starts over",
        {"setup": SCHEDULER.format("StepLR(optimizer, 30)"), "after_epoch": "scheduler.step()"},
    ),
    "a warm-up by steps": (
        "schedule",
        "`scheduler` starts over",
        {"setup": SCHEDULER.format("OneCycleLR(optimizer, 0.01, total_steps=100)"), "after_step": "scheduler.step()"},
    ),
    "a schedule by hand": (
        "schedule",
        "starts over",
        {"load": LOAD_ALL + "start = state['epoch'] + 1", "train": BY_HAND},
    ),
    "an average in a module": (
        "averages",
        "average of the weights in `ema`",
        {"setup": "ema = copy.deepcopy(model)  # here", "after_step": AVERAGE.format("ema.parameters()")},
    ),
    "an average in a dict, made from the loaded weights": (
        "averages",
        "average of the weights in `shadow`",
        {
            "before": "shadow = {n: p.detach().clone() for n, p in model.named_parameters()}  # here",
            "after_step": AVERAGE.format("shadow.values()"),
        },
    ),
    "the average in place of the weights": (
        "weights",
        "resumes from the average in `ema`",
        {
            "setup": "ema = copy.deepcopy(model)",
            "load": LOAD_ALL + "ema.load_state_dict(state['model']); " + COUNTS,
            "after_step": AVERAGE.format("ema.parameters()"),
            "saved": "{'model': ema.state_dict(), 'optimizer': optimizer.state_dict()}",
        },
    ),
    "keys that do not match": (
        "weights",
        "does not have the trained weights of `model`",
        {
            "load": "model.load_state_dict(state['model'], strict=False); " + COUNTS,
            "saved": "{'model': model.state_dict(prefix='module.')}",
        },
    ),
    "a seeded stream": (
        "data position",
        "the data starts over",
        {"setup": "model.insert(0, nn.EmbeddingBag(50, 8))", "data": TOKENS},
    ),
    "the scheduler's step comes after the save": (
        "schedule",
        "out of step",
        {
            "setup": "parts['rate'] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)",
            "epoch": "if epoch > start: parts['rate'].step()",
        },
    ),
    "a call of the model before the load": (
        "optimizer",
        "the state of `optimizer`",
        {"setup": "model(inputs)", "load": "model.load_state_dict(state['model']); " + COUNTS},
    ),
    "a split from the clock": ("split", "drawn again", {"setup": SPLIT.format("seed()"), **EVALUATES}),
    "the weight of a term": ("other variables", "since `weight`", {"setup": "weight = 1.0  # here", "train": WEIGHTED}),
}
CORRECT = {
    "a seeded split": {"setup": SPLIT.format("manual_seed(0)"), **EVALUATES},
    "shuffling from the first seed again": {"data": "torch.utils.data.DataLoader(batches, None, shuffle=True)"},
    "a stream that is seeded by the step": {
        "setup": "model.insert(0, nn.EmbeddingBag(50, 8))",
        "before": "torch.manual_seed(step)",
        "data": TOKENS,
    },
    "noise from the first seed again": {"train": "train_on(x + torch.randn_like(x), y)"},
    "an epoch that is repeated": {
        "load": LOAD_ALL + "start = state['epoch']; step = 16 * start",
        "train": BY_HAND,
    },
    "a decay that needs no count": {
        "setup": SCHEDULER.format("ExponentialLR(optimizer, 0.5)"),
        "after_epoch": "scheduler.step()",
    },
    "a schedule with an offset": {
        "before": SCHEDULER.format("LambdaLR(optimizer, lambda n: 1 / (1 + n + start))"),
        "after_epoch": "scheduler.step()",
    },
    "a scheduler that is told the epoch": {
        "setup": SCHEDULER.format("CosineAnnealingWarmRestarts(optimizer, 5)"),
        "epoch": "scheduler.step(epoch)",
    },
    "a schedule by hand, one step behind": {"load": LOAD_ALL + COUNTS + " - 1", "train": BY_HAND},
    "a saved average": {
        "setup": "ema = parts['ema'] = copy.deepcopy(model)",
        "after_step": AVERAGE.format("ema.parameters()"),
    },
    "a target network that is copied again": {
        "before": "target = copy.deepcopy(model)",
        "after_step": "if step % 5 == 0: target.load_state_dict(model.state_dict())",
    },
    "weights in 16 bits": {
        "saved": "{'model': {k: v.half() for k, v in model.state_dict().items()}, 'optimizer': optimizer.state_dict()}"
    },
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_is_lost_is_named(tmp_path, name):
    part, words, changes = FAULTS[name]
    run = drilled(tmp_path, code := program(**changes), only=[RESUME])
    (finding,) = alarms(run)
    assert words in finding.message and run.table[part] == "lost"
    assert "# here" not in code or finding.location.source.endswith("# here")
    sources = [place.source for place in (finding.location, *finding.related)]
    assert any(each.endswith("# load") for each in sources) and any("torch.save" in each for each in sources)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_resume_draws_no_warning(tmp_path, name):
    run = drilled(tmp_path, program(**CORRECT[name]), only=[RESUME, ROUND_TRIP])
    assert not alarms(run)
    assert (run.table["weights"], run.table["optimizer"], run.table["evaluation outputs"]) == ("restored",) * 3


@pytest.mark.parametrize("name", NAMES)
def test_the_examples_of_the_manual(tmp_path_factory, name):
    bad, good = (
        drilled(tmp_path_factory.mktemp("example"), code)
        for code in rule_pages.parts(catalogue.experiments()[name].manual)[2:]
    )
    assert [each.rule for each in bad.findings] == [name] and bad.starts <= 3
    assert not good.findings and status(good, name)[0] == "passed"


def test_a_resume_by_flag_needs_its_arguments(tmp_path_factory):
    code = program(setup="resume = sys.argv[1:]", resumes="resume and resume[0].endswith('last.pt')")
    without, given = (drilled(tmp_path_factory.mktemp("flag"), code, *words) for words in ([], ["{file}"]))
    assert status(without, RESUME)[0] == "not_checked" and "--resume-args" in status(without, RESUME)[1]
    assert [status(given, name)[0] for name in NAMES] == ["passed"] * 3


def test_a_program_with_no_resume_has_only_the_round_trip(tmp_path):
    run = drilled(tmp_path, program(resumes="False"))
    assert [status(run, name)[0] for name in (RESUME, KILL, ROUND_TRIP)] == [
        "not_applicable",
        "not_applicable",
        "passed",
    ]


def test_a_failure_after_the_load_is_a_finding(tmp_path):
    (finding,) = drilled(tmp_path, program(load="state['epochs']")).findings
    assert "fails when it resumes" in finding.message and "KeyError" in finding.details[0]


def test_short_epochs_do_not_cause_a_finding(tmp_path):
    changes = {"load": LOAD_ALL + "start = state['epoch'] + 1; step = start * 40", "train": BY_HAND}
    run = drilled(tmp_path, program(data="torch.utils.data.DataLoader(batches, None)", **changes), hastens=True)
    assert not run.findings and run.record.resume.updates < 40


def test_statistics_in_a_plain_attribute_are_named(tmp_path):
    code = """\
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = torch.zeros(8)  # here
        def forward(self, x):
            if self.training:
                self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            return x - self.mean
    model.insert(0, Centred())
    for x, y in batches:
        train_on(x + 3, y)
    torch.save(model.state_dict(), "model.pt")
    """
    (finding,) = alarms(drilled(tmp_path, code))
    assert finding.rule == ROUND_TRIP and finding.location.source.endswith("# here")


def test_a_state_that_is_carried_between_calls_is_no_fault(tmp_path):
    code = """\
    class Echo(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = torch.zeros(16, 8)
        def forward(self, x):
            self.last = x + self.last / 2
            return self.last
    model.insert(0, Echo())
    for x, y in batches:
        train_on(x, y)
    torch.save(model.state_dict(), "model.pt")
    """
    run = drilled(tmp_path, code)
    assert not run.findings and "carries state" in status(run, ROUND_TRIP)[1]


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2"])
def test_each_rank_is_compared(tmp_path_factory, kind):
    code = (Path(__file__).parent / "ranks_program.py").read_text()
    whole, faulty = (
        drilled(tmp_path_factory.mktemp("ranks"), code.replace("sys.argv[1:]", repr((kind, loses))), only=only, ranks=2)
        for loses, only in (("nothing", NAMES), ("optimizer", [RESUME]))
    )
    assert not whole.findings and [status(whole, name)[0] for name in NAMES] == ["passed"] * 3
    (finding,) = faulty.findings
    assert "the state of `optimizer`" in finding.message
    assert ("this was seen on rank 1" in finding.details) == (kind == "ddp")


def test_the_command_keeps_the_files_and_shows_the_table(tmp_path):
    (tmp_path / "last.pt").write_text("the user's own")
    code = program(resumes="sys.argv[1:]", load="model.load_state_dict(state['model'])").replace("last.tmp", "last.pt")
    reports = ["--json", "report.json", "--html", "report.html"]
    result = command_line(
        tmp_path, "check", "--select=checkpoint", "--resume-args=go", *reports, script(tmp_path, code)
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert [each["rule"] for each in report["findings"]] == [RESUME, KILL], result.stderr
    assert {"part": "optimizer", "status": "lost", "detail": "`optimizer` starts with no moments"} in report["resume"][
        "parts"
    ]
    assert "the program's only checkpoint" in result.stderr
    assert all("and started again" in text for text in (result.stderr, (tmp_path / "report.html").read_text()))
    assert (tmp_path / "last.pt").read_text() == "the user's own"


@pytest.mark.parametrize(
    ("name", "load", "words"),
    [
        ("f'{epoch}.pt'", "torch.load(max(os.listdir()))", "picks the unfinished checkpoint"),
        ("'last.pt'", "torch.load('last.pt') if os.path.getsize('last.pt') > 2000 else None", "silently trains"),
    ],
)
def test_what_a_kill_leaves_is_described(tmp_path, name, load, words):
    code = f"""\
    import os
    state = ({load}) if os.listdir() else None
    if state:
        model.load_state_dict(state["model"])
    for epoch in range(state["epoch"] + 1 if state else 0, 6):
        for x, y in batches[:8]:
            train_on(x, y)
        torch.save({{"model": model.state_dict(), "epoch": epoch}}, {name})
        [os.remove(each) for each in sorted(os.listdir())[:-1]]
    """
    (finding,) = drilled(tmp_path, code).findings
    assert (finding.rule, finding.severity) == (KILL, "note") and words in finding.message + finding.details[0]


def test_folds_that_are_skipped_once_done_are_no_resume(tmp_path):
    code = """\
    import os
    for fold in range(4):
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
        if os.path.exists(f"{fold}.pt"):
            model.load_state_dict(torch.load(f"{fold}.pt"))
            continue
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in torch.utils.data.DataLoader(batches[:16], None, shuffle=True):
            train_on(x, y)
        torch.save(model.state_dict(), f"{fold}.pt")
    """
    run = drilled(tmp_path, code)
    assert not run.findings and "another model" in status(run, RESUME)[1]


def test_a_copy_that_was_stopped_does_not_show_that_the_program_never_saves(tmp_path):
    run = drilled(tmp_path, "pickle.dump(model.state_dict(), file)", is_far=True)
    verdict, reason = status(run, ROUND_TRIP)
    assert (run.starts, verdict) == (0, "not_checked") and "stopped before any save" in reason


def test_a_save_that_is_far_off_names_its_setting_and_starts_nothing(tmp_path):
    code = """\
    for step in range(steps):
        if step % args.save_every == 0:
            torch.save(model.state_dict(), "model.pt")
    """
    run = drilled(tmp_path, code, is_far=True)
    assert run.starts == 0 and status(run, RESUME)[0] == "not_applicable"
    assert status(run, ROUND_TRIP) == (
        "not_checked",
        "the program's first save is too far off; lower `args.save_every`",
    )
