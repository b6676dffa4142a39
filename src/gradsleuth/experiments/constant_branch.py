"""A branch of the model gives the same output whatever it is given, or cannot learn from the main loss.

A softmax over an axis of length 1 is always 1, and a layer norm over one feature is always its bias. Attention to a
single key does the same, and draws a note. Any other operator is reported if its inputs change, its result does not,
and trainable layers reach the loss only through it, as with the mean of a softmax or of an instance norm.

A layer can also change the main term of the loss and get no gradient from it. That is a warning if only a penalty on
the weights trains it. It is a note if another term does, and the gradient is lost in a choice such as `argmax`. Layers
behind a gate or an adapter that is still zero, frozen teachers, and other uses of `detach()` are not reported.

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

import torch

from gradsleuth.experiments import cut_branch
from gradsleuth.experiments.base import CannotRun, Held, Picture, Result, Severity, Subject, broken, place
from gradsleuth.facts.findings import Finding
from gradsleuth.interventions import operators, padding
from gradsleuth.interventions.batch import is_mask, is_positions
from gradsleuth.interventions.operators import TracedOperator, TracedValue
from gradsleuth.interventions.step import StepResult
from gradsleuth.rules import wording

NAME = "model/constant-branch"

OTHER_BATCHES = 3  # A sequence or a batch may have length 1 by chance, so these must show the same.
ROUNDING = 1e-5  # A change of this share of its cause is what rounding in float32 leaves of no change at all.
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")
_PRODUCTS = ("mul", "mul_", "mm", "bmm", "addmm", "baddbmm", "convolution", "where")


def perform(subject: Subject) -> Result:
    if finding := _over_one_element(subject):
        return finding
    subject.require_loss()
    whole = subject.step.run(gradients=True)
    idle = {name for name in whole.reached if _has_no_effect(subject, whole, name)}
    finding = (_cancelled(subject, idle) if idle else None) or cut_branch.find(NAME, subject, whole)
    if finding is None and idle == whole.reached:
        raise CannotRun("no parameter has a gradient on this batch")
    return finding or Held(f"no operator cancels the effect of any of {len(whole.reached)} parameter tensors")


def _has_no_effect(subject: Subject, result: StepResult, name: str) -> bool:
    """Return whether the gradient predicts no change of the loss, even for a step as long as the weights."""
    with torch.no_grad():
        size = float(torch.linalg.vector_norm(subject.step.parameters[name])) or 1.0
    return float(result.gradients[name].norm()) * size <= ROUNDING * abs(result.loss or 0.0)


def _cancelled(subject: Subject, idle: set[str]) -> Finding | None:
    """Report the operator with a constant result through which alone some idle parameters reach the loss."""
    baseline, batch = subject.baseline, subject.batch
    if all(subject.step.parameters[name].ndim < 2 for name in idle):
        return None  # A bias before a normalisation has no effect, and does no harm.
    for index in baseline.model_inputs:
        tensor = batch.tensors[index]
        is_data = tensor.is_floating_point() or operators.is_looked_up(index, baseline.operators)
        if is_data and not (tensor.is_complex() or is_mask(tensor) or is_positions(tensor)):
            batch = padding.with_other_samples(batch, index, torch.ones(len(batch.by_sample(index)), dtype=torch.bool))
    pairs = operators.counterparts(baseline.operators, subject.step.run(batch, trace=True).operators)
    constant = [each for each in baseline.operators if _cancels(each, pairs)]
    live = {value for each in operators.leading_to(baseline.loss_value, without=constant) for value in each.inputs}
    for operator in (each for each in constant if each.outputs[0] in live):
        behind = {value for each in operators.leading_to(operator.outputs[0]) for value in each.inputs} - live
        if names := [name for name, value in baseline.parameters.items() if value in behind and name in idle]:
            shape, change = wording.shape(operator.inputs[0].shape), _change(operator.inputs[0], pairs)
            return broken(
                NAME,
                Severity.WARNING,
                f"{place(subject, operator)} gives the same result for every input, so earlier layers cannot learn",
                at=operator.site,
                fix="check the axis that this works on, and whether the operator before it has normalised that axis",
                related=[
                    (each.site, "its input is computed here") for v in operator.inputs[:1] if (each := v.operator)
                ],
                details=[
                    f"other data changes its input of {shape} by {wording.figure(change)}, and not its result",
                    f"the loss depends on {cut_branch.listed(names)} only through it",
                ],
                evidence={"operator": operator.name, "shape": shape, "parameters": len(names)},
                picture=Picture(
                    "Change with other data",
                    "",
                    ("input", "result"),
                    (change, _change(operator.outputs[0], pairs)),
                    (1,),
                ),
            )
    return None


def _change(value: TracedValue, pairs: dict[TracedValue, TracedValue]) -> float:
    """Return the largest change of a result's sampled elements, or NaN if they cannot be compared."""
    other = pairs.get(value)
    if other is None or value.sample is None or other.sample is None:
        return math.nan
    return float((value.sample - other.sample).abs().max())


def _cancels(operator: TracedOperator, pairs: dict[TracedValue, TracedValue]) -> bool:
    """A zero factor, a saturated activation and a mask or label that selects nothing may all be so only for now."""
    data = [each for each in operator.inputs if each.batch]
    if not (data and operator.outputs and operator.outputs[0].dtype.is_floating_point) or operator.name in _PRODUCTS:
        return False
    is_activation = len(data) == 1 and data[0].shape == operator.outputs[0].shape and "norm" not in operator.name
    if is_activation or operator.is_random or not all(each.requires_grad for each in (*data, operator.outputs[0])):
        return False
    cause = min(_change(each, pairs) for each in data)
    return cause > ROUNDING and _change(operator.outputs[0], pairs) <= ROUNDING * cause


def _over_one_element(subject: Subject) -> Finding | None:
    """This needs no idle parameter, since the layer before it may compute other things too."""
    constant = [each for each in _normalising(subject.baseline) if _length(each) == 1]
    for _, batch in subject.batches[:OTHER_BATCHES] if constant else ():
        sites = {each.site for each in _normalising(subject.step.run(batch, trace=True)) if _length(each) > 1}
        constant = [each for each in constant if each.site not in sites]
    if not constant:
        return None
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
