"""Probabilities go through a second softmax or sigmoid, often the one inside the loss.

`cross_entropy` and `binary_cross_entropy_with_logits` take logits. If they are given numbers between 0 and 1, the
model can never become confident, and its gradients shrink. Probabilities that are first scaled well up are not
reported, and neither are gates or attention inside a model.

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


class SquashedTwice(Rule):
    name = "loss/squashed-twice"
    explains = ("gradient/vanishing",)
    needs_tapes = 1

    @on(Flow)
    def on_flow(self, flow: Flow) -> None:
        for second in flow.path:
            noised = _softmax_under_gumbel_noise(flow, second) if second.name == "_softmax" else None
            if noised is not None and not self.has_reported(wording.written_at(noised)):
                self._report(noised, second, "gumbel_softmax")
            if second.name not in _TAKES_LOGITS or second.index not in flow.head or not _normalises(flow, second):
                continue
            source = paths.made_by(flow, second.inputs[0], paths.PROBABILITIES)
            first = source.operator if source is not None and 0 < source.factor <= MAX_SCALE else None
            if first is None or first.index not in flow.head or _is_attention_weight(flow, second):
                continue
            # A softmax over sigmoid scores that have no gradient is a valid way to make soft targets.
            is_target = not flow.live_of(second.inputs[0]) and first.name == "sigmoid" != second.name
            if not is_target and not self.has_reported(wording.written_at(first)):
                self._report(first, second)

    def _report(self, first: Operator, second: Operator, other: str = "") -> None:
        name = wording.operator(first.name)
        other = other or (second.function.name if second.function else wording.operator(second.name))
        other = "the normalisation of logits" if other == "logsumexp" else other
        self.report(
            Severity.WARNING,
            f"the probabilities from {name} go into {other}, which takes logits",
            at=wording.written_at(first),
            fix=f"leave this {name} out while training, and apply it only where probabilities are needed",
            related=[(second.site, "the probabilities are treated as logits here"), (first.site, f"{name} runs here")],
            details=[f"the supposed logits are {wording.extent(first.outputs[0].extent)}, and always lie in [0, 1]"],
            evidence={"first": name, "second": other},
        )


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
