"""The update depends on how its samples are split into micro-batches.

Two micro-batches of one accumulation window are run apart, as the loop runs them, and then as one batch. The gradients
must point the same way. If each micro-batch is averaged over its own tokens, they do not: a token in a short
micro-batch counts for more than one in a long micro-batch. A loss that weighs each sequence equally on purpose gives
the same gradient both ways, and is not reported.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        window = [torch.randint(20, (1, length)) for length in (4, 30)]
        for ids, labels in [(each, each * 7 % 20) for each in window]:
            (loss_fn(model(ids).transpose(1, 2), labels) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        window = [torch.randint(20, (1, length)) for length in (4, 30)]
        for ids, labels in [(each, each * 7 % 20) for each in window]:
            (loss_fn(model(ids).transpose(1, 2), labels) * (labels >= 0).sum() / 34).backward()
        optimizer.step()
        optimizer.zero_grad()
"""

import itertools

import torch
from torch import Tensor

from gradsleuth.experiments.base import Absent, CannotRun, Held, Picture, Result, Severity, Subject, broken, percent
from gradsleuth.interventions import padding
from gradsleuth.interventions.batch import StepBatch, is_mask
from gradsleuth.interventions.gaps import direction_gap
from gradsleuth.interventions.step import StepResult

NAME = "loss/depends-on-accumulation"

MIN_UNEQUAL = 1.1  # Tokens whose weights differ by less are treated alike.
MIN_HARMFUL = 2.0  # From this ratio of the weights, a warning is given.
IGNORED = -100


def perform(subject: Subject) -> Result:
    if subject.loop.window < 2:
        return Absent("each update comes from one backward pass of this loss")
    subject.require_loss()
    subject.require_whole_rows()
    windows = [[batch for _, batch in group] for _, group in itertools.groupby(subject.batches, lambda each: each[0])]
    window = max(windows, key=lambda batches: (len(batches) > 1, _range(batches)))
    if len(window) < 2:
        raise CannotRun("the run was too short to see two micro-batches of one update")
    small, large = min(window, key=_targets_per_sample), max(reversed(window), key=_targets_per_sample)
    # Half of each needs no more memory together. The variables of each micro-batch stay as the loop had them.
    rows = range(max(min(small.size, large.size) // (2 if subject.step.seconds > 0.2 else 1), 1))
    parts = [each.rows(rows) for each in (small, large)]
    apart = [_run(subject, each) for each in parts]
    whole = _run(subject, _merged(subject, parts))
    both = torch.stack([each.gradient() for each in apart], 1)
    turn = direction_gap(both.sum(1), whole.gradient())
    if turn <= subject.tolerance:
        return Held(f"two of the {subject.loop.window} micro-batches of an update gave the same gradient as one batch")
    weights = torch.linalg.lstsq(both, whole.gradient()[:, None]).solution[:, 0]
    if direction_gap(both @ weights, whole.gradient()) > subject.tolerance or weights.min() <= 0:
        raise CannotRun("the loss of one batch is not made of its samples' losses, or the padding changes it")
    ratio = float(weights.max() / weights.min())
    if ratio < MIN_UNEQUAL:
        return Held(f"the targets of two micro-batches have the same weight, to within {percent(ratio - 1)}")
    term = max(apart[0].terms, key=lambda each: abs(each[1]), default=None)
    return broken(
        NAME,
        Severity.WARNING if ratio >= MIN_HARMFUL else Severity.NOTE,
        f"each micro-batch is averaged over its own targets, "
        f"so a target in one counts {ratio:.3g} times as much as in another",
        at=term[0].site if term is not None else subject.step.backward_site,
        fix="sum the loss over the targets, and divide by the number of targets in the whole accumulation window",
        related=[(subject.step.backward_site, f"{subject.loop.window} backward passes here make one update")],
        details=[f"two micro-batches of one update give a gradient that is {percent(turn)} from theirs as one batch"],
        evidence={"weight_ratio": ratio, "gradient_gap": turn, "window": subject.loop.window},
        picture=Picture(
            "Weight of one target",
            "",
            ("short micro-batch", "long micro-batch"),
            tuple((weights.max() / weights).tolist()),
            (0,),
        ),
    )


def _run(subject: Subject, batch: StepBatch) -> StepResult:
    result = subject.step.run(batch, gradients=True, trace=True, constant_draws=True)
    if result.uncontrolled:
        raise CannotRun(f"the step draws from {result.uncontrolled}, whose result may depend on the split")
    return result


def _targets_per_sample(batch: StepBatch) -> float:
    """Estimate how many targets a sample has, from ignored labels, masks, padding or the length of the rows."""
    labels = [each for each in batch.tensors if _has_ignored(each)]
    masks = [each for each in batch.tensors if each.ndim > 1 and is_mask(each) and each.any()]
    real = masks + [each.real for each in padding.paddings(batch)]
    counts = [int((each >= 0).sum()) for each in labels] or [int(each.sum()) for each in real]
    return min(counts or [max((each.numel() for each in batch.tensors), default=1)]) / max(batch.size, 1)


def _range(window: list[StepBatch]) -> float:
    counts = [_targets_per_sample(each) for each in window]
    return max(counts) / max(min(counts), 1)


def _has_ignored(tensor: Tensor) -> bool:
    return (
        not tensor.is_floating_point()
        and tensor.dtype is not torch.bool
        and tensor.ndim > 1
        and bool((tensor < 0).any())
    )


def _merged(subject: Subject, parts: list[StepBatch]) -> StepBatch:
    """Return the micro-batches as one batch. The shorter is padded on the right, as the program itself would."""
    tensors = []
    for index, axis in enumerate(parts[0].axes):
        views = [each.by_sample(index) for each in parts]
        shape = [max(sizes) for sizes in zip(*(view.shape for view in views), strict=True)]
        fill = _fill(subject, index)
        amounts = [
            [n for size, own in zip(shape[:0:-1], view.shape[:0:-1], strict=True) for n in (0, size - own)]
            for view in views
        ]
        filled = [torch.nn.functional.pad(view, each, value=fill) for view, each in zip(views, amounts, strict=True)]
        tensors.append(torch.cat(filled).movedim(0, axis or 0).contiguous())
    return parts[1].with_tensors(tensors)


def _fill(subject: Subject, index: int) -> float:
    """Return what a tensor is padded with in the loop's batches. Otherwise labels get -100, and all else 0."""
    for _, batch in subject.batches:
        view = batch.by_sample(index)
        if _has_ignored(view):
            return float(view.min())
        for each in padding.paddings(batch):
            if view.shape[:2] == each.real.shape and len(filling := view.cpu()[~each.real].unique()) == 1:
                return float(filling)
    used = subject.baseline.model_inputs
    return (
        IGNORED
        if index not in used and subject.batch.tensors[index].dtype is torch.int64 and subject.baseline.targets
        else 0
    )
