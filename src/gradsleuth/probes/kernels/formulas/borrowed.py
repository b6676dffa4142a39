"""Formulas that use PyTorch's own decompositions and autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core.isolation import prepare_given_gradients


def decomposition(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return torch._decomp.decomposition_table[operator](*args, **kwargs)


def derivative(function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> Any:
    prepare_given_gradients()
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        found = torch.autograd.grad(function(*leaves), leaves, gradient)
    return found if len(found) > 1 else found[0]


def derivative_of_decomposition(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Differentiate the forward operator's decomposition. A backward operator uses the same names for arguments."""
    given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    forward = getattr(torch.ops.aten, operator._opname.removesuffix("_backward")).default
    gradient = args[0]
    if "input_size" in given:
        given["self"] = gradient.new_zeros(given["input_size"])
    inputs = [name for name in ("self", "input", "grid") if name in given]

    def run(*leaves: Tensor) -> Any:
        known = given | dict(zip(inputs, leaves, strict=True))
        return decomposition(forward, *(known.get(each.name, each.default_value) for each in forward._schema.arguments))

    return derivative(run, [given[name] for name in inputs], gradient)


def write_or_return(operator: Any, destination: Tensor, result: Tensor) -> Tensor:
    """Write `result` to `destination` if the operator works in place. Otherwise return it in that tensor's dtype."""
    return destination.copy_(result) if operator._schema.is_mutable else result.to(destination.dtype)
