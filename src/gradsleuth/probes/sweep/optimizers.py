"""Cases that run a few updates of every optimizer in `torch.optim`, in its single-tensor, foreach and fused forms."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from gradsleuth.probes.sweep.functions import Case
from gradsleuth.probes.sweep.tensors import IMAGES, Tensors

STEPS = 2  # The first update only creates the optimizer's state.
LEARNING_RATE = 0.25  # The updates are large enough to show even in bfloat16.

# Each set of options is tried with the optimizers that accept its first key.
_OPTIONS: list[dict[str, Any]] = [
    {"momentum": 0.9, "nesterov": True, "centered": True, "weight_decay": 0.1},
    {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
]
_LBFGS = {"max_iter": 3}  # Further iterations of L-BFGS call nothing new.


def classes() -> list[type[torch.optim.Optimizer]]:
    members: list[Any] = [getattr(torch.optim, name) for name in sorted(torch.optim.__all__)]
    return [each for each in members if torch.optim.Optimizer in getattr(each, "__mro__", ())[1:]]


def cases() -> dict[str, Case]:
    found: dict[str, Case] = {}
    for optimizer_class in classes():
        accepted = inspect.signature(optimizer_class).parameters
        single = {name: False for name in ("foreach", "fused") if name in accepted}
        forms = {"": single, **{name: single | {name: True} for name in single}}
        for form, switches in forms.items():
            for options in [{}, *(each for each in _OPTIONS if next(iter(each)) in accepted)]:
                label = ", ".join(filter(None, (form, next(iter(options), ""))))
                given = switches | {name: value for name, value in (options | _LBFGS).items() if name in accepted}
                found[f"{optimizer_class.__name__}({label})"] = functools.partial(_train, optimizer_class, given)
    return found


def _train(optimizer_class: Any, options: dict[str, Any], t: Tensors) -> None:
    """Update one weight. The weight is the case's first tensor, and its gradients are the other tensors."""
    weight = t.out(*((18, 11) if optimizer_class.__name__ == "Muon" else IMAGES)).requires_grad_()
    optimizer = optimizer_class([weight], lr=LEARNING_RATE, **options)

    def closure() -> Tensor:
        gradient = t.out(*weight.shape)
        weight.grad = gradient.to_sparse() if optimizer_class is torch.optim.SparseAdam else gradient
        return gradient.sum()

    for _ in range(STEPS):
        optimizer.step(closure)
