"""A loss that takes probabilities as its targets is given numbers that cannot be probabilities.

PyTorch does not check the targets. Labels of -1 and 1, masks of 0 and 255, a teacher's raw scores, and logarithms
without `log_target=True` all reward the model for scores that grow without bound. Values that a mask
removes are not reported, and labels that look noised or reweighted on purpose draw only a note.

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
from gradsleuth.rules.base import Rule, Severity, Site, on

MARGIN = 0.35  # Targets this far outside [0, 1] draw only a note, since noisy labels for a GAN reach 1.2 or 1.3.
ROUNDING = 0.01  # Targets this far outside [0, 1] come from rounding, as in bfloat16.

_TAKES_PROBABILITIES = ("kl_div", "cross_entropy", "binary_cross_entropy_with_logits")


class WrongTarget(Rule):
    name = "loss/wrong-target"
    examines = "floating-point target"
    if_absent = "the program calls no loss that takes unchecked probabilities as its target"
    explains = ("gradient/exploding", "numerics/divergence", "numerics/born-in-forward", "data/target-scale")
    needs_tapes = 1

    def start(self) -> None:
        self._warned: set[Site | None] = set()

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for loss in paths.losses(flow):
            target = loss.target
            if target is None or loss.name not in _TAKES_PROBABILITIES or not paths.is_float(target):
                continue
            if target.extent is None:
                self.decline(f"the target of {loss.name} is a sharded or other special tensor, which cannot be read")
                continue
            self.examined()
            fix = _fix_for_target(flow, loss, target, target.extent) if flow.live_of(loss.input) else None
            if fix is not None and loss.site not in self._warned:
                meant = loss.name.startswith("binary") and _looks_meant(target, target.extent)
                self._warned.update(() if meant else [loss.site])
                maker = paths.sources(flow, target)[0].operator
                wanted = "log-probabilities" if loss.options.get("log_target") else "probabilities"
                self.report(
                    Severity.NOTE if meant else Severity.WARNING,
                    f"{loss.name} takes {wanted} as its target, and is given values {wording.extent(target.extent)}",
                    at=loss.site,
                    fix=fix,
                    related=[(maker.site if maker else None, "the target is computed here")],
                    parameters=flow.parameters(flow.live_of(loss.input)),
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
    if _is_masked(flow, loss, target):
        return None  # The value may stand for "no label".
    if loss.name == "cross_entropy" and extent.low < 0:
        wrong = paths.made_by(flow, target, {"_log_softmax"}) or paths.scores(flow, target)
        return "pass probabilities as the target, such as softmax() of the scores" if wrong or extent.high < 0 else None
    if loss.name == "binary_cross_entropy_with_logits" and (extent.low < -ROUNDING or extent.high > 1 + ROUNDING):
        return "rescale the targets to lie between 0 and 1"
    return None


def _is_masked(flow: Flow, loss: FunctionCall, target: Value) -> bool:
    """Return whether a selection or a weight of zero drops some elements of the loss."""
    if loss.options.get("reduction") != "none" and not loss.options.get("weighted"):
        return False
    for index in flow.ahead(loss.last) | set(range(loss.first, loss.last + 1)):
        operator = flow.operators[index]
        if operator.name in ("index", "index_select", "masked_select", "gather", "slice", "select", "topk"):
            return True
        fixed = (value for value in operator.inputs if not value.requires_grad and value.storage != target.storage)
        if any(value.dtype == "bool" or (value.extent is not None and value.extent.low == 0) for value in fixed):
            return True
    return False


def _looks_meant(target: Value, extent: Extent) -> bool:
    """Return whether the labels look noised, or reweighted for a known bias so that on average they are valid."""
    targets = target.contents
    if extent.low >= -MARGIN and extent.high <= 1 + MARGIN:
        return True
    if not targets or all(float(target).is_integer() for target in targets):
        return False
    return len(set(targets)) <= 4 or (min(targets) == 0 and statistics.fmean(targets) < 1)
