"""A branch with a constant output or with no gradient from the main term is found, and its lookalikes are not."""

import pytest
from experimenting import checked
from planted import assert_found_here, coverage

NAME = "model/constant-branch"
PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.head, self.last = nn.Linear(8, 12), nn.Linear(8, 3), nn.Linear(12, 3)
        self.gate, self.codes = nn.Parameter(torch.zeros(())), nn.Parameter(torch.randn(5, 12))
    def forward(self, x):
        h = self.side(x)
        extra = EXTRA
        branch = BRANCH  # here
        return self.head(x) + branch, extra
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
F = nn.functional
for x, y in batches:
    scores, extra = model(x)
    (loss_fn(scores, y) + extra).backward()
    optimizer.step(); optimizer.zero_grad()
"""
PENALTY = "1e-3 * sum(p.square().sum() for p in self.parameters())"
CODE = "self.codes[torch.cdist(h, self.codes).argmin(1)]"


def run(branch, extra="0", rate="0.1", name=NAME):
    return checked(PROGRAM.replace("BRANCH", branch).replace("EXTRA", extra).replace("RATE", rate), select=[name])


@pytest.mark.parametrize(
    ("branch", "extra", "severity"),
    [
        ("h.view(-1, 3, 4).softmax(2).mean(2)", "0", "warning"),
        ("F.adaptive_avg_pool1d(F.instance_norm(h.view(-1, 3, 4)), 1)[..., 0]", "0", "warning"),
        ("F.normalize(h).norm(dim=1, keepdim=True) * self.head(x)", "0", "warning"),
        ("(top := h.softmax(1).topk(1).values) / top.sum(1, keepdim=True) * self.head(x)", "0", "warning"),
        ("self.last(h.detach())", PENALTY, "warning"),
        (f"self.last({CODE})", f"F.mse_loss(h, {CODE}.detach())", "note"),
    ],
)
def test_a_branch_that_cannot_learn_is_found(branch, extra, severity):
    found = run(branch, extra)
    assert_found_here(found, NAME)
    assert found.findings[0].severity == severity


@pytest.mark.parametrize(
    ("branch", "extra", "rate"),
    [
        ("self.gate * self.last(h)", PENALTY, "0"),
        ("self.gate.tanh() * self.last(h)", "0", "0"),
        ("self.last(h) + 0 * h.sum()", "0", "0.1"),
        ("torch.distributions.Categorical(self.last(h).softmax(1)).probs", "0", "0.1"),
        ("self.last((h - h.detach()).exp())", "0", "0.1"),
        (f"self.last(h + ({CODE} - h).detach())", f"F.mse_loss(h, {CODE})", "0.1"),
        ("self.last(h.detach())", "F.mse_loss(h[:, :8], x)", "0.1"),
        ("self.last(torch.ones_like(h))", "0", "0.1"),
    ],
)
def test_gates_and_stop_gradients_draw_nothing(branch, extra, rate):
    assert coverage(run(branch, extra, rate), NAME).status == "passed"


def test_a_mask_whose_result_is_dropped_is_found():
    code = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.score, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
            def forward(self, x, missing):
                scores = self.score(x)
                KEPT = scores.masked_fill(missing, -1e9)  # here
                return self.head(scores.softmax(1) * x)
        model = Net()
        for x, y, missing in ((x, y, torch.rand(x.shape) < 0.3) for x, y in batches):
            loss_fn(model(x, missing), y).backward()
        """
    name = "model/ignores-input"
    assert_found_here(checked(code.replace("KEPT = ", ""), select=[name]), name)
    assert "missing" in coverage(checked(code.replace("KEPT", "scores"), select=[name]), name).detail
