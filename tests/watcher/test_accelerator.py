"""Ordinary steps never wait for an accelerator, so a NaN is found late. All tests share one child on the simulator."""

import functools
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
    before = simulator.calls["download"] + simulator.calls["_local_scalar_dense.default"]
    x, y = batches[step % 40]
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
    if simulator.calls["download"] + simulator.calls["_local_scalar_dense.default"] > before:
        waits.append(step)
raise RuntimeError(str(waits))
"""
LATE_NAN = """
for step in range(1, {steps}):
    x, y = batches[step % 40]
    optimizer.zero_grad()
    logits = model(x)
    logits = logits + (logits.square() + (-1e4 if step == 110 else 1)).log()  # here
    loss_fn(logits, y).backward()
    optimizer.step()
"""
# Call tracing has a time budget, so without this limit the results would depend on the machine's speed.
BRIEF = "from gradsleuth.capture.control import call_tracing\ncall_tracing.OPENING_STEPS = 20\n"
PROGRAMS = {
    "counted": COUNTED,
    "found on the way": LATE_NAN.format(steps=135),
    "found at the end": LATE_NAN.format(steps=115),
    "asked": "import functools, gradsleuth\ngradsleuth.watch = functools.partial(gradsleuth.watch, deep_at=[109, 110])",
    "again": LATE_NAN.format(steps=114),
}


@functools.cache
def outcome(name):
    codes = {key: BRIEF + SETUP + code for key, code in PROGRAMS.items()}
    return on_device("sim", tuple(codes.values()))[codes[name]]


def test_only_snapshots_and_sketches_of_the_weights_wait_for_the_device():
    waits = {int(step) for step in re.findall(r"\d+", outcome("counted").error)}
    snapshots = {step + offset for step in (32, 64, 128, 256) for offset in range(6)}
    sketches = {25, 49, 97, 193}
    assert waits >= {1, 2, 3, 128, 256}
    assert {step for step in waits if step > 21} <= snapshots | sketches
    assert not alarms(outcome("counted"))


def test_a_nan_between_measured_steps_is_reported_with_its_step():
    for name in ("found on the way", "found at the end"):
        (finding,) = alarms(outcome(name))
        assert (finding.severity, finding.evidence["born_on_step"]) == ("error", 110)
        assert "--deep-at 109,110" in finding.fix


def test_deep_at_finds_the_operator_of_a_late_nan():
    (finding,) = alarms(outcome("again"))
    assert (finding.evidence["operator"], finding.evidence["born_on_step"]) == ("log", 110)
    assert finding.location.source.endswith("# here")
