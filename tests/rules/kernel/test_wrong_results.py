"""Faulty CPU kernels are named with their trigger and their line, and their reproducers show them."""

import ast
import sys
import tempfile
from pathlib import Path

import faults
import pytest
import torch
from faults import planted
from programs import LOOP, alarms, assert_found, assert_silent, watched

from gradsleuth.capture.core.budget import LIMITS, Work
from gradsleuth.watcher import auditing

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="kernels cannot be wrapped")

RULE = "kernel/wrong-result"
ADAM = """
{setup}
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach={foreach})
for x, y in batches:
    optimizer.zero_grad()
    loss_fn(model(x.to(model[0].weight.dtype)), y).backward()
    optimizer.step()  # here
"""
TRANSPOSED = "model[0].weight = nn.Parameter(torch.randn(8, 16).T / 3)  # origin"


def through(expression, before=""):
    return f"""
{before}
for x, y in batches:
    optimizer.zero_grad()
    h = model[0](x)
    h = {expression}  # here
    loss_fn(model[2](h.float()), y).backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def diagnosis(name, fault, code):
    """Return the finding, after checking that its reproducer fails with the fault and passes without it."""
    with planted(name, fault):
        finding = assert_found(code, RULE)
        assert faults.fails(finding.evidence["reproducer"])
    assert not faults.fails(finding.evidence["reproducer"])
    return finding


@pytest.mark.parametrize(("foreach", "cast"), [(False, ""), (True, ""), (False, "; model.bfloat16()")])
def test_dropped_write_explains_the_frozen_weight(foreach, cast):
    setup = TRANSPOSED.replace("  #", cast + "  #")
    finding = diagnosis("addcdiv_", faults.drops_strided_writes, ADAM.format(setup=setup, foreach=foreach))
    assert finding.severity == "error"
    assert "unwritten" in finding.message
    assert finding.subjects == ("model.0.weight",)
    assert finding.evidence["trigger"] == "layout"
    assert finding.related[0].source.endswith("# origin")
    assert f"add .contiguous() on line {finding.related[0].line}" in finding.fix
    assert cast or any("did not change" in symptom for symptom in finding.explains)


@pytest.mark.parametrize(
    "setup",
    [
        "model[0].weight.data = torch.randn(8, 16).T / 3  # origin\nmodel[2].weight.data = torch.randn(3, 16)",
        "model[0] = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 16, 2), nn.Flatten())\n"
        "model.to(memory_format=torch.channels_last)  # origin",
    ],
)
def test_layout_is_traced_to_before_the_first_step(setup):
    code = ADAM.format(setup=setup, foreach=False).replace("x.to(model[0].weight.dtype)", "x")
    assert diagnosis("addcdiv_", faults.drops_strided_writes, code).related[0].source.endswith("# origin")


def test_layout_is_traced_along_the_tape():
    code = through("torch.softmax(h, 0).T").replace("model[0](x)", "model[0](x).T  # origin\n    h = h * 2")
    finding = diagnosis("_softmax", faults.reads_in_memory_order, code)
    assert finding.related[0].source.endswith("# origin")


def test_offset_needs_a_clone():
    finding = diagnosis("erf", faults.ignores_the_offset, through("torch.cat([h[:4], h[4:].erf()])"))
    assert ".clone(" in finding.fix


def test_backward_kernel_is_placed_on_its_forward_line():
    code = through("nn.functional.silu(h)").replace("h.float()", "h.T.contiguous()")
    finding = diagnosis("silu_backward", faults.reads_in_memory_order, code)
    assert "gradient" in finding.message


def test_fault_in_one_dtype():
    finding = diagnosis("sin", faults.doubles_in(torch.bfloat16), through("h.bfloat16().sin()"))
    assert finding.evidence["trigger"] == "dtype"
    assert "compute this in float32" in finding.fix


def test_kernel_that_is_always_wrong_is_a_warning():
    finding = diagnosis("gelu_backward", faults.doubles, through("nn.functional.gelu(h)"))
    assert finding.severity == "warning"
    assert "simpler operators" in finding.fix


def test_backward_without_a_formula_is_checked_by_finite_differences():
    finding = diagnosis("softshrink_backward", faults.doubles, through("nn.functional.softshrink(h, 0.1)"))
    assert "derivative" in finding.message


def test_wrong_indices():
    def picks_the_least(kernel, x, *args, **kwargs):
        return kernel(-x, *args, **kwargs)

    assert "argmax" in diagnosis("argmax", picks_the_least, through("h + h.argmax(1, True)")).message


def test_random_fill_that_writes_nothing():
    code = through("h + noise.normal_()", before="noise = torch.zeros(16, 16).T")
    assert "unwritten" in diagnosis("normal_", faults.drops_strided_writes, code).message


def test_faulty_kernel_inside_a_formula_blames_nothing_else():
    with planted("lerp_.Scalar", lambda kernel, x, end, weight: kernel(x, end, weight / 2)):
        assert_silent("optimizer = torch.optim.Adam(model.parameters(), fused=True)\n" + LOOP)


def test_optimizer_is_audited_after_long_accumulation():
    code = ADAM.format(setup=TRANSPOSED, foreach=False).replace("    optimizer.zero_grad()\n", "")
    code = code.replace("for x, y in batches", "for n, (x, y) in enumerate(batches)")
    code = code.replace("optimizer.step()", "if n % 20 == 19: optimizer.step(); optimizer.zero_grad()")
    diagnosis("addcdiv_", faults.drops_strided_writes, code)


def test_smaller_last_batch_is_audited():
    def wrong_for_one_row(kernel, x):
        return kernel(x) * (2 if len(x) == 1 and x.dtype is torch.float32 else 1)

    diagnosis("sin", wrong_for_one_row, through("h.sin()", before="batches.append((inputs[:1], labels[:1]))"))


def test_evaluation_is_audited():
    code = (
        "model[1] = nn.BatchNorm1d(16, affine=False)\n"
        + LOOP
        + "model.eval()\nwith torch.no_grad():\n    model(inputs * 2)  # here\n"
    )

    def wrong_in_eval(kernel, *args):
        result, *rest = kernel(*args)
        return result * (1 if args[5] else 2), *rest

    diagnosis("native_batch_norm", wrong_in_eval, code)


def test_suspicion_reopens_the_audit(monkeypatch):
    """The fault needs a large update, which the warm-up hides from all the early checks."""
    monkeypatch.setitem(LIMITS, Work.REPEAT_AUDIT, (0.0, 0.0))
    monkeypatch.setitem(LIMITS, Work.KERNEL_AUDIT, (LIMITS[Work.KERNEL_AUDIT][0], 0.0))
    code = ADAM.format(setup=TRANSPOSED, foreach=False)
    warm_up = "optimizer.param_groups[0]['lr'] = 1e-12 if x is batches[0][0] else 0.01"
    code = code.replace("optimizer.zero_grad()", f"optimizer.zero_grad(); {warm_up}")
    diagnosis("addcdiv_", faults.drops_strided_writes, code)


def test_audit_all_sees_a_fault_of_one_late_call():
    def wrong_for_large_values(kernel, x):
        return kernel(x) * (2 if x.dtype is torch.float32 and x.max() > 50 else 1)

    code = through("(h + 100 * (x is batches[25][0])).sin()")
    with planted("sin", wrong_for_large_values):
        assert not alarms(watched(code))
        (finding,) = alarms(watched(code, audit="all"))
        assert faults.fails(finding.evidence["reproducer"])
    assert (finding.rule, finding.step) == (RULE, 25)


def test_call_too_large_to_copy_is_checked_on_a_slice(monkeypatch):
    monkeypatch.setattr(auditing, "RISKY_ELEMENTS", 20_000)
    setup = "model = nn.Sequential(nn.Linear(8, 200), nn.Linear(200, 300))\n"
    setup += "model[1].weight = nn.Parameter(torch.randn(200, 300).T / 10)"
    finding = diagnosis("addcdiv_", faults.drops_strided_writes, ADAM.format(setup=setup, foreach=False))
    assert "too large to copy" in finding.details[0]


def test_reproducer_needs_only_torch_and_holds_no_data():
    finding = diagnosis("gelu_backward", faults.doubles, through("nn.functional.gelu(h)"))
    text = Path(finding.evidence["reproducer"]).read_text()
    imported = {each.name for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import) for each in node.names}
    assert imported - sys.stdlib_module_names == {"torch"}
    assert "All its values are generated" in text
    assert "its values are generated" in finding.details[-1]


def test_reproducer_holds_the_users_data_only_on_request(monkeypatch, tmp_path):
    def wrong_for_one_value(kernel, x):
        return kernel(x) + (x == 0.25) * (x.dtype is torch.float32)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = through("torch.where(h > 0.9, 0.25, h).sin()")
    with planted("sin", wrong_for_one_value):
        finding = assert_found(code, RULE)
        assert finding.evidence["reproducer"] is None and not list(tmp_path.rglob("*.py"))
        assert "generated values do not show the fault" in finding.details[-1] and "keep-data" in finding.details[-1]
        finding = watched(code, audit="keep-data").findings[0]
        assert faults.fails(finding.evidence["reproducer"])
    assert "it holds your data for self" in finding.details[-1]
    assert "DATA FROM YOUR RUN" in Path(finding.evidence["reproducer"]).read_text()


def test_finding_survives_a_folder_that_cannot_be_written(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with planted("gelu_backward", faults.doubles):
        finding = assert_found(through("nn.functional.gelu(h)"), RULE)
    assert "no reproducer could be written" in finding.details[-1]


def test_small_error_is_rounding():
    with planted("sin", faults.scales_by(1.001)), planted("mm", faults.scales_by(1.001)):
        assert_silent(through("h.sin()"))


def test_tolerance_follows_reduced_precision():
    def coarse(kernel, a, b):
        return kernel(a, b) * (1.04 if a.dtype is torch.float32 and not a.is_contiguous() else 1)

    with planted("mm", coarse):
        assert [finding.rule for finding in alarms(watched(LOOP))] == [RULE]
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        try:
            assert_silent(LOOP)
        finally:
            torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_no_deep_lists_the_audit_as_not_checked():
    reasons = {entry.rule: entry.reason for entry in watched(LOOP, deep=False).not_checked}
    assert reasons[RULE] == "no operators are recorded under --no-deep"
    with pytest.raises(ValueError, match="needs deep steps"):
        watched(LOOP, deep=False, audit="all")
    with pytest.raises(ValueError, match="not 'every'"):
        watched(LOOP, audit="every")
