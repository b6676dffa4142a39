"""A fault inside `nn.DataParallel` is found as on one device, and the replicas compute what they would unwatched."""

import functools
import importlib
import warnings

import pytest
import torch
from experimenting import checked
from forked import in_children
from programs import alarms, execute, need_simulator, outcome, status

CLASSIFIER = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 12), nn.ReLU()), nn.Linear(12, 3)
        {built}
    def forward(self, x, y=None):
        h = self.body(x)
        {hidden}
        out = self.head(h)
        {out}
        return out if y is None else {{"loss": loss_fn(out, y)}}
model = data_parallel(Net().to(device))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for x, y in [*batches[:{steps}], (inputs[:1], labels[:1])]:
    x, y = x.to(device), y.to(device)
    optimizer.zero_grad()
    loss = {loss}
    loss.backward()
    optimizer.step()
result = [each.tolist() for each in model.parameters()]
"""
LEAK = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, 8), nn.Conv1d(8, 20, 3, padding=1)
    def forward(self, x):
        return self.mix(self.embed(x).transpose(1, 2)).transpose(1, 2)  # here
model = data_parallel(Net().to(device))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for tokens in torch.randint(20, (4, 8, 12)).to(device):
    optimizer.zero_grad()
    loss_fn(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimizer.step()
"""
PADDING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
    def forward(self, input_ids, attention_mask, labels):
        return loss_fn(self.head(self.embed(input_ids))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())  # here
model = data_parallel(Net().to(device))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(6):
    mask = (torch.arange(12) < torch.randint(4, 12, (15, 1))).long().to(device)
    ids = torch.randint(1, 20, (15, 12)).to(device) * mask
    optimizer.zero_grad()
    model(input_ids=ids, attention_mask=mask, labels=ids).mean().backward()
    optimizer.step()
"""


def classifier(built="pass", hidden="pass", out="pass", loss="loss_fn(model(x), y)", steps=4):
    return CLASSIFIER.format(built=built, hidden=hidden, out=out, loss=loss, steps=steps)


SOFTMAX, INNER = "out = out.softmax(1)  # here", 'model(x, y)["loss"].mean()'
MIXING = "h = h.view(-1, 3, 4).transpose(0, 1).reshape(-1, 12)  # here"
HEALTHY, HEALTHY_INNER = classifier(), classifier(loss=INNER, steps=12)
FAULTS = {
    "softmax": ("loss/squashed-twice", classifier(out=SOFTMAX)),
    "softmax before a loss in the model": ("loss/squashed-twice", classifier(out=SOFTMAX, loss=INNER)),
    "detach": ("gradient/no-gradient", classifier(hidden="h = h.detach()  # here")),
    "logarithm": ("numerics/born-in-forward", classifier(hidden="h = (h - 1).log()  # here")),
    "reshape": ("model/samples-mix", classifier(hidden=MIXING)),
    "padding as targets": ("loss/padding-as-targets", PADDING),
    "centred convolution": ("model/future-leak", LEAK),
}
UNUSED = classifier(built="self.spare = nn.Linear(2, 2)", steps=12)
# This replicates by a name that we cannot patch, so the replicas are not recorded.
UNSEEN = "import sys\nreplicate = sys.modules['torch.nn.parallel.replicate'].replicate\n" + classifier(
    out=SOFTMAX
).replace("optimizer =", "model.replicate = replicate\noptimizer =")


def _run_all():
    from gradsleuth.capture.core import frames

    warnings.simplefilter("ignore")
    device, replicating = importlib.import_module("simulator").DEVICE, importlib.import_module("replicating")
    frames.authors[replicating.__file__] = frames.Author.PLATFORM  # It stands for a part of PyTorch.
    torch.__future__.set_swap_module_params_on_conversion(True)
    names = {"device": device, "data_parallel": replicating.data_parallel}
    found = {
        code: outcome(code, **names) for code in (UNUSED, UNSEEN, HEALTHY_INNER, *(code for _, code in FAULTS.values()))
    }
    weights = []
    found[HEALTHY] = outcome(HEALTHY + "keep(result)", keep=weights.append, **names)
    found["same weights"] = weights == [execute(HEALTHY, **names)["result"]]
    imports = "from replicating import data_parallel\ndevice = torch.device('sim', 0)\n"
    found["check"] = checked(imports + classifier(hidden=MIXING, steps=12), steps=(4, 10), select=[EXPERIMENT])
    return found


EXPERIMENT = "model/reads-other-samples"


@functools.cache
def outcomes():
    need_simulator()
    return in_children(_run_all, [()])[0]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_the_replicas_is_found_on_the_users_line(name):
    rule, code = FAULTS[name]
    (finding,) = alarms(outcomes()[code])
    assert finding.rule == rule and finding.location.source.endswith("# here")


def test_parameters_keep_their_names():
    (cut,), (unused,) = outcomes()[FAULTS["detach"][1]].findings, outcomes()[UNUSED].findings
    assert cut.subjects == ("module.body.0.weight", "module.body.0.bias")
    assert (unused.rule, unused.subjects) == (
        "gradient/unused-parameters",
        ("module.spare.weight", "module.spare.bias"),
    )


def test_a_healthy_model_is_silent_and_trains_to_the_same_weights():
    run = outcomes()[HEALTHY]
    assert not run.findings and outcomes()["same weights"]
    assert {status(run, rule)[0] for rule in ("model/samples-mix", "data/target-in-input")} == {"passed"}


def test_the_labels_of_a_loss_in_the_replicas_are_read():
    run = outcomes()[HEALTHY_INNER]
    assert not run.findings and status(run, "data/sorted-by-class")[0] == "passed"


def test_replicas_that_are_not_recorded_are_not_passed():
    state, reason = status(outcomes()[UNSEEN], "loss/squashed-twice")
    assert state == "not_checked" and "replicas" in reason


def test_the_experiments_run_the_module_alone():
    (finding,) = outcomes()["check"].findings
    assert finding.rule == EXPERIMENT and finding.location.source.endswith("# here")
