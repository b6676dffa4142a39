"""A fault of the device is the program's own, wherever it surfaces."""

import pytest
from programs import alarms, on_device, status

FAULT = """
import simulator
model.to(device)
try:
    for step, (x, y) in enumerate(batches):
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        if step == {step}: simulator.failure = "CUDA error: {error}"
        loss.backward()  # here
        optimizer.step()
except {caught}:
    on_host = nn.Linear(8, 3)
    for _ in range(3):  # The first pass measures the gradients on the device, and so meets the fault.
        simulator.calls.clear()
        loss_fn(on_host(inputs), labels).backward()
    assert not simulator.calls
"""
ERRORS = {
    "an illegal memory access was encountered": 30,
    "uncorrectable ECC error encountered": 1,
    "unspecified launch failure": 8,
}
CRASHES = {error: FAULT.format(step=step, error=error, caught=()) for error, step in ERRORS.items()}
CAUGHT = FAULT.format(step=2, error="misaligned address", caught="RuntimeError")
BATCH_NORM = """
model = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 3, 4), nn.BatchNorm1d(3), nn.Flatten()).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x, y in batches[:8]:
    optimizer.zero_grad()
    nn.functional.nll_loss(model(x.to(device)), y.to(device)).backward()  # here
    optimizer.step()
"""


def outcome(code):
    return on_device("sim", (*CRASHES.values(), CAUGHT, BATCH_NORM))[code]


@pytest.mark.parametrize("error", ERRORS)
def test_a_fault_is_reported_on_its_step_and_still_ends_the_program(error):
    run = outcome(CRASHES[error])
    (finding,) = alarms(run)
    assert error in run.error
    assert (finding.rule, finding.step) == ("device/fault", ERRORS[error])
    assert f"after step {ERRORS[error]}: " in finding.message and finding.location.source.endswith("# here")
    assert ("hardware" in finding.fix) == ("ECC" in error)


def test_the_device_is_left_alone_if_the_program_goes_on():
    run = outcome(CAUGHT)
    assert run.error is None
    assert [finding.rule for finding in alarms(run)] == ["device/fault"]
    assert status(run, "loop/missing-step")[0] == "not_checked"


def test_the_result_of_cudnn_batch_norm_is_known_to_be_a_raw_score():
    (finding,) = alarms(outcome(BATCH_NORM))
    assert finding.rule == "loss/wrong-input" and "from batch_norm" in finding.details[0]
