"""A model that predicts the next token can see it.

If the loss's targets are the input shifted by one, the later tokens of a row are changed, and the outputs at earlier
positions may not move. A model that sees its target reaches a loss near zero in training, and cannot generate.
The steps of a time series count as tokens. An autoencoder, and a router that lets tokens compete for an expert, read
later tokens by design, and draw a note.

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

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.experiments import positions
from gradsleuth.experiments.base import (
    NO_DATA,
    Absent,
    CannotRun,
    Held,
    Result,
    Severity,
    Subject,
    broken,
    percent,
    place,
)
from gradsleuth.interventions import operators, padding
from gradsleuth.interventions.batch import StepBatch, is_mask
from gradsleuth.interventions.operators import TracedOperator

NAME = "model/reads-later-tokens"

MIN_TARGETS = 6  # Fewer targets can equal the next tokens by chance.
MIN_AGREEMENT = 0.9  # The rest may be end tokens or padding.
EARLY = 2  # Attention gives one leaked token the most weight among the first few.
MAX_TARGETS = 8  # The last tensors of a pass that are compared with predictions are tried as targets.
_ROUTING = ("cumsum", "topk", "sort", "nonzero")


@dataclass
class Shift:
    batch: StepBatch
    index: int
    scored: Tensor
    """For each sample and each position that has an output, whether its target is the next token."""
    has_copy: bool = False
    """Another input holds the same tokens, as the source of a copying task does."""


def perform(subject: Subject) -> Result:
    if subject.only_draws:
        return NO_DATA
    shift = find_shift(subject)
    if shift is None:
        subject.main_input()
        inputs = (subject.batch.tensors[index] for index in subject.baseline.model_inputs)
        if any(each.ndim == 2 and not each.is_floating_point() for each in inputs) and not _targets(subject):
            raise CannotRun("the targets of the loss could not be read")
        return Absent("the targets are not the input shifted by one")
    padded = padding.padding_of(shift.batch, shift.index)
    real = torch.ones_like(shift.scored) if padded is None or padded.axis != 1 else padded.real
    with_real_target = shift.scored & real & real.roll(-1, 1)
    row = int(with_real_target.sum(1).argmax())
    scored, places = with_real_target[row].nonzero().flatten(), torch.arange(shift.scored.shape[1])
    if not len(scored):
        raise CannotRun("no sample has a real token after one that is scored")
    half = (len(scored) - 1) // 2
    for middle in dict.fromkeys((int(scored[min(EARLY, half)]), int(scored[half]))):
        later, earlier = (places > middle) & real[row], shift.scored[row] & (places <= middle)
        leak = positions.measure(subject, shift.batch, shift.index, row, later, earlier, real)
        if leak.size > subject.tolerance:
            break
    else:
        return Held(f"changing the last {int(later.sum())} tokens of a row moved no earlier position's output")
    return broken(
        NAME,
        Severity.NOTE if _may_be_meant(subject, shift, leak.operator) else Severity.WARNING,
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


def _may_be_meant(subject: Subject, shift: Shift, operator: TracedOperator | None) -> bool:
    """Return whether tokens compete in a router, or the whole sequence is encoded apart from the decoder's input."""
    if operator is not None and operator.name in _ROUTING:
        return True
    needed = operators.leading_to(*(each.traced for each in subject.baseline.outputs))
    has_latent = any(each.is_random and each.name.startswith(("randn", "normal")) for each in needed)
    lookups = sum(each.name == "embedding" and each.outputs[0].batch == {shift.index} for each in needed)
    return has_latent or lookups > 1 or shift.has_copy


def find_shift(subject: Subject) -> Shift | None:
    """Find an input of the model whose next steps are the targets of the loss, and whose own steps are not."""
    batch, targets = subject.batch, _targets(subject)
    inputs = ((index, batch.tensors[index]) for index in sorted(subject.baseline.model_inputs))
    sequences = [index for index, each in inputs if each.ndim in (2, 3) and not (is_mask(each) or _is_labels(each))]
    found = [shift for index in sequences if (shift := next(_shifts(batch, index, targets), None))]
    # Of a source and a decoder's input, the latter is the shorter, or else comes last.
    shift = min(reversed(found), key=lambda each: each.scored.shape[1], default=None)
    return shift and dataclasses.replace(shift, has_copy=len(found) > 1)


def _is_labels(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and bool((tensor < 0).any())


def _shifts(batch: StepBatch, index: int, targets: list[Tensor]) -> Iterator[Shift]:
    for axis in (0, 1):
        steps = batch.tensors[index].detach().movedim(axis, 0).cpu()
        samples, length = steps.shape[:2]
        steps, sized = steps.reshape(samples, length, -1), batch.with_size(samples, axis)
        for grid, scored in (each for target in targets if length > 2 for each in _layouts(target, sized, index)):
            # A forecast may be of any one feature of the input.
            is_next, is_own = (grid[:, : length - 1, None] == each for each in (steps[:, 1:], steps[:, :-1]))
            telling = scored[:, : length - 1, None] & (steps[:, 1:] != steps[:, :-1])
            counts, hits = telling.sum((0, 1)), (is_next & telling).sum((0, 1))
            fits = (counts >= MIN_TARGETS) & (hits >= MIN_AGREEMENT * counts) & (hits > (is_own & telling).sum((0, 1)))
            if fits.any():
                scored = scored[:, : length - 1] & is_next[..., int(fits.int().argmax())]
                yield Shift(sized, index, torch.nn.functional.pad(scored, (0, 1)))


def _targets(subject: Subject) -> list[Tensor]:
    return [each.target for each in subject.baseline.operators if each.target is not None][-MAX_TARGETS:]


def _layouts(target: Tensor, batch: StepBatch, index: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each way to read a target as [samples, positions], with a mask of the positions that are scored."""
    samples, length = batch.by_sample(index).shape[:2]
    if target.ndim > 1 and target.numel() not in (samples * length, samples * (length - 1)):
        target = target[..., 0]
    if target.numel() in (samples * length, samples * (length - 1)):
        for grid in (target.reshape(samples, -1), target.reshape(-1, samples).T):
            yield grid, torch.ones_like(grid, dtype=torch.bool) if grid.is_floating_point() else grid >= 0
    elif target.ndim == 1:  # The program has picked out the targets that count.
        views = [view for i in range(len(batch.tensors)) if (view := batch.by_sample(i).cpu()).ndim == 2]
        masks = [each for view in views if len(view) == samples for each in (view > 0, view >= 0)]
        masks += [each.real for each in padding.paddings(batch)]
        for kept in (part for mask in masks for part in (mask, mask[:, 1:])):
            if kept.shape[1] in (length, length - 1) and int(kept.sum()) == len(target):
                yield target.new_zeros(kept.shape).masked_scatter(kept, target), kept
