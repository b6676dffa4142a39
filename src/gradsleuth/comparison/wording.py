"""Put into words the ways in which two operators can part."""

from __future__ import annotations

import math

from gradsleuth.comparison.blame import OperatorMismatch
from gradsleuth.facts.comparison import ComparisonVerdict, Divergence, Stage, share
from gradsleuth.facts.run_trace import TracedOperation, TracedTensor

RUNS = "AB"
MAX_ARGUMENTS = 6  # Quoted of one call.

ADVICE = {
    ComparisonVerdict.SETTINGS: "give both runs the same settings, to compare their arithmetic",
    ComparisonVerdict.SEEDS: "call torch.manual_seed() with the same number in both, before the model is built",
    ComparisonVerdict.WEIGHTS: "load the same checkpoint in both, or build the model on the CPU right after seeding",
    ComparisonVerdict.DATA: "feed both the same data in the same order; seed NumPy and `random` too, if they shuffle or augment",
    ComparisonVerdict.CODE: "if this change was not meant to alter the result, it is the place to look",
    ComparisonVerdict.ARITHMETIC: "one of the two is wrong: run this operator on float64 CPU copies of its inputs to see which",
    ComparisonVerdict.UNEXPLAINED: "compare this line's inputs and results in the two runs",
}
OTHER_GENERATOR = "each device has its own generator: switch dropout off, and draw other random numbers on the CPU"


def label(operation: TracedOperation) -> str:
    return operation.name if "." in operation.name else f"aten.{operation.name}"


def tensor(operand: TracedTensor) -> str:
    return operand.name or f"{operand.dtype}{list(operand.shape)}"


def by(gap: float) -> str:
    return "in that only one is finite" if math.isinf(gap) else f"by {share(gap)}"


def at(
    verdict: ComparisonVerdict,
    when: tuple[int, Stage],
    pair: tuple[TracedOperation, TracedOperation],
    message: str,
    gap: float | None,
) -> Divergence:
    first, second = pair
    parameter = next((each.name for each in first.inputs if each.name), None)
    parting = Divergence(verdict, *when, message, ADVICE[verdict], [], label(first), first.module or None, parameter)
    parting.places, parting.gap = (first.place, second.place), gap
    return parting


def arithmetic(
    when: tuple[int, Stage], first: TracedOperation, second: TracedOperation, found: OperatorMismatch
) -> Divergence:
    message = f"{label(first)} gives different results for the same inputs"
    parting = at(ComparisonVerdict.ARITHMETIC, when, (first, second), message, found.gap)
    agreement = f"agree to {share(found.inputs)}" if found.inputs else "are identical"
    a, b = first.outputs[found.output], second.outputs[found.output]
    if found.idle is not None:
        result = f"run {RUNS[found.idle]} leaves {tensor(first.inputs[0])} as it was, and the other changes it"
    elif first.in_place and math.isfinite(found.gap):
        result = f"its change to {tensor(first.inputs[0])} differs {by(found.gap)}"
    else:
        result = f"its result, {tensor(a)}, differs {by(found.gap)}"
        result += f": norm {a.sketch.norm:.4g} in A and {b.sketch.norm:.4g} in B" if a.sketch and b.sketch else ""
    whole = when[1] is Stage.UPDATE
    inputs = "weights, gradient and state" if whole else f"inputs ({', '.join(map(tensor, first.inputs[:4]))})"
    parting.details = [f"its {inputs} {agreement}", result]
    if whole:
        parting.advice = "one of the two is wrong: check against the plain form, with foreach=False and fused=False"
    return parting


def arguments(first: TracedOperation, second: TracedOperation) -> str:
    a, b = first.arguments, second.arguments
    if len(a) == len(b):
        a, b = zip(*((x, y) for x, y in zip(a, b, strict=True) if x != y), strict=True)
    ours, theirs = (", ".join(f"{x:.6g}" if type(x) is float else str(x) for x in c[:MAX_ARGUMENTS]) for c in (a, b))
    return f"{label(first)} is called with {ours or 'its defaults'} in A and with {theirs or 'its defaults'} in B"
