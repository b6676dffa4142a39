"""Work out what a program does with a model's output when it does not train on that output."""

import re

from gradsleuth.analysis.code import naming, source
from gradsleuth.analysis.graph import paths
from gradsleuth.analysis.graph.flow import ESCAPES
from gradsleuth.facts.batches import Batch
from gradsleuth.facts.tape import Evaluation, Operator

NEARBY_LINES = 4  # A `train()` at most this many lines above a model call is taken to be meant for that call.

_ERRORS = frozenset({"abs", "pow", "linalg_vector_norm"})
_METRICS = re.compile(r"_score\b|_error\b|accuracy|\bauc\b|log_loss|confusion_matrix|classification_report")


def model_operators(evaluation: Evaluation) -> list[Operator]:
    """Return the operators that ran inside the model call."""
    return evaluation.operators[: len(evaluation.call.operators)]


def scoring_operator(evaluation: Evaluation) -> Operator | None:
    """Return the operator that compares the model's output with data to compute a metric, or None."""
    for operator in model_operators(evaluation):
        if paths.enclosing_loss(operator):
            return operator
    derived = {value.storage for value in evaluation.call.outputs}
    later = {index for call in evaluation.later_calls for index in call.operators}
    models = {call.module for call in evaluation.later_calls if call.batch is not None} - {evaluation.call.module}
    differences: set[int | None] = set()
    escape = None
    for operator in evaluation.operators[len(evaluation.call.operators) :]:
        storages = [value.storage for value in operator.inputs]
        if operator.index in later:  # This call handles the next batch, or is the next model in a chain.
            derived.update(value.storage for value in operator.outputs if not value.parameter and not operator.is_view)
            continue
        if derived.isdisjoint(storages):
            continue
        if operator.sequence is not None:
            return None  # The output joins an autograd graph, so it is a target for training.
        with_data = any(v.storage not in derived and paths.size(v) > 1 for v in operator.inputs)
        compares = with_data and (operator.name in ("eq", "ne") or paths.enclosing_loss(operator))
        if compares or (operator.name in _ERRORS and storages[0] in differences):
            return operator if len(models) < 2 else None
        if operator.name in ESCAPES and paths.size(operator.inputs[0]) > 1:
            escape = escape or operator
        derived.update(value.storage for value in operator.outputs)
        if (operator.name == "sub" and with_data) or storages[0] in differences:
            differences.update(value.storage for value in operator.outputs)
    batch = evaluation.call.batch
    named = batch is not None and escape and (held_out_name(batch) or _METRICS.search(source.line(escape.site)))
    return escape if named else None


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
