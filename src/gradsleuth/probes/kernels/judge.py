"""Decide whether a call's result is a fault of its kernel, and find what triggers it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradsleuth.capture.core import isolation
from gradsleuth.facts.kernels import Factor, KernelMismatch, KernelVariant, Layout, Symptom
from gradsleuth.probes.gradcheck.differences import FLOAT64_DEVICES
from gradsleuth.probes.kernels import ambiguity, formulas, host_tensors
from gradsleuth.probes.kernels.calls import CopiedCall, Formula, ResultKey, Results, by_name
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, HostTensor, dtype_name
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.operators import traits_of
from gradsleuth.probes.kernels.references import MIN_ERROR, MIN_UNWRITTEN, NOTE_MARGIN, Flaw, Reference

MAX_ROUNDING_LOSS = 0.5  # Rounding that builds up in a float32 sum can account for this fraction of an element's value.
# These are fractions of the largest result. Unstable formulas in float32, as for a variance, stay below the first.
GROSS_ERROR = 0.05
# A running total in bfloat16 drifts by about 2**-9 * sqrt(n), a quarter for 16,000 terms. Beyond that it has stalled.
GROSS_ERROR_IN_HALF = 0.3
MAX_OVERSHOOT = 1.5  # Rounding every term up leaves a total below this multiple of its true value.
MAX_SAFE_INPUT = 1e9  # The fourth power of an input of this size still fits in float32.
SENTINEL = -77.0  # A random fill is repeated over this value. Every dtype holds it, and a draw is unlikely to.

# Each of these options can be switched off safely while the other arguments stay as they are.
_FLAGS = ("scale_grad_by_freq", "count_include_pad", "ceil_mode", "align_corners", "is_causal", "nesterov", "maximize")


@dataclass(frozen=True)
class KernelVerdict:
    reference: Reference
    flaw: Flaw
    mismatch: KernelMismatch


class NoReference(Exception):
    """The operator has no formula and rejects the contiguous CPU copies, so there is nothing to compare with."""


def examine(
    call: CopiedCall, results: Results, *, undisturbed: bool = False, overlaps: bool = False, notes: bool = False
) -> KernelVerdict | None:
    """Return the kernel's fault, or None if the results are right or there is any doubt.

    A fault must show again on copies. The exception is a transfer, or a call whose destination `overlaps` a source,
    provided that nothing else can have changed the real call's inputs (`undisturbed`). With `notes`, an imprecise sum
    in half precision is returned too.
    """
    if ambiguity.is_undefined(call):
        return None
    reference = _reference(call, results)
    if reference is None:
        raise NoReference
    verdict = _fault(reference, results, undisturbed=undisturbed, overlaps=overlaps)
    return verdict or (_imprecise_sum(reference, results) if notes and call.sums_in_half else None)


def _fault(reference: Reference, results: Results, *, undisturbed: bool, overlaps: bool) -> KernelVerdict | None:
    call = reference.original
    flaw = reference.flaw(results)
    if flaw is None or not _copies_are_exact(call):
        return None
    again = call.run()
    if reference.flaw(again) is None:
        if not (undisturbed and (overlaps or len(call.devices) > 1) and reference.is_fixed(flaw, again)):
            return None
        return _verdict(reference, flaw, Symptom.SMEARED if overlaps else Symptom.WRONG, [], proved=True)
    proved = True
    if not call.traits.builtin:
        if reference.flaw(reference.call.run()) is not None:
            return None  # The extension is random, or reads uninitialised memory.
        proved = not _needs_its_layout(call, flaw.address)
    elif not reference.is_fixed(flaw, call.on_host().contiguous().run()):
        # The call is also wrong on contiguous CPU copies, so only a gross error can be distinguished from rounding.
        flaw = reference.flaw(results, finite_only=not _cannot_overflow(call))
        if flaw is None or not (reference.formula or reference.call.dtype != call.dtype):
            return None
        proved = reference.formula is None or reference.is_fixed(flaw, reference.call.run())
        if not (proved or _can_trust_formula(reference)):
            return None
        if (proved or call.dtype.itemsize < 4) and not _is_gross(call, flaw):
            return None
        proved &= call.traits.pointwise or flaw.unwritten  # Otherwise the algorithm may just be imprecise.
    variants = list(_variants(call, reference))
    proved |= any(variant.works for variant in variants if variant.change in formulas.PYTORCH_FALLBACKS.values())
    return _verdict(reference, flaw, _symptom(call, flaw, variants), variants, proved=proved)


def _imprecise_sum(reference: Reference, results: Results) -> KernelVerdict | None:
    """Compare with the same kernel in float32, which is what a sum in half precision is expected to accumulate in."""
    call = reference.original
    flaw = reference.flaw(results, finite_only=True, margin=NOTE_MARGIN)
    if flaw is None or flaw.share < GROSS_ERROR or not _copies_are_exact(call):
        return None
    repeats = reference.flaw(call.run(), finite_only=True, margin=NOTE_MARGIN) is not None
    if not (repeats and reference.is_fixed(flaw, call.widened(torch.float32).run())):
        return None
    return _verdict(reference, flaw, Symptom.IMPRECISE, [KernelVariant(Factor.DTYPE, "in float32", True)], proved=False)


def _needs_its_layout(call: CopiedCall, address: ResultKey) -> bool:
    """Return whether it is the contiguous copy that an extension misreads, as a column-major routine does.

    Code that reads its input properly treats the rows alike, so moving them along the batch moves its results too.
    """
    return _follows_rows(call, address) and not _follows_rows(call.contiguous(), address)


def _follows_rows(call: CopiedCall, address: ResultKey) -> bool:
    """Return whether rolling the inputs along some axis rolls the result, and changes nothing else in it."""
    shape = next((each.original.shape for each in call.tensors if each.original.layout is not Layout.CONTIGUOUS), ())

    def rolled(axis: int, tensor: HostTensor) -> HostTensor:
        return tensor.with_values(tensor.values.roll(1, axis)) if tensor.values.shape == shape else tensor

    result = (call.run() or {}).get(address)
    for axis, size in enumerate(shape):
        if result is None or size < 2 or axis >= result.ndim or result.shape[axis] != size:
            continue
        moved = (call.varied(functools.partial(rolled, axis)).run() or {}).get(address)
        if moved is not None and moved.shape == result.shape:
            error = (moved.double() - result.double().roll(1, axis)).norm()
            if error < MIN_ERROR * (moved.double() - result.double()).norm():
                return True
    return False


def examine_random_fill(call: CopiedCall, results: Results) -> KernelMismatch | None:
    """Check that a fill such as `normal_()` writes to its destination. Its values have no reference."""
    (address, before), destination = next(iter(call.before().items())), call.tensors[0]
    odd = destination.layout not in (Layout.CONTIGUOUS, Layout.EXPANDED, Layout.OVERLAPPING)
    if not odd or before.dtype not in FLOATS or before.numel() < MIN_UNWRITTEN:
        return None
    if 2 * int(((results[address] == before) | results[address].isnan()).sum()) < before.numel():
        return None
    try:
        generator = torch.Generator(call.devices[0])  # A private generator leaves the program's random stream alone.
    except RuntimeError:  # The backend has no generators of its own.
        generator = torch.Generator(HOST)
    marked = call.replaced(self=destination.with_values(torch.full_like(before, SENTINEL)), generator=generator)
    strided, contiguous = marked.run(), marked.contiguous().run()
    if strided is None or contiguous is None or (contiguous[address] == SENTINEL).any():
        return None
    unwritten = strided[address] == SENTINEL
    if not unwritten.any():
        return None
    worst = (SENTINEL, float(contiguous[address][unwritten][0]))
    reference = "the same draw into a contiguous tensor"
    mismatch = call.mismatch(str(address), Symptom.UNWRITTEN, unwritten, worst, reference, proved=True)
    variant = KernelVariant(Factor.LAYOUT, "with self contiguous", True, (destination.original,))
    return replace(mismatch, devices=(str(destination.device),), variants=[variant])


def _reference(call: CopiedCall, results: Results) -> Reference | None:
    exact = not call.traits.selects and any(result.dtype not in FLOATS for result in results.values())
    return Reference.of(call, exact=exact or "nearest" in call.traits.name)


def _verdict(
    reference: Reference, flaw: Flaw, symptom: Symptom, variants: list[KernelVariant], *, proved: bool
) -> KernelVerdict:
    call = reference.original
    mismatch = call.mismatch(str(flaw.address), symptom, flaw.wrong, flaw.worst, str(reference), proved=proved)
    return KernelVerdict(reference, flaw, replace(mismatch, variants=variants, shrunk=call.shrunk))


def _can_trust_formula(reference: Reference) -> bool:
    """Return False if an input has a NaN, which formulas treat differently, or the formula uses a faulty kernel."""
    if any(bool(each.values.isnan().any()) for each in reference.call.tensors):
        return False
    is_correct: dict[object, bool] = {}

    def check(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        traits = traits_of(operator)
        is_other = traits is not None and traits.name.rstrip("_") != reference.call.traits.name.rstrip("_")
        if traits is not None and traits.builtin and is_other and is_correct.get(operator, True):
            call = OpCall(operator, traits, by_name(traits, args, kwargs), len(args)).copied()
            results = call.run()
            own = _reference(call, results) if results else None
            is_correct[operator] = own is None or own.flaw(results, finite_only=True) is None

    with isolation.observed_by(check):
        reference.call.run(reference.formula)
    return all(is_correct.values())


def _copies_are_exact(call: CopiedCall) -> bool:
    """Return False if the device corrupts copies, which makes every operator look wrong. Transfers are exempt."""
    if len(call.devices) > 1:
        return True
    copies = ((each.values, host_tensors.read(each.make())) for each in call.tensors if each.device != HOST)
    return all(torch.equal(sent.nan_to_num(), returned.nan_to_num()) for sent, returned in copies)


def _cannot_overflow(call: CopiedCall) -> bool:
    """Return whether the inputs are small enough that no intermediate value should overflow."""
    floats = (each.values for each in call.tensors if each.values.dtype in FLOATS)
    return call.dtype is not torch.float16 and all(bool((values.abs() < MAX_SAFE_INPUT).all()) for values in floats)


def _is_gross(call: CopiedCall, flaw: Flaw) -> bool:
    if call.traits.pointwise or flaw.unwritten:
        return True
    if call.dtype.itemsize < 4:
        return flaw.share > GROSS_ERROR_IN_HALF
    sizes = torch.maximum(flaw.got.abs(), flaw.expected.abs()).nan_to_num(0, 0)
    lost = (flaw.errors > MAX_ROUNDING_LOSS * sizes) & (flaw.errors > GROSS_ERROR * flaw.scale)
    return float(flaw.errors.norm()) > GROSS_ERROR * float(flaw.expected.norm()) or bool(lost.any())


def _symptom(call: CopiedCall, flaw: Flaw, variants: list[KernelVariant]) -> Symptom:
    remedies = {variant.factor for variant in variants if variant.works}
    if call.sums_in_half and Factor.DTYPE in remedies and Factor.LAYOUT not in remedies:
        got, expected = flaw.worst
        if abs(got) < MAX_OVERSHOOT * abs(expected):
            return Symptom.SATURATED
    return Symptom.UNWRITTEN if flaw.unwritten else Symptom.WRONG


def _variants(call: CopiedCall, reference: Reference) -> Iterator[KernelVariant]:
    """Run the call again with one thing changed at a time. Variants that the operator rejects are left out."""

    def attempt(factor: Factor, change: str, other: CopiedCall, how: Formula | None = None) -> Iterator[KernelVariant]:
        if (results := other.run(how)) is not None:
            yield KernelVariant(factor, change, reference.flaw(results) is None)

    yield from _layout_variants(call, reference)
    if not call.traits.builtin:
        return
    has_float64 = all(device.type in FLOAT64_DEVICES for device in call.devices)
    if call.dtype in FLOATS[1 if has_float64 else 2 :]:
        wider = torch.float32 if call.dtype.itemsize < 4 else torch.float64
        yield from attempt(Factor.DTYPE, f"in {dtype_name(wider)}", call.widened(wider))
    if call.devices != [HOST] and len(call.devices) == 1:
        yield from attempt(Factor.DEVICE, "on the CPU", call.on_host())
    for option in _FLAGS:
        varied = call.replaced(**{option: False})
        if call.arguments.get(option) is True and (results := varied.run()) is not None:
            other = Reference.of(varied)
            if other is not None and other.formula is reference.formula:
                yield KernelVariant(Factor.OPTION, f"with {option}=False", other.flaw(results) is None)
    # Our own formulas may compute in float64.
    if reference.formula is not None and (has_float64 or reference.formula in formulas.PYTORCH_FALLBACKS):
        change = formulas.PYTORCH_FALLBACKS.get(reference.formula, "from simpler operators")
        yield from attempt(Factor.KERNEL, change, call, reference.formula)


def _layout_variants(call: CopiedCall, reference: Reference) -> Iterator[KernelVariant]:
    def works(names: list[str]) -> bool:
        results = call.contiguous(names).run()
        return results is not None and reference.flaw(results) is None

    strided = [each.original for each in call.tensors if each.layout is not Layout.CONTIGUOUS]
    needed = list(dict.fromkeys(operand.name for operand in strided))
    fixed = bool(needed) and works(needed)
    for name in needed[::-1] if fixed else ():
        if len(needed) > 1 and works(rest := [other for other in needed if other != name]):
            needed = rest
    if needed:
        operands = tuple(next(operand for operand in strided if operand.name == name) for name in needed)
        yield KernelVariant(Factor.LAYOUT, f"with {' and '.join(needed)} contiguous", fixed, operands)
