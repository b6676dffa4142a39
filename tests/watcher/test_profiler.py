"""`gradsleuth memory` measures the peak and predicts savings as the allocator does."""

import functools

import pytest
import torch
from metering import accuracy, device_profile, kinds, profiled, remedies
from programs import execute

WIDE = """
model = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 3))
optimizer = torch.optim.Adam(model.parameters())
"""
WEIGHTS = 4 * (8 * 512 + 512 + 512 * 3 + 3)
HIDDEN = 4 * 640 * 512
FOREVER = "while True:\n    train_on(inputs, labels)\n"
DECODER = """
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)])
    def forward(self, state, past):
        for cell in self.cells:
            state = cell(state)
        past = torch.cat([past, state[:, None]], 1)
        return ((past + state[:, None]).sigmoid() * past).mean(1), past  # attention
model = Reader()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(2):
    optimizer.zero_grad()
    state, past, loss = torch.ones(64, 32), torch.ones(64, 1, 32), 0
    for t in range(32):  # time
        state, past = CALL
        loss = loss + state.sum()
        if (t + 1) % CHUNK == 0:
            loss.backward()
            loss, state, past = 0, state.detach(), past.detach()
    optimizer.step()
"""


def decoder(call="model(state, past)", chunk=32):
    return DECODER.replace("CALL", call).replace("CHUNK", str(chunk))


def allocator_peak(code):
    return accuracy.allocator_peak(functools.partial(execute, code))


@pytest.mark.parametrize("name", ["MLP", "CNN", "transformer"])
def test_the_peak_and_the_savings_match_the_allocator(name):
    pairs = accuracy.compare(name)
    assert set(pairs) == {"peak", "checkpointing", "micro-batches", "half the batch"}
    for figure, (ours, theirs) in pairs.items():
        assert ours == pytest.approx(theirs, rel=0.05 if figure == "peak" else 0.15), figure


def test_a_gradient_that_the_engine_adds_in_place_counts_once():
    code = WIDE + "h = model[0](inputs)\n(h + h.relu() * h).square().sum().backward()"
    peak = allocator_peak(code)
    assert device_profile(code).peak == pytest.approx(peak, rel=0.02)


def test_the_batch_for_a_budget_fits_and_nearly_fills_it():
    program, budget = functools.partial(accuracy.train, "MLP"), 4_000_000
    fits = accuracy.profile(program, budget=budget).devices[0].batch.fits
    assert 0.95 * budget < accuracy.allocator_peak(functools.partial(program, batch=fits)) <= 1.01 * budget
    assert accuracy.profile(program, budget=100_000).devices[0].batch.fits == 0


def test_each_moment_is_split_by_kind_and_the_program_is_stopped():
    profile = profiled(WIDE + FOREVER)
    (found,) = profile.devices
    forward, peak, updated = (kinds(found, name) for name in ("after_forward", "backward_peak", "after_optimizer"))
    assert (profile.updates, found.peak_phase, found.verdict.kind) == (6, "backward", "honest")
    assert (forward["gradients"], updated["gradients"], updated["saved_activations"]) == (0, WEIGHTS, 0)
    assert forward["parameters"] == WEIGHTS
    assert forward["optimizer_state"] == 2 * WEIGHTS + 4 * 4
    assert forward["saved_activations"] == pytest.approx(HIDDEN, rel=0.01)
    assert peak["temporaries"] == pytest.approx(2 * HIDDEN, rel=0.01)
    assert "loss_fn(model(x), y)" in found.lines[0].place.source
    assert found.modules[0].what.endswith("1 (Tanh)")


def test_attention_over_a_growing_past_is_quadratic_and_no_leak():
    found, peak = device_profile(decoder()), allocator_peak(decoder())
    growth, gathering = found.growth
    assert "torch.cat" in gathering.place.source
    assert (growth.place.source[-11:], growth.loop.source[-6:], growth.length) == ("# attention", "# time", 32)
    assert found.verdict.kind == "honest"
    chunks, checkpoints = remedies(found)["chunking"], remedies(found)["checkpointing"]
    assert (chunks.changes_gradients, checkpoints.changes_gradients) == (True, False)
    assert "chunks of 4 " in chunks.action
    assert chunks.saves == pytest.approx(peak - allocator_peak(decoder(chunk=4)), rel=0.15)
    checkpointed = decoder("torch.utils.checkpoint.checkpoint(model, state, past, use_reentrant=False)")
    assert checkpoints.saves == pytest.approx(peak - allocator_peak(checkpointed), rel=0.15)


def test_a_loop_that_saves_the_same_on_each_iteration_is_not_quadratic():
    assert not device_profile(decoder("model(state, past[:, -1:])")).growth


def test_pairwise_scores_are_quadratic():
    code = "h = model(inputs).view(10, 64, 3)\n(h @ h.mT).softmax(-1).sum().backward()  # here"
    assert [(each.length, each.place.source[-6:]) for each in device_profile(code).growth] == [(64, "# here")]


@pytest.mark.parametrize(
    ("keep", "verdict"),
    [
        ("kept.append(model(inputs).sum())", "leak"),
        ("kept.append(model(inputs).detach())", "growth"),
        ("kept = [*kept[-1:], model(inputs).detach()]", "honest"),
        ("kept.append(model(inputs).sum().detach())", "honest"),
        ("kept = model(inputs[: 64 + 32 * next(counter) % 512])", "honest"),
    ],
)
def test_the_verdict_tells_a_leak_from_growth_and_from_a_steady_cost(keep, verdict):
    loop = f"kept, counter = [], iter(range(999))\nwhile True:\n    train_on(inputs, labels)\n    {keep}\n"
    found = device_profile(WIDE + loop, steps=6).verdict
    assert found.kind == verdict and "alive after each optimizer step" in found.reason
    if verdict != "honest":
        assert found.bytes_per_step == pytest.approx(HIDDEN if verdict == "leak" else 4 * 640 * 3, rel=0.01)
        assert keep in found.holders[0].place.source


def test_growth_over_two_steps_is_not_judged():
    loop = "kept = []\nwhile True:\n    kept.append(model(inputs))\n    train_on(inputs, labels)\n"
    assert device_profile(WIDE + loop, steps=2).verdict.kind == "unknown"


def test_accumulation_is_metered_up_to_its_optimizer_steps():
    loop = "for at in range(999):\n    loss_fn(model(inputs), labels).backward()\n"
    profile = profiled(WIDE + loop + "    if at % 5 == 4:\n        optimizer.step()\n        optimizer.zero_grad()\n")
    assert (profile.steps, profile.updates, profile.devices[0].verdict.kind) == (30, 6, "honest")
    assert kinds(profile.devices[0], "after_forward")["gradients"] == WEIGHTS


def test_an_optimizer_that_seldom_steps_is_waited_for():
    other = "rare = torch.optim.Adam(nn.Linear(8, 512).parameters())\n"
    loop = "for at in range(999):\n    train_on(inputs, labels)\n    if at % 8 == 7:\n        rare.step()\n"
    assert profiled(WIDE + other + loop).steps == 16


def test_a_program_with_no_optimizer_and_no_module_is_metered():
    code = """
del optimizer
w = torch.randn(8, 512, requires_grad=True)
while True:
    (inputs @ w).tanh().sum().backward()
    w.data -= 0.01 * w.grad
    w.grad = None
"""
    profile = profiled(code)
    assert (profile.steps, profile.updates, profile.devices[0].batch) == (6, 0, None)
    assert kinds(profile.devices[0], "after_forward")["saved_activations"] == HIDDEN


def test_an_optimizers_temporaries_can_be_the_peak():
    code = "model = nn.Sequential(nn.Linear(8, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3))\n"
    code += "optimizer = torch.optim.Adam(model.parameters(), OPTIONS)\nfor x, y in batches[:2]:\n    train_on(x, y)\n"
    plain, fused = (code.replace("OPTIONS", each) for each in ("foreach=True", "fused=True"))
    found = device_profile(plain)
    assert found.peak_phase == "optimizer"
    saved = allocator_peak(plain) - allocator_peak(fused)
    assert remedies(found)["fused-optimizer"].saves == pytest.approx(saved, rel=0.15)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_that_is_on_is_measured_and_not_offered_again(reentrant):
    code = f"""
from torch.utils.checkpoint import checkpoint
blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8)) for _ in range(4))
for step in range(2):
    h = inputs.clone().requires_grad_()
    for block in blocks:
        h = checkpoint(block, h, use_reentrant={reentrant})
    h.sum().backward()
"""
    peak = allocator_peak(code)
    found = device_profile(code)
    assert found.peak == pytest.approx(peak, rel=0.05)
    assert kinds(found, "after_forward")["saved_activations"] < 0.1 * kinds(found, "backward_peak")["saved_activations"]
    assert "checkpointing" not in remedies(found)


def test_autocast_that_is_on_is_measured_and_not_offered_again():
    loop = """
for _ in range(2):
    with torch.autocast("cpu", enabled=ON):
        loss = model(inputs).sum()
    loss.backward()
"""
    wide, narrow = (device_profile(WIDE + loop.replace("ON", on)) for on in ("False", "True"))
    assert kinds(narrow, "after_forward")["saved_activations"] == pytest.approx(HIDDEN / 2, rel=0.05)
    assert remedies(wide)["lower-precision"].changes_gradients
    assert "lower-precision" not in remedies(narrow)


def test_smaller_batches_change_the_gradients_of_batch_normalisation():
    code = WIDE.replace("nn.Tanh()", "nn.BatchNorm1d(512)") + "train_on(inputs, labels)"
    assert remedies(device_profile(code))["micro-batches"].changes_gradients


def test_the_batch_of_a_time_first_model_is_its_second_dimension():
    assert device_profile("nn.GRU(8, 16)(inputs.view(20, 32, 8))[0].sum().backward()").batch.size == 32


def test_an_axis_that_grows_within_a_step_is_not_the_batch():
    code = "steps = inputs.view(20, 32, 8)\nsum(model(steps[:length]).sum() for length in range(1, 7)).backward()"
    assert device_profile(code).batch.size == 32


def test_a_step_of_more_operators_than_a_tape_holds_is_metered():
    code = WIDE + "for _ in range(30_001):\n    inputs.t()\ntrain_on(inputs, labels)"
    assert kinds(device_profile(code), "after_forward")["saved_activations"] == pytest.approx(HIDDEN, rel=0.01)


def test_a_compiled_model_shows_what_it_saves_and_says_what_it_hides():
    profile = profiled(WIDE + "model = torch.compile(model, backend='aot_eager', fullgraph=True)\n" + FOREVER, steps=3)
    assert kinds(profile.devices[0], "after_forward")["saved_activations"] == pytest.approx(HIDDEN, rel=0.02)
    assert any("compiled" in caveat for caveat in profile.caveats)


def test_metering_changes_no_weight_and_leaves_no_patch():
    code = """
model.insert(1, nn.Dropout())
for x, y in batches[:5]:
    model(x).prod(1).sum().backward()
    optimizer.step()
"""
    expected, state, scopes = execute(code)["model"][0].weight, torch.get_rng_state(), []
    before = (torch.nn.Module._call_impl, torch.autograd._engine_run_backward)
    accuracy.profile(lambda: scopes.append(execute(code)))
    assert scopes[0]["model"][0].weight.equal(expected)
    assert torch.get_rng_state().equal(state)
    assert (torch.nn.Module._call_impl, torch.autograd._engine_run_backward) == before
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda_the_device_comes_first_and_its_allocator_agrees():
    code = WIDE + "model.cuda()\ninputs, labels = inputs.cuda(), labels.cuda()\n" + FOREVER
    found = device_profile(code)
    assert found.device == "cuda:0"
    assert 3 * HIDDEN <= found.peak <= found.allocator_peak
