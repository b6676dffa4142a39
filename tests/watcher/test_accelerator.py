"""Ordinary steps never wait for an accelerator."""

import re

from programs import alarms, on_device

SETUP = """
import simulator
model.to(device)
batches = [(x.to(device), y.to(device)) for x, y in batches]
"""
COUNTED = """
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100, 0.9)
waits = []
for step in range(1, 301):
    before = len(simulator.our_waits())
    x, y = batches[step % 40]
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if len(simulator.our_waits()) > before:
        waits.append(step)
raise RuntimeError(str(waits))
"""
# Call tracing has a time budget, so without this limit the results would depend on the machine's speed.
BRIEF = "from gradsleuth.capture.control import call_tracing\ncall_tracing.OPENING_STEPS = 20\n"


def test_only_snapshots_and_sketches_of_the_weights_wait_for_the_device():
    (outcome,) = on_device("sim", (BRIEF + SETUP + COUNTED,)).values()
    waits = {int(step) for step in re.findall(r"\d+", outcome.error)}
    snapshots = {step + offset for step in (32, 64, 128, 256) for offset in range(6)}
    sketches = {25, 49, 97, 193}
    assert waits >= {1, 2, 3}  # Whether a later snapshot is taken depends on its budget.
    assert {step for step in waits if step > 21} <= snapshots | sketches
    assert not alarms(outcome)
