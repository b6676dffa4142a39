"""Dropout still runs after `eval()`.

`functional.dropout` defaults to `training=True`, attention's `dropout_p` ignores the module's mode, and `eval()` cannot
reach a layer that is made inside `forward` or kept in a plain list. The rule does not report an explicit
`training=True`, or dropout layers that the program puts back in train mode.

Bad:

    model[1].forward = lambda hidden: nn.functional.dropout(hidden, 0.3)
    for x, y in batches:
        train_on(x, y)
    model.eval()
    with torch.no_grad():
        model(torch.randn(50, 8))

Good:

    model[1].forward = lambda hidden: nn.functional.dropout(hidden, 0.3, training=model.training)
    for x, y in batches:
        train_on(x, y)
    model.eval()
    with torch.no_grad():
        model(torch.randn(50, 8))
"""

import re
from weakref import WeakSet

from gradsleuth.analysis.code import naming, source
from gradsleuth.analysis.graph import evaluations, paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.batches import Batch, Model
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation, Operator
from gradsleuth.rules.base import Rule, Severity, on


class DropoutLeftOn(Rule):
    name = "model/dropout-left-on"
    needs_tapes = 1

    def start(self) -> None:
        self._suspects: WeakSet[Model] = WeakSet()
        self._judged: WeakSet[Model] = WeakSet()

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for call in paths.training_calls(flow):
            if call.batch is not None and any(_fix_for(flow.operators[index]) for index in call.operators):
                self._suspects.add(call.batch.model)

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        if not batch.mode.training and batch.model in self._suspects and batch.model not in self._judged:
            self._judged.add(batch.model)
            self.send(TapeEvaluation())

    @on(Evaluation)
    def on_evaluation(self, evaluation: Evaluation) -> None:
        batch = evaluation.call.batch
        if batch is None or batch.mode.training or evaluations.is_repeated(evaluation):
            return
        for operator in evaluations.model_operators(evaluation):
            fix, layer = _fix_for(operator), operator.within
            while layer is not None and not layer.registered:
                layer = layer.parent
            if fix is not None and layer is not None and not layer.training:
                self.report(
                    Severity.WARNING,
                    f"dropout is still on in {layer.name}, which is in eval mode",
                    at=operator.site,
                    fix=fix,
                    related=[(batch.site, "the model is evaluated here")],
                    details=[f"the layer drew a random mask during an evaluation after step {batch.step}"],
                    evidence={"layer": layer.name, "step": batch.step},
                )
                return


def _fix_for(operator: Operator) -> str | None:
    """Return the fix if the operator is a dropout that `eval()` would not switch off, and None otherwise."""
    layer = operator.within
    if operator.draw is None or layer is None:
        return None
    if layer.builtin and ("Dropout" in layer.kind or layer.batch_first is not None):
        return None if layer.registered else "make the layer in __init__, as an attribute or in an nn.ModuleList"
    if operator.function is not None:
        text = source.arguments(operator.site, operator.function.name)
        return None if "True" in text or re.search(r"\bor\b", text) or not text else "pass training=self.training"
    if "dropout_p" in source.arguments(operator.site, "scaled_dot_product_attention"):
        return "pass dropout_p=p if self.training else 0.0"
    # Edge, path and token dropout, from other libraries or written by hand, can only be recognised by name.
    calls = [source.last_name(call.func) or "" for call in source.calls(operator.site)]
    named = " ".join([*calls, naming.function_name(operator.site) or "", "" if layer.builtin else layer.kind])
    intended = re.search(r"True|(^|[^a-z])(mc|MC|monte|bayes)", f"{source.line(operator.site)} {named}")
    return "skip the dropout unless self.training" if "drop" in named.lower() and not intended else None
