"""A rule of this family has passed only if it had the evidence to fail."""

import functools

import pytest
from programs import LOOP, status, watched

from gradsleuth.rules import catalogue

FAMILY = [name.partition("/")[2] for name in catalogue.rules() if name.startswith("gradient/")]
ABSENT = [
    "checkpoint-starves-parameters",
    "custom-backward",
    "sampling-blocks-gradient",
    "term-misses-its-target",
    "vanishing",
]
PROGRAMS = {
    "ordinary": LOOP,
    "one step": "train_on(*batches[0])",
    "deep": "model.extend(nn.Linear(3, 3) for _ in range(3))\noptimizer = torch.optim.Adam(model.parameters())\n"
    + LOOP,
    "compiled": "model = torch.compile(model, backend='aot_eager')\n" + LOOP,
    "losses of each sample": """
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y, reduction="none").backward(torch.full((16,), 1 / 16))
        optimizer.step()
    """,
    "faint during the warm-up": """
    model = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(8, 8), nn.Sigmoid())), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=1000)
    for x, y in batches:
        train_on(x, y)
        scheduler.step()
    """,
}
STATUSES = [
    *(("ordinary", rule, "not_applicable" if rule in ABSENT else "passed") for rule in FAMILY),
    ("one step", "always-zero", "not_checked"),
    ("one step", "unused-parameters", "not_checked"),
    ("one step", "loss-as-own-gradient", "passed"),
    ("deep", "vanishing", "passed"),
    ("compiled", "dead-term", "not_checked"),
    ("compiled", "no-gradient", "not_checked"),
    ("compiled", "custom-backward", "not_checked"),
    ("compiled", "always-zero", "passed"),
    ("compiled", "exploding", "passed"),
    ("losses of each sample", "dead-term", "not_checked"),
    ("losses of each sample", "unused-term", "not_checked"),
    ("losses of each sample", "exploding", "not_checked"),
    ("losses of each sample", "no-gradient", "passed"),
    ("faint during the warm-up", "vanishing", "not_checked"),
]


@functools.cache
def run_of(program):
    return watched(PROGRAMS[program])


@pytest.mark.parametrize(("program", "rule", "expected"), STATUSES)
def test_status(program, rule, expected):
    found, detail = status(run_of(program), f"gradient/{rule}")
    assert found == expected, detail


def test_a_zero_gradient_without_a_tape_is_not_a_pass():
    run = watched("nn.init.zeros_(model[2].weight).requires_grad_(False)\n" + LOOP, deep=False)
    found, detail = status(run, "gradient/always-zero")
    assert found == "not_checked" and "0.weight" in detail
