"""A few steps of every optimizer in `torch.optim`, in each form that it has."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from gradsleuth.probes.sweep.functions import Case
from gradsleuth.probes.sweep.tensors import IMAGES, Tensors

STEPS = 2  # The first makes the state.
RATE = 0.25  # A step that even bfloat16 holds.

# Each set is tried with the optimizers that take its first key.
_OPTIONS: list[dict[str, Any]] = [
    {"momentum": 0.9, "nesterov": True, "centered": True, "weight_decay": 0.1},
    {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
]
_SHORT = {"max_iter": 3}  # Further iterations of L-BFGS call nothing new.


def classes() -> list[type[torch.optim.Optimizer]]:
    members: list[Any] = [getattr(torch.optim, name) for name in sorted(torch.optim.__all__)]
    return [each for each in members if torch.optim.Optimizer in getattr(each, "__mro__", ())[1:]]


def cases() -> dict[str, Case]:
    found: dict[str, Case] = {}
    for kind in classes():
        takes = inspect.signature(kind).parameters
        single = {name: False for name in ("foreach", "fused") if name in takes}
        forms = {"": single, **{name: single | {name: True} for name in single}}
        for form, switches in forms.items():
            for options in [{}, *(each for each in _OPTIONS if next(iter(each)) in takes)]:
                label = ", ".join(filter(None, (form, next(iter(options), ""))))
                given = switches | {name: value for name, value in (options | _SHORT).items() if name in takes}
                found[f"{kind.__name__}({label})"] = functools.partial(_train, kind, given)
    return found


def _train(kind: Any, options: dict[str, Any], t: Tensors) -> None:
    """The first tensor is the weight, and the others are its gradients."""
    weight = t.out(*((18, 11) if kind.__name__ == "Muon" else IMAGES)).requires_grad_()
    optimizer = kind([weight], lr=RATE, **options)

    def closure() -> Tensor:
        gradient = t.out(*weight.shape)
        weight.grad = gradient.to_sparse() if kind is torch.optim.SparseAdam else gradient
        return gradient.sum()

    for _ in range(STEPS):
        optimizer.step(closure)
