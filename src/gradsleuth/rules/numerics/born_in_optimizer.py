"""The gradients are finite, and the update makes the weights NaN or infinite.

The usual cause is Adam on float16 weights: its epsilon of 1e-8 rounds to zero there, and so does the square of a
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

from __future__ import annotations

from gradsleuth.analysis.numerics.nan_origin import SMALLEST_HALF
from gradsleuth.analysis.numerics.non_finite import NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.facts.components import Component
from gradsleuth.facts.findings import PlotKind
from gradsleuth.rules import wording
from gradsleuth.rules.framework_locations import FrameworkSetting
from gradsleuth.rules.numerics import origins
from gradsleuth.rules.numerics.origins import Explanation, OriginRule


class BornInOptimizer(OriginRule):
    name = "numerics/born-in-optimizer"
    uses = (Component.SAVED_TENSORS,)
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.PRECISION,)
    origin_kinds = (OriginKind.OPTIMIZER,)
    explains = (*origins.SYMPTOMS, "update/lost-to-rounding", "update/impossible-state", "numerics/half-overflow")

    def account(self, event: NonFiniteEvent, birth: NonFiniteOrigin) -> Explanation:
        optimizer, epsilon = event.optimizer, event.epsilon
        victim = event.victims[0] if event.victims else None
        details, fix = ["the gradients that it was given are finite"], "keep the update's divisor above zero"
        if birth.inferred:
            details = [f"this step was not taped: {wording.operator(birth.operator)} is the operator that can fail"]
        elif birth.operator:
            details.append(f"it is born in {wording.operator(birth.operator)}")
            details += [f"whose last operand is {origins.operand(operand)}" for operand in birth.operands]
            details[1:] = [", ".join(details[1:])]
        if victim is not None and victim.dtype == "float16":
            fix = "keep the weights in float32 and use autocast, or raise eps to 1e-4"
            if epsilon is not None and epsilon < SMALLEST_HALF:
                details.append(f"eps={wording.figure(epsilon)} is zero in float16")
        kind = optimizer.kind if optimizer is not None and optimizer.updates else "the update"
        by_hand = optimizer is not None and optimizer.step_at is not None
        related = [
            (victim.cast_at if victim else None, "the weights are converted here"),
            (birth.site, "it steps here"),
        ]
        built_at = optimizer.built_at if optimizer is not None else None
        message = f"{kind} makes the weights NaN or infinite after step {birth.step}"
        if optimizer is None or not optimizer.updates:
            return Explanation(message, fix, birth.site, details, related[:1])
        if by_hand:
            return Explanation(message, fix, birth.site, details, [(built_at, "it is built here"), related[0]])
        return Explanation(message, fix, built_at or birth.site, details, related)
