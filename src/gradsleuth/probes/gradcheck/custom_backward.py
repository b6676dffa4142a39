"""Check a custom Function's backward against autograd, by replaying the operators of its forward on copies."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from gradsleuth.capture.tape.custom_functions import FunctionRecording
from gradsleuth.capture.tape.recorded_calls import Slot
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.requests import BackwardAudit, GradientMismatch
from gradsleuth.probes.gradcheck import differences


def audit(recording: FunctionRecording) -> BackwardAudit:
    """Return the audit of one recorded call. Its `worst` mismatch is None unless a gradient is wrong."""
    names = frozenset(call.operator.overloadpacket.__name__ for call, _ in recording.operators)
    result = BackwardAudit(
        recording.call, recording.skip_reason, forward_operators=names, spare_argument=bool(recording.unread)
    )
    if not result.skip_reason and not (recording.outputs and recording.returned):
        result.skip_reason = "gradsleuth did not see the operators that made its outputs"
    if not result.skip_reason and any("empty" in name for name in names):
        result.skip_reason = "its forward fills uninitialised memory, perhaps with a custom kernel"
    if not result.skip_reason:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                _compare(recording, result)
        except RuntimeError as error:
            result.skip_reason = f"autograd cannot differentiate its forward ({str(error).splitlines()[0]})"
    return result


def _compare(recording: FunctionRecording, result: BackwardAudit) -> None:
    leaves = {slot: recording.given[slot].detach().requires_grad_() for slot in recording.arguments if slot}
    tensors = _replay(recording, leaves)
    pairs = [(tensors[slot], recording.incoming[index]) for index, slot in recording.outputs.items()]
    live = [(output, seed) for output, seed in pairs if seed is not None and output.requires_grad]
    if not live:
        return
    outputs, seeds = zip(*live, strict=True)
    true = dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), seeds, allow_unused=True), strict=True))
    result.identity = any(_equal(output, leaf) for output in outputs for leaf in leaves.values())
    dtypes = {t.dtype for t in (*tensors.values(), *seeds) if t.is_floating_point() or t.is_complex()}
    epsilon = max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)
    for position, (slot, returned) in enumerate(zip(recording.arguments, recording.returned, strict=False)):
        expected = true[slot] if slot is not None and recording.arguments.count(slot) == 1 else None
        if expected is None or returned is None or returned.shape != expected.shape:
            continue
        if any(_equal(returned, seed) for seed in seeds) and len(leaves) == 1:
            result.identity = True
        mismatch = _mismatch(position, returned, expected)
        if mismatch is not None and differences.recorded_backward_differs(mismatch.error, epsilon):
            result.worst = max(result.worst or mismatch, mismatch, key=lambda each: each.error)


def _replay(recording: FunctionRecording, leaves: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
    tensors = {slot: leaves.get(slot, tensor).clone() for slot, tensor in recording.given.items()}
    for call, results in recording.operators:
        # A forward may detach freely, since autograd is off inside it. Its result still depends on the values.
        if call.operator is torch.ops.aten.detach.default:
            call = dataclasses.replace(call, operator=torch.ops.aten.alias)
        tensors.update(zip(results, tensors_in(call.run(tensors.__getitem__)), strict=True))
    return tensors


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten().to(second), second.flatten())


def _mismatch(position: int, returned: Tensor, expected: Tensor) -> GradientMismatch | None:
    """Compare the elements whose true gradient is not zero. Any value in the others is taken for a surrogate."""
    if expected.is_complex():
        returned, expected = (torch.view_as_real(t.to(expected.dtype).resolve_conj()) for t in (returned, expected))
    if not expected.isfinite().all():
        return None  # People usually write a custom backward because autograd's own is unstable.
    keep = expected != 0
    got, want = returned.detach()[keep].cpu().double(), expected[keep].cpu().double()
    size, got_size = float(want.norm()), float(got.norm())
    if not size or not got.isfinite().all():
        return None
    cosine = float(got @ want) / (size * got_size) if got_size else 0.0
    return GradientMismatch(position, float(torch.dist(got, want)) / size, cosine, got_size / size)
