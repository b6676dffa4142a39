"""Faults and their lookalikes, which measurements separate into a warning, a note or nothing, under any names."""

import pytest
from programs import watched
from renaming import renamed

PLATEAU = """
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "{}", patience=2)
history = []
for x, y in batches:
    train_on(x, y)
    with torch.no_grad():
        scores = model(inputs)
    right = scores.argmax(1) == labels
    history.append({})
    scheduler.step(history[-1])
"""
SCHEDULE = """
scheduler = torch.optim.lr_scheduler.{}
for epoch in range({}):
    for x, y in batches[:{}]:
        train_on(x, y)
        {}
    {}
"""
CLAMP = """
for x, y in batches:
    optimizer.zero_grad()
    loss_fn(model(x), y).backward()
    for p in model.parameters():
        {} = p.grad.clamp(-1, 1)
    optimizer.step()
"""
SCALED_CLIP = """
scaler = torch.amp.GradScaler("cpu", init_scale=64)
for x, y in batches[:12]:
    optimizer.zero_grad()
    scaler.scale(loss_fn(model(x), y)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), {})
    scaler.step(optimizer)
    scaler.update()
"""
SELDOM = """
head = nn.Linear(3, 3)
head_optimizer = torch.optim.SGD(head.parameters(), lr=0.01)
for number, (x, y) in enumerate(batches, 1):
    head_optimizer.zero_grad()
    {}.backward()
    head_optimizer.step()
    if number % 3 == 0:
        {}.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
CASES = {
    "an accuracy is minimised": ("scheduler-metric", "warning", PLATEAU.format("min", "right.float().mean().item()")),
    "a percentage is minimised": ("scheduler-metric", "warning", PLATEAU.format("min", "100 * int(right.sum()) / 640")),
    "a loss is maximised": ("scheduler-metric", "warning", PLATEAU.format("max", "loss_fn(scores, labels)")),
    "a loss rises from the start": ("scheduler-metric", "note", PLATEAU.format("min", "loss_fn(-scores, labels) / 4")),
    "an accuracy is maximised": ("scheduler-metric", None, PLATEAU.format("max", "right.float().mean()")),
    "an error rate is minimised": ("scheduler-metric", None, PLATEAU.format("min", "1 - right.float().mean()")),
    "an accuracy is passed as the epoch": (
        "scheduler-metric",
        "warning",
        SCHEDULE.format(
            "StepLR(optimizer, 2)", 6, 8, "", "scheduler.step((model(inputs).argmax(1) == labels).sum().item() / 640)"
        ),
    ),
    "a cosine repeats with each epoch": (
        "scheduler-rhythm",
        "note",
        SCHEDULE.format("CosineAnnealingLR(optimizer, len(batches))", 4, 40, "scheduler.step()", ""),
    ),
    "a constant learning rate is squared": (
        "scheduler-squares-rate",
        "note",
        SCHEDULE.format("LambdaLR(optimizer, lambda step: 0.1)", 1, 40, "scheduler.step()", ""),
    ),
    "a clamped gradient goes to a variable": ("clip-without-effect", "error", CLAMP.format("bounded")),
    "a clamped gradient goes back": ("clip-without-effect", None, CLAMP.format("p.grad")),
    "clipping under a small scale": ("clip-on-scaled-gradients", "note", SCALED_CLIP.format(1.0)),
    "clipping to a scaled limit": ("clip-on-scaled-gradients", None, SCALED_CLIP.format("0.1 * scaler.get_scale()")),
    "a generator gathers its critic's gradients": (
        "gradient-leak",
        "warning",
        SELDOM.format("head(model(x)).mean()", "(-head(model(x)).mean())"),
    ),
    "a trunk gathers gradients from the same task": (
        "gradient-leak",
        "note",
        SELDOM.format("loss_fn(head(model(x)), y)", "loss_fn(head(model(inputs)), labels)"),
    ),
    "a trunk gathers gradients beside those of a second loss": (
        "gradient-leak",
        "note",
        SELDOM.format("loss_fn(head(model(x)), y)", "loss_fn(head(model(x + 0.3 * torch.randn_like(x))), y)"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_severity(case):
    rule, severity, code = CASES[case]
    run = watched(renamed(code), select=rule)
    assert [finding.severity for finding in run.findings] == [severity] * bool(severity), str(run)


@pytest.mark.parametrize(("name", "severity"), [("auc", "warning"), ("val_loss", "note"), ("metric", "note")])
def test_a_name_moves_a_doubtful_metric_between_note_and_warning(name, severity):
    code = PLATEAU.format("min", "scores.softmax(1).amax(1).mean().item()").replace("history", name)
    assert [finding.severity for finding in watched(code, select="scheduler-metric").findings] == [severity]
