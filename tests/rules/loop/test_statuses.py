"""What the loop, update and kernel rules say of a run in which they found nothing."""

import functools

import pytest
from programs import LOOP, status, watched

from gradsleuth.rules import catalogue

RULES = catalogue.named(["loop", "update", "kernel"])
SCHEDULED = """
optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.{scheduler}
for epoch in range({epochs}):
    for x, y in batches[:{batches}]:
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        {per_batch}
    {per_epoch}
"""
PROGRAMS = {
    "plain": LOOP,
    "warm-up": SCHEDULED.format(
        optimizer="AdamW",
        scheduler="OneCycleLR(optimizer, 0.01, 200)",
        epochs=5,
        batches=40,
        per_batch="scheduler.step()",
        per_epoch="",
    ),
    "plateau": SCHEDULED.format(
        optimizer="RMSprop",
        scheduler="ReduceLROnPlateau(optimizer)",
        epochs=3,
        batches=40,
        per_batch="",
        per_epoch="scheduler.step(loss_fn(model(inputs), labels).item())",
    ),
    "short": SCHEDULED.format(
        optimizer="Adam",
        scheduler="StepLR(optimizer, 9)",
        epochs=1,
        batches=2,
        per_batch="scheduler.step()",
        per_epoch="",
    ),
    "by hand": """
for x, y in batches:
    model.zero_grad()
    loss_fn(model(x), y).backward()
    for p in model.parameters():
        p.data -= 0.1 * p.grad
""",
    "mixed precision": """
scaler = torch.amp.GradScaler("cpu")
for x, y in batches:
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = loss_fn(model(x), y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
""",
    "compiled": "model = torch.compile(model, backend='aot_eager')\n" + LOOP,
}
STATUSES = [
    ("plain", "passed", "missing-step cleared-before-step not-applied lost-to-rounding not-in-optimizer wrong-result"),
    ("plain", "not_applicable", "clip-limit clip-without-effect scaler-misuse gradient-leak scheduler-rhythm"),
    ("plain", "not_applicable", "state-lost impossible-state saturated-sum ignores-layout miscompiled"),
    ("warm-up", "passed", "clip-limit clip-without-effect scheduler-rhythm scheduler-never-stepped impossible-state"),
    ("warm-up", "not_applicable", "scheduler-metric scheduler-squares-rate rate-reset-on-resume"),
    ("plateau", "passed", "scheduler-metric state-lost lost-to-rounding"),
    ("short", "not_checked", "scheduler-rhythm scheduler-never-stepped state-lost clip-limit not-applied missing-step"),
    ("by hand", "passed", "missing-step gradients-not-cleared not-applied"),
    ("by hand", "not_applicable", "duplicate-parameters wrong-parameters state-lost zero-learning-rate"),
    ("by hand", "not_checked", "cleared-before-step lost-to-rounding frozen-moves"),
    ("mixed precision", "passed", "scaler-misuse saturated-sum"),
    ("compiled", "passed", "miscompiled missing-step not-applied"),
    ("compiled", "not_checked", "copy-shares-weights clip-limit wrong-result saturated-sum"),
]


@functools.cache
def run_of(program):
    run = watched(PROGRAMS[program], select=RULES)
    assert not run.findings, str(run)
    return run


@pytest.mark.parametrize(("program", "expected", "rules"), STATUSES)
def test_status(program, expected, rules):
    for rule in catalogue.named(rules.split()):
        assert status(run_of(program), rule)[0] == expected, (rule, status(run_of(program), rule))


@pytest.mark.parametrize("program", ["plain", "warm-up", "plateau"])
def test_an_ordinary_program_leaves_no_rule_unchecked(program):
    statuses = {rule: status(run_of(program), rule) for rule in RULES}
    assert not {rule: detail for rule, (name, detail) in statuses.items() if name == "not_checked"}


def test_a_sum_that_is_too_large_to_copy_has_not_passed(monkeypatch):
    monkeypatch.setattr("gradsleuth.watcher.auditing.RISKY_ELEMENTS", 100)
    run = watched(PROGRAMS["mixed precision"], select="kernel")
    assert status(run, "kernel/saturated-sum")[0] == "not_checked"
    assert "--audit all" in status(run, "kernel/saturated-sum")[1]
