import pytest
from programs import assert_found, assert_silent

RESUME = """
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
        for x, y in batches:
            train_on(x, y)
            scheduler.step()
        saved = copy.deepcopy({"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()})
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
"""
MASKED = """
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay={})  # here
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            model[0].weight.grad[:8] = 0
            optimizer.step()
"""
FREEZE = """
        optimizer = torch.optim.Adam(model.parameters())
        for i, (x, y) in enumerate(batches):
            if i == 20:
                model[0].requires_grad_(False)  # here
            optimizer.zero_grad(set_to_none={})
            loss_fn(model(x), y).backward()
            optimizer.step()
"""
TARGET = """
        target = {}  # here
        for x, y in batches:
            with torch.no_grad():
                goal = 1 + 0.9 * target(x.roll(1, 0))
            optimizer.zero_grad()
            (model(x) - goal).square().mean().backward()
            optimizer.step()
"""
HAND_WRITTEN = """
        class Descent(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    {}
        optimizer = Descent(model.parameters(), dict(lr=0.1))
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()  # here
"""
TRAIN = """
        for x, y in batches:
            train_on(x, y)
"""

FAULTS = {
    "unfrozen after the optimizer was built": (
        "update/not-in-optimizer",
        """
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)  # here
        for i, (x, y) in enumerate(batches * 2):
            model[0].requires_grad_(i > 50)
            train_on(x, y)
        """,
    ),
    "a layer added later": ("update/not-in-optimizer", "\n        model.append(nn.Linear(3, 3))  # here" + TRAIN),
    "the model is copied after the optimizer": (
        "update/wrong-parameters",
        """
        optimizer = torch.optim.Adam(model.parameters())  # here
        model = copy.deepcopy(model)"""
        + TRAIN,
    ),
    "load_state_dict replaces the parameters": (
        "update/wrong-parameters",
        "\n        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)  # here" + TRAIN,
    ),
    "two optimizers apply one gradient": (
        "update/duplicate-parameters",
        """
        head = torch.optim.SGD(model[2].parameters(), lr=0.1)  # here
        for x, y in batches:
            train_on(x, y)
            head.step()
        """,
    ),
    "a module keeps a cast parameter": (
        "update/non-leaf-parameter",
        """
        class Gain(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.ones(3).double()).float()  # here
            def forward(self, x):
                return x * self.gain
        model.append(Gain())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"""
        + TRAIN,
    ),
    "a bare parameter is made on every step": (
        "update/parameter-recreated",
        """
        for x, y in batches:
            train_on(x * nn.Parameter(torch.ones(8)), y)  # here
        """,
    ),
    "autocast keeps its casts": (
        "update/non-leaf-parameter",
        """
        with torch.autocast("cpu", dtype=torch.bfloat16):
            for x, y in batches:
                loss = loss_fn(model(x), y)  # here
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
    ),
    "a fitted input is rebound": (
        "update/wrong-parameters",
        """
        image = inputs.clone().requires_grad_()
        optimizer = torch.optim.Adam([image])  # here
        model.requires_grad_(False)
        for _ in range(10):
            image = image.detach().clamp(-1, 1).requires_grad_()
            train_on(image, labels)
        """,
    ),
    "the checkpoint's state goes unused": (
        "update/state-lost",
        """
        import io
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(150):
            train_on(inputs, labels)
        file = io.BytesIO()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue()))["model"])  # here
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(10):
            train_on(inputs, labels)
        """,
    ),
    "an optimizer rebinds a name": ("update/not-applied", HAND_WRITTEN.format("p = p - 0.1 * p.grad")),
    "weight decay moves masked rows": ("update/frozen-moves", MASKED.format(0.1)),
    "momentum moves a frozen layer": ("update/frozen-moves", FREEZE.format(False)),
    "the target is the model": ("update/copy-shares-weights", TARGET.format("model")),
    "the target shares memory": (
        "update/copy-shares-weights",
        """
        target = copy.deepcopy(model)
        for theirs, ours in zip(target.parameters(), model.parameters()):
            theirs.data = ours.data  # here"""
        + TARGET.format("target").replace("# here", ""),
    ),
    "loaded state is dropped": (
        "update/state-lost",
        RESUME
        + """
        optimizer.load_state_dict(saved["optimizer"])
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)  # here"""
        + TRAIN,
    ),
    "only the scheduler is resumed": (
        "update/state-lost",
        RESUME
        + """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
        scheduler.load_state_dict(saved["scheduler"])  # here
        for x, y in batches:
            train_on(x, y)
            scheduler.step()
        """,
    ),
}

CORRECT = {
    "a hand-written optimizer": HAND_WRITTEN.format("p -= 0.1 * p.grad"),
    "masked rows without decay": MASKED.format(0),
    "a layer frozen during training": FREEZE.format(True),
    "a copied target": TARGET.format("copy.deepcopy(model)"),
    "a full resume": RESUME + '\n        optimizer.load_state_dict(saved["optimizer"])' + TRAIN,
    "a new phase with a fresh optimizer": RESUME + TRAIN,
    "a teacher that is not under no_grad": """
        teacher = nn.Linear(8, 3).eval()
        for x, y in batches:
            train_on(x, teacher(x).softmax(1))
        """,
    "master weights": """
        masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
        optimizer = torch.optim.Adam(masters)
        model.bfloat16()
        for x, y in batches:
            model.zero_grad()
            loss_fn(model(x.bfloat16()), y).backward()
            for master, p in zip(masters, model.parameters()):
                master.grad = p.grad.float()
            optimizer.step()
            for master, p in zip(masters, model.parameters()):
                p.data.copy_(master)
        """,
    "federated rounds of one step": """
        for x, y in batches:
            model.load_state_dict(copy.deepcopy(model.state_dict()))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            train_on(x, y)
        """,
}


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_located(case):
    rule, code = FAULTS[case]
    assert_found(code, rule)


@pytest.mark.parametrize("case", CORRECT)
def test_correct_program_is_left_alone(case):
    assert_silent(CORRECT[case])


def test_a_layer_that_is_built_for_each_call_is_reported_by_count_because_it_has_no_name():
    code = """
    class Head(nn.Module):
        def forward(self, x):
            return nn.Linear(3, 3)(x)  # here
    model.append(Head())
    for x, y in batches[:8]:
        train_on(x, y)
    """
    assert "creates 2 parameter tensors again" in assert_found(code, "update/parameter-recreated").message
