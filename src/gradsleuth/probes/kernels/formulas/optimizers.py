"""Formulas for the fused and foreach kernels of optimizers: what PyTorch runs with both options switched off."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

Tensors = list[Tensor]


def prepare_unfused(gradients: Tensors, options: dict[str, Any]) -> bool:
    """Unscale the gradients as a fused kernel does, and adapt `options`. Return False after a GradScaler overflow."""
    scale, overflow = options.pop("grad_scale", None), options.pop("found_inf", None)
    if overflow is not None and overflow:
        return False
    for gradient in gradients if scale is not None else ():
        gradient.div_(scale)
    options.update(lr=float(options["lr"]), foreach=False, fused=False)
    return True


def unfused_adam(operator: Any, weights: Tensors, gradients: Tensors, *state: Tensors, **options: Any) -> None:
    *moments, steps = state
    if prepare_unfused(gradients, options):
        adam = importlib.import_module("torch.optim.adam").adam
        counts = [step.cpu() - 1 for step in steps]  # The fused kernel's counts include this step already.
        adam(weights, gradients, *moments, counts, decoupled_weight_decay="adamw" in operator._opname, **options)


def unfused_adagrad(
    operator: Any, weights: Tensors, gradients: Tensors, sums: Tensors, steps: Tensors, **options: Any
) -> None:
    if prepare_unfused(gradients, options):
        adagrad = importlib.import_module("torch.optim.adagrad").adagrad
        adagrad(weights, gradients, sums, [step.cpu() - 1 for step in steps], **options)


def unfused_sgd(operator: Any, weights: Tensors, gradients: Tensors, buffers: Tensors, **options: Any) -> None:
    if prepare_unfused(gradients, options):
        is_first = options.pop("is_first_step")
        state: list[Any] = [None] * len(weights) if is_first or not buffers else [*buffers]
        importlib.import_module("torch.optim.sgd").sgd(weights, gradients, state, **options)
        for buffer, new in zip(buffers, state, strict=False):
            buffer.copy_(new)


def unbatched_foreach(operator: Any, *args: Any, **kwargs: Any) -> list[Any]:
    name = operator._opname.removeprefix("_foreach_")
    if name.startswith(("maximum", "minimum")):
        name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    results = []
    for position in range(len(args[0])):
        single_args = [each[position] if isinstance(each, list) else each for each in args]
        if name.startswith("addc") and len(single_args) == 4:
            kwargs["value"] = float(single_args.pop())
        function = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
        results.append(function(*single_args, **kwargs))
    return [] if operator._schema.is_mutable else results
