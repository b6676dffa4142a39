"""Probabilities go through a second softmax or sigmoid, often the one inside the loss.

`cross_entropy` and `binary_cross_entropy_with_logits` take logits. If they are given numbers between 0 and 1, the
model can never become confident, and its gradients shrink. Probabilities that are first scaled well up are not
reported, and neither are gates or attention inside a model. A softmax over sigmoids is only a note if its result is
used as weights and not as a likelihood, since that is also a way to keep the weights close together.

Bad:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x).softmax(1), y).backward()
        optimizer.step()

Good:

    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x).log_softmax(1), y).backward()
        optimizer.step()
"""

from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import Flow
from gradsleuth.facts.tape import Operator
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule, Severity, on

MAX_SCALE = 3.0  # Probabilities multiplied by more than this are deliberate: bounded scores with a temperature.

_LOG_SPACE = frozenset({"_log_softmax", "logsumexp", "log_sigmoid_forward", "binary_cross_entropy_with_logits"})
_TAKES_LOGITS = paths.PROBABILITIES | _LOG_SPACE
_KEEPS_PROBABILITIES = paths.COPIES | {"clamp", "clamp_min", "add", "div", "gather", "index", "rsub"}


class SquashedTwice(Rule):
    name = "loss/squashed-twice"
    examines = "softmax or sigmoid call"
    if_absent = "no softmax or sigmoid lies between the last layer and the loss"
    explains = ("gradient/vanishing",)
    needs_tapes = 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for second in flow.path:
            noised = _softmax_under_gumbel_noise(flow, second) if second.name == "_softmax" else None
            if noised is not None and not self.has_reported(wording.written_at(noised)):
                self._report(flow, noised, second, "gumbel_softmax")
            if second.name not in _TAKES_LOGITS or second.index not in flow.head or not _normalises(flow, second):
                continue
            self.examined()
            source = paths.made_by(flow, second.inputs[0], paths.PROBABILITIES)
            first = source.operator if source is not None and 0 < source.factor <= MAX_SCALE else None
            if first is None or first.index not in flow.head or _is_attention_weight(flow, second):
                continue
            # A softmax over sigmoid scores that have no gradient is a valid way to make soft targets.
            is_target = not flow.live_of(second.inputs[0]) and first.name == "sigmoid" != second.name
            if not is_target and not self.has_reported(wording.written_at(first)):
                self._report(flow, first, second)

    def _report(self, flow: Flow, first: Operator, second: Operator, other: str = "") -> None:
        name = wording.operator(first.name)
        other = other or (second.function.name if second.function else wording.operator(second.name))
        other = "the normalisation of logits" if other == "logsumexp" else other
        details = [f"the supposed logits are {wording.extent(first.outputs[0].extent)}, and always lie in [0, 1]"]
        as_weights = name == "sigmoid" and second.name in paths.PROBABILITIES - {"sigmoid"}
        as_weights = as_weights and not _is_likelihood(flow, second)
        if as_weights:
            details.append("the resulting weights can never be far apart, which is right only if it is meant as a cap")
        self.report(
            Severity.NOTE if as_weights else Severity.WARNING,
            f"the probabilities from {name} go into {other}, which takes logits",
            at=wording.written_at(first),
            fix=f"leave this {name} out while training, and apply it only where probabilities are needed",
            related=[(second.site, "the probabilities are treated as logits here"), (first.site, f"{name} runs here")],
            parameters=flow.parameters(flow.depends[first.index]),
            details=details,
            evidence={"first": name, "second": other},
        )


def _is_likelihood(flow: Flow, softmax: Operator) -> bool:
    """Return whether the loss takes the logarithm of this softmax, or gives it to a loss for classification."""
    carriers = {softmax.index}
    for operator in flow.path:
        if not carriers.isdisjoint(flow.parents[operator.index]):
            loss = paths.enclosing_loss(operator)
            if operator.name.startswith(("log", "xlogy")) or (loss and loss.name not in paths.REGRESSIONS):
                return True
            one_hot = operator.name == "mul" and any(value.extent == (0, 1) for value in operator.inputs)
            if operator.is_view or operator.name in _KEEPS_PROBABILITIES or one_hot:
                carriers.add(operator.index)
    return False


def _softmax_under_gumbel_noise(flow: Flow, softmax: Operator) -> Operator | None:
    """Return the earlier softmax whose probabilities this softmax takes as logits, with Gumbel noise added."""
    found = paths.sources(flow, softmax.inputs[0])
    if [source.name for source in found] not in (["neg", "_softmax"], ["_softmax", "neg"]):
        return None
    noise, first = sorted(found, key=lambda source: source.name != "neg")
    behind = flow.behind([noise.operator.index]) if noise.operator is not None else set()
    drawn = any(flow.operators[index].name == "exponential_" for index in behind)
    return first.operator if drawn and first.factor == noise.factor else None


def _normalises(flow: Flow, operator: Operator) -> bool:
    """Return False for a `logsumexp` that is only a smooth maximum, and is not subtracted from its own input."""
    if operator.name != "logsumexp":
        return True
    storage = operator.inputs[0].storage
    return any(r.name == "sub" and r.inputs[0].storage == storage for r in flow.readers[operator.index])


def _is_attention_weight(flow: Flow, operator: Operator) -> bool:
    """Return whether a softmax weights other trained values, as in attention pooling after the last layer."""
    if operator.name not in paths.PROBABILITIES:
        return False
    readers = [operator]
    for reader in readers:
        readers += [each for each in flow.readers[reader.index] if reader is operator or reader.is_view]
    products = (reader for reader in readers[1:] if reader.name == "mul" and len(reader.inputs) == 2)
    return operator.name != "sigmoid" and any(all(map(flow.live_of, product.inputs)) for product in products)
