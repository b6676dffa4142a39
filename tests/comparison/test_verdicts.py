"""Two runs of one program, with one thing changed."""

import re

import pytest
import torch
from faults import doubles, planted
from programs import LOOP
from recording import compared, record, words

from gradsleuth.comparison import runs

SHORT = "batches = batches[:8]\n"
ADAM = "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)\n"
DROPOUT = "model.insert(2, nn.Dropout(0.3))\n"
SCHEDULED = """
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, {})
for x, y in batches:
    train_on(x, y)
    scheduler.step()
"""
LAYER = """
class Layer(nn.Linear):
    def forward(self, x):
        return {}
model[0].__class__ = Layer
"""
NORMALISED = """
model = nn.Sequential(
    nn.Unflatten(1, (1, 8)), nn.Conv1d(1, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.Flatten(), nn.Linear(48, 3)
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""
NUDGE = "for p in model.parameters():\n    p.data.copy_(p.data.nextafter(p.data + 1))\n"
TRANSPOSED = "model[0].weight.data = model[0].weight.data.t().contiguous().t()\n"


def first_process(tmp_path, first, second, loop=SHORT + LOOP, **options):
    return compared(tmp_path, first + loop, second + loop, **options).processes[0]


def late(fault, steps=20):
    """Return a training loop, and a fault for `planted` that starts at the given step of that loop."""
    loop = f"for step, (x, y) in enumerate(batches, 1):\n    torch._broken = step >= {steps}\n    train_on(x, y)\n"
    return (
        loop + "del torch._broken\n",
        lambda kernel, *a, **k: fault(kernel, *a, **k) if getattr(torch, "_broken", False) else kernel(*a, **k),
    )


def test_identical_runs_say_how_far_and_how_finely(tmp_path):
    result = compared(tmp_path, DROPOUT + LOOP, "\n\n# Lines have moved.\n" + DROPOUT + LOOP)
    assert not result.diverged
    output = words(result)
    assert "identical: the runs have the same losses and weights through step 40" in output
    assert "the loss on 40 steps: the same to the last bit" in output
    assert "operator calls in steps 1-" in output
    assert "and no evaluation was compared" in output
    assert result.processes[0].not_checked == ["evaluations: neither run was seen to evaluate a model"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ADAM, ADAM.replace("0.01", "0.01, fused=True")),
        (ADAM, ADAM.replace("0.01", "0.01, foreach=True") + NUDGE),
        (LAYER.format("torch.addmm(self.bias, x, self.weight.t())"), LAYER.format("x @ self.weight.t() + self.bias")),
        (NORMALISED, NORMALISED + NUDGE),  # The convolution's bias gets a gradient that is pure rounding.
        ("", TRANSPOSED + NUDGE),
    ],
)
def test_rounding_is_no_divergence(tmp_path, first, second):
    result = first_process(tmp_path, first, second)
    assert result.verdict in ("rounding", "identical") and result.parting is None
    assert result.operators > 40


def test_rounding_that_chaos_amplifies_blames_no_operator(tmp_path):
    chaos = "optimizer.param_groups[0]['lr'] = 4.0\nbatches *= 5\n"
    result = compared(tmp_path, chaos + LOOP, chaos + NUDGE + LOOP, deep_at=(150,))
    assert result.processes[0].largest_loss_gap[1] > 0.1
    assert "only by rounding through step 200, and training has amplified it" in words(result)


def test_other_kernels_for_a_recurrent_layer_are_rounding(tmp_path):
    code = """
rnn = nn.LSTM(8, 8, 2)
optimizer.add_param_group({{"params": rnn.parameters()}})
with torch.backends.mkldnn.flags(enabled={}):
    for x, y in batches[:4]:
        train_on(rnn(x.expand(3, -1, -1))[0][-1], y)
"""
    assert not compared(tmp_path, code.format(True), code.format(False)).diverged


@pytest.mark.parametrize(
    ("first", "second", "verdict", "step", "output"),
    [
        ("", "optimizer.param_groups[0]['lr'] = 0.2\n", "settings", 1, "lr is 0.1 in A and 0.2 in B"),
        (ADAM, ADAM.replace("0.01", "0.01, betas=(0.8, 0.9)"), "settings", 1, "betas is (0.9, 0.999) in A"),
        ("", ADAM, "settings", 1, "optimizer is SGD in A and Adam in B"),
        ("", "batches = [(x[:8], y[:8]) for x, y in batches]\n", "settings", 1, "batch shape is [16, 8] in A"),
        ("", "model.double()\nbatches = [(x.double(), y) for x, y in batches]\n", "settings", 1, "float64 in B"),
        ("", "train_on = torch.autocast('cpu')(train_on)\n", "settings", 1, "autocast is off in A and bfloat16"),
        ("", "model[2] = nn.Linear(16, 5)\n", "settings", 1, "in B"),
        (DROPOUT, DROPOUT.replace("0.3", "0.4"), "settings", 1, "called with 0.7 in A and with 0.6 in B"),
        ("", "torch.manual_seed(1)\nmodel[0].reset_parameters()\n", "seeds", 1, "seed is 0 in A and 1 in B"),
        (DROPOUT, DROPOUT + "torch.rand(1)\n", "seeds", 1, "bernoulli_ draws different random numbers"),
        ("", "model[2].weight.data.mul_(1.1)\n", "weights", 1, "the first is model.2.weight"),
        ("", "inputs.mul_(1.01)\n", "data", 1, "addmm is given float32[16, 8]"),
        ("", "labels[:16] = labels[:16].flip(0)\n", "data", 1, "nll_loss_forward is given int64[16]"),
        ("", "batches[6] = batches[0]\n", "data", 7, "a different batch"),
        (LAYER.format("x @ self.weight.t()"), LAYER.format("(x @ self.weight.t()).sin()"), "code", 1, ".sin()"),
    ],
)
def test_causes_other_than_arithmetic(tmp_path, first, second, verdict, step, output):
    result = compared(tmp_path, first + SHORT + LOOP, second + SHORT + LOOP)
    divergence = result.processes[0].parting
    assert (divergence.verdict, divergence.step) == (verdict, step), words(result)
    assert output in words(result)


def test_a_schedule_that_differs_late(tmp_path):
    divergence = compared(tmp_path, SCHEDULED.format(20), SCHEDULED.format(30)).processes[0].parting
    assert (divergence.verdict, divergence.step) == ("settings", 21)
    assert "0.01 in A and 0.1 in B" in divergence.message


def test_an_input_that_reaches_no_loss_is_no_divergence(tmp_path):
    loop = "for x, y in batches[:4]:\n    train_on(x, y)\n    (model(x) * torch.tensor(noise)).sum()\n"
    assert first_process(tmp_path, "noise = 1.0\n", "noise = 2.0\n", loop).verdict == "identical"


@pytest.mark.parametrize(
    ("operator", "stage", "module"),
    [("tanh", "FORWARD", "model.1"), ("tanh_backward", "BACKWARD", "model.1"), ("_log_softmax", "FORWARD", "loss_fn")],
)
@pytest.mark.parametrize("rounding", ["", NUDGE])
def test_a_wrong_kernel_is_named_with_its_line(tmp_path, operator, stage, module, rounding):
    good = record(tmp_path, SHORT + LOOP)
    with planted(operator, lambda kernel, *args: kernel(*args) * 1.05):
        bad = record(tmp_path, rounding + SHORT + LOOP)
    divergence = runs.compare(good, bad).processes[0].parting
    assert (divergence.verdict, divergence.step, divergence.stage.name) == ("arithmetic", 1, stage)
    assert (divergence.operator, divergence.module) == (f"aten.{operator}", module)
    assert divergence.places[1].source == "    loss_fn(model(x), y).backward()"
    assert divergence.gap == pytest.approx(0.05, rel=0.7)


@pytest.mark.parametrize("form", ["foreach=False", "foreach=True"])
def test_a_write_dropped_on_a_transposed_weight(tmp_path, form):
    code = TRANSPOSED + ADAM.replace("0.01", f"1e-4, {form}") + SHORT + LOOP
    good = record(tmp_path, code)
    with planted("addcdiv_", lambda kernel, self, *a, **k: kernel(self, *a, **k) if self.is_contiguous() else self):
        bad = record(tmp_path, NUDGE + code)
    result = runs.compare(good, bad)
    divergence, drift = result.processes[0].parting, result.processes[0].drift
    assert (divergence.verdict, divergence.step, divergence.places[0].source) == (
        "arithmetic",
        1,
        "    optimizer.step()",
    )
    assert divergence.operator.endswith("addcdiv_")
    assert "run B leaves model.0.weight unchanged" in words(result)
    assert drift[0].parameter == "model.0.weight" and drift[0].moved[0] > drift[0].moved[1] == 0


def test_a_wrong_fused_optimizer_is_found_against_the_plain_one(tmp_path):
    def hasty(kernel, *args, **kwargs):
        return kernel(*args, **kwargs | {"lr": kwargs["lr"] * 2})

    good = record(tmp_path, ADAM + SHORT + LOOP)
    with planted("_fused_adam_", hasty):
        bad = record(tmp_path, ADAM.replace("0.01", "0.01, fused=True") + SHORT + LOOP)
    result = runs.compare(good, bad)
    assert (result.processes[0].verdict, result.processes[0].parting.operator) == ("arithmetic", "Adam.step")
    assert "fused=True" in words(result)


@pytest.mark.parametrize(
    ("operator", "rounding", "verdict", "step"),
    [
        ("tanh", "", "unexplained", 20),
        ("tanh", NUDGE, "unexplained", 20),
        ("tanh_backward", "", "unexplained", 21),
        ("tanh_backward", NUDGE, "rounding", 21),  # A ReLU that rounding flips can move a loss as much.
    ],
)
def test_a_late_fault_gets_advice_that_works(tmp_path, operator, rounding, verdict, step):
    loop, fault = late(lambda kernel, *args: kernel(*args) * 4)

    def both(**options):
        good = record(tmp_path, loop, **options)
        with planted(operator, fault):
            return runs.compare(good, record(tmp_path, rounding + loop, **options))

    found = both()
    assert found.processes[0].verdict == verdict and f"at step {step}" in words(found)
    first, last = map(int, re.search(r"run both again with --deep-at (\d+)-(\d+)", words(found)).groups())
    again = both(deep_at=tuple(range(first, last + 1))).processes[0].parting
    assert (again.verdict, again.step, again.operator) == ("arithmetic", 20, f"aten.{operator}")


def test_without_tapes_the_step_is_still_found(tmp_path):
    good = record(tmp_path, SHORT + LOOP, deep=False)
    with planted("tanh", doubles):
        result = runs.compare(good, record(tmp_path, SHORT + LOOP, deep=False))
    assert (result.processes[0].verdict, result.processes[0].parting.step) == ("unexplained", 1)
    assert "no step's operators were recorded in both runs" in words(result)


def test_a_nan_in_one_run_is_blamed_where_it_first_appears(tmp_path):
    good = record(tmp_path, SHORT + LOOP)
    with planted("tanh", lambda kernel, x: kernel(x) * float("nan")):
        result = runs.compare(good, record(tmp_path, SHORT + LOOP))
    assert result.processes[0].parting.operator == "aten.tanh"
    assert "only one is finite" in words(result)


def test_runs_of_different_length(tmp_path):
    output = words(compared(tmp_path, LOOP, SHORT + LOOP))
    assert "identical: the runs have the same losses and weights through step 8" in output
    assert "steps after 8, which only run A has" in output


def test_drift_estimates_the_true_distance(tmp_path):
    save = "torch.save(model.state_dict(), {!r})\n"
    a, b = (save.format(str(tmp_path / name)) for name in "ab")
    result = compared(tmp_path, LOOP + a, "inputs.neg_()\n" + LOOP + b).processes[0]
    first, second = (torch.load(tmp_path / name) for name in "ab")
    assert len(result.drift) == 4
    for drift in result.drift:
        x, y = (weights[drift.parameter.removeprefix("model.")] for weights in (first, second))
        assert 0.6 < drift.gap / (torch.dist(x, y) / max(x.norm(), y.norm())) < 1.4


def test_a_loss_that_cancels_to_nothing_is_rounding(tmp_path):
    loop = """
for x, y in batches[:4]:
    optimizer.zero_grad()
    scores = model(x)[:, 0]
    ((scores - scores.detach()).exp() * (scores - scores.mean()).detach()).mean().backward()
    optimizer.step()
"""
    result = first_process(tmp_path, "", NUDGE, loop)
    assert result.verdict == "rounding" and result.first_loss_gap[0] == 1


def test_a_gradient_from_numpy_that_differs_is_located(tmp_path):
    code = """
class Through(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: torch.from_numpy(gradient.numpy() * {}))
model[1].forward = lambda x: Through.apply(x.tanh())
"""
    divergence = first_process(tmp_path, code.format(1), code.format(1.1)).parting
    assert (divergence.step, divergence.stage.name, divergence.operator) == (1, "BACKWARD", "aten.tanh_backward")
    assert divergence.verdict == "unexplained"


def test_a_loop_without_backward_is_compared_by_its_updates(tmp_path):
    loop = """
for x, y in batches[:8]:
    for p, gradient in zip(model.parameters(), torch.autograd.grad(loss_fn(model(x), y), [*model.parameters()])):
        p.grad = gradient
    optimizer.step()
"""
    assert first_process(tmp_path, "", NUDGE, loop).verdict == "rounding"
    assert first_process(tmp_path, "", "inputs.neg_()\n", loop).parting.step == 1
