"""Split the loss of a traced pass into the terms that it adds up."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsleuth.interventions.batch import CannotRun
from gradsleuth.interventions.operators import TracedOperator


def sum_of(terms: list[tuple[TracedOperator, float]], chosen: Sequence[int]) -> Tensor:
    scalars = [each.outputs[0].scalar for index, (each, _) in enumerate(terms) if index in chosen]
    if len(scalars) != len(chosen):
        raise CannotRun("the loss has other terms in each pass")
    return torch.stack([each.sum() for each in scalars if each is not None]).sum()


def of(loss: Tensor, operators: list[TracedOperator]) -> list[tuple[TracedOperator, float]]:
    reductions = [
        (operator, value.scalar)
        for operator in operators
        for value in operator.outputs[:1]
        if value.scalar is not None
        and value.scalar.requires_grad
        and any(math.prod(i.shape) > 1 for i in operator.inputs)
    ]
    if not reductions or not loss.requires_grad:
        return []
    weights = torch.autograd.grad(loss.sum(), [each for _, each in reductions], retain_graph=True, allow_unused=True)
    pairs = zip(reductions, weights, strict=True)
    return [(operator, float(weight * scalar.detach())) for (operator, scalar), weight in pairs if weight is not None]
