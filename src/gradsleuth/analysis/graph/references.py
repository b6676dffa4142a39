"""Find where a loss compares the model with a reference: in a difference that is always zero, or in a clipped ratio."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradsleuth.analysis.graph import paths, terms
from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.tape import ModelCall, Operator, Value

ROUNDING = 1e-6  # Two float32 results of one computation differ by at most this fraction of their size.
MAX_CLIP = 2.0  # A ratio is clipped to bounds that are within this factor of 1. PPO's are 0.8 and 1.2.

_DIFFERENCES = frozenset({"sub", "add", "mse_loss", "smooth_l1_loss", "huber_loss"})
_SOFTMAXES = frozenset({"_softmax", "_log_softmax", "_safe_softmax"})


@dataclass(frozen=True)
class ReferencePair:
    """An operator that compares a result of the trained model with a reference."""

    operator: Operator
    trained: Value
    reference: Value


def vanishing_term(flow: Flow) -> tuple[ReferencePair, Operator] | None:
    """Return a difference that is zero, and the last operator of a term that depends on the model only through it."""
    first, last, still = None, None, set()
    for operator in flow.path:
        if operator.index not in flow.head or not flow.live[operator.index]:
            continue
        through_zero = [flow.producer(value) in still for value in operator.inputs if flow.live_of(value)]
        if through_zero and all(through_zero):
            if operator.name in terms.SUMS and any(_is_data(flow, value) for value in operator.inputs):
                return None  # The difference is compared with a reward, or its reference is added back.
            still.add(operator.index)
            last = operator
        elif any(through_zero):
            if operator.name not in terms.SUMS | {"stack"}:
                return None
        elif (comparison := _vanishes(flow, operator)) is not None:
            still.add(operator.index)
            first, last = first or comparison, operator
    return None if first is None or last is None else (first, last)


def _is_data(flow: Flow, value: Value) -> bool:
    return not flow.live_of(value) and value.extent is not None and value.extent.low != value.extent.high


def _vanishes(flow: Flow, operator: Operator) -> ReferencePair | None:
    if operator.name not in _DIFFERENCES or len(operator.inputs) != 2 or not operator.outputs:
        return None
    trained, reference = sorted(operator.inputs, key=lambda value: not flow.live_of(value))
    result, size = operator.outputs[0].extent, trained.extent.magnitude if trained.extent else 0.0
    if operator.name not in terms.SUMS:  # A loss function squares the difference.
        size *= size * ROUNDING
    if result is None or not size > 0 or not result.magnitude <= ROUNDING * size:
        return None
    is_its_own_copy = flow.producer(paths.base(flow, trained)) == flow.producer(paths.base(flow, reference))
    return None if is_its_own_copy or _makes_a_ratio(flow, operator) else ReferencePair(operator, trained, reference)


def _makes_a_ratio(flow: Flow, difference: Operator) -> bool:
    """Return whether the difference is the logarithm of an importance ratio, which is rightly zero on-policy."""
    powers = (index for index in flow.ahead(difference.index) if flow.operators[index].name == "exp")
    readers = (reader for index in powers for reader in flow.readers[index] if reader.index in flow.feeding)
    # A KL estimate and a sigmoid add something to the power, where a ratio is clipped or multiplied.
    return any(reader.name not in terms.SUMS | {"log1p"} for reader in readers)


def clipped_ratios(flow: Flow) -> Iterator[tuple[ReferencePair, Operator]]:
    """Yield each ratio of the model's result to a fixed one that the loss clips around 1, and the clamp."""
    for clip in flow.path:
        if clip.name != "clamp" or len(clip.numbers) != 2 or not flow.live[clip.index]:
            continue
        if not 1 / MAX_CLIP <= clip.numbers[0] < 1 < clip.numbers[1] <= MAX_CLIP:
            continue
        operator = flow.maker(paths.base(flow, clip.inputs[0]))
        if operator is not None and operator.name == "exp":
            # The log-ratio may be limited, masked or averaged over a sequence on its way.
            while operator is not None and operator.name != "sub":
                live = [value for value in operator.inputs if flow.live_of(value)]
                operator = flow.maker(live[0]) if len(live) == 1 and operator.name not in LAYERS else None
        if operator is not None and operator.name in ("sub", "div") and len(operator.inputs) == 2:
            trained, reference = operator.inputs
            if flow.live_of(trained) and not flow.live_of(reference):
                yield ReferencePair(operator, trained, reference), clip


def logit_scale(operators: Mapping[int, Operator], value: Value) -> tuple[float, Operator] | None:
    """Return the factor between the last layer and the softmax behind a value, and the operator that applies it.

    Without a factor, that operator is the softmax. The answer is None if the value is not traced back to a layer.
    """
    factor, found = 1.0, None
    while (operator := _maker(operators, value)) is not None and operator.inputs:
        name, inputs = operator.name.rstrip("_"), operator.inputs
        if name in LAYERS:
            return None if found is None else (factor, found)
        if found is None:
            if operator.name in _SOFTMAXES or (name == "sub" and len(inputs) == 2):  # This subtracts a logsumexp.
                found = operator
        elif name in ("mul", "div"):
            extent = inputs[1].extent if len(inputs) == 2 else None
            numbers = operator.numbers or ((extent.low,) if extent and extent.low == extent.high else ())
            if not (numbers and numbers[0]):
                return None
            factor, found = factor * numbers[0] ** (1 if name == "mul" else -1), operator
        value = inputs[1] if name == "copy" else next(filter(paths.is_float, inputs), inputs[0])
    return None


def _maker(operators: Mapping[int, Operator], value: Value) -> Operator | None:
    return operators.get(max((index for index in (value.source, value.writer) if index is not None), default=-1))


def call_behind(flow: Flow, value: Value) -> ModelCall | None:
    """Return the latest outermost model call that a value is computed from."""
    behind = flow.behind(flow.producers(value))
    calls = (call for call in reversed(flow.tape.model_calls) if call.batch is not None)
    return next((call for call in calls if not behind.isdisjoint(call.operators)), None)
