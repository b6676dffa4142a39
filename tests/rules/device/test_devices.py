"""The device rules work on the simulator and, if it is available, on CUDA. One child runs a device's programs."""

import pytest
import torch
from programs import alarms, on_device, status, watched

KINDS = ["sim", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
MOVED = "model.to(device)\n"
PINNED = "loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 16, pin_memory=True)\n"
LAYER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model
        {}  # here
    def forward(self, x):
        return self.inner({})
Net().to(device)(inputs.to(device))
"""
# Each key is text that the finding must contain.
MISPLACED = {
    "pinning memory does not move a tensor": MOVED + PINNED + "for x, y in loader:  # here\n    train_on(x, y)",
    "y is on cpu": MOVED + "for step, (x, y) in enumerate(batches):  # here\n"
    "    train_on(x.to(device), y.to(device) if step < 25 else y)",
    "a plain attribute": LAYER.format("self.shift = torch.ones(8)", "x + self.shift[:8]"),
    "a plain list": LAYER.format("self.more = [nn.Linear(8, 8)]", "self.more[0](x)"),
    "a loss with weights": MOVED + "loss_fn = nn.CrossEntropyLoss(torch.ones(3))  # here\n"
    "train_on(inputs.to(device), labels.to(device))",
    "throws it away": MOVED + "for x, y in batches:\n    x.to(device)  # here\n    train_on(x, y)",
    "that this line makes": MOVED + "x = inputs\nmodel(x.to(device) + torch.ones(8))  # here",
}
TRAINED_ON_THE_HOST = """
{} = torch.zeros(8, 1024, requires_grad=True)
optimizer = torch.optim.SGD([{}], lr=0.1)
for x, y in batches[:6]:
    optimizer.zero_grad()
    loss_fn(x.to(device) @ {}.to(device), y.to(device)).backward()
    optimizer.step()
"""
NOTES = {
    "model parallelism": "model[2].to(device)\nfor x, y in batches[:6]:\n    optimizer.zero_grad()\n"
    "    loss_fn(model[2](model[0](x).to(device)), y.to(device)).backward()\n    optimizer.step()",
    "offloading": TRAINED_ON_THE_HOST.format(*["offloaded"] * 3),
}
BATCH = MOVED + "for x, y in batches[:6]:\n    x = x.repeat(4, 1).requires_grad_()\n"
BATCH += "    train_on(x.to(device), y.repeat(4).to(device))\n"
NOTES["saliency"] = BATCH + "    saliency = x.grad.abs()"
NOTES["a batch whose gradient this file never reads"] = BATCH
NOTES["layers that copy their own weights"] = """
class Streamed(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(device))
model = nn.Sequential(Streamed(8, 256, bias=False), nn.Tanh(), Streamed(256, 3, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches[:6]:
    train_on(x.to(device), y.to(device))
"""
NOTES["matrices that are copied in turn"] = """
matrices = [(0.3 * torch.randn(8, 8)).requires_grad_() for _ in range(4)]
optimizer = torch.optim.SGD(matrices, lr=0.1)
for x, y in batches[:6]:
    x = x.to(device)
    for matrix in matrices:
        x = x + (x @ matrix.to(device)).tanh()
    optimizer.zero_grad()
    loss_fn(x, y.to(device)).backward()
    optimizer.step()
"""
FORGOTTEN = "offload = False" + TRAINED_ON_THE_HOST.format(*["weights"] * 3)
BARE = FORGOTTEN.replace("torch.zeros(8, 1024, requires_grad=True)", "nn.Parameter(torch.zeros(8, 1024))")
ONE_BATCH = (
    MOVED + "x, y = inputs.repeat(16, 1), labels.repeat(16)\nfor _ in range({}):\n    train_on({}, y.to(device))"
)
# The severity of each program's finding about its uploads.
UPLOADS = {
    ONE_BATCH.format(24, "x.to(device)"): "note",
    ONE_BATCH.format(24, "x.to(device) + 0.01 * torch.randn(8).to(device)"): "note",
    ONE_BATCH.format(110, "x.to(device)"): "warning",
}
REBUILT = (
    MOVED + "for x, y in batches[:18]:\n    mask = torch.ones(256, 256).tril()\n"
    "    train_on(x.to(device) * mask.to(device)[16:32, :8], y.to(device))"
)
REUSED = (
    MOVED + "for _ in range(3):\n    wide = torch.randn(8192, 8)\n    for x, y in batches[:7]:\n"
    "        train_on(x.to(device) + 0.01 * wide.to(device)[:16], y.to(device))"
)
RESUMED = """
optimizer = torch.optim.Adam(model.parameters())
train_on(*batches[0])
optimizer.load_state_dict(optimizer.state_dict())
model.to(device)  # here
train_on(inputs.to(device), labels.to(device))
"""
ASSERTS = {
    "taped": MOVED + "labels[3] = 9\nfor x, y in batches:\n    train_on(x.to(device), y.to(device))",
    "from a loader": MOVED + PINNED + "labels[400] = 9\nfor x, y in loader:\n    train_on(x.to(device), y.to(device))",
    "from a tensor": MOVED + "labels[400] = 9\nfor rows in torch.arange(640).split(16):\n"
    "    train_on(inputs[rows].to(device), labels[rows].to(device))",
}
PROGRAMS = (*MISPLACED.values(), *NOTES.values(), *UPLOADS, FORGOTTEN, BARE, REBUILT, REUSED, RESUMED)


def run(kind, code):
    """Return the outcome. CUDA is unusable after a device-side assert, so those programs get their own child."""
    if kind == "cuda":
        return on_device(kind, PROGRAMS if code in PROGRAMS else (code,))[code]
    return on_device(kind, (*PROGRAMS, *ASSERTS.values()))[code]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("words", MISPLACED)
def test_the_tensor_that_was_left_behind_is_traced_to_its_line(kind, words):
    (finding,) = alarms(run(kind, MISPLACED[words]))
    assert finding.rule == "device/mixed-devices" and finding.location.source.endswith("# here"), finding
    assert words in " ".join((finding.message, *finding.details))


@pytest.mark.parametrize("kind", KINDS)
def test_one_batch_that_is_uploaded_again_is_a_note_until_no_method_would_reuse_it(kind):
    for code, severity in UPLOADS.items():
        found = [each.severity for each in run(kind, code).findings if each.rule == "device/uploaded-again"]
        assert found == [severity], code


@pytest.mark.parametrize("kind", KINDS)
def test_the_rules_for_an_accelerator_apply_only_with_one(kind):
    on_the_host = watched("for x, y in batches:\n    train_on(x, y)")
    for rule in ("gradient-crosses", "host-syncs", "uploaded-again", "mixed-devices", "state-left-behind"):
        assert status(run(kind, REUSED), f"device/{rule}")[0] == "passed"
        assert status(on_the_host, f"device/{rule}")[0] == "not_applicable"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("code", [FORGOTTEN, BARE], ids=["tensor", "parameter"])
def test_a_gradient_that_returns_to_the_host_is_a_warning(kind, code):
    (finding,) = run(kind, code).findings
    assert (finding.rule, finding.severity) == ("device/gradient-crosses", "warning")
    assert finding.evidence["bytes_a_step"] == 8 * 1024 * 4 and finding.evidence["seconds_a_step"] > 0
    assert "weights.to(device)" in finding.location.source and "torch.zeros" in finding.related[0].source


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NOTES)
def test_a_deliberate_split_is_a_note(kind, name):
    assert [(each.rule, each.severity) for each in run(kind, NOTES[name]).findings] == [
        ("device/gradient-crosses", "note")
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_built_afresh_is_the_same_upload_and_a_batch_used_a_few_times_is_not(kind):
    (finding,) = alarms(run(kind, REBUILT))
    assert (finding.rule, finding.evidence["bytes_a_step"]) == ("device/uploaded-again", 256 * 256 * 4)
    assert "tril" in finding.related[0].source
    assert not run(kind, REUSED).findings


@pytest.mark.parametrize("kind", KINDS)
def test_optimizer_state_that_was_loaded_before_the_move_is_reported(kind):
    (finding,) = alarms(run(kind, RESUMED))
    assert finding.rule == "device/state-left-behind" and finding.location.source.endswith("# here")
    assert "load_state_dict" in finding.related[0].source


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ASSERTS)
def test_a_device_side_assert_is_explained_with_the_value_and_the_limit(kind, name):
    result = run(kind, ASSERTS[name])
    assert "device-side assert" in result.error
    (finding,) = alarms(result)
    assert (finding.evidence["value"], finding.evidence["limit"]) == (9, 3)
    assert "loss_fn(" in finding.location.source
    assert finding.details[0].startswith("inferred") == (name != "taped")
