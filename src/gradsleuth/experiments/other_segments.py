"""Samples that are packed into one row read each other.

A row holds several samples if its position ids start again, if the batch has cumulative lengths such as `cu_seqlens`,
or if a language model's batch numbers three or more segments. The tokens of the first sample are changed, and the
outputs of the later ones may not move. Documents that are simply concatenated are not tested, and neither are grids
or pairs whose parts the model tells apart by an embedding.

Bad:

    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places, self.head = nn.Embedding(20, 8), nn.Embedding(4, 8), nn.Linear(8, 3)
        def forward(self, ids, positions):
            x = self.tokens(ids) + self.places(positions)
            return self.head(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    model = Packed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in torch.randint(20, (30, 2, 12)):
        positions = (torch.arange(12) % 4).repeat(2, 1)
        optimizer.zero_grad()
        loss_fn(model(ids, positions).flatten(0, 1), ids.flatten() % 3).backward()
        optimizer.step()

Good:

    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places, self.head = nn.Embedding(20, 8), nn.Embedding(4, 8), nn.Linear(8, 3)
        def forward(self, ids, positions):
            x, sample = self.tokens(ids) + self.places(positions), (positions == 0).cumsum(1)
            mask = (sample[:, :, None] == sample[:, None]).tril()
            return self.head(nn.functional.scaled_dot_product_attention(x, x, x, mask))
    model = Packed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in torch.randint(20, (30, 2, 12)):
        positions = (torch.arange(12) % 4).repeat(2, 1)
        optimizer.zero_grad()
        loss_fn(model(ids, positions).flatten(0, 1), ids.flatten() % 3).backward()
        optimizer.step()
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradsleuth.experiments import later_tokens, positions
from gradsleuth.experiments.base import NO_DATA, Absent, Held, Result, Severity, Subject, broken, percent, place
from gradsleuth.interventions import operators
from gradsleuth.interventions.batch import StepBatch, is_positions

NAME = "model/reads-other-segments"

MIN_SEGMENTS = 3  # Two numbered segments are usually a pair that is meant to be read together.
MIN_SEGMENT_LENGTH = 3  # On average. Numbers that rise faster are data, such as sorted tokens.


def perform(subject: Subject) -> Result:
    if subject.only_draws:
        return NO_DATA
    index = subject.main_input()
    made_in_the_step = [(tensor, "an argument of the model") for tensor, _ in subject.arguments]
    for batch in (subject.batch, *(each for _, each in subject.batches)):
        found = next(_packed_rows(subject, batch, index, made_in_the_step if batch is subject.batch else []), None)
        if found is not None:
            break
    else:
        return Absent("no position ids, segment ids or cumulative lengths mark several samples in a row")
    name, row, first, later = found
    leak = positions.measure(subject, batch, index, row, first, later, None)
    if leak.size <= subject.tolerance:
        return Held(f"changing the first sample of a packed row moved none of the {int(later.sum())} later positions")
    return broken(
        NAME,
        Severity.WARNING,
        "the samples that are packed into one row read each other",
        at=leak.operator.site if leak.operator else subject.step.call_site,
        fix="give attention a mask that keeps each sample to itself; with Transformers, pass position_ids and no "
        "attention_mask, since a mask of ones switches that off",
        related=[(subject.step.call_site, "the model is called here")],
        details=[
            f"according to {name}, a new sample begins at position {int(first.sum())}",
            f"changing the first sample moved the later samples' outputs by {percent(leak.size)}",
            *([f"the change first reaches them in {place(subject, leak.operator)}"] if leak.operator else []),
        ],
        evidence={"change": leak.size, "operator": leak.operator.name if leak.operator else None},
        picture=leak.picture(first),
    )


def _packed_rows(
    subject: Subject, batch: StepBatch, index: int, more: list[tuple[Tensor, str]]
) -> Iterator[tuple[str, int, Tensor, Tensor]]:
    """Yield the name of what marks the samples, a packed row, and masks of its first sample and of its later ones."""
    tokens = batch.by_sample(index).cpu()
    if tokens.ndim < 2:
        return
    views = [batch.by_sample(i).cpu() for i in range(len(batch.tensors))]
    embedded = [
        view
        for i, view in enumerate(views)
        if i != index and view.shape == tokens.shape[:2] and operators.is_looked_up(i, subject.baseline.operators)
    ]
    for marks, name in [*zip(views, batch.names, strict=True), *((each.cpu(), name) for each, name in more)]:
        if marks.is_floating_point() or marks.dtype is torch.bool or marks.equal(tokens):
            continue
        for row, start, real in _second_samples(subject, marks, tokens):
            first = torch.arange(len(real)) < start
            if not any(
                (each[row, :start] == each[row, 0]).all() and each[row, start] != each[row, 0] for each in embedded
            ):
                yield name, row, first, real & ~first


def _second_samples(subject: Subject, marks: Tensor, tokens: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """Yield each packed row, the position at which its second sample begins, and a mask of its real positions."""
    length = tokens.shape[1]
    if marks.shape == tokens.shape[:2] and is_positions(marks):
        for row, ids in enumerate(marks):
            restarts = ((ids[1:-1] == 0) & (ids[:-2] > 0) & (ids[2:] == 1)).nonzero().flatten() + 1
            is_grid = tokens.is_floating_point() and len(restarts) > 0 and ids.equal(ids.roll(int(restarts[0])))
            if len(restarts) and not is_grid:
                yield row, int(restarts[0]), (ids > 0) | (ids.roll(-1) == 1)
    elif marks.shape == tokens.shape[:2]:
        real = marks >= marks.cummax(1).values  # Padding has a lower number than the last sample.
        steps = marks.diff() * real[:, 1:]
        counts = steps.sum(1) + 1
        is_numbered = (marks[:, 0] <= 1).all() and (steps <= 1).all() and (real[:, 1:] <= real[:, :-1]).all()
        if (
            is_numbered
            and counts.max() >= MIN_SEGMENTS
            and counts.sum() <= real.sum() / MIN_SEGMENT_LENGTH
            and later_tokens.find_shift(subject)
        ):
            row = int(counts.argmax())
            yield row, int(steps[row].argmax()) + 1, real[row]
    elif marks.squeeze().ndim == 1 and tokens.ndim == 2 and not tokens.is_floating_point():
        ends = marks.flatten().tolist()
        is_cumulative = len(ends) > 2 and ends[0] == 0 and ends == sorted(set(ends))
        if is_cumulative and ends[-1] in (length, tokens.numel()) and ends[1] < length and len(ends) != len(tokens):
            yield 0, ends[1], torch.ones(length, dtype=torch.bool)
