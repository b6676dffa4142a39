"""Find layers that change the main term of the loss, and are trained only by its other terms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradsleuth.experiments.base import Severity, Subject, broken, place
from gradsleuth.facts.findings import Finding
from gradsleuth.interventions import operators
from gradsleuth.interventions.operators import TracedOperator, TracedValue
from gradsleuth.interventions.step import StepResult

MAX_TERMS = 16  # The largest terms on the data, among which the main one is sought.


def find(name: str, subject: Subject, whole: StepResult) -> Finding | None:
    """`whole` has the gradient of the loss. Parameters that it misses too are left to `gradient/no-gradient`."""
    step, terms = subject.step, subject.baseline.terms
    on_data = [index for index, (operator, value) in enumerate(terms) if not _is_penalty(operator)]
    if len(terms) < 2 or not on_data:
        return None
    # The main term is the one that most of the model serves.
    largest = sorted(on_data, key=lambda index: -abs(terms[index][1]))[:MAX_TERMS]
    main = max(
        largest, key=lambda index: len(subject.baseline.parameters_of(operators.leading_to(terms[index][0].outputs[0])))
    )
    term = terms[main][0]
    path = operators.leading_to(term.outputs[0])
    held = {id(each) for optimizer in subject.loop.optimizers for g in optimizer.param_groups for each in g["params"]}
    trained = [
        each
        for each in subject.baseline.parameters_of(path)
        if each in whole.reached and id(step.parameters[each]) in held
    ]
    if not trained or all(value.requires_grad for each in path for value in each.inputs if value.from_parameters):
        return None
    reached = step.run(trace=True, gradients=True, of_terms=[main]).reached
    missed = [each for each in trained if each not in reached]
    if missed and len(on_data) > 1:
        reached = step.run(trace=True, gradients=True, of_terms=on_data).reached
    if names := [each for each in missed if each not in reached]:
        severity, others, cut = Severity.WARNING, "a penalty on the weights", _cut(subject, path, names)
    else:
        # A `detach()` is a stop-gradient, and `gradient/sampling-blocks-gradient` judges random draws.
        meant = [each for each in path if each.name == "detach" or each.is_random]
        path = operators.leading_to(term.outputs[0], without=[each for each in meant if not _passes_gradient(each)])
        names = [each for each in subject.baseline.parameters_of(path) if each in missed]
        severity, others, cut = Severity.NOTE, "another term", _cut(subject, path, names)
        cut = cut if cut and not all(each.dtype.is_floating_point for each in cut.outputs) else None
    if cut is None:
        return None
    return broken(
        name,
        severity,
        f"the main term of the loss depends on {listed(names)}, and sends no gradient there",
        at=cut.site,
        fix="let the gradient through here, with a straight-through estimator for a choice, or freeze the layer",
        related=[(term.site, "the main term is computed here")],
        details=[f"the gradient ends at {place(subject, cut)}", f"only {others} trains these parameters"],
        evidence={"operator": cut.name, "parameters": len(names)},
    )


def listed(names: Sequence[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more parameter tensors"


def _is_penalty(term: TracedOperator) -> bool:
    """Return whether a term is computed from the weights alone."""
    return not term.outputs[0].batch and not any(
        each.is_random or any(value.from_outside and math.prod(value.shape) > 1 for value in each.inputs)
        for each in operators.leading_to(term.outputs[0])
    )


def _passes_gradient(operator: TracedOperator) -> bool:
    return any(each.requires_grad for each in operator.outputs)


def _cut(subject: Subject, path: set[TracedOperator], names: list[str]) -> TracedOperator | None:
    """Return the first operator after these parameters whose result has no gradient."""
    after: set[TracedValue] = {subject.baseline.parameters[name] for name in names}
    for operator in sorted(path, key=lambda each: each.index):
        if not after.isdisjoint(operator.inputs):
            if not _passes_gradient(operator):
                return operator
            after.update(operator.outputs)
    return None
