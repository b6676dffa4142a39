import pytest
from programs import assert_found, assert_silent

SETUP = "\n        schedulers = torch.optim.lr_scheduler"

FAULTS = {
    "one cycle stepped per epoch": (
        "loop/scheduler-rhythm",
        """
        scheduler = schedulers.OneCycleLR(optimizer, 0.1, epochs=3, steps_per_epoch=len(batches))
        for epoch in range(3):
            for x, y in batches:
                train_on(x, y)
            scheduler.step()  # here
        """,
    ),
    "cosine in epochs stepped per batch": (
        "loop/scheduler-rhythm",
        """
        scheduler = schedulers.CosineAnnealingLR(optimizer, T_max=3)
        for x, y in batches:
            train_on(x, y)
            scheduler.step()  # here
        """,
    ),
    "stepped on every accumulated batch": (
        "loop/scheduler-rhythm",
        """
        scheduler = schedulers.PolynomialLR(optimizer, total_iters=40)
        for i, (x, y) in enumerate(batches * 4, 1):
            loss_fn(model(x), y).backward()
            if i % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()  # here
        """,
    ),
    "patience in epochs stepped per batch": (
        "loop/scheduler-rhythm",
        """
        scheduler = schedulers.ReduceLROnPlateau(optimizer, patience=1)
        for x, y in batches * 3:
            train_on(x, y)
            scheduler.step(loss_fn(model(x), y).item())  # here
        """,
    ),
    "rebuilt every epoch": (
        "loop/scheduler-never-stepped",
        """
        for epoch in range(4):
            scheduler = schedulers.StepLR(optimizer, 2)  # here
            for x, y in batches:
                train_on(x, y)
            scheduler.step()
        """,
    ),
    "a loss is maximised": (
        "loop/scheduler-metric",
        """
        scheduler = schedulers.ReduceLROnPlateau(optimizer, mode="max", patience=2)
        for x, y in batches:
            train_on(x, y)
            scheduler.step(loss_fn(model(inputs), labels).item())  # here
        """,
    ),
    "a loss is passed as the epoch": (
        "loop/scheduler-metric",
        """
        scheduler = schedulers.StepLR(optimizer, 10)
        for x, y in batches:
            train_on(x, y)
            scheduler.step(loss_fn(model(inputs), labels).item())  # here
        """,
    ),
    "the learning rate goes negative": (
        "loop/zero-learning-rate",
        """
        scheduler = schedulers.LambdaLR(optimizer, lambda step: 1 - step / 30)  # here
        for x, y in batches:
            train_on(x, y)
            scheduler.step()
        """,
    ),
}

CORRECT = {
    "warm-up from zero, per epoch": """
        scheduler = schedulers.LambdaLR(optimizer, lambda epoch: min(epoch / 2, 1))
        for epoch in range(4):
            for x, y in batches:
                train_on(x, y)
            scheduler.step()
        """,
    "an early stop after as many updates as planned epochs": """
        scheduler = schedulers.CosineAnnealingLR(optimizer, T_max=120)
        for epoch in range(3):
            for x, y in batches:
                train_on(x, y)
            scheduler.step()
        """,
    "a step that the run does not reach": """
        scheduler = schedulers.StepLR(optimizer, 1)
        for i, (x, y) in enumerate(batches, 1):
            train_on(x, y)
            if i % 1000 == 0:
                scheduler.step()
        """,
    "schedulers inside another": """
        parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=5), schedulers.CosineAnnealingLR(optimizer, 35)]
        scheduler = schedulers.SequentialLR(optimizer, parts, [5])
        for x, y in batches:
            train_on(x, y)
            scheduler.step()
        """,
    "warm restarts with fractional epochs": """
        scheduler = schedulers.CosineAnnealingWarmRestarts(optimizer, 1)
        for epoch in range(4):
            for i, (x, y) in enumerate(batches):
                train_on(x, y)
                scheduler.step(epoch + (i + 0.5) / len(batches))
        """,
    "a validation loss that rises": """
        scheduler = schedulers.ReduceLROnPlateau(optimizer, patience=1)
        for epoch in range(6):
            for x, y in batches:
                train_on(x, y)
            val_loss = loss_fn(model(inputs), (labels + 1) % 3).item()
            scheduler.step(val_loss)
        """,
}


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_located(case):
    rule, code = FAULTS[case]
    assert_found(SETUP + code, rule)


@pytest.mark.parametrize("case", CORRECT)
def test_correct_program_is_left_alone(case):
    assert_silent(SETUP + CORRECT[case])
