"""Targets are lined up with the inputs however the loss is written, and however few of them count."""

import textwrap

import pytest
from programs import assert_found, assert_silent, status, watched

PROGRAM = """
F = nn.functional
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, targets):
        logs = torch.cat([(part @ weight.T).log_softmax(1) for part in hidden.split(16)])
        hit = torch.arange(len(weight)) == targets[:, None]
        ctx.save_for_backward(hidden, weight, hit.float() - logs.exp())
        return torch.where(hit, logs, 0.0).sum(1)
    @staticmethod
    def backward(ctx, gradient):
        hidden, weight, slope = ctx.saved_tensors
        slope = slope * gradient[:, None]
        return slope @ weight, slope.T @ hidden, None
embed, head = nn.Embedding(23, 8), nn.Linear(8, 23, bias=False)
body = {body}
optimizer = torch.optim.Adam([p for part in (embed, body, head) for p in part.parameters()])
for tokens in {data}:
    labels = tokens.clone()
    labels[:, :{prompt}] = -100
    labels = {shift}
    hidden, labels = body(embed(tokens))[0][:, :-1], labels[:, 1:]
    keep = labels != -100
{loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
CAUSAL, BOTH_WAYS = "nn.GRU(8, 8, batch_first=True)", "nn.GRU(8, 4, batch_first=True, bidirectional=True)"
AGAIN, BACK = "F.pad(labels[:, 1:], (0, 1), value=-100)", "F.pad(labels[:, :-1], (1, 0), value=-100)"
COUNTING, RANDOM = "(torch.randint(23, (8, 4, 1)) + torch.arange(12)) % 23", "torch.randint(23, (8, 4, 12))"
BUILT_IN = "loss = F.cross_entropy(head(hidden).transpose(1, 2), labels)  # here"
LOSSES = {
    "built in": BUILT_IN,
    "only the last positions": "loss = F.cross_entropy(head(hidden[:, -5:]).mT, labels[:, -5:])  # here",
    "positions chosen by a mask": "loss = F.cross_entropy(head(hidden[keep]), labels[keep])  # here",
    "positions chosen by index": """
        at = keep.flatten().nonzero()[:, 0]
        loss = F.cross_entropy(head(hidden.flatten(0, 1).index_select(0, at)), labels.flatten()[at])  # here
    """,
    "chunks of time": """
        loss = 0
        for part, goal in zip(hidden.split(3, 1), labels.split(3, 1)):
            loss += F.cross_entropy(head(part).flatten(0, 1), goal.flatten(), reduction="sum") / 9  # here
    """,
    "chunks of tokens": """
        loss = 0
        for part, goal in zip(hidden.flatten(0, 1).split(7), labels.flatten().split(7)):
            loss += F.cross_entropy(head(part).float() / 2, goal, reduction="sum") / 9  # here
    """,
    "log_softmax and gather": """
        logs = head(hidden).log_softmax(2).gather(2, labels.clamp(min=0)[..., None])  # here
        loss = -(logs[..., 0] * keep).sum() / keep.sum()
    """,
    "indexing on every axis": """
        logs = head(hidden).log_softmax(2).flatten(0, 1)
        picked = logs[torch.arange(len(logs)), labels.masked_fill(~keep, 1).flatten()]  # here
        loss = -picked[keep.flatten()].mean()
    """,
    "fused, on every position": """
        logs = Fused.apply(hidden.reshape(-1, 8), head.weight, labels.clamp(min=0).reshape(-1))  # here
        loss = -logs.view(keep.shape).masked_fill(~keep, 0).sum() / keep.sum()
    """,
    "fused, on chosen positions": "loss = -Fused.apply(hidden[keep], head.weight, labels[keep]).mean()  # here",
    "beside another loss": BUILT_IN + "\nloss = loss + F.mse_loss(hidden, torch.zeros_like(hidden))",
}


def program(loss=BUILT_IN, shift="labels", body=CAUSAL, data=COUNTING, prompt=9):
    loss = textwrap.indent(textwrap.dedent(loss).strip(), "    ")
    return PROGRAM.format(loss=loss, shift=shift, body=body, data=data, prompt=prompt)


@pytest.mark.parametrize("name", LOSSES)
def test_labels_shifted_twice_behind_a_masked_prompt(name):
    assert assert_found(program(LOSSES[name], AGAIN), "loss/label-shift").evidence["offset"] == 2


@pytest.mark.parametrize("name", LOSSES)
def test_labels_shifted_once_pass(name):
    run = assert_silent(program(LOSSES[name]))
    assert [status(run, rule)[0] for rule in ("loss/label-shift", "model/future-leak")] == ["passed"] * 2


@pytest.mark.parametrize("name", ["chunks of time", "log_softmax and gather", "fused, on chosen positions"])
def test_unshifted_labels_and_leaks_are_found_behind_other_losses(name):
    assert assert_found(program(LOSSES[name], BACK), "loss/label-shift").evidence["offset"] == 0
    run = watched(program(LOSSES[name], body=BOTH_WAYS))
    assert [(each.rule, each.severity) for each in run.findings] == [("model/future-leak", "warning")]


def test_evidence_from_two_targets_a_step_adds_up():
    assert_found(program(shift=AGAIN, data=COUNTING.replace("8, 4", "8, 1"), prompt=10), "loss/label-shift")


COPYING = {
    "an echo of random tokens": program(shift=BACK, data=RANDOM, prompt=0),
    "an autoencoder with a noisy code": program(
        "hidden = hidden + 0.1 * torch.randn_like(hidden)\n" + BUILT_IN, BACK, prompt=0
    ),
    "an autoencoder with a quantised code": program(
        "hidden = hidden + (hidden.mul(4).round() / 4 - hidden).detach()\n" + BUILT_IN, BACK, prompt=0
    ),
}


@pytest.mark.parametrize("name", COPYING)
def test_a_model_that_may_be_meant_to_copy_draws_a_note(name):
    assert [each.rule for each in assert_silent(COPYING[name]).findings] == ["loss/label-shift"]


def test_labels_that_are_not_tokens_pass():
    run = assert_silent(program(shift="tokens.flip(1) % 5", body=BOTH_WAYS))
    assert status(run, "loss/label-shift")[0] == "passed"


def test_a_loss_that_cannot_be_followed_is_not_checked():
    run = watched(program("loss = -(head(hidden).log_softmax(2) * F.one_hot(labels, 23)).mean()", prompt=0))
    assert [status(run, rule)[0] for rule in ("loss/label-shift", "model/future-leak")] == ["not_checked"] * 2
