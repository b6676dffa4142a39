"""A sample's output depends on how much padding it has.

One sample is run with the padding that it has in a real batch, and again without it. Its outputs at the real positions
may not differ. If they do, a prediction depends on which other samples share its batch, and changes when the model is
served one sample at a time. Padding to one fixed length, with no mask or lengths in the batch, draws only a note.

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
from gradsleuth.interventions.operators import TracedOperator

NAME = "model/reads-padding"

MIN_HARMFUL = 0.05  # A smaller change is of the size that dropout or 16-bit rounding makes anyway.


def perform(subject: Subject) -> Result:
    trials = padded.trials(subject)
    if isinstance(trials, CannotRun):
        raise trials
    if not trials:
        return Absent(padded.NO_PADDING)
    trial = max(trials, key=lambda each: each.change)
    if trial.change <= subject.tolerance:
        return Held(f"{trial.description()}, gave the same outputs at its real positions")
    operator = _spreading_operator(subject, trial)
    declared_by = trial.padding.declared_by
    used = trial.padded.model_inputs
    unused = trial.batch.names[declared_by] if declared_by is not None and declared_by not in used else None
    is_mask_unused = unused is not None and bool((trial.batch.tensors[declared_by or 0] >= 0).all())
    return broken(
        NAME,
        Severity.WARNING if trial.is_meant_to_be_ignored and trial.change >= MIN_HARMFUL else Severity.NOTE,
        f"the padding of {trial.name} changes the model's outputs at real positions by {percent(trial.change)}",
        at=operator.site if operator is not None else subject.step.call_site,
        fix=f"pass {unused} to the model, and leave the padded positions out wherever positions are combined"
        if is_mask_unused
        else "leave the padded positions out here: mask them, zero them, or pack the sequences by their lengths",
        related=[(subject.step.call_site, "the model is called here")],
        details=[
            f"this was measured on {trial.description()}",
            *([f"the padding first reaches real positions in {place(subject, operator)}"] if operator else []),
            *([] if trial.is_meant_to_be_ignored else ["this does no harm while every input is padded to this length"]),
        ],
        evidence={"change": trial.change, "padding": trial.cut, "operator": operator.name if operator else None},
        picture=Picture.of("Change of the output at each real position", "position", trial.changes.tolist()),
    )


def _spreading_operator(subject: Subject, trial: PaddingTrial) -> TracedOperator | None:
    """Put other values in the padding, and find the operator that carries them to a real position."""
    found, pair = trial.padding, trial.batch.rows([trial.row, trial.row])
    real = found.real[trial.row]
    view = pair.by_sample(found.index)
    where = real.logical_not().reshape(-1, *[1] * (view.ndim - 1 - found.axis)).expand(view.shape)
    try:
        result = subject.step.run(pair.altered(found.index, where, ~where), constant_draws=True, trace=True)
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
