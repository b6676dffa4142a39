"""Formulas for the basic operators that decompositions use, built from operators that training seldom calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsleuth.probes.kernels.formulas.borrowed import write_or_return


def by_identity(operator: Any, x: Tensor) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError
    identities: dict[str, Callable[[], Tensor]] = {
        "exp": lambda: torch.exp2(x / math.log(2)),
        "log": lambda: torch.log2(x) * math.log(2),
        "sqrt": lambda: torch.exp2(torch.log2(x) / 2),
        "rsqrt": lambda: torch.exp2(torch.log2(x) / -2),
        "tanh": lambda: 1 / (1 + 2 / torch.expm1(2 * x)),
        "sigmoid": lambda: 1 / (2 + torch.expm1(-x)),
        "erf": lambda: 1 - torch.erfc(x),
    }
    return write_or_return(operator, x, identities[operator._opname.rstrip("_")]())


def summed_products(operator: Any, first: Tensor, second: Tensor) -> Tensor:
    if first.numel() * second.shape[-1] > 1 << 20 or not first.is_floating_point():
        raise NotImplementedError
    rows = max((first.shape[-2] << 14) // max(first.numel() * second.shape[-1], 1), 1)  # This limits the memory.
    return torch.cat([(part.unsqueeze(-1) * second.unsqueeze(-3)).nansum(-2) for part in first.split(rows, -2)], -2)


def total(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not x.is_floating_point() or x.isnan().any():
        raise NotImplementedError
    return torch.nansum(x, *args, **kwargs)


def running_total(operator: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not x.is_floating_point():
        raise NotImplementedError
    sums, step = x.to(dtype or x.dtype).movedim(dim, 0).clone(), 1
    while step < len(sums):
        sums[step:] = sums[step:] + sums[:-step]
        step *= 2
    return sums.movedim(0, dim)


def by_ranking(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Sort or select by ranking. The rank of an element is the number of elements that must come before it."""
    name = operator._opname
    given = dict(zip((argument.name for argument in operator._schema.arguments[1:]), args, strict=False)) | kwargs
    dim = given.get("dim", -1 if name in ("topk", "sort") else None)
    if dim is None or not x.ndim or x.isnan().any():
        raise NotImplementedError
    descending = {"topk": given.get("largest", True), "sort": given.get("descending")}.get(name, "max" in name)
    rows = x.movedim(dim, -1)
    positions = torch.arange(rows.shape[-1], device=x.device)
    if name in ("topk", "sort"):
        if rows.numel() * len(positions) > 1 << 22:
            raise NotImplementedError
        own, other = rows.unsqueeze(-1), rows.unsqueeze(-2)
        ahead = (other > own if descending else other < own) | ((other == own) & (positions < positions.unsqueeze(-1)))
        order = torch.empty_like(rows, dtype=torch.int64).scatter_(-1, ahead.sum(-1), positions.expand(rows.shape))
        order = order[..., : given.get("k")]
    else:
        best = rows.amax(-1, True) if descending else rows.amin(-1, True)
        order = torch.where(rows == best, positions, len(positions)).amin(-1, True)
    values, order = rows.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)
    if name not in ("topk", "sort") and not given.get("keepdim"):
        values, order = values.squeeze(dim), order.squeeze(dim)
    return order if name.startswith("arg") else (values, order)
