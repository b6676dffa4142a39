"""The gradient does not predict how the loss changes.

This is `gradsleuth.check_gradients()` on the program's own step. The weights are moved a little along the gradient
and along a random direction, in float64 where the model allows, and the loss must change as the gradient says. A
difference is traced to the custom backward that causes it. Stop-gradients and straight-through estimators differ on
purpose, and are not reported, and a backward that only scales the gradient draws a note. A large model is tested
along its gradient only, in its own precision.

Bad:

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()
        @staticmethod
        def backward(ctx, gradient):
            return -gradient * ctx.saved_tensors[0].cos()
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(Sine.apply(model(x)), y).backward()
        optimizer.step()

Good:

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()
        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos()
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(Sine.apply(model(x)), y).backward()
        optimizer.step()
"""

import dataclasses

from gradsleuth.api import gradients
from gradsleuth.experiments.base import CannotRun, Held, Picture, Result, Severity, Subject, percent
from gradsleuth.facts.findings import Finding
from gradsleuth.interventions import ranks
from gradsleuth.interventions.slope import measured_slope

NAME = "gradient/finite-differences"
RUNS_LAST = True

MAX_ELEMENTS = 10_000_000  # A larger model would need too much memory for copies in float64,
MAX_SECONDS = 0.1  # and a slower one too much time for the hundred or so passes.
SLOPE_PRECISION = 0.03


def perform(subject: Subject) -> Result:
    subject.require_loss()
    step = subject.step
    if sum(each.numel() for each in step.model.parameters()) > MAX_ELEMENTS or step.seconds > MAX_SECONDS:
        slope = measured_slope(step)
        if not abs(slope - 1) <= (subject.tolerance * 3 if subject.is_half else SLOPE_PRECISION):
            raise CannotRun(
                f"along its gradient the loss changes by {percent(slope)} of the prediction, which rounding or a "
                "stop-gradient can explain; gradsleuth.check_gradients() looks closer"
            )
        return Held(f"a small step along the gradient changed the loss by {percent(slope)} of the prediction")
    collectives = ranks.answered.total()
    try:
        findings = gradients.check(step.model, step.loss)
    except ValueError as error:  # The model is sharded, or has no trainable parameters of its own.
        raise CannotRun(str(error)) from error
    if wrong := [each for each in findings if each.severity is not Severity.NOTE]:
        if ranks.answered.total() > collectives:  # Their stand-ins move with these weights, and have no gradient.
            raise CannotRun("the loss depends on other ranks, whose part of the gradient one rank alone does not get")
        return [_judged(each) for each in wrong]
    if unchecked := [each for each in findings if each.evidence.get("checked") is False]:
        raise CannotRun(unchecked[0].message.removeprefix("the gradients could not be checked: "))
    lines = sorted({each.location.line for each in findings if each.location is not None})
    on_purpose = f", apart from what line {lines[0]} changes on purpose" if lines else ""
    return Held(f"the gradients of {len(step.parameters)} parameter tensors predict the change of the loss{on_purpose}")


def _judged(finding: Finding) -> Finding:
    """A custom backward that only scales the true gradient may do so on purpose, as centre loss does."""
    predicted, measured = finding.evidence.get("predicted"), finding.evidence.get("measured")
    if not (isinstance(predicted, float) and isinstance(measured, float)):
        return finding
    is_scaled = "function" in finding.evidence and predicted * measured > 0
    picture = Picture("Change of the loss", "", ("predicted", "measured"), (predicted, measured), (0,))
    return dataclasses.replace(finding, severity=Severity.NOTE if is_scaled else finding.severity, picture=picture)
