"""Check a custom Function's backward against autograd, by replaying the operators of both its passes on copies."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch
from torch import Tensor

from gradsleuth.capture.core.isolation import prepare_given_gradients
from gradsleuth.capture.tape.custom_functions import FunctionRecording
from gradsleuth.capture.tape.recorded_calls import Slot
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.requests import BackwardAudit, GradientMismatch, Technique
from gradsleuth.probes import asserts
from gradsleuth.probes.gradcheck import differences

SMALL_SEED = 2.0**-24  # No clipping acts on a gradient that is scaled by this. A power of two adds no rounding.
OPPOSITE = -0.5  # Below this cosine with the true gradient, a gradient has the wrong sign.
MOST = 0.9  # A guard against a steep slope leaves at least this share of the elements as they are.
HALVINGS = 16  # After this many halvings of a path, the change along it comes from a jump or from one slope.
LAST_HALVINGS = 8  # These further halvings leave a jump as it is, and shrink a slope's change 256 times.
JUMP_DRIFT = 2.0  # They may change the size of a jump by this factor.

_aten = torch.ops.aten


def audit(recording: FunctionRecording) -> BackwardAudit:
    """Return the audit of one recorded call. Its `worst` mismatch is None unless a gradient differs."""
    result = BackwardAudit(recording.call, recording.skip_reason)
    if not result.skip_reason and not (recording.outputs and recording.returned):
        result.skip_reason = "gradsleuth did not see the operators that made its outputs"
    if not result.skip_reason and _uses_empty(recording):
        result.skip_reason = "its forward fills uninitialised memory, perhaps with a custom kernel"
    if not result.skip_reason:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                _Comparison(recording).fill(result)
        except (RuntimeError, IndexError) as error:
            result.skip_reason = f"autograd cannot differentiate its forward ({str(error).splitlines()[0]})"
    return result


class _Comparison:
    def __init__(self, recording: FunctionRecording) -> None:
        self._recording = recording
        self._leaves = {slot: recording.given[slot].detach().requires_grad_() for slot in recording.arguments if slot}
        tensors = _replay(recording, self._leaves)
        pairs = [(tensors[slot], recording.incoming[index]) for index, slot in recording.outputs.items()]
        self._outputs = [output for output, seed in pairs if seed is not None and output.requires_grad]
        self._seeds = [seed for output, seed in pairs if seed is not None and output.requires_grad]
        dtypes = {t.dtype for t in (*tensors.values(), *self._seeds) if t.is_floating_point() or t.is_complex()}
        self._replayed = tensors
        self._tolerance = differences.rounding_tolerance(max((torch.finfo(each).eps for each in dtypes), default=0.0))

    def fill(self, result: BackwardAudit) -> None:
        results = self._recording.results.items()
        if any(real is not None and self._differs(self._replayed[slot], real) for slot, real in results):
            result.skip_reason = "its operators do not give its result, so a custom kernel computes a part of that"
            return
        if not self._outputs:
            return  # The forward is piecewise constant, so any gradient is a surrogate.
        recording, leaves, found = self._recording, self._leaves, []
        prepare_given_gradients()
        gradients = torch.autograd.grad(self._outputs, list(leaves.values()), self._seeds, allow_unused=True)
        true = dict(zip(leaves, gradients, strict=True))
        for position, (slot, returned) in enumerate(zip(recording.arguments, recording.returned, strict=False)):
            expected = true[slot] if slot is not None and recording.arguments.count(slot) == 1 else None
            if slot is None or expected is None or returned is None or returned.shape != expected.shape:
                continue
            if any(_equal(output, leaves[slot]) for output in self._outputs):
                continue  # An identity has a custom backward only in order to change the gradient.
            if not (expected.isfinite().all() and returned.isfinite().all()):
                result.skip_reason = "its gradient, or autograd's derivative of its forward, is not finite"
            elif (mismatch := self._judge(position, slot, returned, expected)) is not None:
                found.append(mismatch)
        result.worst = max(found, key=_gravity, default=None)

    def _judge(self, position: int, slot: Slot, returned: Tensor, expected: Tensor) -> GradientMismatch | None:
        if _mismatch(position, returned, expected).error < self._tolerance:
            return None
        unclipped, technique = self._without_clipping(position, returned)
        mismatch = _mismatch(position, unclipped, expected)
        if mismatch.error < self._tolerance:
            return None
        if any(_is_masked(unclipped, seed) for seed in self._seeds) and self._jumps:
            technique = Technique.QUANTISER
        elif abs(mismatch.cosine) > 1 - self._tolerance and self._is_spare_number(mismatch.ratio):
            technique = Technique.SPARE_ARGUMENT
        elif _mismatch(position, -unclipped, expected).error < self._tolerance:
            technique = None  # No surrogate is the true gradient with its sign reversed.
        elif mismatch.cosine < OPPOSITE:
            technique = Technique.SURROGATE if self._jumps else None
        elif mismatch.error < differences.TRAINING_TOLERANCE:
            technique = Technique.APPROXIMATION
        elif len(self._leaves) == 1 and any(_equal(unclipped, seed) for seed in self._seeds):
            technique = Technique.STRAIGHT_THROUGH
        elif self._recording.unread:
            technique = Technique.SPARE_ARGUMENT
        elif technique is None:
            technique = self._reweighting(slot, unclipped, expected) or (Technique.SURROGATE if self._jumps else None)
        return dataclasses.replace(mismatch, technique=technique)

    def _without_clipping(self, position: int, returned: Tensor) -> tuple[Tensor, Technique | None]:
        """Return what the backward would have returned had no clipping acted.

        A derivative is linear in the incoming gradient, and a clipped one becomes linear when that gradient is small.
        """
        backward = self._recording.backward
        if backward is None or backward.skip_reason or position not in backward.outputs or _uses_empty(backward):
            return returned, Technique.UNKNOWN

        def scaled_by(factor: float) -> Tensor:
            seeds = {slot: backward.given[slot] * factor for slot in backward.arguments if slot}
            return _replay(backward, seeds)[backward.outputs[position]] / factor

        try:
            if self._close(scaled_by(-2.0), returned):
                return returned, None
            if self._differs(scaled_by(1.0), returned):  # A custom kernel has computed a part of it.
                return returned, Technique.UNKNOWN
            small = scaled_by(SMALL_SEED)
            if small.any() and self._close(scaled_by(-2 * SMALL_SEED), small):
                return small, None
            # Normalising or rounding a gradient treats both signs alike, and a mistaken formula does not.
            return returned, Technique.NORMALISATION if self._close(scaled_by(-1.0), returned) else None
        except (RuntimeError, IndexError):  # The recorded shapes depend on the gradient's values.
            return returned, Technique.UNKNOWN

    def _reweighting(self, slot: Slot, returned: Tensor, expected: Tensor) -> Technique | None:
        """Return the way in which the true gradient is reweighted by positive factors, if it is a known one."""
        got, want = _real(returned), _real(expected)
        ratios = (got / want)[want != 0]
        kept = (ratios - 1).abs() < self._tolerance
        if kept.double().mean() >= MOST and bool((kept | ((ratios >= 0) & (ratios < 1))).all()):
            return Technique.LIMITED_SLOPE
        if want.dim() < 2 or want[0].numel() < 2:
            return None
        rows = want.flatten(1).any(1)
        got, want = got.flatten(1)[rows], want.flatten(1)[rows]
        factors = (got * want).sum(1, keepdim=True) / want.square().sum(1, keepdim=True)
        if not (bool((factors > 0).all()) and self._close(factors * want, got)):
            return None
        # One factor for all rows is a forgotten constant, unless rows are looked up: their counts can be equal.
        alike = self._close(factors.mean() * want, got)
        return None if alike and not self._looks_up_rows(slot) else Technique.ROW_WEIGHTS

    def _looks_up_rows(self, slot: Slot) -> bool:
        return any(
            call.operator in (_aten.index_select.default, _aten.embedding.default)
            or (call.operator is _aten.index.Tensor and len(call.args[1]) == 1)
            for call, _ in self._recording.operators
            if call.args and call.args[0] == slot
        )

    def _is_spare_number(self, factor: float) -> bool:
        """Return whether this factor, or its negative, is an argument that no operator of the forward is given."""
        used = [each for call, _ in self._recording.operators for each in call.args if type(each) in (int, float)]
        spare = (number for number in self._recording.numbers if number not in used and abs(number) != 1)
        return any(math.isclose(factor, abs(number), rel_tol=self._tolerance) for number in spare)

    @functools.cached_property
    def _jumps(self) -> bool:
        """Whether the forward is discontinuous, as rounding is. Autograd's derivative then leaves out the jumps.

        This follows a straight path from the arguments to other values, and keeps the half that changes more.
        """
        recording = self._recording
        start = {slot: t.cpu().double() if t.is_floating_point() else t.cpu() for slot, t in recording.given.items()}
        end = {slot: start[slot].roll(1) / 2 for slot in self._leaves}

        def at(share: float) -> Tensor:
            tensors = _replay(recording, start | {slot: start[slot].lerp(end[slot], share) for slot in end}, wide=True)
            return torch.cat([_real(tensors[slot]).flatten() for slot in recording.outputs.values()])

        try:
            low, width, left, right, changes = 0.0, 1.0, at(0.0), at(1.0), []
            for _ in range(HALVINGS + LAST_HALVINGS):
                width /= 2
                middle = at(low + width)
                first, second = (float((middle - side).nan_to_num(0, 0, 0).abs().max()) for side in (left, right))
                low, left, right = (low, left, middle) if first >= second else (low + width, middle, right)
                changes.append(max(first, second))
        except (RuntimeError, IndexError):  # The recorded shapes depend on the values, which is a jump too.
            return True
        return changes[HALVINGS - 1] / JUMP_DRIFT < changes[-1] < changes[HALVINGS - 1] * JUMP_DRIFT

    def _differs(self, replayed: Tensor, real: Tensor) -> bool:
        finite = (_real(each).nan_to_num(0, 0, 0) for each in (replayed, real))
        return replayed.shape == real.shape and not self._close(*finite)

    def _close(self, first: Tensor, second: Tensor) -> bool:
        return float(torch.dist(_real(first), _real(second))) <= self._tolerance * float(_real(second).norm())


def _gravity(mismatch: GradientMismatch) -> tuple[bool, bool, float]:
    return mismatch.technique is None, mismatch.technique is not Technique.QUANTISER, mismatch.error


def _uses_empty(recording: FunctionRecording) -> bool:
    return any("empty" in call.operator.overloadpacket.__name__ for call, _ in recording.operators)


def _replay(recording: FunctionRecording, inputs: dict[Slot, Tensor], *, wide: bool = False) -> dict[Slot, Tensor]:
    """Run the operators with some inputs replaced. If `wide` is set, they use the CPU, and float64 for all floats."""
    tensors = {slot: inputs.get(slot, tensor).clone() for slot, tensor in recording.given.items()}
    for call, results in recording.operators:
        # A forward may detach freely, since autograd is off inside it. Its result still depends on the values.
        if call.operator is _aten.detach.default:
            call = dataclasses.replace(call, operator=_aten.alias.default)
        if wide and getattr(call.kwargs.get("dtype"), "is_floating_point", False):
            call = dataclasses.replace(call, kwargs=call.kwargs | {"dtype": torch.float64})
        if wide and call.kwargs.get("device") is not None:
            call = dataclasses.replace(call, kwargs=call.kwargs | {"device": torch.device("cpu")})
        call = dataclasses.replace(call, operator=functools.partial(asserts.run_if_safe, call.operator))
        tensors.update(zip(results, tensors_in(call.run(tensors.__getitem__)), strict=True))
    return tensors


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten().to(second), second.flatten())


def _is_masked(gradient: Tensor, seed: Tensor) -> bool:
    """Return whether each element of the gradient is either the incoming gradient's or zero."""
    return gradient.numel() == seed.numel() and _equal(
        gradient, seed.flatten().to(gradient) * (gradient != 0).flatten()
    )


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _mismatch(position: int, returned: Tensor, expected: Tensor) -> GradientMismatch:
    """Compare the elements whose true gradient is not zero. Any value in the others is taken for a surrogate."""
    got, want = _real(returned.to(expected.dtype)), _real(expected)
    got, want = got[want != 0], want[want != 0]
    size, got_size = float(want.norm()), float(got.norm())
    if not size:
        return GradientMismatch(position, 0.0, 1.0, 1.0)
    cosine = float(got @ want) / (size * got_size) if got_size else 0.0
    return GradientMismatch(position, float(torch.dist(got, want)) / size, cosine, got_size / size)
