"""Dropout still runs after `eval()`.

`functional.dropout` defaults to `training=True`, attention's `dropout_p` ignores the module's mode, and `eval()` cannot
reach a layer that is made inside `forward` or kept in a plain list. A mask that is written by hand counts too.

The finding is a note where the program may mean it: for an explicit `training=True`, and for dropout on the frames that
a decoder is fed from its own targets, as in Tacotron's prenet. The rule does not report Monte Carlo dropout, or dropout
layers that the program puts back in train mode.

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
from typing import NamedTuple

from gradsleuth._weak import WeakSet
from gradsleuth.analysis.code import naming, source
from gradsleuth.analysis.graph import evaluations, paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.data.batches import Batch, Model
from gradsleuth.facts.requests import TapeEvaluation
from gradsleuth.facts.tape import Evaluation, Operator
from gradsleuth.rules.base import MAX_MODELS, BoundedDict, Rule, Severity, Site, on

PRENET_LAYERS = 2  # A decoder's prenet has this many layers.
MASK_OPERATORS = 5  # A draw is at most this many operators away from the product that it masks.

_FED_BACK = "it acts on the frames that the model is fed from its targets, as a prenet's does"
_UNIFORM = ("rand", "rand_like", "uniform_")


class _Dropout(NamedTuple):
    fix: str
    doubt: str = ""
    """Why the program may mean to keep it on."""


class DropoutLeftOn(Rule):
    name = "model/dropout-left-on"
    examines = "call in eval mode"
    if_absent = "the program calls no model in eval mode"
    needs_tapes = 1
    needs_batches = 1

    def start(self) -> None:
        self._dropouts: BoundedDict[tuple[Site | None, str], _Dropout | None] = BoundedDict(lambda: None)
        """The draws of training that `eval()` does not switch off by itself, by their line and operator."""
        self._taped: WeakSet[Model] = WeakSet()
        self._tapes = 0

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for call in paths.training_calls(flow):
            draws = (flow.operators[index] for index in call.operators if flow.operators[index].draw is not None)
            for operator in draws:
                key = (operator.site, operator.name)
                found = self._dropouts[key] if key in self._dropouts else _dropout(flow, operator)
                if found is not None:
                    is_prenet = not found.doubt and _is_prenet(flow, operator)
                    self._dropouts[key] = found._replace(doubt=_FED_BACK) if is_prenet else found

    @on(Batch)
    def on_batch(self, batch: Batch) -> None:
        if batch.mode.training or batch.model in self._taped:
            return
        if not self._dropouts:
            self.examined(count=self.run.deep_steps > 0)
        elif self._tapes < MAX_MODELS:
            self._taped.add(batch.model)
            self._tapes += 1
            self.decline("an evaluation could not be recorded operator by operator", batch.stack)
            self.send(TapeEvaluation())

    @on(Evaluation)
    def on_evaluation(self, evaluation: Evaluation) -> None:
        batch = evaluation.call.batch
        if batch is None or batch.mode.training:
            return
        self.examined(batch.stack)
        for operator in evaluations.model_operators(evaluation) if not evaluations.is_repeated(evaluation) else ():
            dropout, layer = self._dropouts.get((operator.site, operator.name)), operator.within
            while layer is not None and not layer.registered:
                layer = layer.parent
            if operator.draw is None or dropout is None or layer is None or layer.training:
                continue
            drew = f"the layer drew a random mask during an evaluation after step {batch.step}"
            self.report(
                Severity.NOTE if dropout.doubt else Severity.WARNING,
                f"dropout is still on in {layer.name}, which is in eval mode",
                at=operator.site,
                fix=f"unless that is meant, {dropout.fix}" if dropout.doubt else dropout.fix,
                related=[(batch.site, "the model is evaluated here")],
                parameters=batch.model.parameters,
                details=[drew, *filter(None, [dropout.doubt])],
                evidence={"layer": layer.name, "step": batch.step},
            )
            if not dropout.doubt:
                return


def _dropout(flow: Flow, operator: Operator) -> _Dropout | None:
    """Describe a draw if it is a dropout that `eval()` may not switch off."""
    layer, site = operator.within, operator.site
    if layer is None:
        return None
    if layer.builtin and ("Dropout" in layer.kind or layer.batch_first is not None):
        return (
            None if layer.registered else _Dropout("make the layer in __init__, as an attribute or in an nn.ModuleList")
        )
    asked = "the call asks for it"
    if operator.function is not None:
        text = source.arguments(site, operator.function.name)
        in_library = not text and any(call.batch and call.site == site for call in flow.tape.model_calls)
        doubt = asked if re.search(r"True|\bor\b", text) else "a library does this" if in_library else ""
        return _Dropout("pass training=self.training", doubt)
    if "scaled_dot_product" in operator.name or source.arguments(site, "scaled_dot_product_attention"):
        return _Dropout("pass dropout_p=p if self.training else 0.0")
    after = {operator.index}
    for _ in range(MASK_OPERATORS):
        after |= {reader.index for index in after for reader in flow.readers.get(index, ())}
    products = {flow.operators[index].name.rstrip("_") for index in after}
    constant = not flow.depends.get(operator.index) or operator.name == "bernoulli_"
    binary = "bernoulli" in operator.name or (operator.name in _UNIFORM and products & {*paths.COMPARISONS, "floor"})
    calls = [source.last_name(call.func) or "" for call in source.calls(site)]
    named = " ".join([*calls, naming.function_name(site) or "", "" if layer.builtin else layer.kind])
    if not (constant and binary) and "drop" not in named.lower():
        return None
    if re.search(r"True|(^|[^a-z])(mc|MC|monte|bayes)", f"{source.line(site)} {named}"):
        return _Dropout("skip the dropout unless self.training", asked)
    certain = "drop" in named.lower() or {"mul", "div"} <= products
    return _Dropout("skip the dropout unless self.training", "" if certain else "the mask may be a part of the task")


def _is_prenet(flow: Flow, operator: Operator) -> bool:
    """Return whether a dropout acts, just after the input, on a shifted copy of the sequence that is the target."""
    losses = (loss for loss in paths.losses(flow) if loss.name in paths.REGRESSIONS)
    targets = [loss.target for loss in losses if loss.target is not None and len(loss.target.shape) > 2]
    if operator.function is None or not targets:
        return False
    behind = [flow.operators[index] for index in flow.behind(flow.producers(operator.function.input))]
    if sum(each.name in LAYERS for each in behind) > PRENET_LAYERS:
        return False
    read = [value for each in behind if not each.is_view or each.name == "view" for value in each.inputs]
    return any(
        value.storage == target.storage and (value.offset != target.offset or paths.size(value) < paths.size(target))
        for target in targets
        for value in (*read, operator.function.input)
    )
