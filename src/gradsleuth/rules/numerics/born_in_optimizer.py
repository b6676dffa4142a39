"""The gradients are finite, but the update makes the weights NaN or infinite.

The usual cause is Adam on float16 weights. Its epsilon of 1e-8 rounds to zero in float16, and so does the square of a
small gradient.

Bad:

    model.half()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches:
        train_on(x.half(), y)

Good:

    model.half()
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    for x, y in batches:
        train_on(x.half(), y)
"""

from gradsleuth.analysis.numerics.nan_origin import SMALLEST_HALF
from gradsleuth.analysis.numerics.non_finite import NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting
from gradsleuth.rules.numerics import origins
from gradsleuth.rules.numerics.origins import Explanation, OriginRule


class BornInOptimizer(OriginRule):
    name = "numerics/born-in-optimizer"
    framework_settings = (FrameworkSetting.PRECISION,)
    origin_kinds = (OriginKind.OPTIMIZER,)
    explains = (*origins.SYMPTOMS, "update/lost-to-rounding", "update/impossible-state", "numerics/half-overflow")

    def explain(self, event: NonFiniteEvent, origin: NonFiniteOrigin) -> Explanation:
        optimizer, epsilon = event.optimizer, event.epsilon
        weight = event.weights[0] if event.weights else None
        details, fix = ["the gradients of that update are finite"], "keep the update's divisor above zero"
        if origin.inferred:
            details = [f"this is inferred: {wording.operator(origin.operator)} is the update's operator that can fail"]
        elif origin.operator:
            operands = "".join(f", whose last operand is {origins.describe(each)}" for each in origin.operands)
            details.append(f"the non-finite value first appears in {wording.operator(origin.operator)}{operands}")
        if weight is not None and weight.dtype == "float16":
            fix = "keep the weights in float32 and use autocast, or raise eps to 1e-4"
            if epsilon is not None and epsilon < SMALLEST_HALF:
                details.append(f"eps={wording.figure(epsilon)} is zero in float16")
        kind = optimizer.kind if optimizer is not None and optimizer.updates else "the update"
        cast = (weight.cast_at if weight else None, "the weights are converted here")
        message = f"{kind} makes the weights NaN or infinite after step {origin.step}"
        if optimizer is None or not optimizer.updates:
            return Explanation(message, fix, origin.site, details, [cast])
        if optimizer.step_at is not None:  # The user wrote the optimizer's `step()`.
            built = (optimizer.built_at, "the optimizer is built here")
            return Explanation(message, fix, origin.site, details, [built, cast])
        steps = (origin.site, "the optimizer steps here")
        return Explanation(message, fix, optimizer.built_at or origin.site, details, [cast, steps])
