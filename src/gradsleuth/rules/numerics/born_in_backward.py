"""The loss is finite, and the gradient of one operator is not.

The slope of a square root at zero is infinite, and so are those of `acos` at 1 and of a norm that is written out
by hand. `where()` does not help: the branch that it drops still gets a gradient of zero, and zero times infinity
is NaN. The steps that a GradScaler skips are left alone.

Bad:

    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        out = model(x)
        target = out.detach() if step == 30 else nn.functional.one_hot(y, 3)
        (out - target).square().sum(1).sqrt().mean().backward()
        optimizer.step()

Good:

    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        out = model(x)
        target = out.detach() if step == 30 else nn.functional.one_hot(y, 3)
        (out - target).norm(dim=1).mean().backward()
        optimizer.step()
"""

from __future__ import annotations

from gradsleuth.analysis.numerics.non_finite import NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind
from gradsleuth.rules import wording
from gradsleuth.rules.numerics import origins
from gradsleuth.rules.numerics.origins import Explanation, OriginRule

_AT_ZERO = "add a small epsilon inside it, or use torch.linalg.vector_norm(), whose gradient at zero is zero"
_FIXES = {
    "sqrt": _AT_ZERO,
    "pow": "add a small epsilon to its base: a power below one has an infinite slope at zero",
    **dict.fromkeys(("acos", "asin", "atanh"), "clamp its input short of ±1, as with clamp(-1 + 1e-6, 1 - 1e-6)"),
    **dict.fromkeys(("svd", "eigh", "eig"), "separate repeated values with a little noise, or use only the values"),
}


class BornInBackward(OriginRule):
    name = "numerics/born-in-backward"
    uses = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)
    origin_kinds = (OriginKind.BACKWARD,)
    explains = (*origins.SYMPTOMS, "loop/missing-step")

    def account(self, event: NonFiniteEvent, birth: NonFiniteOrigin) -> Explanation:
        name = wording.operator(birth.operator)
        if not name:
            message = f"the gradients or the update of step {birth.step} are not finite, although its loss is"
            return Explanation(
                message, f"run again with --deep-at {birth.step},{birth.step + 1} to see the operator", None
            )
        fix = _FIXES.get(name, "keep its input away from the point where its slope is infinite")
        details = origins.inputs(birth)
        if birth.result is not None and not details:
            details = [f"its result was {wording.extent(birth.result)}"]
        if birth.masked:
            details.append("a selection drops the bad elements of its result, but not their gradient")
            fix = "make its input safe first, as in f(torch.where(keep, x, 1.0)), and select afterwards"
        elif any(operand.dtype == "float16" for operand in birth.operands) and name not in _FIXES:
            fix = "float16 ends at 65504: compute this part in float32, use bfloat16, or use a GradScaler"
        message = f"the gradient of {name}{origins.inside(birth)} is not finite on step {birth.step}"
        return Explanation(message, fix, birth.site, details)
