"""`check_gradients` is silent on correct models, and traces a difference to its line."""

import textwrap

import pytest
import torch
from programs import execute

import gradsleuth

SETUP = """\
import random
import numpy
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
x, y = batches[0]
tokens = torch.randint(0, 10, (16, 5))
loss = lambda: loss_fn(model(x), y)
class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def forward(self, x):
        return self.function(x)
def around(*middle):
    middle = [each if isinstance(each, nn.Module) else Apply(each) for each in middle]
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), *middle, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))
def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)
        @staticmethod
        def backward(ctx, gradient):  # backward
            return backward(gradient, *ctx.saved_tensors)
    return Custom.apply
def embedded(**options):
    return nn.Sequential(nn.Embedding(10, 4, **options), nn.Flatten(), nn.Linear(20, 3))
def only_float32(x):
    return torch.from_numpy(numpy.tanh(x.detach().numpy().astype("float32")))
def kernel32(h):
    assert h.element_size() == 4
    return h
wrong = function(torch.tanh, lambda g, x: 1.1 * g * (1 - x.tanh() ** 2))
"""

CORRECT = {
    "plain": "",
    "kinks": """
        model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten())
        model.append(nn.Linear(512, 3))
        nn.init.zeros_(model[0].bias)
        x = torch.randn(16, 1, 16, 16).relu() * (torch.rand(16, 1, 16, 1) > 0.7)
    """,
    "l1 at zero": """
        nn.init.zeros_(model[2].weight)
        loss = lambda: loss_fn(model(x), y) + sum(p.abs().sum() for p in model.parameters())
    """,
    "deep": "model = around(*[m for _ in range(40) for m in (nn.Linear(16, 16), nn.ReLU())])",
    "dropout": "model = around(nn.Dropout(), lambda h: h * random.random() * numpy.random.rand() + torch.rand(16))",
    "batch norm": "model = around(nn.BatchNorm1d(16, momentum=None), nn.ReLU())",
    "tied": "model = around(); model[2].weight = model[1].weight",
    "frozen and unused": "model[0].requires_grad_(False); model[0].spare = nn.Linear(2, 2)",
    "sparse": "model, x = embedded(sparse=True), tokens",
    "padding": "model, x = embedded(padding_idx=0, scale_grad_by_freq=True), tokens",
    "max norm": "model, x = embedded(max_norm=1.5), tokens",
    "bag": "model, x = nn.EmbeddingBag(10, 3, padding_idx=0, sparse=True), tokens",
    "autocast": "loss = torch.autocast('cpu')(lambda: loss_fn(model(x), y))",
    "bfloat16": "model.bfloat16(); loss = lambda: loss_fn(model(x.bfloat16()).float(), y)",
    "float16": "model.half(); x = x.half()",
    "float64": "model.double(); x = x.double()",
    "casts": "model = around(lambda h: h.to(torch.bfloat16).softmax(-1, dtype=torch.float32).type(torch.FloatTensor))",
    "attention": """
        model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Flatten(), nn.Linear(40, 3))
        x = torch.randn(16, 5, 8)
    """,
    "lstm": """
        model = nn.Sequential(nn.LSTM(8, 8, 2, dropout=0.2), Apply(lambda out: out[0][-1]), nn.Linear(8, 3))
        x = torch.randn(5, 16, 8)
    """,
    "offset": "model = around(nn.ReLU()); loss = lambda: loss_fn(model(x), y) + 1e6",
    "cancelled offset": "model = around(nn.ReLU()); loss = lambda: (loss_fn(model(x), y) + 1e6) - 1e6",
    "tiny gradients": "model = around(lambda h: h * 1e-12)",
    "tiny loss": "loss = lambda: loss_fn(model(x), y) * 1e-20",
    "minimum": "target = model(x).detach(); loss = lambda: F.mse_loss(model(x), target)",
    "minimum of l1": "target = model(x).detach(); loss = lambda: F.l1_loss(model(x), target)",
    "norms": "model = around(); U = nn.utils.parametrizations; U.spectral_norm(model[0]); U.weight_norm(model[1])",
    "old spectral norm": "nn.utils.spectral_norm(model[0])",
    "checkpoint": "loss = lambda: loss_fn(checkpoint(model, x, use_reentrant=False), y)",
    "reentrant": "loss = lambda: loss_fn(checkpoint(model[1:], model[0](x), use_reentrant=True), y)",
    "harmless detach": "model = around(lambda h: (h - h.max().detach()).softmax(-1), lambda h: (h.sum().item(), h)[1])",
    "held parameters": "ws = [*model.parameters()]; loss = lambda: loss_fn(model(x), y) + sum(w.norm() for w in ws)",
    "custom": "model = around(function(torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2)))",
    "float32 inside": "model = around(function(only_float32, lambda g, x: g * (1 - x.tanh() ** 2)))",
    "gradient penalty": """
        def loss():
            z = x.clone().requires_grad_()
            return torch.autograd.grad(model(z).sum(), z, create_graph=True)[0].square().mean()
    """,
    "complex": "model = nn.Linear(8, 3, dtype=torch.cfloat); loss = lambda: loss_fn(model(x + 1j).abs(), y)",
    "counter": "model = around(lambda h: h * len(model.seen.append(1) or model.seen)); model.seen = []",
    "scripted": "model = torch.jit.script(model)",
    "compiled": "model = torch.compile(model, backend='eager')",
    "transforms": "loss = lambda: torch.vmap(torch.func.jacrev(model))(x).square().mean()",
    "only float32": "model = around(kernel32, nn.ReLU())",
    "top-k": "model = around(lambda h: h * (h >= h.topk(4).values[:, -1:]))",
}

WRONG = {
    "ten percent": "model = around(wrong)",
    "bfloat16": "model = around(wrong).bfloat16(); x = x.bfloat16()",
    "offset": "model = around(wrong); loss = lambda: loss_fn(model(x), y) + 1e6",
    "minimum": "model = around(wrong); target = model(x).detach(); loss = lambda: F.mse_loss(model(x), target)",
    "kinks and dropout": "model = around(nn.ReLU(), nn.Dropout(), wrong, nn.BatchNorm1d(16), nn.ReLU())",
    "shuffled": "model = around(function(lambda x: 2 * x, lambda g, x: 2 * g.flip(0)))",
    "none": "model = around(function(torch.tanh, lambda g, x: None))",
    "only float32": "model = around(kernel32, wrong)",
    "in the loss": "loss = lambda: wrong(loss_fn(model(x), y))",
    "behind a technique": "model = around(wrong, nn.Linear(16, 16), function(torch.clone, lambda g, x: -g))",
    "beside a stop": "model = around(wrong, lambda h: h + h.detach())",
}

INTENDED = {
    "detach": "model = around(lambda h: h.detach())  # here",
    "partial detach": "model = around(lambda h: h + h.sin().detach())  # here",
    "item": "model = around(lambda h: h / h.std().item())  # here",
    "no_grad": "model = around(torch.no_grad()(lambda h: h.sin()))  # here",
    "straight through": "model = around(lambda h: h + (h.round() - h).detach())  # here",
    "gumbel": "model = around(lambda h: F.gumbel_softmax(h, hard=True))  # here",
    "parameter hook": "model[0].bias.register_hook(lambda g: 1.1 * g)  # here",
    "tensor hook": "model = around(lambda h: (h.register_hook(lambda g: 2 * g), h)[1])  # here",
    "module hook": "model[1].register_full_backward_hook(lambda m, g, _: (2 * g[0],))  # here",
    "reversal": "model = around(function(torch.clone, lambda g, x: -0.5 * g))",
    "sign": "model = around(function(torch.sign, lambda g, x: g * (x.abs() < 1)))",
    "spike": "model = around(function(lambda x: (x > 0).float(), lambda g, x: g / (1 + x * x)))",
}

UNCHECKABLE = {
    "not repeatable": "own = random.Random(0); loss = lambda: loss_fn(model(x * own.random()), y)",
    "the loss is nan": "x = x * torch.nan",
    "rounding of the loss": "loss = lambda: loss_fn(model(x), y) + 1e18",
    "every gradient is zero": "loss = lambda: 0 * model(x).sum()",
    "too rough": """
        model = nn.Sequential(nn.RNN(8, 32), Apply(lambda out: out[0][-1]), nn.Linear(32, 3))
        nn.init.normal_(model[0].weight_hh_l0, std=1.0)
        x = torch.randn(120, 16, 8)
    """,
    "too coarse": """
        def kernel(h):
            assert h.element_size() == 2
            return h
        model, x = around(kernel).bfloat16(), x.bfloat16()
    """,
}


def check(code):
    scope = execute(SETUP + textwrap.dedent(code))
    return gradsleuth.check_gradients(scope["model"], scope["loss"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_is_silent(name):
    assert check(CORRECT[name]) == []


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_backward_is_named(name):
    (finding,) = [finding for finding in check(WRONG[name]) if finding.severity != "note"]
    assert (finding.rule, finding.severity) == ("gradient/finite-differences", "warning")
    assert finding.location.source.endswith("# backward")


@pytest.mark.parametrize("name", INTENDED)
def test_a_difference_that_may_be_intended_is_a_note_on_its_line(name):
    (finding,) = check(INTENDED[name])
    assert finding.severity == "note"
    assert finding.location.source.endswith("# here" if "# here" in INTENDED[name] else "# backward")


@pytest.mark.parametrize("reason", UNCHECKABLE)
def test_an_inconclusive_check_gives_its_reason(reason):
    (finding,) = check(UNCHECKABLE[reason])
    assert finding.severity == "note"
    assert "could not be checked" in finding.message
    assert reason in finding.message


def test_the_module_nearest_the_loss_is_named():
    (finding,) = check(WRONG["ten percent"])
    assert "in 2 (Apply)" in finding.message
    assert finding.subjects[0].startswith("1.")
    assert finding.evidence["ratio"] == pytest.approx(1.1, rel=1e-3)


def test_one_small_parameter_is_found_among_many_in_few_passes():
    scope = execute(
        SETUP
        + textwrap.dedent("""
        gain = Apply(lambda h: h * (1 + 1e-5 * wrong(gain.value)))
        gain.value = nn.Parameter(torch.tensor(0.3))
        blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(64)]
        model = around(*blocks[:30], gain, *blocks[30:])
        """)
    )
    passes = []
    (finding,) = gradsleuth.check_gradients(scope["model"], lambda: passes.append(1) or scope["loss"]())
    assert (finding.severity, finding.subjects) == ("warning", ("32.value",))
    assert len(passes) < 60


def test_a_write_through_data_is_located():
    (finding,) = check("model = around(nn.Tanh(), lambda h: (h.data.mul_(2), h)[1])  # here")
    assert finding.location.source.endswith("# here")


def test_a_loss_without_a_graph_is_an_error():
    assert [finding.severity for finding in check("loss = lambda: loss_fn(model(x), y).detach()")] == ["error"]


def test_a_gradient_that_is_not_finite_is_a_warning():
    (finding,) = check("model = around(lambda h: (h * 0).sqrt())")
    assert finding.severity == "warning"
    assert "not finite" in finding.message


def test_distilgpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    model.resize_token_embeddings(1000)  # A smaller vocabulary saves time. The benchmark checks the whole model.
    model.requires_grad_(False).transformer.h[5:].requires_grad_(True)
    tokens = torch.tensor([[464, 582, 318]])

    def loss():
        return model(tokens, labels=tokens).loss

    assert gradsleuth.check_gradients(model, loss) == []
    scope = execute(SETUP)
    del model.transformer.h[1:5]
    model.transformer.h[1].mlp.act = scope["Apply"](scope["wrong"])
    (finding,) = gradsleuth.check_gradients(model, loss)
    assert finding.severity == "warning"
    assert "transformer.h.1.mlp.act" in finding.message
    assert finding.subjects[0].startswith("transformer.h.1.mlp.c_fc.")
