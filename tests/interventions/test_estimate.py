"""An unmodified program runs on fake tensors, and its estimate agrees with the meter."""

import functools
import warnings

import pytest
import torch
from metering import accuracy, device_profile, kinds
from programs import execute
from torch._subclasses.fake_tensor import FakeTensor

from gradsleuth.interventions.estimate.program import ON_THE_CPU

WIDE = "model = nn.Linear(8, 500)\noptimizer = torch.optim.Adam(model.parameters())\n"
READS_VALUES = """
import math, numpy
from torch.utils.data import DataLoader, TensorDataset
model = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.Dropout(0.1), nn.Linear(512, 3)).double().float()
nn.init.trunc_normal_(model[0].weight)
model[0].bias.data = torch.zeros(512)
average, total = copy.deepcopy(model), torch.zeros(())
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(TensorDataset(inputs, labels), 320, shuffle=True, num_workers=WORKERS):
    out = model(x)
    loss = loss_fn(out, y)
    assert torch.isfinite(loss) and not torch.isnan(out).any()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    total += loss.detach()
    print(f"{loss:.3f}", math.exp(loss.item()), norm, out, (out.argmax(1) == y).sum().item(), out.tolist()[0])
    numpy.mean(out.detach().cpu().numpy())
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), model.parameters()):
            mean.lerp_(weight, 0.1)
torch.save(model.state_dict(), "last.pt")
model.load_state_dict(torch.load("last.pt"))
"""
MASKS = WIDE + "for _ in range(2):\n    loss_fn(model(inputs)[labels != 0], labels[labels != 0]).backward()\n"
PRETRAINED = """
import transformers
model = transformers.AutoModelForCausalLM.from_pretrained("saved").train()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    ids = torch.randint(500, (2, 16))
    model(ids, attention_mask=(torch.arange(16) < 12).expand(2, -1), labels=ids).loss.backward()
    optimizer.step()
model.save_pretrained("tuned")
"""
ON_CUDA = """
torch.cuda.set_device(0)
with torch.device("cuda"):
    model = nn.Linear(8, 500)
model = model.cuda().to(torch.device("cuda:0"))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        out = model(inputs.pin_memory().to("cuda", non_blocking=True))
    assert out.dtype == torch.bfloat16
    (out + torch.ones(500, device="cuda")).sum().backward()
    optimizer.step()
    torch.cuda.synchronize()
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")


def estimated(code):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profile, remarks = accuracy.estimate(functools.partial(execute, code))
    return profile.devices[0], remarks


def assert_agrees(code, real_code=None):
    (found, remarks), real = estimated(code), device_profile(real_code or code)
    assert (found.peak, remarks) == (pytest.approx(real.peak, rel=0.02), [])
    for kind in ("parameters", "optimizer_state", "saved_activations"):
        assert kinds(found, "after_forward")[kind] == pytest.approx(kinds(real, "after_forward")[kind], rel=0.02)


def test_a_program_may_print_copy_save_and_load_its_tensors_and_use_workers():
    assert_agrees(READS_VALUES.replace("WORKERS", "1"), READS_VALUES.replace("WORKERS", "0"))


def test_a_mask_from_the_data_keeps_its_real_size():
    assert_agrees(MASKS)


def test_a_pretrained_model_is_loaded_as_fake_tensors():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, n_positions=16, vocab_size=500)
    transformers.GPT2LMHeadModel(config).save_pretrained("saved")
    assert_agrees(PRETRAINED)


def test_a_model_of_terabytes_is_estimated_with_its_optimizer_state():
    found, _ = estimated("""
    model = nn.Sequential(nn.Linear(8, 500_000, bias=False), nn.Linear(500_000, 500_000, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    train_on(*batches[0])
    train_on(*batches[1])
    """)
    weights, after = 4 * 500_000 * 500_008, kinds(found, "after_optimizer")
    assert (after["parameters"], after["gradients"], after["optimizer_state"]) == (weights, weights, 2 * weights + 8)


def test_a_size_that_depends_on_the_weights_is_called_a_guess():
    _, (remark,) = estimated(WIDE + "out = model(inputs)\nout[out > 0].sum().backward()")
    assert "depends on values" in remark and ".py:15" in remark


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs a fused LSTM")
def test_the_workspace_of_a_fused_recurrent_layer_is_said_to_be_left_out():
    _, (remark,) = estimated("nn.LSTM(8, 8)(inputs.view(10, 64, 8))[0].sum().backward()")
    assert "workspace" in remark


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_a_program_that_asks_for_cuda_is_estimated_without_it():
    found, remarks = estimated(ON_CUDA)
    assert (kinds(found, "after_forward")["parameters"], remarks) == (4 * 9 * 500, [ON_THE_CPU])
    assert not isinstance(torch.nn.Linear(2, 2).weight, FakeTensor)
