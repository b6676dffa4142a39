"""What a run restores is reported, and so is a tensor that a load leaves unwritten."""

import pytest
from programs import LOOP, assert_found, assert_silent, execute, status, watched

BUILD = """
batches = batches[:6]
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
"""
TRAIN = LOOP + "    schedule.step()\n"
READ = BUILD + "state = torch.load('last.pt')\n"
WEIGHTS, OPTIMIZER = "model.load_state_dict(state['model'])\n", "optimizer.load_state_dict(state['optimizer'])\n"
RESUME, UNINITIALISED = "checkpoint/partial-resume", "checkpoint/uninitialised-tensor"


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = "{'model': model.state_dict(), 'optimizer': optimizer.state_dict(), 'schedule': schedule.state_dict()}"
    execute(f"{BUILD}{TRAIN}torch.save({parts}, 'last.pt')\ntorch.save(model.state_dict(), 'weights.pt')")


def test_a_whole_resume_passes_and_is_in_the_summary():
    run = watched(READ + WEIGHTS + OPTIMIZER + "schedule.load_state_dict(state['schedule'])\n" + TRAIN)
    assert not run.findings
    assert status(run, RESUME) == ("passed", "restored the weights, optimizer and schedule from last.pt")
    assert "restored the weights, optimizer and schedule from last.pt" in str(run)


def test_fine_tuning_passes():
    run = watched(BUILD + "model.load_state_dict(torch.load('weights.pt'))\n" + TRAIN)
    assert not run.findings
    assert status(run, RESUME)[1].endswith("from weights.pt, and started the optimizer and schedule afresh")


def test_a_schedule_and_an_average_that_start_afresh_are_a_note():
    average = "    for a, p in zip(average, model.parameters()): a.lerp_(p.detach(), 0.5)\n"
    code = READ + WEIGHTS + OPTIMIZER + "average = [p.detach().clone() for p in model.parameters()]\n" + TRAIN + average
    (finding,) = watched(code).findings
    assert (finding.severity, finding.evidence["afresh"]) == ("note", "schedule and weight average")


def test_an_optimizer_that_is_restored_without_its_weights():
    assert_found(READ + OPTIMIZER.replace("\n", "  # here\n") + TRAIN, RESUME)


def test_weights_that_are_copied_by_hand_are_restored():
    copied = "for name, p in model.named_parameters(): p.data.copy_(state['model'][name])\n"
    assert "restored the weights and optimizer" in str(assert_silent(READ + copied + OPTIMIZER + TRAIN))


def test_an_optimizer_with_a_closure_is_judged_before_its_first_update():
    train = "for x, y in batches:\n    optimizer.zero_grad()\n"
    train += "    optimizer.step(lambda: loss_fn(model(x), y).backward())\n    schedule.step()\n"
    (finding,) = watched(READ + WEIGHTS + train).findings
    assert (finding.severity, finding.evidence["afresh"]) == ("note", "optimizer and schedule")


def test_loading_data_is_no_resume():
    code = "torch.save(inputs, 'x.pt')\ntorch.load('x.pt')\nmodel.load_state_dict(copy.deepcopy(model.state_dict()))"
    assert status(watched(code + BUILD + TRAIN), RESUME)[0] == "not_applicable"


def layer(make, then="", forward="pass", end=BUILD + TRAIN):
    return f"""
class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        {make}
    def forward(self, x):
        {forward}
        return x + self.shift.nan_to_num().clamp(-1, 1)
model.append(Shift())
{then}
{end}"""


EMPTY = "self.shift = nn.Parameter(torch.empty(1, 3))"
BUFFER = "self.register_buffer('shift', torch.zeros(3), persistent=False)"
RELOAD = "model.to_empty(device='cpu')  # here\nmodel.load_state_dict(torch.load('weights.pt'))"


@pytest.mark.parametrize(
    "code",
    [
        layer(EMPTY + "  # here"),
        layer("self.register_parameter('shift', nn.Parameter(torch.Tensor(1, 3)))  # here", "model.double().float()"),
        layer(BUFFER, RELOAD, end="with torch.no_grad(): model.eval()(inputs)"),
        BUILD + TRAIN + layer(BUFFER, RELOAD),
    ],
    ids=["torch.empty", "converted", "evaluated", "later"],
)
def test_an_unwritten_tensor_is_read(code):
    assert_found(code, UNINITIALISED)


@pytest.mark.parametrize(
    "code",
    [
        layer(EMPTY, "model[-1].shift.data.copy_(model[-1].shift.detach().clone())"),
        layer(EMPTY + "; nn.init.zeros_(self.shift)"),
        layer(BUFFER, RELOAD, forward="self.shift.fill_(0)"),
        layer(BUFFER, RELOAD + "\nmodel[-1].shift = torch.zeros(3)"),
        layer(BUFFER + "; self.unused = nn.Parameter(torch.empty(1))"),
    ],
    ids=["same values through .data", "initialised", "written in forward", "replaced", "never read"],
)
def test_a_written_or_unused_tensor(code):
    assert status(watched(code), UNINITIALISED)[0] == "passed"


def test_a_buffer_that_may_be_written_through_data_draws_no_warning():
    assert_silent(layer(BUFFER, RELOAD + "\nmodel[-1].shift.data.copy_(model[-1].shift.clone())"))
