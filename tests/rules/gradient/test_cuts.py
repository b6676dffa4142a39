"""Each way to cut a graph is found, whether it cuts the whole loss or one term of it."""

import pytest
from programs import assert_found, assert_silent, execute, watched

import gradsleuth

CUTS = {
    "detach": "out.detach().square().mean()",
    "data": "out.data.square().mean()",
    "item": "torch.tensor(out.square().mean().item())",
    "scaled item": "torch.tensor(0.3 * out.square().mean().item())",
    "numpy": "torch.tensor((out.detach().numpy() ** 2).mean())",
    "tolist": "torch.tensor(out.tolist()).square().mean()",
    "rewrap": "torch.tensor([out.square().mean(), out.abs().mean()]).sum()",
    "argmax": "(out.argmax(1) - y).float().square().mean()",
    "comparison": "(out > 0).float().mean()",
    "sampling": "torch.multinomial(out.softmax(1), 1).float().mean()",
}


def loop(*body):
    lines = ("optimizer.zero_grad()", "out = model(x)", *body, "loss.backward()", "optimizer.step()")
    return "for x, y in batches:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_of_the_whole_loss_is_an_error(cut):
    finding = assert_found(loop(f"loss = {CUTS[cut]}  # here", "loss.requires_grad = True"), "gradient/loss-cut")
    assert finding.severity == "error"
    assert len(finding.subjects) == 4


@pytest.mark.parametrize("cut", [*CUTS, "python number", "rounding"])
def test_a_cut_of_one_term_is_found(cut):
    term = {**CUTS, "python number": "out.square().mean().item()", "rounding": "out.round().square().mean()"}[cut]
    assert_found(loop(f"term = {term}  # here", "loss = loss_fn(out, y) + 0.1 * term"), "gradient/dead-term")


def test_derivative_without_a_graph():
    body = (
        "x = x.clone().requires_grad_()",
        "(slope,) = torch.autograd.grad(model(x).sum(), x, create_graph={})  # here",
        "loss = loss_fn(out, y) + slope.square().mean()",
    )
    assert "create_graph" in assert_found(loop(*body).format(False), "gradient/dead-term").fix
    assert_silent(loop(*body).format(True))


def test_the_cut_is_named_when_backward_raises():
    with pytest.raises(RuntimeError, match="does not require grad"), gradsleuth.watch(quiet=True) as run:
        execute(loop(f"loss = {CUTS['argmax']}  # here"))
    (finding,) = run.findings
    assert finding.rule == "gradient/loss-cut"
    assert finding.location.source.endswith("# here")


@pytest.mark.parametrize(
    "body",
    [
        ["loss = loss_fn(out, y) + (out - out.detach().roll(1, 0)).square().mean()"],
        ["p = out.detach().softmax(1).roll(1, 0)", "loss = (p * p.log()).sum() - (p * out.log_softmax(1)).sum()"],
        ["soft = loss_fn(out, y)", "loss = soft + ((out.argmax(1) != y).float().mean() - soft).detach()"],
        ["loss = loss_fn(out + (out.round() - out).detach(), y)"],
        ["loss = loss_fn(out, y)", "loss = loss / loss.item() + 0.5"],
        ["loss = loss_fn(out, y) + 0 * out.detach().mean()"],
        ["loss = loss_fn(out, out.argmax(1))"],
        ["loss = loss_fn(out, y)", "logged = (loss + out.detach().abs().mean()).item()"],
        [
            "policy = torch.distributions.Normal(out, 1.0)",
            "action = policy.sample()",
            "loss = (policy.log_prob(action).sum(1) * action.tanh().sum(1)).mean()",
        ],
    ],
    ids=lambda body: body[-1][:50],
)
def test_deliberate_stop_gradients_are_not_reported(body):
    assert_silent(loop(*body))


def test_the_finding_is_withdrawn_when_a_detached_phase_ends():
    code = loop("h = model[:2](x)", "i += 1", "loss = loss_fn(model[2](h.detach() if i < 20 else h), y)")
    assert watched("i = 0\n" + code, steps=10).findings
    assert not watched("i = 0\n" + code).findings


def test_a_pretrained_backbone_behind_detach_is_a_note():
    code = loop("loss = loss_fn(model[2](model[:2](x).detach()), y)")
    run = assert_silent("model.load_state_dict(copy.deepcopy(model.state_dict()))\n" + code)
    assert [finding.rule for finding in run.findings] == ["gradient/no-gradient"]


def test_fakes_made_before_the_critics_backward_pass_are_traced():
    code = """
    critic = nn.Linear(3, 1)
    critic_optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    for x, y in batches:
        fake = model(x)
        critic_optimizer.zero_grad()
        critic(x[:, :3]).mean().backward()
        critic(fake.detach()).square().mean().backward()
        critic_optimizer.step()
        optimizer.zero_grad()
        (-critic(fake{}).mean()).backward()  # here
        optimizer.step()
    """
    assert_found(code.format(".detach()"), "gradient/loss-cut")
    assert_silent(code.format(""))
