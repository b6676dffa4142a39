"""The model cannot fit a few samples.

The step is repeated on a few samples of one batch, with Adam at two usual learning rates, so that the result does not
depend on the program's own optimizer or warm-up. A model that still predicts the same for all of them is reported. A
loss that levels off above its lowest possible value draws a note. A slow model is trained for 15 seconds.

Bad:

    model[2].register_forward_hook(lambda layer, inputs, scores: 0 * scores + layer.bias)
    for x, y in batches:
        train_on(x, y)

Good:

    for x, y in batches:
        train_on(x, y)
"""

import torch

from gradsleuth.experiments.base import Absent, CannotRun, Held, Picture, Result, Severity, Subject, broken
from gradsleuth.interventions.batch import StepBatch
from gradsleuth.interventions.clock import Clock
from gradsleuth.interventions.step import as_cannot_run
from gradsleuth.interventions.trials.training import descend
from gradsleuth.probes.overfit.fit import Fit, FitJudge
from gradsleuth.rules import wording

NAME = "model/cannot-overfit"
RUNS_LAST = True  # This changes the weights for good.

SAMPLES = 4
RATES = (1e-3, 1e-2)
STEPS = 100  # At each rate.
SECONDS = 15.0
VANISHED = 0.05  # A loss that falls to this share of its first value is fitted.
MIN_FALL = 0.1  # Training that ends early shows that the model learns only if the loss has lost this share of itself.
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
    for each in subject.loop.optimizers:
        each.state.clear()  # This makes room for the state of ours.
    optimizer, clock = torch.optim.Adam(step.parameters.values(), lr=RATES[0]), Clock()
    losses = _train(subject, batch, optimizer, clock, [])
    if len(losses) < 2:
        raise CannotRun("the loss did not stay finite, or its gradient could not be taken")
    if _has_vanished(losses):
        return Held(_span(batch, losses))
    early = _judge(subject, batch, losses[0], thoroughly=False)  # The higher rate may spoil the weights.
    if len(losses) == STEPS:
        optimizer.param_groups[0]["lr"] = RATES[1]
        losses = _train(subject, batch, optimizer, clock, losses)
    span, fall = _span(batch, losses), losses[0] - min(losses)
    if _has_vanished(losses):
        return Held(span)
    if len(losses) < len(RATES) * STEPS or losses[-1] - min(losses) > MIN_FALL * abs(losses[0]):
        end = "the time for it ran out" if clock.seconds > SECONDS else "a high learning rate made it diverge"
        if fall > MIN_FALL * abs(losses[0]) and not early.collapsed:
            return Held(f"{span}, when {end}")
        raise CannotRun(f"{span}, when {end}")
    fit = _judge(subject, batch, losses[0], thoroughly=True)
    is_falling = min(losses[: 4 * len(losses) // 5 + 1]) - min(losses) > FALLING * fall > 0
    if fit.fitted or (is_falling and not fit.collapsed):
        return Held(span if fit.fitted else f"{span}, and was still falling")
    if fit.unbounded and min(losses) < 0:
        return Absent(f"the loss has no lowest value, as that of a critic or a policy has none: {span}")
    if fit.floor is None or fit.constant_is_best or fit.unbounded or min(losses) < 0:
        raise CannotRun(f"{span}, and it is not known how low it can go")
    return broken(
        NAME,
        Severity.WARNING if fit.collapsed else Severity.NOTE,
        "the model predicts the same for every sample, even when trained on a few alone"
        if fit.collapsed
        else f"the loss of {_samples(batch)} levels off at {wording.figure(fit.loss)}",
        at=step.call_site,
        fix="check that the inputs differ and reach the output, and look for dead or saturated units"
        if fit.collapsed
        else "check the last activation against the loss and the range of the targets",
        details=[f"{span}; the best predictions would give {wording.figure(fit.floor)}"],
        evidence={"first_loss": losses[0], "last_loss": fit.loss, "floor": fit.floor, "collapsed": fit.collapsed},
        picture=Picture.of("Loss on the same samples", "step", losses),
    )


def _samples(batch: StepBatch) -> str:
    return f"{batch.size} samples" if batch.size > 1 and None not in batch.axes else "one batch"


def _span(batch: StepBatch, losses: list[float]) -> str:
    first, lowest = wording.figure(losses[0]), wording.figure(min(losses))
    return f"the loss of {_samples(batch)} went from {first} to {lowest} in {len(losses)} steps"


def _has_vanished(losses: list[float]) -> bool:
    return bool(losses) and 0 <= losses[-1] <= VANISHED * losses[0]


def _judge(subject: Subject, batch: StepBatch, first_loss: float, *, thoroughly: bool) -> Fit:
    step = subject.step

    def repeatable_loss() -> torch.Tensor:
        step.random_streams.restore()  # The model has been fitted under these draws.
        try:
            return step.loss(batch)
        except CannotRun as error:  # The judge expects a loss to refuse some of the predictions that it tries.
            raise RuntimeError(str(error)) from error

    with as_cannot_run():
        judge = FitJudge(step.model, repeatable_loss)
        return judge.judge_thoroughly(first_loss) if thoroughly else judge.judge_quickly(first_loss)


def _train(
    subject: Subject, batch: StepBatch, optimizer: torch.optim.Adam, clock: Clock, earlier: list[float]
) -> list[float]:
    """Return the earlier losses and that of each further step, until one vanishes or fails, or the time runs out."""
    step, losses = subject.step, list(earlier)

    def update() -> None:
        for parameter in step.parameters.values():
            parameter.grad = None if parameter.grad is None else parameter.grad.to_dense()
        optimizer.step()

    try:
        for loss in descend(step, [batch] * STEPS, update, same_draws=True):
            losses.append(loss)
            if _has_vanished(losses) or (clock.seconds > SECONDS and len(losses) > 1):
                break
    except CannotRun:  # A loss may refuse the predictions of a model that has been pushed this far.
        if not losses:
            raise
    return losses
