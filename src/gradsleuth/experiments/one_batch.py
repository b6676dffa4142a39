"""The model cannot fit a few samples.

The step is repeated on a few samples of one batch, with Adam at two usual learning rates, so that the result does not
depend on the program's own optimizer or warm-up. A model that still predicts the same for all of them is reported. A
loss that levels off above its lowest possible value draws a note.

Bad:

    model[2].register_forward_hook(lambda layer, inputs, scores: 0 * scores + layer.bias)
    for x, y in batches:
        train_on(x, y)

Good:

    for x, y in batches:
        train_on(x, y)
"""

import math
import time

import torch
from torch import nn

from gradsleuth.experiments.base import CannotRun, Held, Picture, Result, Severity, Subject, broken
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.step import as_cannot_run
from gradsleuth.probes.overfit.fit import FitJudge
from gradsleuth.probes.sandbox.sandbox import Sandbox
from gradsleuth.probes.sandbox.snapshot import StateSnapshot
from gradsleuth.rules import wording

NAME = "model/cannot-overfit"
RUNS_LAST = True  # This changes the weights for good.

SAMPLES = 4
RATES = (1e-3, 1e-2)
STEPS = 100  # At each rate.
SECONDS = 15.0
VANISHED = 0.05  # A loss that falls to this share of its first value is fitted.
FALLING = 0.01  # A loss is still falling if its last fifth of steps lost this share of its whole fall.


def perform(subject: Subject) -> Result:
    subject.require_loss()
    step, whole = subject.step, subject.batch
    is_divisible = whole.size > SAMPLES and None not in whole.axes and not subject.outside_data
    batch = whole.rows(range(0, whole.size, whole.size // SAMPLES)[:SAMPLES]) if is_divisible else whole
    try:
        step.run(batch, as_written=True)
    except CannotRun:  # The program relies on its batch size.
        batch = whole
    losses = _train(subject, batch)
    span = f"the loss of {batch.size} samples went from {wording.figure(losses[0])} to {wording.figure(min(losses))}"
    span += f" in {len(losses)} steps"
    if 0 <= min(losses) <= VANISHED * losses[0]:
        return Held(span)
    if not all(map(math.isfinite, losses)):
        raise CannotRun("the loss did not stay finite at the learning rates that were tried")
    model = step.modules[0] if len(step.modules) == 1 else nn.ModuleList(step.modules)
    with as_cannot_run():
        sandbox = Sandbox(model, lambda: step.loss(batch), StateSnapshot(parameters=False))
        fit = FitJudge(sandbox, lambda: _repeatable_loss(subject, batch)).judge_thoroughly(losses[0])
    late_fall = min(losses[: 4 * len(losses) // 5 + 1]) - min(losses)
    is_falling = late_fall > FALLING * (losses[0] - min(losses)) > 0
    if fit.fitted or (is_falling and not fit.collapsed):
        return Held(span if fit.fitted else f"{span}, and was still falling")
    if fit.floor is None or fit.constant_is_best or fit.unbounded or len(losses) < len(RATES) * STEPS:
        raise CannotRun(f"{span}, and it is not known how low it can go")
    return broken(
        NAME,
        Severity.WARNING if fit.collapsed else Severity.NOTE,
        "the model predicts the same for every sample, even when trained on a few alone"
        if fit.collapsed
        else f"the loss of {batch.size} samples levels off at {wording.figure(fit.loss)}",
        at=step.call_site,
        fix="check that the inputs differ and reach the output, and look for dead or saturated units"
        if fit.collapsed
        else "check the last activation against the loss and the range of the targets",
        details=[f"{span}; the best predictions would give {wording.figure(fit.floor)}"],
        evidence={"first_loss": losses[0], "last_loss": fit.loss, "floor": fit.floor, "collapsed": fit.collapsed},
        picture=Picture.of("Loss on the same samples", "step", losses),
    )


def _repeatable_loss(subject: Subject, batch: StepBatch) -> torch.Tensor:
    torch.manual_seed(0)
    return subject.step.loss(batch)


def _train(subject: Subject, batch: StepBatch) -> list[float]:
    """Return the loss of each step. The higher rate goes on from where the lower one ends."""
    step, losses, deadline = subject.step, list[float](), time.monotonic() + SECONDS
    optimizer = torch.optim.Adam(step.parameters.values())
    for rate in (each for each in RATES for _ in range(STEPS)):
        losses.append(step.run(batch, gradients=True, as_written=True, keep_gradients=True).loss or 0.0)
        if not math.isfinite(losses[-1]) or 0 <= losses[-1] <= VANISHED * losses[0] or time.monotonic() > deadline:
            break
        for parameter in step.parameters.values():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    return losses
