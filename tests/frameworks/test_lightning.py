"""Lightning and Fabric. A finding points into the user's module, not at `fit()`."""

import pytest
from programs import alarms, assert_found, assert_silent, outcome
from unharmed import assert_unharmed

START = """
import lightning
from torch.utils.data import DataLoader, TensorDataset

del optimizer
model.insert(2, nn.Dropout(0.1))

class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
        self.train_set = TensorDataset(inputs[:320], labels[:320])
        self.val_set = TensorDataset(inputs[576:], labels[576:])

    def train_dataloader(self):
        return DataLoader(self.train_set, 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, 32)

    def training_step(self, batch, index):
        return loss_fn(self.model(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", loss_fn(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

def trainer(**options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})

class Module(Base):
    pass
"""
SCHEDULED = """
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40)  # here
        return [optimizer], [{{"scheduler": scheduler, "interval": "{}"}}]
trainer(max_epochs=4, gradient_clip_val=1).fit(Module())
"""
FAULTS = {
    "update/not-in-optimizer": """
    def configure_optimizers(self):
        return torch.optim.Adam(model[0].parameters())  # here
trainer().fit(Module())
""",
    "loop/step-without-backward": """
    def training_step(self, batch, index):
        self.log("loss", loss_fn(self.model(batch[0]), batch[1]))
        return  # here
trainer().fit(Module())
""",
    "model/trained-in-eval": """
@torch.no_grad()
def baseline(module):
    module.eval()  # here
    module.model(inputs[576:])
module = Module()
baseline(module)
trainer().fit(module)
""",
    "data/evaluated-on-training": """
    def val_dataloader(self):
        return DataLoader(self.train_set, 32)  # here
trainer().fit(Module())
""",
}


def test_a_healthy_fit():
    assert_unharmed(START + SCHEDULED.format("step"))


@pytest.mark.parametrize(
    "code",
    [
        "trainer(max_epochs=20, overfit_batches=1).fit(Module())",
        "    def on_train_start(self):\n        model[2].eval()\ntrainer(val_check_interval=2).fit(Module())",
        "trainer().fit(Module().eval())",
    ],
    ids=["one batch on purpose", "a layer in eval mode across validations", "eval mode on purpose"],
)
def test_a_deliberate_technique_is_not_reported(code):
    assert_silent(START + code)


@pytest.mark.parametrize("rule", FAULTS)
def test_fault(rule):
    assert_found(START + FAULTS[rule], rule)


def test_a_scheduler_with_the_wrong_interval():
    finding = assert_found(START + SCHEDULED.format("epoch"), "loop/scheduler-rhythm")
    assert '"interval": "step"' in finding.fix and "interval" in finding.related[0].source
    assert ".fit(" in finding.related[-1].source


def test_a_backward_pass_of_the_users_own():
    code = """
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        loss.backward()  # here
        return loss
trainer().fit(Module())
"""
    (finding,) = alarms(outcome(START + code))
    assert finding.rule == "gradient/backward-twice" and finding.location.source.endswith("# here")


def test_fabric_adds_nothing_to_the_names():
    code = """
fabric = lightning.Fabric(accelerator="cpu")
optimizer = torch.optim.Adam(model[0].parameters())  # here
model, optimizer = fabric.setup(model, optimizer)
for x, y in batches[:8]:
    optimizer.zero_grad()
    fabric.backward(loss_fn(model(x), y))
    optimizer.step()
"""
    assert assert_found(START + code, "update/not-in-optimizer").subjects == ("model.3.weight", "model.3.bias")
