"""Samples that are packed into one row read each other.

Where the position ids of a row start again, the row holds several samples. The tokens of the first are changed, and
the outputs of the later ones may not move. Documents that are simply concatenated, with no restart, are not tested.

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

import torch
from torch import Tensor

from gradsleuth.experiments import positions
from gradsleuth.experiments.base import Absent, Held, Result, Severity, Subject, broken, percent, place
from gradsleuth.interventions.batch import StepBatch, is_positions

NAME = "model/reads-other-segments"


def perform(subject: Subject) -> Result:
    index = subject.main_input()
    made_in_the_step = [(tensor, "an argument of the model") for tensor, _ in subject.arguments]
    for batch in (subject.batch, *(each for _, each in subject.batches)):
        if (found := _first_segment(batch, index, made_in_the_step if batch is subject.batch else [])) is not None:
            break
    else:
        return Absent("no row of the batch has position ids that start again")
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
            f"{name} starts again at position {int(first.sum())}, so a new sample begins there",
            f"changing the first sample moved the later samples' outputs by {percent(leak.size)}",
            *([f"the change first reaches them in {place(subject, leak.operator)}"] if leak.operator else []),
        ],
        evidence={"change": leak.size, "operator": leak.operator.name if leak.operator else None},
        picture=leak.picture(first),
    )


def _first_segment(
    batch: StepBatch, index: int, more: list[tuple[Tensor, str]]
) -> tuple[str, int, Tensor, Tensor] | None:
    """Return the name of the position ids, a packed row, and masks of its first sample and of its later ones."""
    tokens = batch.by_sample(index)
    others = [(batch.by_sample(i), name) for i, name in enumerate(batch.names)] + more
    counting = [(each, name) for each, name in others if each.shape == tokens.shape[:2] and is_positions(each)]
    for positions_of_rows, name in counting[:1]:
        for row, ids in enumerate(positions_of_rows.cpu()):
            restarts = ((ids[1:-1] == 0) & (ids[:-2] > 0) & (ids[2:] == 1)).nonzero().flatten() + 1
            if len(restarts) and not positions_of_rows.equal(tokens):
                first = torch.arange(len(ids)) < restarts[0]
                return name, row, first, ~first & ((ids > 0) | (ids.roll(-1) == 1))
    return None
