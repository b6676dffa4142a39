"""Variants of the faults in clearing, stepping, clipping and scaling, each beside its nearest correct program."""

import pytest
from programs import assert_found, assert_silent, watched

FAULTS = {
    "step is not called": (
        "loop/missing-step",
        """
        for x, y in batches:
            loss_fn(model(x), y).backward()  # here
            optimizer.step
        """,
    ),
    "one of two optimizers never steps": (
        "loop/missing-step",
        """
        head = torch.optim.SGD(model[2].parameters(), lr=0.1)
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)  # here
        for x, y in batches:
            optimizer.zero_grad()
            head.zero_grad()
            loss_fn(model(x), y).backward()
            head.step()
        """,
    ),
    "step is outside the inner loop": (
        "loop/cleared-before-step",
        """
        for epoch in range(2):
            for x, y in batches:
                optimizer.zero_grad()  # here
                loss_fn(model(x), y).backward()
            optimizer.step()
        """,
    ),
    "accumulation is cleared on every batch": (
        "loop/cleared-before-step",
        """
        for i, (x, y) in enumerate(batches, 1):
            model.zero_grad(set_to_none=False)  # here
            loss_fn(model(x), y).backward()
            if i % 2 == 0:
                optimizer.step()
        """,
    ),
    "cleared once per epoch": (
        "loop/gradients-not-cleared",
        """
        for epoch in range(2):
            optimizer.zero_grad()
            for x, y in batches:
                loss_fn(model(x), y).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()  # here
        """,
    ),
    "never cleared, with updates by hand": (
        "loop/gradients-not-cleared",
        """
        for x, y in batches:
            loss_fn(model(x), y).backward()  # here
            for p in model.parameters():
                p.data -= 0.01 * p.grad
        """,
    ),
    "one backward before the loop": (
        "loop/step-without-backward",
        """
        loss_fn(model(inputs), labels).backward()
        for x, y in batches:
            loss = loss_fn(model(x), y)
            optimizer.step()  # here
        """,
    ),
    "a second step beside the scaler's": (
        "loop/step-without-backward",
        """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in batches:
            optimizer.zero_grad()
            scaler.scale(loss_fn(model(x), y)).backward()
            scaler.step(optimizer)
            optimizer.step()  # here
            scaler.update()
        """,
    ),
    "two losses share a helper": (
        "loop/gradient-leak",
        """
        critic = nn.Linear(3, 1)
        critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
        def apply(loss, optimizer):
            loss.backward()
            optimizer.step()  # here
            optimizer.zero_grad()
        for x, y in batches:
            apply(critic(model(x).detach()).square().mean(), critic_optimizer)
            apply(-critic(model(x)).mean(), optimizer)
        """,
    ),
    "a clamp is not in place": (
        "loop/clip-without-effect",
        """
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            for p in model.parameters():
                p.grad.data.clamp(-1, 1)  # here
            optimizer.step()
        """,
    ),
    "clipping after the step": (
        "loop/clip-without-effect",
        """
        for x, y in batches:
            train_on(x, y)
            nn.utils.clip_grad_value_(model.parameters(), 0.1)  # here
        """,
    ),
    "clipping an exhausted generator": (
        "loop/clip-without-effect",
        """
        parameters = model.parameters()
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)  # here
            optimizer.step()
        """,
    ),
    "a second loss is not scaled": (
        "loop/scaler-misuse",
        """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in batches:
            optimizer.zero_grad()
            scaler.scale(loss_fn(model(x), y)).backward()
            model(x).square().mean().backward()  # here
            scaler.step(optimizer)
            scaler.update()
        """,
    ),
    "the scaler is rebuilt and always overflows": (
        "loop/scaler-misuse",
        """
        for x, y in batches:
            scaler = torch.amp.GradScaler("cpu")
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = 1000 * loss_fn(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)  # here
            scaler.update()
        """,
    ),
}

CORRECT = {
    "long accumulation": """
        for i, (x, y) in enumerate(batches * 3, 1):
            loss_fn(model(x), y).backward()
            if i % 30 == 0:
                optimizer.step()
                optimizer.zero_grad()
        """,
    "a timing loop before training": """
        def forward_and_backward(x, y):
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
        for x, y in batches:
            forward_and_backward(x, y)
        for x, y in batches[:10]:
            forward_and_backward(x, y)
            optimizer.step()
        """,
    "overflowed steps are skipped by hand": """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
        for x, y in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = loss_fn(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            scaler.update()
        """,
    "updates by hand": """
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
        """,
    "adversarial examples": """
        for x, y in batches:
            x = x.clone().requires_grad_()
            loss_fn(model(x), y).backward()
            train_on((x + 0.1 * x.grad.sign()).detach(), y)
        """,
    "Fisher information after training": """
        for x, y in batches:
            train_on(x, y)
        fisher = 0
        for x, y in batches:
            model.zero_grad()
            loss_fn(model(x), y).backward()
            fisher = fisher + model[0].weight.grad.square()
        """,
    "gradients decayed by hand": """
        for x, y in batches:
            loss_fn(model(x), y).backward()
            optimizer.step()
            for p in model.parameters():
                p.grad.mul_(0.5)
        """,
    "a schedule is plotted": """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
        for _ in range(25):
            optimizer.step()
            scheduler.step()
        """,
    "the norm is read by clipping to infinity": """
        for x, y in batches:
            train_on(x, y)
            nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        """,
    "the clipping limit is scaled too": """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in batches:
            optimizer.zero_grad()
            scaler.scale(loss_fn(model(x), y)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
        """,
    "a closure": """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
        def closure():
            optimizer.zero_grad()
            loss = loss_fn(model(inputs), labels)
            loss.backward()
            return loss
        for _ in range(8):
            optimizer.step(closure)
        """,
}


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_located(case):
    rule, code = FAULTS[case]
    assert_found(code, rule)


@pytest.mark.parametrize("case", CORRECT)
def test_correct_program_is_left_alone(case):
    assert_silent(CORRECT[case])


def test_stopping_inside_an_accumulation_is_not_reported_as_a_missing_step():
    run = watched(CORRECT["long accumulation"], steps=10)
    assert not run.findings
    assert "loop/missing-step" in {entry.rule for entry in run.not_checked}
