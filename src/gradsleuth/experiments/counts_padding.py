"""The loss counts the padding.

One sample is run with the padding that it has in a real batch, and again without it. If its outputs are the same, its
loss and gradient must be too. A gradient that points elsewhere shows that the model is trained to predict padding,
which also makes the loss look better than it is. A loss that only shrinks is divided by a count that includes the
padding, and draws a note. So does a model that needs one fixed length, where the effect of its real padding cannot be
measured.

Bad:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(30):
        mask = torch.arange(12) < torch.randint(3, 13, (8, 1))
        ids = torch.randint(1, 20, (8, 12)) * mask
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids).transpose(1, 2), ids * 7 % 20).backward()
        optimizer.step()

Good:

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(30):
        mask = torch.arange(12) < torch.randint(3, 13, (8, 1))
        ids = torch.randint(1, 20, (8, 12)) * mask
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids).transpose(1, 2), ids * 7 % 20, ignore_index=0).backward()
        optimizer.step()
"""

import torch

from gradsleuth.experiments import padded
from gradsleuth.experiments.base import Absent, CannotRun, Held, Picture, Result, Severity, Subject, broken, percent
from gradsleuth.experiments.padded import PaddingTrial
from gradsleuth.interventions.gaps import direction_gap, gap
from gradsleuth.rules import wording

NAME = "loss/counts-padding"

MIN_HARMFUL = 0.05  # The gradient must turn by this much. A small penalty on all positions does less.


def perform(subject: Subject) -> Result:
    trials = padded.trials(subject)
    if isinstance(trials, Absent):
        return trials
    subject.require_loss()
    comparable = [each for each in trials if each.compares_loss and each.change.size <= subject.tolerance]
    if not comparable:
        if any(each.change.size > subject.tolerance for each in trials):
            raise CannotRun("the padding already changes the model's outputs")
        raise CannotRun("the step needs a sample with no padding in its batch")
    trial = max(comparable, key=_turn)
    with_padding, without = trial.padded.loss or 0.0, trial.other.loss or 0.0
    turn, loss_gap = _turn(trial), gap(torch.tensor(with_padding), torch.tensor(without))
    if max(turn, loss_gap) <= subject.tolerance:
        return Held(f"{trial.description}, gave the same loss and gradient")
    share = trial.share
    if turn > subject.tolerance:
        message = f"the loss is also computed on the padding, which is {percent(share)} of {trial.name}"
        fix = "set the targets to -100 at padded positions, pass ignore_index, or mask the loss before averaging it"
    else:
        message = f"the loss is divided by a count that includes the padding, which is {percent(share)} of {trial.name}"
        fix = "divide the masked sum by the number of real positions, so that batches count equally"
    other = "with less padding" if trial.cut else "with other values in the padding"
    terms = zip(trial.padded.terms, trial.other.terms, strict=False)
    term = max(terms, key=lambda pair: abs(pair[0][1] - pair[1][1]), default=None)
    return broken(
        NAME,
        Severity.WARNING
        if turn >= max(MIN_HARMFUL, subject.tolerance) and trial.is_meant_to_be_ignored and trial.cut
        else Severity.NOTE,
        message,
        at=term[0][0].site if term is not None else subject.step.backward_site,
        fix=fix,
        related=[(subject.step.call_site, "the model is called here")],
        details=[
            f"on {trial.description}, the loss is {wording.figure(with_padding)} and {wording.figure(without)}",
            f"the direction of the gradient differs by {percent(turn)}",
        ],
        evidence={"loss_with_padding": with_padding, "loss_without": without, "gradient_gap": turn, "padding": share},
        picture=Picture("Loss of the same samples", "", ("padded", other), (with_padding, without), (0,)),
    )


def _turn(trial: PaddingTrial) -> float:
    return direction_gap(trial.padded.gradient(), trial.other.gradient())
