"""A model that predicts the next token can see it.

If the loss's targets are the input shifted by one, the later tokens of a row are changed, and the outputs at earlier
positions may not move. A model that sees its target reaches a loss near zero in training, and cannot generate.

Bad:

    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        def forward(self, ids):
            x = self.tokens(ids)
            return self.head(nn.functional.scaled_dot_product_attention(x, x, x))
    model = Language()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in torch.randint(20, (30, 4, 13)):
        optimizer.zero_grad()
        loss_fn(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()

Good:

    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        def forward(self, ids):
            x = self.tokens(ids)
            return self.head(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    model = Language()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids in torch.randint(20, (30, 4, 13)):
        optimizer.zero_grad()
        loss_fn(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.experiments import positions
from gradsleuth.experiments.base import Absent, CannotRun, Held, Result, Severity, Subject, broken, percent, place
from gradsleuth.interventions import padding
from gradsleuth.interventions.batch import StepBatch

NAME = "model/reads-later-tokens"

MIN_TARGETS = 6  # Fewer targets can equal the next tokens by chance.
MIN_AGREEMENT = 0.9  # The rest may be end tokens or padding.


@dataclass
class _Shift:
    batch: StepBatch
    index: int
    scored: Tensor
    """For each sample and each position that has an output, whether its target is the next token."""


def perform(subject: Subject) -> Result:
    shift = _find_shift(subject)
    if shift is None:
        has_tokens = any(each.ndim == 2 and not each.is_floating_point() for each in subject.batch.tensors)
        if has_tokens and not subject.baseline.targets:
            raise CannotRun("the loss does not use PyTorch's cross entropy, so its targets could not be read")
        return Absent("the targets are not the input tokens shifted by one")
    row = int(shift.scored.sum(1).argmax())
    scored = shift.scored[row].nonzero().flatten()
    middle, length = int(scored[(len(scored) - 1) // 2]), shift.batch.by_sample(shift.index).shape[1]
    padded = next((each for each in padding.paddings(shift.batch) if each.index == shift.index), None)
    real = torch.ones(shift.batch.size, length, dtype=torch.bool) if padded is None else padded.real
    later = (torch.arange(length) > middle) & real[row]
    earlier = shift.scored[row] & (torch.arange(shift.scored.shape[1]) <= middle)
    leak = positions.measure(subject, shift.batch, shift.index, row, later, earlier, real)
    if leak.size <= subject.tolerance:
        return Held(f"changing the last {int(later.sum())} tokens of a row moved no earlier position's output")
    return broken(
        NAME,
        Severity.WARNING,
        "the model is trained to predict the next token, and can see the tokens after it",
        at=leak.operator.site if leak.operator else subject.step.call_site,
        fix="mask the later positions in attention, pad a convolution on the left only, and use one-way layers",
        related=[(subject.step.call_site, "the model is called here")],
        details=[
            f"changing the tokens after position {middle} moved the outputs up to it by {percent(leak.size)}",
            *([f"the change first reaches them in {place(subject, leak.operator)}"] if leak.operator else []),
        ],
        evidence={"change": leak.size, "operator": leak.operator.name if leak.operator else None},
        picture=leak.picture(later),
    )


def _find_shift(subject: Subject) -> _Shift | None:
    """Find an input of the model whose next tokens are the targets of a cross entropy, and whose own tokens are not."""
    batch, baseline = subject.batch, subject.baseline
    used = baseline.model_inputs
    tokens = [i for i in sorted(used) if batch.tensors[i].ndim == 2 and not batch.tensors[i].is_floating_point()]
    for index, target, axis in ((i, t, axis) for i in tokens for t in baseline.targets for axis in (0, 1)):
        ids = batch.tensors[index].movedim(axis, 0).cpu()
        samples, length = ids.shape
        if target.numel() not in (samples * length, samples * (length - 1)) or length < 3:
            continue
        targets = target.cpu().reshape(samples, -1) if axis == 0 else target.cpu().reshape(-1, samples).T
        scored = targets[:, : length - 1] >= 0
        is_next, is_own = (targets[:, : length - 1] == each for each in (ids[:, 1:], ids[:, :-1]))
        telling = scored & (ids[:, 1:] != ids[:, :-1])
        if (
            telling.sum() >= MIN_TARGETS
            and is_next[telling].float().mean() >= MIN_AGREEMENT > is_own[telling].float().mean()
        ):
            scored = torch.cat([scored & is_next, torch.zeros(samples, 1, dtype=torch.bool)], 1)
            return _Shift(batch.with_size(samples, axis), index, scored)
    return None
