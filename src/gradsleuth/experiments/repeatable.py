"""The same batch gives another result from the same state.

The step is run twice, with the weights, the buffers and the random generators of PyTorch, NumPy and Python put back in
between. A difference comes from an operator that is not deterministic, from a generator of the program's own, or from
state outside the model. It makes a run impossible to repeat, and it is the noise floor of every other experiment.

Bad:

    import random
    source = random.SystemRandom()
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x * source.uniform(0.5, 1.5)), y).backward()
        optimizer.step()

Good:

    import random
    for x, y in batches:
        optimizer.zero_grad()
        loss_fn(model(x * random.uniform(0.5, 1.5)), y).backward()
        optimizer.step()
"""

from gradsleuth.experiments.base import Held, Result, Severity, Subject, broken, percent, place
from gradsleuth.interventions import operators

NAME = "numerics/not-repeatable"


def perform(subject: Subject) -> Result:
    if not subject.noise:
        return Held("two passes on one batch gave the same outputs and loss, bit for bit")
    pairs = operators.counterparts(subject.baseline.operators, subject.repeated.operators)
    results = ((each, value) for each in subject.baseline.operators for value in each.outputs)
    first = next((each for each, value in results if value in pairs and operators.value_gap(value, pairs[value])), None)
    if first is not None and first.is_random:
        cause, fix = "it draws from a generator of its own", "seed that generator, and save its state with the model's"
    elif subject.noise < 1e-4:
        cause, fix = "its kernel is not deterministic", "call torch.use_deterministic_algorithms(True) to repeat a run"
    else:
        cause = "it is given a value from outside the model and the seeded generators"
        fix = "draw random numbers from a seeded generator, and keep state that changes in a buffer of the model"
    return broken(
        NAME,
        Severity.NOTE,
        f"two passes on the same batch, from the same state, differ by {percent(subject.noise)}",
        at=first.site if first is not None else subject.step.call_site,
        fix=fix,
        details=[f"they first differ at {place(subject, first)}: {cause}" if first else "they run different operators"],
        evidence={"gap": subject.noise, "operator": first.name if first else None},
    )
