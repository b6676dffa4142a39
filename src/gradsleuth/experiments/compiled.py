"""The compiled step computes another loss or gradient than the eager one.

The step is run under `torch.compile` and without it, from the same random state. Where a compiler draws other random
numbers than eager mode, the compiled gradient is compared with the slope of the compiled loss instead. A difference
comes from a bug in the compiler, from one of its settings, or from Python state that was baked into the graph.

Bad:

    def careless(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = torch.sigmoid
        graph.recompile()
        return graph.forward
    squash = torch.compile(lambda scores: 3 * torch.tanh(scores), backend=careless)
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(squash(model(x)), y).backward()
        optimizer.step()

Good:

    squash = torch.compile(lambda scores: 3 * torch.tanh(scores), backend="aot_eager")
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(squash(model(x)), y).backward()
        optimizer.step()
"""

import torch

from gradsleuth.experiments.base import (
    Absent,
    CannotRun,
    Held,
    Result,
    Severity,
    Subject,
    broken,
    gradient_gaps,
    percent,
)
from gradsleuth.interventions import eager
from gradsleuth.interventions.gaps import gap
from gradsleuth.interventions.slope import measured_slope
from gradsleuth.rules import wording

NAME = "kernel/compile-changes-result"
RUNS_LAST = True  # Compiling may take minutes.

MIN_WRONG = 0.02  # Fused kernels sum in another order, so a smaller difference is no proof.
SLOPE_PRECISION = 0.03


def perform(subject: Subject) -> Result:
    if not eager.compiled_at:
        return Absent("the program does not call torch.compile")
    subject.require_loss()
    plain = subject.step.run(gradients=True, as_written=True)
    with eager.compiling():
        subject.step.run(as_written=True)  # Compiling may itself draw random numbers.
        compiled = subject.step.run(gradients=True, as_written=True)
    limit = max(subject.tolerance * (3 if subject.is_half else 1), MIN_WRONG)
    loss_gap, gradient_gap = (
        gap(torch.tensor(plain.loss), torch.tensor(compiled.loss)),
        gap(plain.gradient(), compiled.gradient()),
    )
    if max(loss_gap, gradient_gap) <= limit:
        return Held(
            f"compiled and eager agree: the loss to {percent(loss_gap)}, and the gradient to {percent(gradient_gap)}"
        )
    random = [each for each in subject.baseline.operators if each.is_random]
    losses = f"the loss is {wording.figure(compiled.loss)} compiled and {wording.figure(plain.loss)} in eager mode"
    details = [f"{losses}, and the gradients differ by {percent(gradient_gap)}"]
    if random and loss_gap > 1e-5:
        with eager.compiling():
            slope = measured_slope(subject.step)
        if abs(slope - 1) <= SLOPE_PRECISION:
            return Held("the compiled step draws other random numbers, and its gradient is the slope of its loss")
        if subject.is_half or abs(measured_slope(subject.step) - 1) > SLOPE_PRECISION / 3:
            raise CannotRun(
                "the compiled step draws other random numbers, and the slope of its loss cannot be measured"
            )
        details = [
            f"along its own gradient, the compiled loss changes by {percent(slope)} of what that gradient predicts"
        ]
    is_backward = bool(random) or loss_gap <= limit
    if is_backward and random:
        details.append("the step draws random numbers, which the compiled backward pass may draw again")
    return broken(
        NAME,
        Severity.WARNING,
        "the compiled gradient does not belong to the loss"
        if is_backward
        else "the compiled step computes another loss",
        at=eager.compiled_at[0],
        fix="train without torch.compile to confirm this; then return the compiler's settings to their defaults, or "
        "exclude the first wrong layer with torch.compiler.disable",
        related=[
            (subject.step.call_site, "the model is called here"),
            (random[0].site if random else None, "random numbers are drawn here"),
        ],
        details=details,
        evidence={"loss_gap": loss_gap, "gradient_gap": gradient_gap},
        picture=gradient_gaps(plain, compiled),
    )
