"""A sample's output depends on how much padding it has.

One sample is run with the padding that it has in a real batch, and again without it. Its outputs at the real positions
may not differ. If they do, a prediction depends on which other samples share its batch, and changes when the model is
served one sample at a time. Padding to one fixed length, with no mask or lengths in the batch, draws only a note.

Where the padding cannot be cut off, more is added. Where the model needs one fixed length, the padding is given other
values, and attention that reads them is reported.

Bad:

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        def forward(self, ids, mask):
            return self.head(self.tokens(ids).sum(1) / mask.sum(1, keepdim=True))
    model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(30):
        mask = torch.arange(12) < torch.randint(3, 13, (8, 1))
        ids = torch.randint(1, 20, (8, 12)) * mask
        optimizer.zero_grad()
        loss_fn(model(ids, mask), ids[:, 0] % 3).backward()
        optimizer.step()

Good:

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        def forward(self, ids, mask):
            return self.head((self.tokens(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
    model = Classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(30):
        mask = torch.arange(12) < torch.randint(3, 13, (8, 1))
        ids = torch.randint(1, 20, (8, 12)) * mask
        optimizer.zero_grad()
        loss_fn(model(ids, mask), ids[:, 0] % 3).backward()
        optimizer.step()
"""

import functools

from torch import nn

from gradsleuth.experiments import padded, positions
from gradsleuth.experiments.base import (
    Absent,
    CannotRun,
    Held,
    Picture,
    Result,
    Severity,
    Subject,
    broken,
    percent,
    place,
)
from gradsleuth.experiments.padded import PaddingTrial
from gradsleuth.interventions import operators
from gradsleuth.interventions.gaps import gap
from gradsleuth.interventions.operators import TracedOperator

NAME = "model/reads-padding"

MIN_HARMFUL = 0.05  # A smaller change is of the size that dropout or 16-bit rounding makes anyway.
MIN_HARMFUL_RESAMPLED = 0.25  # A subsampled mask is often a position too long, which changes less than this.


def perform(subject: Subject) -> Result:
    trials = padded.trials(subject)
    if isinstance(trials, Absent):
        return trials
    trial = max(trials, key=lambda each: each.change.size)
    change = trial.change.size
    if change <= subject.tolerance:
        return Held(f"{trial.description}, gave the same outputs at its real positions")
    operator = _spreading_operator(subject, trial) or _first_difference(subject, trial)
    if not trial.cut and not _is_attention(operator):
        raise CannotRun("the model needs one length, and may rely on the value with which its input is padded")
    harmful = MIN_HARMFUL_RESAMPLED if trial.change.is_resampled else MIN_HARMFUL
    return broken(
        NAME,
        Severity.WARNING if trial.is_meant_to_be_ignored and change >= harmful else Severity.NOTE,
        f"the padding of {trial.name} changes the model's outputs at real positions by {percent(change)}",
        at=operator.site if operator is not None else subject.step.call_site,
        fix=_fix(trial, operator),
        related=[(subject.step.call_site, "the model is called here")],
        details=[
            f"this was measured on {trial.description}",
            *([f"the padding first reaches real positions in {place(subject, operator)}"] if operator else []),
            *([] if trial.is_meant_to_be_ignored else ["this does no harm while every input is padded to this length"]),
        ],
        evidence={"change": change, "padding": trial.cut, "operator": operator.name if operator else None},
        picture=Picture.of("Change of the output at each real position", "position", trial.change.by_position.tolist()),
    )


def _fix(trial: PaddingTrial, operator: TracedOperator | None) -> str:
    mask = trial.padding.declared_by
    if mask is not None and bool((trial.batch.tensors[mask] >= 0).all()):
        name = trial.batch.names[mask]
        if mask not in trial.padded.model_inputs:
            return f"pass {name} to the model, and leave the padded positions out wherever positions are combined"
        if operator is not None and _is_attention(operator):
            if mask not in operator.outputs[0].batch:
                return f"give {name} to this attention, which does not get it"
            return (
                f"check the polarity and dtype of {name} here: True hides a position in key_padding_mask and "
                "masked_fill, True keeps it in scaled_dot_product_attention, and a float mask is added to the scores"
            )
    return "leave the padded positions out here: mask them, zero them, or pack the sequences by their lengths"


def _is_attention(operator: TracedOperator | None) -> bool:
    return operator is not None and (
        "attention" in operator.name
        or operator.name in ("_softmax", "_safe_softmax")
        or any(isinstance(each, nn.MultiheadAttention) for each in operator.modules)
    )


def _first_difference(subject: Subject, trial: PaddingTrial) -> TracedOperator | None:
    """Return the first operator whose result at the real positions depends on the amount of padding."""
    found = trial.padding
    if not (trial.cut and trial.compares_loss):
        return None
    pairs = operators.counterparts(trial.padded.operators, trial.other.operators, any_shape=True)
    needed = operators.leading_to(*(each.traced for each in trial.padded.outputs))
    count = int(found.real.sum(1).min()) - 1
    real = slice(-count, None) if found.on_left else slice(count)
    for operator in sorted(needed, key=lambda each: each.index):
        long = operator.outputs[0]
        if (short := pairs.get(long)) is None or not (long.from_parameters and long.sums and short.sums):
            continue
        axes = [axis for axis, (a, b) in enumerate(zip(long.shape, short.shape, strict=True)) if a != b]
        if not axes and operators.value_gap(long, short) > subject.tolerance:
            return operator
        if len(axes) == 1 and long.shape[axes[0]] - short.shape[axes[0]] == trial.cut:
            first, second = long.sums[axes[0]], short.sums[axes[0]]
            if first is not None and second is not None and gap(first[:, real], second[:, real]) > subject.tolerance:
                return operator
    return None


def _spreading_operator(subject: Subject, trial: PaddingTrial) -> TracedOperator | None:
    """Put other values in the padding, and find the operator that carries them to a real position."""
    found = trial.padding
    if padded.is_found_by_value(found, *(each.traced for each in trial.padded.outputs)):
        return None  # With other values, the padding would no longer be padding.
    real = found.real[found.real.sum(1).argmin()]
    where = ~found.real & (found.real == real).all(1, keepdim=True)
    try:
        result = subject.step.run(found.altered(trial.batch, where, found.real), constant_draws=True, trace=True)
    except CannotRun:
        return None
    pairs = operators.counterparts(trial.padded.operators, result.operators)
    for allowed in (~real, ~real[:-1]):
        is_confined = functools.partial(positions.is_within, allowed)
        outputs = (each.traced for each in trial.padded.outputs if each.traced is not None)
        spreading = (
            operators.spreading_operator(each, pairs, is_confined, subject.slice_tolerance) for each in outputs
        )
        operator = next(filter(None, spreading), None)
        if operator is not None and (operator.modules or allowed.shape != real.shape):
            return operator
    return None
