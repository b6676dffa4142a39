"""Work out what a program does with a model's output when it does not train on that output."""

import enum
import re
from typing import NamedTuple

from gradsleuth.analysis.code import naming, source
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import ESCAPES
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.tape import Evaluation, ModelCall, Operator, Value

NEARBY_LINES = 4  # A `train()` at most this many lines above a model call is taken to be meant for that call.

_ERRORS = frozenset({"abs", "pow", "linalg_vector_norm"})
_THRESHOLDS = frozenset({"gt", "ge", "round"})
_METRICS = re.compile(r"_score\b|_error\b|accuracy|\bauc\b|log_loss|confusion_matrix|classification_report")


class UseKind(enum.Enum):
    """What is done with a model's output. Each kind says more than the one before it."""

    READ = 1  # The output leaves PyTorch, or gives each sample a loss that is not averaged.
    PREDICTED = 2  # Classes are chosen from it.
    SCORED = 3  # It is compared with data, to compute a metric.


class Use(NamedTuple):
    kind: UseKind
    operator: Operator


def model_operators(evaluation: Evaluation) -> list[Operator]:
    """Return the operators that ran inside the model call."""
    return evaluation.operators[: len(evaluation.call.operators)]


def use_of(evaluation: Evaluation) -> Use | None:
    """Return what the program does with the model's output, or None if it is unused or is a target for training."""
    for operator in model_operators(evaluation):
        if paths.enclosing_loss(operator):
            return Use(UseKind.SCORED, operator)
    derived = {value.storage for value in evaluation.call.outputs}
    later = {index for call in evaluation.later_calls for index in call.operators}
    in_other_mode = {
        index for call in evaluation.later_calls if _changes_mode(evaluation, call) for index in call.operators
    }
    models = {call.module for call in evaluation.later_calls if call.batch is not None} - {evaluation.call.module}
    has_graph = any(value.requires_grad for value in evaluation.call.outputs)
    differences: set[int | None] = set()
    losses: dict[int | None, int] = {}  # The size of each unreduced loss, by its storage.
    uses = []
    for operator in evaluation.operators[len(evaluation.call.operators) :]:
        storages = [value.storage for value in operator.inputs]
        if operator.index in in_other_mode and derived.isdisjoint(storages):
            continue  # This is an evaluation of its own, such as the one that follows `update_bn()`.
        if operator.index in later:  # This call handles the next batch, or is the next model in a chain.
            derived.update(value.storage for value in operator.outputs if not value.parameter and not operator.is_view)
            continue
        if derived.isdisjoint(storages):
            continue
        others = [value for value in operator.inputs if value.storage not in derived]
        if operator.sequence is not None and (not has_graph or any(value.requires_grad for value in others)):
            return None  # The output joins another autograd graph, so it is a target for training.
        with_data, loss = any(paths.size(value) > 1 for value in others), paths.enclosing_loss(operator)
        unreduced = loss is not None and loss.options.get("reduction") == "none"
        compares = with_data and (operator.name in ("eq", "ne") or (loss is not None and not unreduced))
        averages = operator.name in ("mean", "sum") and losses.get(storages[0]) == paths.size(operator.inputs[0])
        if compares or (averages and not unreduced) or (operator.name in _ERRORS and storages[0] in differences):
            return Use(UseKind.SCORED, operator) if len(models) < 2 else None
        if _chooses_classes(operator):
            uses.append(Use(UseKind.PREDICTED, operator))
        elif unreduced or (operator.name in ESCAPES and _holds_each_sample(operator.inputs[0], evaluation)):
            uses.append(Use(UseKind.READ, operator))
        derived.update(value.storage for value in operator.outputs)
        if unreduced or (storages[0] in losses and not operator.is_view):
            losses.update((value.storage, paths.size(value)) for value in operator.outputs)
        if (operator.name == "sub" and with_data) or storages[0] in differences:
            differences.update(value.storage for value in operator.outputs)
    return max(uses, key=lambda use: use.kind.value, default=None)


def _changes_mode(evaluation: Evaluation, later: ModelCall) -> bool:
    first = evaluation.call.batch
    return first is not None and later.batch is not None and first.mode.training != later.batch.mode.training


def _chooses_classes(operator: Operator) -> bool:
    if operator.name in _THRESHOLDS:
        return len(operator.inputs[0].shape) <= 2
    return operator.name in ("argmax", "topk") or (operator.name == "max" and len(operator.outputs) == 2)


def _holds_each_sample(value: Value, evaluation: Evaluation) -> bool:
    """Return whether a value is more than a summary of the output, such as its mean."""
    return paths.size(value) > 1 or all(paths.size(output) == 1 for output in evaluation.call.outputs)


def metric_is_named(evaluation: Evaluation) -> bool:
    """Return whether values leave PyTorch on a line that calls a metric, such as one of scikit-learn's."""
    sites = {operator.site for operator in evaluation.operators if operator.name in ("numpy", "tolist")}
    return any(_METRICS.search(source.line(site)) for site in sites)


def is_repeated(evaluation: Evaluation) -> bool:
    """Return whether the same input is run again or tiled within the batch, as Monte Carlo dropout does."""
    batch = evaluation.call.batch
    if batch is not None and 2 * len(set(batch.rows)) < len(batch.rows):
        return True
    later = (call.batch for call in evaluation.later_calls if call.batch is not None)
    return batch is not None and sum(b.stack == batch.stack and b.digest == batch.digest is not None for b in later) > 1


def asks_for_train(batch: Batch) -> bool:
    """Return whether train mode was set just above this model call, and since the last backward pass."""
    set_at, site = batch.mode.set_at, batch.site
    if set_at is None or site is None or set_at.file != site.file:
        return False
    return batch.mode.fresh and 0 < site.line - set_at.line <= NEARBY_LINES


def held_out_name(batch: Batch) -> str | None:
    """Return the name in the source code or the framework that marks this batch as held-out data, or None."""
    loader = batch.loader
    name = naming.held_out_name(batch.stack, loader.built_at if loader is not None else None)
    if name is None and loader is not None and not loader.trains:
        return naming.held_out_by_a_framework(batch.stack, loader.built_at)
    return name
