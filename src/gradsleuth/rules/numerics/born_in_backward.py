"""The loss is finite, but the gradient of one operator is not.

The derivative of a square root at zero is infinite. So is that of `acos` at 1, and that of a norm that is written out
by hand. `where()` does not help: the branch that it drops still gets a gradient of zero, and zero times infinity is
NaN. The rule does not report the steps that a GradScaler skips.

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

from gradsleuth.analysis.numerics.non_finite import NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.rules import wording
from gradsleuth.rules.numerics import origins
from gradsleuth.rules.numerics.origins import Explanation, OriginRule

_AT_ZERO = "add a small epsilon under the root, or use torch.linalg.vector_norm(), whose gradient at zero is zero"
_FIXES = {
    "sqrt": _AT_ZERO,
    "pow": "add a small epsilon to the base: a power below one has an infinite derivative at zero",
    **dict.fromkeys(("acos", "asin", "atanh"), "clamp the input short of ±1, as with clamp(-1 + 1e-6, 1 - 1e-6)"),
    **dict.fromkeys(("svd", "eigh", "eig"), "separate repeated values with a little noise, or use only the values"),
}


class BornInBackward(OriginRule):
    name = "numerics/born-in-backward"
    names_operator = True
    origin_kinds = (OriginKind.BACKWARD,)
    explains = (*origins.SYMPTOMS, "loop/missing-step")

    def explain(self, event: NonFiniteEvent, origin: NonFiniteOrigin) -> Explanation:
        name = wording.operator(origin.operator)
        if not name:
            message = f"the gradients or the update of step {origin.step} are not finite, although its loss is"
            fix = f"run again with --deep-at {origin.step},{origin.step + 1} to see the operator"
            return Explanation(message, fix, None)
        fix = _FIXES.get(name, "keep the operator's input away from the point where its derivative is infinite")
        details = origins.describe_inputs(origin)
        if origin.result is not None and not details:
            details = [f"the operator's result was {wording.extent(origin.result)}"]
        if origin.masked:
            details.append("a later selection drops the non-finite elements of the result, but not their gradient")
            fix = "make the input safe first, as in f(torch.where(keep, x, 1.0)), and select afterwards"
        elif any(operand.dtype == "float16" for operand in origin.operands) and name not in _FIXES:
            fix = "float16 ends at 65504: compute this part in float32, use bfloat16, or use a GradScaler"
        message = f"the gradient of {name}{origins.in_module(origin)} is not finite on step {origin.step}"
        return Explanation(message, fix, origin.site, details)
