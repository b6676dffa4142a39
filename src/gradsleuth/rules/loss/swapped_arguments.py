"""A loss is given the labels as its input, and the predictions as its target.

PyTorch's losses take the prediction first, whereas those of scikit-learn and Keras take it second. Symmetric losses
and a reverse KL divergence are not reported. If the model's probabilities are weighed against fixed scores, the call is
a valid reverse cross entropy, and the finding is only a note.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits((y == 0).float(), model(x)[:, 0]).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], (y == 0).float()).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.tape import FunctionCall, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, on

_ENTROPIES = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "multilabel_soft_margin_loss",
)


class SwappedArguments(Rule):
    name = "loss/swapped-arguments"
    examines = "built-in loss call"
    if_absent = "the program calls none of PyTorch's own losses"
    explains = ("gradient/exploding", "numerics/divergence", "numerics/born-in-forward", "numerics/born-in-backward")
    needs_tapes = 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        losses = paths.losses(flow)
        self.examined(count=len(losses))
        for loss in losses:
            target = loss.target
            if target is None or flow.live_of(loss.input) or not flow.live_of(target) or self.has_reported(loss.site):
                continue
            symmetric = any(other.name == loss.name and flow.live_of(other.input) for other in losses)
            if not symmetric and _is_swapped(flow, loss, target):
                details = [f"its input is {wording.extent(loss.input.extent)} and has no gradient; its target has one"]
                reverse = _is_reverse_entropy(flow, loss, target)
                if reverse:
                    details.append("this is a reverse cross entropy, which learns more slowly than the usual one")
                self.report(
                    Severity.NOTE if reverse else Severity.WARNING,
                    f"{loss.name} is given fixed labels as its input, and the model's output as its target",
                    at=loss.site,
                    fix="pass the prediction first, and the target second",
                    parameters=flow.parameters(flow.live_of(target)),
                    details=details,
                    evidence={"loss": loss.name},
                )


def _is_reverse_entropy(flow: Flow, loss: FunctionCall, target: Value) -> bool:
    """Return whether the loss is sound: the model gives probabilities, and no fixed score is a hard binary label."""
    scores = loss.input.extent
    if loss.name not in _ENTROPIES or scores is None or not paths.made_by(flow, target, paths.PROBABILITIES | {"exp"}):
        return False
    return loss.name == "cross_entropy" or 0 < scores.low <= scores.high < 1


def _is_swapped(flow: Flow, loss: FunctionCall, target: Value) -> bool:
    extent = loss.input.extent
    if extent is None or not extent.low >= 0:
        return False
    if loss.name == "kl_div":
        return extent.high <= 1 and paths.made_by(flow, target, {"_log_softmax", "log"}) is not None
    if loss.name == "poisson_nll_loss":
        return not flow.depends_of(loss.input)
    soft = loss.name == "binary_cross_entropy" and paths.made_by(flow, loss.input, paths.PROBABILITIES)
    return loss.name in _ENTROPIES and extent.high <= 1 and not soft
