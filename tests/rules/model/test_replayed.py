"""Tests of the two rules that replay a forward pass: model/samples-mix and model/future-leak."""

import pytest
from programs import assert_found, assert_silent, watched

CLASSIFIER = """
F = nn.functional
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(2, 6), nn.Linear(6, 3)
        self.layer = {}
    def forward(self, x):
        hidden = self.first(x)
        {}
        return self.last(hidden)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches[:8]:
    train_on(x.view(16, 4, 2){}, y)
"""
LANGUAGE_MODEL = """
F = nn.functional
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.last = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.layer = {}
    def forward(self, x):
        hidden = self.embed(x)
        {}
        return self.last(hidden)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for tokens in torch.randint(11, (8, 4, 11)):
    optimizer.zero_grad()
    targets = tokens[:, 1:].clone()
    targets[:, :{}] = -100
    loss_fn(model(tokens[:, :-1]).transpose(1, 2), targets).backward()
    optimizer.step()
"""


def classifier(layer, forward, layout=""):
    return CLASSIFIER.format(layer, forward.replace("\n", "\n        "), layout)


def language_model(layer, forward, prompt=0):
    return LANGUAGE_MODEL.format(layer, forward.replace("\n", "\n        "), prompt)


MIXING = {
    "view for transpose": classifier("None", "hidden = hidden.view(4, 16, 6)  # here\nhidden = hidden.mean(0)"),
    "an LSTM without batch_first": classifier("nn.LSTM(6, 6)  # here", "hidden = self.layer(hidden)[0][:, -1]"),
    "attention without batch_first": classifier(
        "nn.TransformerEncoderLayer(6, 2, 8)  # here", "hidden = self.layer(hidden).mean(1)"
    ),
    "both directions' states run together": classifier(
        "nn.GRU(6, 3, batch_first=True, bidirectional=True)", "hidden = self.layer(hidden)[1].view(16, 6)  # here"
    ),
}
LEAKS = {
    "attention without a mask": language_model(
        "None", "hidden = F.scaled_dot_product_attention(*[hidden[:, None]] * 3)[:, 0]  # here"
    ),
    "a centred convolution": language_model(
        "nn.Conv1d(8, 8, 3, padding=1)", "hidden = self.layer(hidden.mT).mT  # here"
    ),
    "a bidirectional LSTM": language_model(
        "nn.LSTM(8, 4, batch_first=True, bidirectional=True)", "hidden = self.layer(hidden)[0]  # here"
    ),
    "a forecaster of numbers": """
        model = nn.Conv1d(2, 2, 3, padding=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for series in torch.randn(8, 4, 2, 12):
            optimizer.zero_grad()
            forecast = model(series[..., :-1])  # here
            nn.functional.mse_loss(forecast, series[..., 1:]).backward()
            optimizer.step()
    """,
}
CORRECT = {
    "samples-mix: time first": classifier("nn.LSTM(6, 6)", "hidden = self.layer(hidden)[0][-1]", ".transpose(0, 1)"),
    "samples-mix: time folded into the batch": classifier(
        "nn.Dropout(0.5)", "hidden = self.layer(hidden.view(64, 6)).view(16, 4, 6).mean(1)"
    ),
    "samples-mix: a flat rollout folded into steps and environments": classifier(
        "nn.GRU(6, 6)", "hidden = self.layer(hidden.mean(1).view(8, 2, 6))[0].reshape(16, 6)"
    ),
    "samples-mix: batch normalisation": classifier("nn.BatchNorm1d(4)", "hidden = self.layer(hidden).mean(1)"),
    "samples-mix: a graph's neighbours": classifier("None", "hidden = torch.ones(16, 16).tril() @ hidden.mean(1) / 16"),
    "future-leak: causal attention with dropout": language_model(
        "nn.Dropout(0.3)", "hidden = self.layer(F.scaled_dot_product_attention(hidden, hidden, hidden, is_causal=True))"
    ),
    "future-leak: a causal convolution with batch statistics": language_model(
        "nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8))", "hidden = self.layer(F.pad(hidden.mT, (2, 0))).mT"
    ),
    "future-leak: a prompt that is read both ways": language_model(
        "None",
        "mask = torch.ones(10, 10).tril().bool()\nmask[:3, :3] = True\n"
        "hidden = F.scaled_dot_product_attention(hidden, hidden, hidden, mask)",
        prompt=2,
    ),
    "future-leak: a sentence autoencoder": language_model(
        "nn.GRU(8, 8, batch_first=True)", "hidden = self.layer(hidden, hidden.mean(1)[None])[0]"
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_located(name):
    assert_found(MIXING[name], "model/samples-mix")


@pytest.mark.parametrize("name", LEAKS)
def test_leak_is_located(name):
    assert_found(LEAKS[name], "model/future-leak")


def test_dropout_before_a_leak_is_not_blamed_for_it():
    forward = "hidden = F.dropout(hidden, 0.2)\nhidden = self.layer(hidden.mT).mT  # here"
    finding = assert_found(language_model("nn.Conv1d(8, 8, 3, padding=1)", forward), "model/future-leak")
    assert "conv" in finding.evidence["operator"]


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program_is_replayed_and_left_alone(name):
    run = assert_silent(CORRECT[name])
    assert f"model/{name.partition(':')[0]}" not in [entry.rule for entry in run.not_checked]


def test_replay_runs_none_of_the_programs_code():
    counting = classifier("None", "calls.append(1)\nhidden = hidden.view(4, 16, 6).mean(0)  # here")
    assert_found(f"calls = []\n{counting}assert len(calls) == 8", "model/samples-mix")


def test_a_pass_that_cannot_be_replayed_is_listed():
    run = watched(classifier("None", "hidden = torch.sparse.mm(torch.eye(16).to_sparse(), hidden.mean(1))"))
    assert "sparse" in {entry.rule: entry.reason for entry in run.not_checked}["model/samples-mix"]


BACKWARDS = "nn.ModuleList([nn.GRU(8, 16, batch_first=True), nn.GRU(8, 8, batch_first=True)])"
NOTES = {
    "samples-mix: axial attention": classifier(
        "nn.ModuleList(nn.TransformerEncoderLayer(6, 2, 8, batch_first=first) for first in (True, False))",
        "hidden = self.layer[1](self.layer[0](hidden)).mean(1)",
    ),
    "samples-mix: attention across the samples that a GRU has read": classifier(
        "nn.ModuleList([nn.GRU(6, 6, batch_first=True), nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)])",
        "hidden = self.layer[1](self.layer[0](hidden)[0].transpose(0, 1)).mean(0)",
    ),
    "future-leak: a backward network that feeds a latent variable": language_model(
        BACKWARDS,
        "mean, spread = self.layer[0](hidden.flip(1))[0].flip(1).chunk(2, 2)\n"
        "hidden = self.layer[1](hidden + (mean + spread.exp() * torch.randn_like(mean)))[0]",
    ),
    "future-leak: a bidirectional posterior": language_model(
        "nn.GRU(8, 8, batch_first=True, bidirectional=True)",
        "mean, spread = self.layer(hidden)[0].chunk(2, 2)\n"
        "hidden = hidden * torch.distributions.Normal(mean, spread.exp()).rsample()",
    ),
}


@pytest.mark.parametrize("name", NOTES)
def test_what_may_be_a_technique_is_a_note(name):
    assert [each.rule for each in assert_silent(NOTES[name]).findings] == [f"model/{name.partition(':')[0]}"]


def test_a_later_model_on_the_same_line_is_replayed_too():
    healthy = "for x, y in batches:\n    train_on(x, y)\n"
    assert_found(healthy + MIXING["view for transpose"], "model/samples-mix")
