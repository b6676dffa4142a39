"""No step waits for an accelerator more than a few times, however large the model is."""

import importlib
import math
import types
from pathlib import Path

import pytest
import torch
from forked import in_children
from programs import cached_as_bytes, execute, need_simulator, status

import gradsleuth
from gradsleuth.capture.core import readings, values
from gradsleuth.capture.tape import program
from gradsleuth.watcher import process

MAX_WAITS = 10
STEPS = 3  # These are taped, measured and audited, and the second is replayed. Later steps do less.

CLASSIFIER = """
blocks = [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())]
model = nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 3)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
scaler = torch.amp.GradScaler("sim", enabled=False)
"""
LANGUAGE_MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(50, 48), nn.Embedding(8, 48), nn.Linear(48, 50)
        self.layers = nn.ModuleList(nn.Linear(48, 48) for _ in range(depth))
    def forward(self, ids):
        hidden = self.words(ids) + self.places(torch.arange(8, device=device))
        for layer in self.layers:
            hidden = hidden + (hidden @ hidden.mT / 48 + mask).softmax(-1) @ layer(hidden)
            hidden = hidden * hidden.pow(2).mean(-1, keepdim=True).rsqrt()
        return self.head(hidden).transpose(1, 2)
mask = nn.Transformer.generate_square_subsequent_mask(8).to(device)
text = torch.randint(50, (640, 9))
inputs, labels, model = text[:, :-1], text[:, 1:], Model().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, foreach=True)
scaler = torch.amp.GradScaler("sim")
"""
LOOP = """
data = torch.utils.data.TensorDataset(inputs, labels)
for step, (x, y) in zip(range(steps), torch.utils.data.DataLoader(data, 16)):
    optimizer.zero_grad(set_to_none=False)
    scaler.scale(loss_fn(model(x.to(device)), y.to(device))).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    count(f"step {step + 1}")
model.eval()
with torch.no_grad():
    for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs[-64:], labels[-64:]), 32):
        (model(x.to(device)).argmax(1) == y.to(device)).sum().item()
count("evaluation")
torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, "weights.pt")
count("save")
"""
MODELS = {"classifier": CLASSIFIER, "language model": LANGUAGE_MODEL}
DEPTHS = (1, 4)


@cached_as_bytes
def counted():
    need_simulator()
    return in_children(_count_all, [()])[0]


def _count_all():
    simulator = importlib.import_module("simulator")
    torch.__future__.set_swap_module_params_on_conversion(True)
    program.MAX_SECONDS, suspend = math.inf, process.suspend
    process.suspend = lambda watcher: suspend(watcher) or Path.cwd()  # With a folder, the run trace is written too.
    found = {(name, depth): _count(simulator, name, depth) for name in MODELS for depth in DEPTHS}
    return found | {"readings": _read_on_device(simulator)}


def _count(simulator, name, depth):
    simulator.reset()
    simulator.strict.clear()
    simulator.strict.update({"cuda", "mps"} if name == "classifier" else {"cuda"})  # GradScaler computes in float64.
    waits = {}

    def count(part):
        waits[part] = [wait.line for wait in simulator.our_waits()]
        simulator.waits.clear()

    with gradsleuth.watch(quiet=True) as run:
        execute(MODELS[name] + LOOP, device=simulator.DEVICE, depth=depth, steps=STEPS, count=count)
    count("end")
    assert not run.internal_errors, run.internal_errors[0].traceback
    assert not simulator.offences, simulator.offences
    return types.SimpleNamespace(waits=waits, coverage=run.coverage, findings=run.findings)


def _tensors():
    numbers = torch.arange(6000.0).view(3, 40, 50)
    return [numbers, numbers.permute(2, 0, 1), numbers[:, 1::2], numbers.half(), numbers > 9, numbers[0, 0, 3].long()]


def _read_on_device(simulator):
    tensors = [each.to(simulator.DEVICE) for each in _tensors()]
    simulator.reset()
    with values.unobserved():
        copies, samples = [*map(readings.copy_of, tensors)], [*map(values.read_sample, tensors)]
        norms = values.read_norms([tensors[0] * 1e-30, tensors[0] * 0, tensors[0] * 1e30, tensors[4]])
        for tensor in tensors:
            tensor.zero_()
        found = [each.get() for each in copies], [each.get() for each in samples], norms.get()
        waits, large = (
            len(simulator.our_waits()),
            torch.zeros(readings.MAX_WAITING_BYTES // 16, device=simulator.DEVICE),
        )
        kept = [readings.copy_of(large) for _ in range(5)]
    return *found, waits, len(simulator.our_waits()) - waits, len(kept)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("depth", DEPTHS)
def test_no_part_of_a_run_waits_more_than_ten_times(name, depth):
    run = counted()[name, depth]
    assert len(run.waits) == STEPS + 3
    assert {part: lines for part, lines in run.waits.items() if not 0 < len(lines) <= MAX_WAITS} == {}
    assert not [finding.rule for finding in run.findings if finding.severity != "note"]


@pytest.mark.parametrize("depth", DEPTHS)
def test_the_counted_steps_were_replayed_and_audited(depth):
    assert status(counted()["classifier", depth], "model/samples-mix")[0] == "passed"
    assert status(counted()["language model", depth], "model/future-leak")[0] == "passed"
    assert status(counted()["classifier", depth], "kernel/wrong-result")[0] == "passed"


def test_readings_of_any_dtype_and_layout_arrive_together_and_as_they_were():
    copies, samples, norms, waits, *_ = counted()["readings"]
    assert waits == 1
    for tensor, copy, sample in zip(_tensors(), copies, samples, strict=True):
        assert copy.dtype == tensor.dtype and torch.equal(copy, tensor)
        assert (
            sample is None
            if not tensor.is_floating_point()
            else torch.equal(sample, values.sample(tensor.contiguous()))
        )
    assert norms == [pytest.approx(5999e-30), 0.0, pytest.approx(5999e30), None]


def test_results_that_take_much_memory_are_fetched_unasked():
    assert counted()["readings"][-2] == 1
