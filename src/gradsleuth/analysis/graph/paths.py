"""Follow a value back along a tape, past the operators that only copy, select or rescale it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradsleuth.analysis.graph.flow import LAYERS, Flow
from gradsleuth.facts.tape import FunctionCall, ModelCall, Operator, Value

COPIES = frozenset({"clone", "_to_copy", "lift_fresh_copy"})
COMPARISONS = frozenset({"eq", "ne", "gt", "ge", "lt", "le", "isin", "isnan", "isclose"})
PROBABILITIES = frozenset({"_softmax", "_safe_softmax", "sigmoid"})
REGRESSIONS = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
ABOVE_ZERO = 1e-3  # The logarithm of a probability plus an epsilon stays below this value.
MAX_SOURCES = 64  # Sources followed for one value, which may be a stack of every time step's output.

_SELECTIONS = frozenset({"index", "index_select", "masked_select", "flip", "repeat", "clamp", "clamp_min", "mean"})
_RESAMPLINGS = ("upsample", "avg_pool", "_adaptive_avg_pool", "native_dropout")


@dataclass(frozen=True)
class Source:
    """An operator that computed a value, and the constant factor by which its result has since been multiplied."""

    operator: Operator | None
    """This is None for a tensor that is older than the tape."""
    factor: float = 1.0

    @property
    def name(self) -> str:
        return "" if self.operator is None else self.operator.name.rstrip("_")


def sources(flow: Flow, value: Value) -> list[Source]:
    """Return what computed a value, looking past reshaping, selection, averaging, sums and constant factors."""
    found: list[Source] = []
    stack = [(value, 1.0)]
    while stack and len(found) + len(stack) <= MAX_SOURCES:
        value, factor = stack.pop()
        operator = flow.maker(value)
        name = "" if operator is None else operator.name.rstrip("_")
        if operator is None or operator.call is not None or not operator.inputs:
            found.append(Source(operator, factor))
        elif operator.is_view or name in COPIES | _SELECTIONS or name.startswith(_RESAMPLINGS):
            stack.append((operator.inputs[0], factor))
        elif name in ("cat", "stack") or (name == "add" and len(operator.inputs) == 2):
            stack += [(each, factor) for each in operator.inputs]
        elif name in ("mul", "div") and len(operator.inputs) == 1 and operator.numbers and operator.numbers[0]:
            stack.append((operator.inputs[0], factor * operator.numbers[0] ** (1 if name == "mul" else -1)))
        elif (name in ("add", "sub") and len(operator.inputs) == 1 and abs(sum(operator.numbers)) < 1e-3) or (
            name == "mul" and operator.function is not None and "dropout" in operator.function.name
        ):
            stack.append((operator.inputs[0], factor))
        else:
            found.append(Source(operator, factor))
    return found if not stack else [Source(None)]


def made_by(flow: Flow, value: Value, names: frozenset[str] | set[str]) -> Source | None:
    """Return the first source of a value, provided that all of its sources are operators with these names."""
    found = sources(flow, value)
    return found[0] if all(source.name in names for source in found) else None


def scores(flow: Flow, value: Value) -> Source | None:
    """Return the layer, activation or normalisation whose raw output this value is, or None."""
    return made_by(flow, value, LAYERS | {"relu", "tanh", "native_batch_norm", "native_layer_norm", "rms_norm"})


def views_behind(flow: Flow, value: Value) -> Iterator[Operator]:
    """Yield the view and copy operators that a value has been through, latest first."""
    while (operator := flow.maker(value)) is not None and (operator.is_view or operator.name in COPIES):
        yield operator
        value = operator.inputs[0]


def base(flow: Flow, value: Value) -> Value:
    """Return the tensor that a value is a view or a copy of, or else the value itself."""
    for operator in views_behind(flow, value):
        value = operator.inputs[0]
    return value


def losses(flow: Flow) -> list[FunctionCall]:
    """Return the calls of PyTorch's built-in loss functions that contribute to this step's loss."""
    return [f for f in flow.tape.functions if f.target is not None and f.last in flow.feeding]


def enclosing_loss(operator: Operator) -> FunctionCall | None:
    """Return the call of a built-in loss function inside which this operator ran."""
    return operator.function if operator.function is not None and operator.function.target is not None else None


def training_calls(flow: Flow) -> list[ModelCall]:
    """Return the outermost model calls that this step's gradient flows back through."""
    calls = (call for call in flow.tape.model_calls if call.batch is not None and call.grad_enabled)
    return [call for call in calls if any(flow.live.get(i) and i in flow.feeding for i in call.operators)]


def size(value: Value) -> int:
    return math.prod(value.shape)


def is_float(value: Value) -> bool:
    return "float" in value.dtype
