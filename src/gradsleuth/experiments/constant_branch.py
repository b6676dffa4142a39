"""A branch of the model gives the same output whatever it is given.

A softmax over an axis of length 1 is always 1, and a layer norm over one feature is always its bias. The layers before
it then get no gradient through it. Attention to a single key does the same, and draws a note.

Bad:

    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.head = nn.Linear(2, 1), nn.Linear(2, 3)
        def forward(self, x):
            x = x.view(-1, 4, 2)
            return self.head((self.score(x).softmax(-1) * x).sum(1))
    model = Pooling()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)

Good:

    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.head = nn.Linear(2, 1), nn.Linear(2, 3)
        def forward(self, x):
            x = x.view(-1, 4, 2)
            return self.head((self.score(x).softmax(1) * x).sum(1))
    model = Pooling()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in batches:
        train_on(x, y)
"""

import math

from gradsleuth.experiments.base import Absent, Held, Picture, Result, Severity, Subject, broken, place
from gradsleuth.interventions import operators
from gradsleuth.interventions.operators import TracedOperator
from gradsleuth.interventions.step import StepResult
from gradsleuth.rules import wording

NAME = "model/constant-branch"

OTHER_BATCHES = 3  # A sequence or a batch may have length 1 by chance, so these must show the same.
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")


def perform(subject: Subject) -> Result:
    normalising = _normalising(subject.baseline)
    if not normalising:
        return Absent("no softmax or layer norm is given a trained value")
    constant = [each for each in normalising if _length(each) == 1]
    for _, batch in subject.batches[:OTHER_BATCHES] if constant else ():
        sites = {each.site for each in _normalising(subject.step.run(batch, trace=True)) if _length(each) > 1}
        constant = [each for each in constant if each.site not in sites]
    if not constant:
        return Held(f"each of {len(normalising)} softmaxes and layer norms works on more than one element")
    operator = constant[0]
    shape, is_softmax = operator.inputs[0].shape, operator.name in _SOFTMAXES
    axis = int(operator.numbers[0]) % len(shape) if is_softmax else len(shape) - 1
    is_attention = is_softmax and axis == len(shape) - 1 and _compares_data(operator)
    return broken(
        NAME,
        Severity.NOTE if is_attention or math.prod(shape) == 1 else Severity.WARNING,
        f"{place(subject, operator)} works on an axis of length 1, so its output is the same for every input",
        at=operator.site,
        fix="normalise over the axis that holds the alternatives, or leave the normalisation out",
        details=[
            f"it is given {wording.shape(shape)}, and normalises over axis {axis}",
            "no gradient passes through it to the layers that compute its input",
        ],
        evidence={"operator": operator.name, "axis": axis, "shape": wording.shape(shape)},
        picture=Picture.of("Length of each axis of its input", "axis", shape, [axis]),
    )


def _normalising(result: StepResult) -> list[TracedOperator]:
    needed = operators.leading_to(result.loss_value, *(each.traced for each in result.outputs))
    found = (each for each in result.operators if each.name in (*_SOFTMAXES, "native_layer_norm") and each in needed)
    return [each for each in found if each.inputs[0].from_parameters and each.inputs[0].batch and each.inputs[0].shape]


def _length(operator: TracedOperator) -> int:
    """Return the number of elements that are normalised together."""
    shape = operator.inputs[0].shape
    if operator.name in _SOFTMAXES:
        return shape[int(operator.numbers[0])]
    return math.prod(shape) // max(math.prod(operator.outputs[1].shape), 1)


def _compares_data(operator: TracedOperator) -> bool:
    """Return whether the scores are products of two values that both come from the batch, as queries and keys are."""
    step: TracedOperator | None = operator
    while step is not None and step.name not in ("bmm", "baddbmm", "mm", "addmm"):
        step = next((each.operator for each in step.inputs if each.from_parameters and each.batch), None)
    return step is not None and sum(bool(each.batch) for each in step.inputs) > 1
