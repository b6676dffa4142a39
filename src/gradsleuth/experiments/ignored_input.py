"""An input or a label has no effect on the loss.

Each tensor of the batch is given other values in turn, and the loss or an output must change. It is reported if
trainable layers compute on it and their result is dropped, or if an operator turns it into a constant, as a cast of
fractions to integers does. An argument that the model never reads draws a note. Masks and lengths are left to the
experiments on padding, and tensors that the step never touches, such as sample ids, are not reported.

Bad:

    for x, y in batches:
        share = (y + 0.5) / 3
        optimizer.zero_grad()
        loss_fn(model(x), share.long() * 3).backward()
        optimizer.step()

Good:

    for x, y in batches:
        share = (y + 0.5) / 3
        optimizer.zero_grad()
        loss_fn(model(x), (share * 3).long()).backward()
        optimizer.step()
"""

import torch

from gradsleuth.experiments.base import CannotRun, Held, Picture, Result, Severity, Subject, broken, place
from gradsleuth.facts.findings import Finding
from gradsleuth.interventions import operators, padding
from gradsleuth.interventions.batch import is_mask, is_positions
from gradsleuth.interventions.operators import TracedOperator, TracedValue
from gradsleuth.interventions.step import StepResult, gap, outputs_gap

NAME = "model/ignores-input"

MAX_TENSORS = 8
_ERASING = ("_to_copy", "argmax", "floor_divide", "_softmax", "_log_softmax", "native_layer_norm")


def perform(subject: Subject) -> Result:
    batch, baseline = subject.batch, subject.baseline
    declaring = {each.declared_by for each in padding.paddings(batch)} if batch.size else set()
    effects: dict[str, float] = {}
    ineffective: list[tuple[int, StepResult]] = []
    for index, tensor in list(enumerate(batch.tensors))[:MAX_TENSORS]:
        is_helper = (
            (is_mask(tensor) and tensor.ndim > 1) or is_positions(tensor) or (index in declaring and tensor.min() >= 0)
        )
        has_twin = any(
            t.shape == tensor.shape and torch.equal(t.to(tensor), tensor) for t in batch.tensors if t is not tensor
        )
        if is_helper or has_twin or tensor.is_complex() or tensor.min() == tensor.max():
            continue
        try:
            result = subject.step.run(
                batch.altered(index, torch.ones(len(batch.by_sample(index)), dtype=torch.bool)), trace=True
            )
        except CannotRun:
            continue  # The program refuses other values, so it does read these.
        losses = (torch.tensor(each.loss or 0.0, dtype=torch.float64) for each in (baseline, result))
        effects[batch.names[index]] = effect = max(outputs_gap(baseline, result), gap(*losses))
        ineffective += [(index, result)] if effect <= subject.noise else []
    if not effects:
        raise CannotRun("no tensor of the batch could be given other values")
    findings = [each for index, result in ineffective if (each := _explain(subject, index, result, effects))]
    effective = [name for name, effect in effects.items() if effect > subject.noise]
    if not (findings or effective):
        raise CannotRun("no tensor of the batch has an effect yet, as when a layer starts at zero")
    return findings or Held(f"other values in each of {', '.join(effective)} changed the loss or an output")


def _explain(subject: Subject, index: int, result: StepResult, effects: dict[str, float]) -> Finding | None:
    baseline, name = subject.baseline, subject.batch.names[index]
    pairs = operators.counterparts(baseline.operators, result.operators)
    ends = [baseline.loss_value, *(each.traced for each in baseline.outputs)]
    needed, users = (
        operators.leading_to(*ends),
        [op for op in baseline.operators if any(index in v.batch for v in op.inputs)],
    )

    def has_changed(value: TracedValue) -> bool:
        return index in value.batch and (
            value.operator is None or (value in pairs and operators.value_gap(value, pairs[value]) > 0)
        )

    erasers = [
        op for op in users if op in needed and op.name in _ERASING and has_changed(op.inputs[0]) and _is_constant(op)
    ]
    dropped = [op for op in users if op not in needed and op.modules and any(v.from_parameters for v in op.inputs)]
    trained = [op for op in dropped if any(p.requires_grad for p in op.modules[-1].parameters(recurse=False))]
    if erasers:
        severity, at, why = Severity.WARNING, erasers[0].site, f"{place(subject, erasers[0])} turns it into a constant"
        fix = "check the dtype, the scale and the axis that this line works with"
    elif trained and not needed.intersection(users):
        severity, at, why = (
            Severity.WARNING,
            trained[-1].site,
            f"the result of {place(subject, trained[-1])} is never used",
        )
        fix = "add or concatenate this result to the model's features, or remove these layers"
    elif not users and _is_argument(subject, index):
        severity, at, why = Severity.NOTE, subject.step.call_site, "the model is given it, and never reads it"
        fix = "use it in forward(), or stop passing it"
    else:
        return None
    return broken(
        NAME,
        severity,
        f"{name} has no effect on the loss",
        at=at,
        fix=fix,
        related=[(subject.step.call_site, "the model is called here")],
        details=[f"with other values in {name}, the outputs and the loss stay the same", why],
        evidence={"tensor": name, "effect": effects[name]},
        picture=Picture(
            "Effect of changing each tensor",
            "",
            tuple(effects),
            tuple(min(e, 1) for e in effects.values()),
            (list(effects).index(name),),
        ),
    )


def _is_constant(operator: TracedOperator) -> bool:
    sample = operator.outputs[0].sample
    return sample is not None and len(sample) > 1 and bool(sample.min() == sample.max())


def _is_argument(subject: Subject, index: int) -> bool:
    tensor = subject.batch.tensors[index]
    arguments = (each.arguments.values for each in subject.loop.passes if each.arguments is not None)
    given = [
        item
        for each in arguments
        for group in each.values()
        for item in (group.values() if isinstance(group, dict) else group)
    ]
    return any(
        isinstance(each, torch.Tensor) and each.shape == tensor.shape and torch.equal(each.to(tensor), tensor)
        for each in given
    )
