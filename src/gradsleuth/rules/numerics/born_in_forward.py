"""An operator of the forward pass turns finite numbers into a NaN or an infinity that reaches the loss.

The finding names that operator, however late in the run it fails, and not the place where the NaN is noticed. It is an
error once the weights are no longer finite, and a note while the program skips such steps. The rule does not report a
`-inf` mask unless the mask covers a whole row.

Bad:

    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        probabilities = (model(x) * (1000 if step == 30 else 1)).softmax(1)
        (-probabilities.log() * nn.functional.one_hot(y, 3)).mean().backward()
        optimizer.step()

Good:

    for step, (x, y) in enumerate(batches):
        optimizer.zero_grad()
        logs = (model(x) * (1000 if step == 30 else 1)).log_softmax(1)
        (-logs * nn.functional.one_hot(y, 3)).mean().backward()
        optimizer.step()
"""

from gradsleuth.analysis.numerics.non_finite import NonFiniteEvent
from gradsleuth.analysis.numerics.tape_origin import NonFiniteOrigin, OriginKind
from gradsleuth.rules import wording
from gradsleuth.rules.numerics import origins
from gradsleuth.rules.numerics.origins import Explanation, OriginRule

_DOMAIN = "keep the input inside the operator's domain, with a clamp that leaves a margin"
_EMPTY = "skip this term when nothing is selected, or divide a sum by count.clamp_min(1)"
_LOG = "compute in log space, with log_softmax(), logsigmoid() or a loss that takes logits, or clamp the input above 0"
_EXP = "subtract the maximum first, use logsumexp(), or clamp the input"
_FIXES = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit", "xlogy"), _LOG),
    **dict.fromkeys(("div", "reciprocal", "rsqrt"), "keep the divisor away from zero: clamp it, or add an epsilon"),
    **dict.fromkeys(("exp", "expm1", "cosh", "sinh"), _EXP),
    **dict.fromkeys(("acos", "asin", "atanh", "acosh"), _DOMAIN),
    **dict.fromkeys(("std", "var"), "skip the normalisation for a single sample, or pass correction=0"),
    **dict.fromkeys(("nll_loss", "nll_loss2d", "cross_entropy"), "skip batches in which every target is ignored"),
    "sqrt": "clamp the input at a small positive number, since rounding can make a zero slightly negative",
    "ctc_loss": "drop samples whose target is too long for their input, or pass zero_infinity=True",
    "empty": "initialise the tensor, or check the kernel that fills it: torch.empty() leaves whatever was in memory",
    "custom_kernel": "check the kernel that writes to this tensor, which computes outside PyTorch",
}


class BornInForward(OriginRule):
    name = "numerics/born-in-forward"
    names_operator = True
    origin_kinds = (OriginKind.FORWARD, OriginKind.WEIGHTS)
    explains = (*origins.SYMPTOMS, "loop/missing-step")

    def explain(self, event: NonFiniteEvent, origin: NonFiniteOrigin) -> Explanation:
        if origin.loss_only:
            steps = ",".join(str(step) for step in (origin.step - 1, origin.step) if step)
            fix = f"run again with the same seed and --deep-at {steps} to see the operator"
            details = [
                "a loss arrives from an accelerator after its graph is freed, and no node that was read shows why"
            ]
            return Explanation(f"the loss stops being finite on step {origin.step}", fix, None, details)
        if origin.parameter is not None:
            message = f"{origin.parameter.name} holds a NaN or an infinity before any update"
            return Explanation(message, "initialise the tensor, or check the checkpoint that it came from", origin.site)
        name, when = wording.operator(origin.operator), f"on step {origin.step}"
        what = "an infinity" if origin.result is not None and not origin.result.has_nan else "a NaN"
        message = f"{name}{origins.in_module(origin)} makes {what} {when}"
        fix, details = _FIXES.get(name, _DOMAIN), origins.describe_inputs(origin)
        if origin.masked and "softmax" in name:
            message = f"{name}{origins.in_module(origin)} gets a row that is masked everywhere, and makes a NaN {when}"
            fix = "leave each row at least one position: mask the keys and not the queries, or use a finite minimum"
        elif origin.masked:
            message += ", from a -inf that was put in on purpose"
            fix = "mask the result of this operation again, or use a finite minimum in place of -inf"
        elif any(0 in operand.shape for operand in origin.operands):
            fix = _EMPTY
        elif name not in _FIXES and any(operand.dtype == "float16" for operand in origin.operands):
            fix = "float16 ends at 65504: compute this part in float32, or use bfloat16"
        if origin.inferred:
            details = [f"this is inferred: of the operators that computed the value, {name} is the one that can fail"]
            if origin.operands and (seen := origin.operands[0]).flaws:
                details.append(f"the result, of shape {wording.shape(seen.shape)}, is not finite in {seen.flaws}")
        return Explanation(message, fix, origin.site, details)
