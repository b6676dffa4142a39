"""What is trained is followed into what is saved, through copies, casts, averages and several files."""

import pytest
from programs import LOOP, alarms, assert_found, assert_silent, status, watched

from gradsleuth.capture.checkpoint import contents

SHORT = "batches = batches[:8]\n"
ADAM = SHORT + "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)\n"
TRAINED = ADAM + LOOP
LORA = (
    SHORT
    + """
class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, base.in_features))
        self.up = nn.Parameter(torch.zeros(base.out_features, 2))
    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T
model = nn.Sequential(Lora(nn.Linear(8, 16)), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
"""
    + LOOP
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def averaged(update, end, start="average = copy.deepcopy(model).requires_grad_(False)"):
    return f"{ADAM}{start}\n{LOOP}    with torch.no_grad():\n        {update}\n{end}\n"


PAIRS = "for slow, fast in zip(average.parameters(), model.parameters()): "
SAVE_AVERAGE = "torch.save(average.state_dict(), 'a.pt')  # here"


def normalised(keep, forward, end):
    return f"""{SHORT}
class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        {keep}
    def forward(self, x):
        {forward}
        return x - self.mean
model.insert(0, Centre())
{LOOP}
with torch.no_grad():
    model.eval()
    model(torch.randn(32, 8)), model(torch.randn(32, 8))
{end}
"""


PLAIN, UPDATED = "self.mean = torch.zeros(8)", "if self.training: self.mean.lerp_(x.mean(0), 0.1)"
SAVE = "torch.save(model.state_dict(), 'a.pt')  # here"

FAULTS = {
    "the initial weights": (
        "weights-not-saved",
        "first = copy.deepcopy(model.state_dict())\n" + TRAINED + "torch.save(first, 'a.pt')  # here",
    ),
    "only the frozen base": ("weights-not-saved", LORA + "torch.save(model[0].base.state_dict(), 'a.pt')  # here"),
    "an adapter without its head": (
        "weights-not-saved",
        LORA + "torch.save({k: v + 0 for k, v in model.named_parameters() if k in ('0.up', '0.down')}, 'a')  # here",
    ),
    "an optimizer's state in another file": (
        "weights-not-saved",
        TRAINED + "torch.save(optimizer.state_dict(), 'o.pt')\ntorch.save(model[2].state_dict(), 'a.pt')  # here",
    ),
    "an empty dict beside the optimizer": (
        "empty-save",
        TRAINED + "kept = {k: v for k, v in model.state_dict().items() if 'lora' in k}\n"
        "torch.save({'model': kept, 'optimizer': optimizer.state_dict(), 'epoch': 1}, 'a.pt')  # here",
    ),
    "an empty adapter after a full checkpoint": (
        "empty-save",
        LORA + "torch.save(model.state_dict(), 'full.pt')\n"
        "torch.save({k: v for k, v in model.state_dict().items() if 'lora' in k}, 'a.pt')  # here",
    ),
    "an empty dict of parameters": (
        "empty-save",
        LORA + "torch.save({k: v for k, v in model.named_parameters() if 'lora' in k}, 'a.pt')  # here",
    ),
    "the best weights on the CPU": (
        "snapshot-shares-weights",
        TRAINED + "best = {k: v.cpu() for k, v in model.state_dict().items()}  # here\n" + LOOP
        + "torch.save(model.state_dict(), 'last.pt')\ntorch.save({'model': best}, 'best.pt')",
    ),
    "an average through .data": (
        "untrained-average",
        averaged(PAIRS + "slow.data = 0.98 * slow.data + 0.02 * fast.data", SAVE_AVERAGE),
    ),
    "an average in a dict, beside the weights": (
        "untrained-average",
        averaged(
            "for k, v in model.named_parameters(): shadow[k].sub_(0.02 * (shadow[k] - v))",
            "torch.save({'model': model.state_dict(), 'ema': shadow}, 'a.pt')  # here",
            "shadow = {k: v.detach().clone() for k, v in model.named_parameters()}",
        ),
    ),
    "an AveragedModel that is evaluated": (
        "untrained-average",
        averaged(
            "average.update_parameters(model)",
            "with torch.no_grad():\n    average.eval()(torch.randn(32, 8))  # here",
            "from torch.optim.swa_utils import *\n"
            "average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))",
        ),
    ),
    "an average that is updated once": (
        "untrained-average",
        averaged("pass", PAIRS + "slow.lerp_(fast.detach(), 0.001)\n" + SAVE_AVERAGE),
    ),
    "statistics in a buffer that is not persistent": (
        "state-not-saved",
        normalised("self.register_buffer('mean', torch.zeros(8), persistent=False)", UPDATED, SAVE),
    ),
    "parameters without BatchNorm's statistics": (
        "state-not-saved",
        "model.insert(0, nn.BatchNorm1d(8))\n" + TRAINED + "torch.save(dict(model.named_parameters()), 'a')  # here",
    ),
}  # fmt: skip

CORRECT = {
    "half precision in two files": TRAINED
    + "torch.save({k: v.half() for k, v in model[0].state_dict().items()}, 'a.pt')\n"
    "torch.save([[p.detach().numpy() for p in model[2].parameters()], optimizer.state_dict()], 'b.pt')",
    "an earlier snapshot": TRAINED + "best = copy.deepcopy(model)\n" + LOOP * 4
    + "torch.save({'model': best, 'optimizer': optimizer.state_dict()}, 'a.pt')",
    "a dict that is built once": ADAM + "state = model.state_dict()\n" + LOOP + "    torch.save(state, 'a.pt')",
    "only metrics": TRAINED + "torch.save({'loss': torch.ones(3), 'more': {}}, 'a.pt')",
    "a disabled scaler": TRAINED + "state = model.state_dict()\ntorch.save({}, 's.pt')\ntorch.save(state, 'a.pt')",
    "a whole adapter": LORA + "torch.save({k: v for k, v in model.state_dict().items() if 'base' not in k}, 'a.pt')",
    "a merged adapter": LORA + "model[0].base.weight.data += model[0].up @ model[0].down\nmodel[0] = model[0].base\n"
    "torch.save(model.state_dict(), 'a.pt')",
    "one of two models": TRAINED + "first, model = model, nn.Linear(8, 3)\nkept = optimizer\n" + TRAINED
    + "torch.save([first.state_dict(), kept.state_dict()], 'a.pt')",
    "a quick average": averaged(PAIRS + "slow.lerp_(fast, 0.3)", SAVE_AVERAGE),
    "a frozen reference beside the weights": averaged("pass", "torch.save([average, model], 'a.pt')"),
    "statistics that are saved by hand": normalised(
        PLAIN, UPDATED, "torch.save(model[0].mean.tolist(), 'm.pt')\n" + SAVE
    ),
    "statistics in a pickled module": normalised(
        PLAIN, UPDATED, "torch.save([model[0].__dict__, model.state_dict()], 'a.pt')"
    ),
    "a value that each call computes": normalised(PLAIN, "self.mean = x.mean(0)", SAVE),
    "a state that evaluation carries on": normalised(PLAIN, "self.mean.lerp_(x.mean(0), 0.1)", SAVE),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    rule, code = FAULTS[name]
    assert_found(code, f"checkpoint/{rule}")


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program(name):
    run = assert_silent(CORRECT[name])
    assert not [each for each in run.findings if each.rule.startswith("checkpoint/")], str(run)
    assert not [each for each in run.coverage if each.rule.startswith("checkpoint/") and each.status == "not_checked"]


def test_an_encoder_without_its_head_is_a_note():
    (finding,) = watched(TRAINED + "torch.save(model[0].state_dict(), 'a.pt')").findings
    assert (finding.severity, finding.subjects) == ("note", ("model.2.weight", "model.2.bias"))


def test_a_later_save_withdraws_the_finding():
    assert_silent(FAULTS["only the frozen base"][1] + "\n" + LOOP + SAVE)


def test_two_saves_that_lack_the_same_weights_are_one_finding():
    code = FAULTS["only the frozen base"][1]
    assert_found(code.replace("# here", "\n") + LOOP + code.splitlines()[-1], "checkpoint/weights-not-saved")


def test_pickled_weights_are_not_judged():
    run = watched(FAULTS["only the frozen base"][1] + "\nimport pickle\npickle.dumps(model[2])")
    assert not alarms(run) and status(run, "checkpoint/weights-not-saved")[0] == "not_checked"


def test_a_stopped_run_says_nothing_about_its_average():
    code = averaged(PAIRS + "slow.lerp_(fast, 0.001)", "    " + SAVE_AVERAGE)
    assert not alarms(watched(code, steps=5))


def test_a_save_of_live_weights_reads_none_of_them(monkeypatch):
    read = []
    original = contents.read_digest

    def read_digest(tensor):
        read.append(tensor)
        return original(tensor)

    monkeypatch.setattr(contents, "read_digest", read_digest)
    monkeypatch.setattr("gradsleuth.capture.checkpoint.weights.read_digest", read_digest)
    run = watched(TRAINED + SAVE + "\n" + LOOP + SAVE)
    assert len(read) == 4  # These are the initial values.
    assert "saved the weights 2 times, last to a.pt" in str(run)
