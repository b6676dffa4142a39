"""A loss that takes probabilities as its targets is given numbers that cannot be probabilities.

PyTorch does not check the targets. Labels of -1 and 1, masks of 0 and 255, a teacher's raw scores, and logarithms
without `log_target=True` all reward the model for scores that grow without bound.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        signs = 2.0 * nn.functional.one_hot(y, 3) - 1
        nn.functional.binary_cross_entropy_with_logits(model(x), signs).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        smoothed = 0.8 * nn.functional.one_hot(y, 3) + 0.1
        nn.functional.binary_cross_entropy_with_logits(model(x), smoothed).backward()
        optimizer.step()
"""

import statistics

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.tape import Extent, FunctionCall, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, on

MARGIN = 0.35  # Targets may lie this far outside [0, 1], since noisy labels for a GAN's discriminator reach 1.2 or 1.3.


class WrongTarget(Rule):
    name = "loss/wrong-target"
    explains = ("gradient/exploding", "numerics/divergence", "numerics/born-in-forward", "data/target-scale")
    needs_tapes = 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for loss in paths.losses(flow):
            target = loss.target
            if target is None or target.extent is None or not paths.is_float(target) or self.has_reported(loss.site):
                continue
            fix = _fix_for_target(flow, loss, target, target.extent) if flow.live_of(loss.input) else None
            if fix is not None:
                maker = paths.sources(flow, target)[0].operator
                wanted = "log-probabilities" if loss.options.get("log_target") else "probabilities"
                self.report(
                    Severity.WARNING,
                    f"{loss.name} takes {wanted} as its target, and is given values {wording.extent(target.extent)}",
                    at=loss.site,
                    fix=fix,
                    related=[(maker.site if maker else None, "the target is computed here")],
                    details=[f"the target has shape {wording.shape(target.shape)} on step {flow.tape.step}"],
                    evidence={"lowest": target.extent.low, "highest": target.extent.high},
                )


def _fix_for_target(flow: Flow, loss: FunctionCall, target: Value, extent: Extent) -> str | None:
    """Return the fix for a target that is outside the loss's valid range, or None if the target is acceptable."""
    if loss.name == "kl_div" and loss.options.get("log_target"):
        fix = "pass log_softmax() of the scores, or probabilities with log_target=False"
        return fix if extent.high > paths.ABOVE_ZERO else None
    if loss.name == "kl_div" and extent.low < 0:
        return "pass softmax() of the scores, or log-probabilities with log_target=True"
    if loss.options.get("reduction") == "none" or loss.options.get("weighted"):
        return None  # A value that stands for "no label" may be masked afterwards.
    if loss.name == "cross_entropy" and extent.low < 0:
        wrong = paths.made_by(flow, target, {"_log_softmax"}) or paths.scores(flow, target)
        return "pass probabilities as the target, such as softmax() of the scores" if wrong or extent.high < 0 else None
    if loss.name == "binary_cross_entropy_with_logits" and (extent.low < -MARGIN or extent.high > 1 + MARGIN):
        return None if _is_bias_corrected(target.contents) else "rescale the targets to lie between 0 and 1"
    return None


def _is_bias_corrected(targets: tuple[float, ...]) -> bool:
    """Return whether the labels look reweighted for a known bias: some exceed 1, but on average they are valid."""
    if not targets or all(float(target).is_integer() for target in targets):
        return False
    return len(set(targets)) <= 4 or (min(targets) == 0 and statistics.fmean(targets) < 1)
