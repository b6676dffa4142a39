"""The audit on a second device: a simulated one with planted faults, and real ones where they exist."""

import json

import pytest
import torch
from programs import ROOT, environment, need_simulator, python, run_with_report, script

ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]
SCENARIOS = """
import json, faults, programs, simulator

def upload_in_memory_order(kernel, destination, source, *rest):
    return kernel(destination, source.as_strided(source.shape, destination.contiguous().stride()), *rest)

def download_without_offset(kernel, destination, source, *rest):
    return kernel(destination, source.as_strided(source.shape, source.stride(), 0), *rest)

TRAIN = '''
model.to("sim")
model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches[:12]:
    x = x.T.contiguous().T.to("sim")
    train_on(x, y.to("sim"))
    x.contiguous()[4:].cpu()
'''
results = {}
for label, name, fault in [
    ("healthy", "", None),
    ("layout", "addcdiv_.default", faults.drops_strided_writes),
    ("device", "tanh_backward.default", faults.doubles),
    ("upload", "upload", upload_in_memory_order),
    ("download", "download", download_without_offset),
]:
    simulator.faults[name] = fault
    found = programs.watched(TRAIN, select="kernel").findings
    shown = [faults.fails(each.evidence["reproducer"]) for each in found]
    del simulator.faults[name]
    fixed = [not faults.fails(each.evidence["reproducer"]) for each in found]
    results[label] = [[f.message, f.evidence["trigger"], f.fix, a and b] for f, a, b in zip(found, shown, fixed)]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    need_simulator()
    folder = tmp_path_factory.mktemp("simulated")
    result = python(
        folder, "-c", SCENARIOS, env=environment(PYTHONPATH=str(ROOT / "tests" / "support"), TMPDIR=str(folder))
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_correct_device_is_silent(simulated):
    assert simulated["healthy"] == []


@pytest.mark.parametrize(
    ("label", "words", "trigger", "fix"),
    [
        ("layout", "addcdiv_ on sim:0 leaves", "layout", ".contiguous()"),
        ("device", "aten.tanh_backward on sim:0", "device", "on the CPU"),
        ("upload", "a copy from cpu to sim", "layout", ".contiguous()"),
        ("download", "a copy from sim:0 to cpu", "layout", ".clone("),
    ],
)
def test_fault_is_named_and_reproduced(simulated, label, words, trigger, fix):
    ((message, found_trigger, found_fix, reproduced),) = simulated[label]
    assert words in message
    assert found_trigger == trigger
    assert fix in found_fix
    assert reproduced


@pytest.mark.parametrize("device", ACCELERATORS)
@pytest.mark.parametrize("tf32", [False, True])
def test_real_device_is_audited_in_silence(tmp_path, device, tf32):
    code = f"""
    torch.backends.cuda.matmul.allow_tf32 = {tf32}
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 2), nn.Flatten(), nn.LayerNorm(8))
    optimizer = torch.optim.AdamW(model.to({device!r}).parameters())
    for x, y in batches:
        train_on(x.to({device!r}), y.to({device!r}))
    """
    _, report = run_with_report(tmp_path, "--select", "kernel", "--audit", "all", script(tmp_path, code))
    assert not report["findings"]
    assert report["processes"][0]["audited_kinds"] > 20


@pytest.mark.parametrize("device", ACCELERATORS)
def test_every_row_of_a_real_sweep_reproduces(tmp_path, device):
    python(tmp_path, "-m", "gradsleuth", "backend", "--device", device, "--json", "sweep.json")
    sweep = json.loads((tmp_path / "sweep.json").read_text())
    assert len(sweep["operators"]) >= 150
    assert all(python(tmp_path, row["reproducer"]).returncode for row in sweep["rows"] if row["reproducer"])
