"""Decide whether a call's result is a fault of its kernel, and find what triggers it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradsleuth.capture.core import isolation
from gradsleuth.facts.kernels import Factor, KernelMismatch, KernelVariant, Layout, Symptom
from gradsleuth.probes.kernels import ambiguity, formulas, host_tensors
from gradsleuth.probes.kernels.calls import CopiedCall, Formula, Results, by_name
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, dtype_name
from gradsleuth.probes.kernels.operators import traits_of
from gradsleuth.probes.kernels.references import MARGIN, Flaw, Reference

MOST = 0.5  # Of an element's value. A sum that is off by less may be rounding that has built up.
MAX_IN_HALF = 2 / 3  # The CPU's layer norm loses half of a bias's gradient over 1,000 rows, and the model trains.
GROSS = 0.05  # Of the largest result. Unstable formulas in float32, as for a variance, stay below this.
GROSS_IN_HALF = 0.3  # Likewise. Rounding in a bfloat16 sum of 10,000 terms of both signs reaches half of this.
MODERATE = 1e9  # An input whose fourth power float32 still holds.

# Switching these off is safe with the other arguments as they are.
_OPTIONS = (
    "scale_grad_by_freq",
    "count_include_pad",
    "ceil_mode",
    "align_corners",
    "is_causal",
    "nesterov",
    "maximize",
)


@dataclass(frozen=True)
class KernelVerdict:
    reference: Reference
    flaw: Flaw
    mismatch: KernelMismatch


class NoReference(Exception):
    """The operator runs in no other form, and has no formula."""


def examine(
    call: CopiedCall, results: Results, *, undisturbed: bool = False, overlaps: bool = False
) -> KernelVerdict | None:
    """None if the results are right, or if there is any doubt.

    A fault must show again on copies, unless nothing else can have touched the real call's sources (`undisturbed`),
    and it is a transfer or its destination `overlaps` a source.
    """
    if ambiguity.is_undefined(call):
        return None
    reference = _reference(call, results)
    if reference is None:
        raise NoReference
    flaw = reference.flaw(results)
    if flaw is None or not _is_faithful(call):
        return None
    again = call.run()
    if reference.flaw(again) is None:
        if not (undisturbed and _cures(reference, flaw, again) and (overlaps or len(call.devices) > 1)):
            return None
        return _verdict(reference, flaw, Symptom.SMEARED if overlaps else Symptom.WRONG, [], proved=True)
    proved = True
    if not call.traits.ours:
        if reference.flaw(reference.call.run()) is not None:
            return None  # It is random, or reads memory that it has not written.
    elif not _cures(reference, flaw, call.on_host().contiguous().run()):
        # No form of the call in its own dtype does better, so only a gross error can be told from rounding.
        flaw = reference.flaw(results, finite_only=not _is_moderate(call))
        if flaw is None or not (reference.formula or reference.call.dtype != call.dtype):
            return None
        proved = reference.formula is None or _cures(reference, flaw, reference.call.run())
        if not (proved or _can_trust_formula(reference)):
            return None
        if (proved or call.dtype.itemsize < 4) and not _is_gross(call, flaw):
            return None
        proved &= call.traits.pointwise or flaw.unwritten  # It may be the limit of a formula, not a bug.
    trials = list(_trials(call, reference))
    proved |= any(trial.works for trial in trials if trial.change in formulas.PYTORCHS_OWN.values())
    return _verdict(reference, flaw, _symptom(call, flaw, trials), trials, proved=proved)


def _reference(call: CopiedCall, results: Results) -> Reference | None:
    exact = not call.traits.selects and any(result.dtype not in FLOATS for result in results.values())
    return Reference.of(call, exact=exact or "nearest" in call.traits.name)


def _verdict(
    reference: Reference, flaw: Flaw, symptom: Symptom, trials: list[KernelVariant], *, proved: bool
) -> KernelVerdict:
    call = reference.original
    mismatch = KernelMismatch(
        call.traits.name,
        dtype_name(call.dtype),
        tuple(map(str, call.devices)),
        str(flaw.address),
        symptom,
        int(flaw.wrong.sum()),
        flaw.wrong.numel(),
        *flaw.worst,
        str(reference),
        proved,
        trials,
        call.shrunk,
    )
    return KernelVerdict(reference, flaw, mismatch)


def _can_trust_formula(reference: Reference) -> bool:
    """Not on NaN, which formulas treat in their own ways, and not if one of its own kernels is the one at fault."""
    if any(bool(each.values.isnan().any()) for each in reference.call.specimens):
        return False
    sound: dict[object, bool] = {}

    def check(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        traits = traits_of(operator)
        is_other = traits is not None and traits.name.rstrip("_") != reference.call.traits.name.rstrip("_")
        if traits is not None and traits.ours and is_other and sound.get(operator, True):
            call = CopiedCall.of(operator, traits, by_name(traits, args, kwargs), len(args))
            results = call.run()
            own = _reference(call, results) if results else None
            sound[operator] = own is None or own.flaw(results, finite_only=True) is None

    with isolation.shown_to(check):
        reference.call.run(reference.formula)
    return all(sound.values())


def _cures(reference: Reference, flaw: Flaw, results: Results | None) -> bool:
    """Whether these results are right, and far better where the others are wrong."""
    if results is None or reference.flaw(results) is not None:
        return False
    return reference.distance(results, flaw) * (2 if flaw.unwritten else MARGIN) <= flaw.error


def _is_faithful(call: CopiedCall) -> bool:
    """A device that corrupts our copies makes every operator look wrong. Only a transfer is then to blame."""
    if len(call.devices) > 1:
        return True
    copies = ((each.values, host_tensors.read(each.make())) for each in call.specimens if each.device != HOST)
    return all(torch.equal(sent.nan_to_num(), returned.nan_to_num()) for sent, returned in copies)


def _is_moderate(call: CopiedCall) -> bool:
    """Whether no step on the way to the result has reason to overflow."""
    floats = (each.values for each in call.specimens if each.values.dtype in FLOATS)
    return call.dtype is not torch.float16 and all(bool((values.abs() < MODERATE).all()) for values in floats)


def _is_gross(call: CopiedCall, flaw: Flaw) -> bool:
    if call.traits.pointwise or flaw.unwritten:
        return True
    sizes = torch.maximum(flaw.got.abs(), flaw.expected.abs()).nan_to_num(0, 0)
    is_half = call.dtype.itemsize < 4
    share = MAX_IN_HALF if is_half else MOST
    lost = (flaw.errors > share * sizes) & (flaw.errors > (GROSS_IN_HALF if is_half else GROSS) * flaw.scale)
    widespread = not is_half and float(flaw.errors.norm()) > GROSS * float(flaw.expected.norm())
    return widespread or bool(lost.any())


def _symptom(call: CopiedCall, flaw: Flaw, trials: list[KernelVariant]) -> Symptom:
    remedies = {trial.factor for trial in trials if trial.works}
    if call.traits.sums and call.dtype.itemsize == 2 and Factor.DTYPE in remedies and Factor.LAYOUT not in remedies:
        got, expected = flaw.worst
        if abs(got) < MOST * abs(expected):
            return Symptom.SATURATED
    return Symptom.UNWRITTEN if flaw.unwritten else Symptom.WRONG


def _trials(call: CopiedCall, reference: Reference) -> Iterator[KernelVariant]:
    """Vary one thing at a time. A form that the operator refuses shows nothing."""

    def attempt(
        factor: Factor, change: str, varied: CopiedCall, formula: Formula | None = None
    ) -> Iterator[KernelVariant]:
        if (results := varied.run(formula)) is not None:
            yield KernelVariant(factor, change, reference.flaw(results) is None)

    yield from _layout_trials(call, reference)
    if not call.traits.ours:
        return
    if call.dtype in FLOATS[1:]:
        wider = torch.float32 if call.dtype.itemsize < 4 else torch.float64
        yield from attempt(Factor.DTYPE, f"in {dtype_name(wider)}", call.widened(wider))
    if call.devices != [HOST] and len(call.devices) == 1:
        yield from attempt(Factor.DEVICE, "on the CPU", call.on_host())
    for option in _OPTIONS:
        varied = call.replaced(**{option: False})
        if call.arguments.get(option) is True and (results := varied.run()) is not None:
            other = Reference.of(varied)
            if other is not None and other.formula is reference.formula:
                yield KernelVariant(Factor.OPTION, f"with {option}=False", other.flaw(results) is None)
    if reference.formula is not None:
        change = formulas.PYTORCHS_OWN.get(reference.formula, "from simpler operators")
        yield from attempt(Factor.KERNEL, change, call, reference.formula)


def _layout_trials(call: CopiedCall, reference: Reference) -> Iterator[KernelVariant]:
    def works(names: list[str]) -> bool:
        results = call.contiguous(names).run()
        return results is not None and reference.flaw(results) is None

    odd = [each.original for each in call.specimens if each.layout is not Layout.CONTIGUOUS]
    needed = list(dict.fromkeys(operand.name for operand in odd))
    cured = bool(needed) and works(needed)
    for name in needed[::-1] if cured else ():
        if len(needed) > 1 and works(rest := [other for other in needed if other != name]):
            needed = rest
    if needed:
        operands = tuple(next(operand for operand in odd if operand.name == name) for name in needed)
        yield KernelVariant(Factor.LAYOUT, f"with {' and '.join(needed)} contiguous", cured, operands)
