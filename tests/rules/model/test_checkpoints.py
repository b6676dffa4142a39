"""Weights that a checkpoint holds and a model skips are told from new layers by their shapes and their place."""

import pytest
from programs import LOOP, assert_found, assert_silent, watched

MODEL = """
from collections import OrderedDict
def build(classes=3, **names):
    parts = dict(
        stem=nn.Linear(8, 16),
        body=nn.Sequential(*[nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)]),
        neck=nn.Linear(16, 12),
        head=nn.Linear(12, classes),
    )
    return nn.Sequential(OrderedDict((names.get(name, name), part) for name, part in parts.items()))
model = build()
"""
TRAIN = "\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n" + LOOP.replace("batches", "batches[:4]")


def loading(saved, setup=""):
    return f"{MODEL}{setup}\nsaved = {saved}\nmodel.load_state_dict(saved, strict=False)  # here{TRAIN}"


def respelled(old, new):
    return f"{{key.replace('{old}', '{new}'): value for key, value in build().state_dict().items()}}"


FAULTS = {
    "one block is under a wrapper": loading(respelled("body.2.", "body.2.module.")),
    "a part has another name": loading("build(body='trunk').state_dict()"),
    "one early layer has another name": loading("build(stem='first').state_dict()"),
    "a renamed part beside a new head": loading("build(7, body='trunk', head='old').state_dict()"),
    "the biases have another name": loading(respelled("bias", "beta")),
    "the model wraps a layer that the checkpoint has bare": loading(
        "build().state_dict()", "model.neck = nn.Sequential(OrderedDict(base=model.neck))"
    ),
}
CORRECT = {
    "a new head": loading("build(7, head='old').state_dict()"),
    "a new head of the old shape": loading("build(head='old').state_dict()"),
    "a head that is left out": loading("{k: v for k, v in build().state_dict().items() if 'head' not in k}"),
    "an adapter that the checkpoint lacks": loading(
        "build().state_dict()", "model.body.append(nn.Sequential(nn.Linear(16, 2), nn.Linear(2, 16)))"
    ),
    "only one layer": loading("{k: v for k, v in build().state_dict().items() if 'neck' in k}"),
    "the first blocks of a deeper model": loading("build(7, head='old').state_dict()", "del model.body[2:]"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_skipped_weights_are_found(name):
    assert_found(FAULTS[name], "model/weights-not-loaded")


@pytest.mark.parametrize("name", CORRECT)
def test_partial_loading_draws_no_warning(name):
    assert bool(assert_silent(CORRECT[name]).findings) == (name == "a new head of the old shape")


def test_loading_one_more_layer_does_not_excuse_the_rest():
    code = loading("build(body='trunk').state_dict()") + "model.body[0].load_state_dict(build().body[0].state_dict())"
    assert_found(code, "model/weights-not-loaded")


HEADS = """
class Head(nn.Module):
    def __init__(self, trunk):
        super().__init__()
        self.trunk, self.last = [trunk], nn.Linear(3, 3)
    def forward(self, x):
        return self.last(self.trunk[0](x))
first, second = Head(model), Head(model)
optimizer.add_param_group({{"params": [p for head in ({heads}) for p in head.parameters()]}})
for x, y in batches[:8]:
    optimizer.zero_grad()
    ({loss}).backward()
    optimizer.step()
first.state_dict()
"""


@pytest.mark.parametrize(
    ("heads", "loss", "severity"),
    [
        ("first,", "loss_fn(first(x), y)", "warning"),
        ("first, second", "loss_fn(first(x), y) + loss_fn(second(x), y)", "note"),
        ("first,", "loss_fn(first(x), y) + loss_fn(model(x), y)", "note"),
    ],
)
def test_a_hidden_trunk_is_a_note_only_if_it_is_shared(heads, loss, severity):
    (finding,) = watched(HEADS.format(heads=heads, loss=loss)).findings
    assert (finding.rule, finding.severity) == ("model/unregistered-layer", severity)


def test_a_private_list_of_layers_is_found_too():
    code = HEADS.format(heads="first,", loss="loss_fn(first(x), y)").replace("self.trunk", "self._trunk")
    assert [(each.rule, each.severity) for each in watched(code).findings] == [("model/unregistered-layer", "warning")]
