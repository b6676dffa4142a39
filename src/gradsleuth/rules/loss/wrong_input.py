"""A loss that takes log-probabilities is given probabilities or raw scores, or the reverse.

`nll_loss`, `kl_div` and `ctc_loss` apply no softmax or logarithm, and do not check their input. On raw scores, the
loss falls without bound. An `nll_loss` that only picks out elements, for use in a normaliser or a bounded loss, is
not reported. `nll_loss` on probabilities is the unhinged loss, which some use against noisy labels. It is a warning if
the model itself returns the probabilities, and a note if they are computed for the loss.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.nll_loss(model(x).log_softmax(1), y).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.tape import FunctionCall, Operator, Value
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, Site, on

_TAKES_LOGS = ("nll_loss", "kl_div", "ctc_loss")


class WrongInput(Rule):
    name = "loss/wrong-input"
    examines = "built-in loss call"
    if_absent = "the program calls no loss that takes probabilities or their logarithms"
    explains = ("gradient/exploding", "numerics/divergence")
    needs_tapes = 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for loss in paths.losses(flow):
            self.examined(count=loss.name in (*_TAKES_LOGS, "binary_cross_entropy"))
            if loss.name in _TAKES_LOGS and flow.live_of(loss.input):
                self._check_log_probabilities(flow, loss)
            layer = paths.made_by(flow, loss.input, LAYERS) if loss.name == "binary_cross_entropy" else None
            if layer is not None and layer.operator is not None and _is_trained(flow, layer.operator):
                message = "binary_cross_entropy takes probabilities, and is given raw or clamped scores"
                fix = "use binary_cross_entropy_with_logits()"
                self._report(flow, loss.site, message, fix, layer.operator, loss.input)
        for operator in flow.path:
            logs = _renormalised_logs(flow, operator) if operator.name == "div" else None
            if logs is not None:
                message = "log-probabilities are divided by their sum, as if they were probabilities"
                fix = "pass them as logits=, not as probs="
                self._report(flow, operator.site, message, fix, logs, operator.inputs[0])

    def _check_log_probabilities(self, flow: Flow, loss: FunctionCall) -> None:
        extent = loss.input.extent
        if extent is None:
            self.decline(f"the input of {loss.name} is a sharded or other special tensor, which cannot be read")
            return
        if not extent.high > paths.ABOVE_ZERO or (loss.name == "nll_loss" and _only_picks(flow, loss)):
            return
        squashed = paths.made_by(flow, loss.input, paths.PROBABILITIES)
        scores = paths.scores(flow, loss.input)
        source = (squashed or scores or paths.sources(flow, loss.input)[0]).operator
        if source is None or (not squashed and _is_one_part(flow, loss, source)):
            return
        fix = "apply log_softmax() first" + (", or use cross_entropy()" if loss.name == "nll_loss" else "")
        given, valid_as = "raw scores", []
        if squashed:
            given = "probabilities"
            fix = "use log_softmax() in place of softmax(), or take the logarithm of the probabilities"
            if loss.name == "nll_loss" and not any(source.index in c.operators for c in paths.training_calls(flow)):
                valid_as = ["this is the unhinged loss, which resists wrong labels and learns more slowly"]
        elif not scores:
            given, valid_as = "numbers above zero", ["this is right only if the input is meant to be unnormalised"]
        message = f"{loss.name} takes log-probabilities, and is given {given}"
        self._report(flow, loss.site, message, fix, source, loss.input, *valid_as)

    def _report(
        self, flow: Flow, site: Site | None, message: str, fix: str, source: Operator, given: Value, *valid_as: str
    ) -> None:
        """`valid_as` says how the program could be right, and makes the finding a note."""
        name = wording.operator(source.name)
        if not self.has_reported(site):
            self.report(
                Severity.NOTE if valid_as else Severity.WARNING,
                message,
                at=site,
                fix=fix,
                related=[
                    (wording.written_at(source), f"this {name} feeds the loss"),
                    (source.site, f"{name} runs here"),
                ],
                parameters=flow.parameters(flow.live_of(given)),
                details=[f"the input is {wording.extent(given.extent)}, straight from {name}", *valid_as],
                evidence={"source": name, "largest": given.extent.high if given.extent else None},
            )


def _only_picks(flow: Flow, loss: FunctionCall) -> bool:
    """Return whether the loss's result is processed further, as in `1 + nll_loss(p, y)`, the mean absolute error."""
    readers = [reader for reader in flow.readers[loss.last] if reader.index in flow.feeding]
    if loss.options.get("reduction") == "none":
        return not all(reader.name in ("mean", "sum", "mul", "view") for reader in readers)
    readers += [later for reader in readers if reader.name == "mul" for later in flow.readers[reader.index]]
    return any(reader.name == "neg" or (reader.name == "add" and len(reader.inputs) == 1) for reader in readers)


def _is_one_part(flow: Flow, loss: FunctionCall, layer: Operator) -> bool:
    """Return whether raw scores are valid: they also reach the loss another way, or a frozen layer computes them."""
    behind = flow.behind(flow.producers(loss.input))
    readers = (r for index in behind if index >= layer.index for r in flow.readers[index] if r.index in flow.feeding)
    frozen = layer.name in LAYERS and not _is_trained(flow, layer)
    return frozen or any(reader.index not in behind and reader.function is not loss for reader in readers)


def _is_trained(flow: Flow, layer: Operator) -> bool:
    return any(paths.base(flow, value).parameter is not None and value.requires_grad for value in layer.inputs)


def _renormalised_logs(flow: Flow, division: Operator) -> Operator | None:
    total = flow.maker(division.inputs[-1])
    if len(division.inputs) != 2 or total is None or total.name != "sum":
        return None
    same = total.inputs[0].storage == division.inputs[0].storage
    source = paths.made_by(flow, division.inputs[0], {"_log_softmax"}) if same else None
    return source.operator if source is not None and source.factor > 0 else None
