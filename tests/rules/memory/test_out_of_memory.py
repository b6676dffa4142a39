"""An out-of-memory error is explained with its phase, its request and the lines that hold memory."""

import pytest
import torch
from metering import accuracy
from programs import LOOP, execute, watched

import gradsleuth

TOO_MUCH = "torch.empty(2**58, dtype=torch.uint8)"


def crash(code, kind=RuntimeError):
    with accuracy.alone(), pytest.raises(kind), gradsleuth.watch(quiet=True, select="out-of-memory") as run:
        execute(code)
    assert not run.internal_errors, run.internal_errors[0].traceback
    return run.findings


@pytest.mark.parametrize(
    ("hook", "phase"),
    [
        ("model[1].register_forward_hook", "forward"),
        ("model[0].weight.register_hook", "backward"),
        ("optimizer.register_step_pre_hook", "optimizer"),
    ],
)
@pytest.mark.parametrize("before", ["", LOOP])
def test_the_phase_and_the_request_are_reported(hook, phase, before):
    (finding,) = crash(f"{before}{hook}(lambda *_: {TOO_MUCH})  # here\n{LOOP}")
    assert (finding.evidence["phase"], finding.evidence["requested_bytes"]) == (phase, 2**58)
    assert finding.location.source.endswith("# here")
    assert ("no step had ended" in " ".join(finding.details)) == (not before and phase != "optimizer")


def test_the_line_whose_tensors_piled_up_is_named_though_most_steps_have_no_tape():
    code = f"""
kept = []
for x, y in batches:
    train_on(x, y)
    kept.append(model(x).repeat(256, 64).exp().sum())  # here
{TOO_MUCH}
"""
    (finding,) = crash(code)
    assert finding.related[0].source.endswith("# here")
    assert finding.evidence["largest_holder_bytes"] == pytest.approx(40 * 16 * 3 * 256 * 64 * 4, rel=0.01)


def test_our_own_copies_are_not_among_the_holders():
    code = f"x = torch.randn(500_000, 8)\nloss = model(x).sum()\nx = x.shape\nloss = None\n{TOO_MUCH}"
    assert (crash(code)[0].evidence["largest_holder_bytes"] or 0) < 500_000 * 8 * 4


@pytest.mark.parametrize(
    ("code", "kind", "requested"),
    [
        ("bytearray(2**60)", MemoryError, None),
        ("raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.50 GiB')", RuntimeError, 2.5 * 2**30),
        (f"try:\n    {TOO_MUCH}\nexcept RuntimeError as error:\n    raise KeyError from error", KeyError, 2**58),
    ],
)
def test_other_forms_of_the_error_are_recognised(code, kind, requested):
    assert [finding.evidence["requested_bytes"] for finding in crash(LOOP + code, kind)] == [requested]


def test_another_crash_and_a_caught_error_are_left_alone():
    assert not crash(LOOP + "model(inputs[:, :5])")
    assert not watched(f"try:\n    {TOO_MUCH}\nexcept RuntimeError:\n    pass\n{LOOP}").findings


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_on_cuda_the_device_and_the_holder_are_named():
    code = "model.cuda()\nwide = model(inputs.cuda()).repeat(64, 64)  # here\nwide.repeat(2**12, 2**8)"
    (finding,) = crash(code, torch.OutOfMemoryError)
    assert finding.evidence["device"] == "cuda:0"
    assert finding.related[0].source.endswith("# here")
