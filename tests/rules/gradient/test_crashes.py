"""A crash is explained both on the first step and on a late step that has no tape. A caught error gives no finding."""

import textwrap

import pytest
import torch
from programs import alarms, outcome, run_with_report, script

STEPS = {"first": 0, "late": 100}
CRASHES = {
    "shared forward pass": (
        "gradient/backward-twice",
        """
        hidden = model[0](x).exp()  # here
        if wrong:
            hidden.mean().backward()  # also
        loss = loss_fn(model[2](hidden), y)
        """,
    ),
    "carried state": (
        "gradient/backward-twice",
        """
        state = torch.tanh(model[0](x) + (state if wrong else state.detach()))  # here
        loss = loss_fn(model[2](state), y)
        """,
    ),
    "compound assignment": (
        "gradient/changed-in-place",
        """
        hidden = model[0](x).sigmoid()  # also
        if wrong:
            hidden += 1  # here
        loss = loss_fn(model[2](hidden), y)
        """,
    ),
    "step before backward": (
        "gradient/changed-in-place",
        """
        loss = loss_fn(model(x), y)  # also
        if wrong:
            loss.backward(retain_graph=True)
            optimizer.step()  # here
        """,
    ),
    "detached": (
        "gradient/loss-cut",
        """
        out = model(x)
        if wrong:
            out = out.detach()  # here
        loss = loss_fn(out, y.long())
        """,
    ),
    "constant loss": (
        "gradient/loss-cut",
        """
        loss = loss_fn(model(x), y)
        if wrong:
            loss = torch.tensor(0.0)  # here
        """,
    ),
    "frozen": (
        "gradient/loss-cut",
        """
        if wrong:
            model.requires_grad_(False)  # here
        loss = loss_fn(model(x), y)
        """,
    ),
    "class": (
        "data/index-out-of-range",
        """
        loss = loss_fn(model(x), y + 5 * wrong)  # here
        """,
    ),
    "embedding": (
        "data/index-out-of-range",
        """
        ids = y + 5 * wrong
        loss = loss_fn(model(x + table(ids)), y)  # here
        """,
    ),
}


def program(body, start):
    head = "state, table = torch.zeros(16, 16), nn.Embedding.from_pretrained(torch.randn(3, 8))\n"
    head += f"for step, (x, y) in enumerate(batches * 3):\n    wrong = step >= {start}\n    optimizer.zero_grad()"
    return head + textwrap.indent(textwrap.dedent(body), "    ") + "    loss.backward()\n    optimizer.step()\n"


@pytest.mark.parametrize("when", STEPS)
@pytest.mark.parametrize("name", CRASHES)
def test_the_finding_names_the_cause_and_its_lines(name, when):
    rule, body = CRASHES[name]
    run = outcome(program(body, STEPS[when]))
    assert run.error is not None
    (finding,) = alarms(run)
    assert finding.rule == rule and finding.location.source.endswith("# here"), finding
    assert "# also" not in body or any(place.source.endswith("# also") for place in finding.related[:2])
    if rule.startswith("data"):
        assert (finding.evidence["value"], finding.evidence["limit"]) == (7, 3)


def test_gradients_left_off_by_an_evaluation():
    code = "torch.set_grad_enabled(True)\nfor x, y in batches:\n    train_on(x, y)\n"
    with torch.enable_grad():
        (finding,) = outcome(code + "torch.set_grad_enabled(False)  # here\ntrain_on(x, y)").findings
    assert finding.rule == "gradient/loss-cut" and finding.location.source.endswith("# here")


def test_caught_errors_give_no_finding():
    code = """
    for step, (x, y) in enumerate(batches):
        train_on(x, y)
        if step in (1, 25):
            for mistake in (lambda: loss_fn(model(x), y + 5), model(x).exp().add_(1).sum().backward, x.sum().backward):
                try:
                    mistake()
                except (RuntimeError, IndexError):
                    pass
    raise RuntimeError("something else")
    """
    run = outcome(code)
    assert run.error == "something else" and not run.findings


def test_under_the_command_line_the_traceback_comes_first(tmp_path):
    result, report = run_with_report(tmp_path, script(tmp_path, program(CRASHES["carried state"][1], 100)))
    assert result.returncode == 1
    assert [finding["rule"] for finding in report["findings"]] == ["gradient/backward-twice"]
    traceback, _, _ = result.stderr.partition("gradient/backward-twice")
    assert "RuntimeError: Trying to backward through the graph a second time" in traceback
