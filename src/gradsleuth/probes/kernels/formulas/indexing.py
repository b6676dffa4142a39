"""Formulas for operators that write or gather by index. They compute their sums with `bincount`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradsleuth.probes.kernels.formulas.borrowed import write_or_return


def flat_positions(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)


def add_at(base: Tensor, positions: Tensor, terms: Tensor) -> Tensor:
    if not base.is_floating_point():
        raise NotImplementedError
    sums = torch.bincount(positions.flatten(), terms.expand(positions.shape).flatten().double(), base.numel())
    return (base + sums.view(base.shape)).to(base.dtype)


def index_add(operator: Any, base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    return write_or_return(operator, base, add_at(base, flat_positions(base).index_select(dim, index), source * alpha))


def scatter_add(operator: Any, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    terms = source[tuple(slice(size) for size in index.shape)]
    return write_or_return(operator, base, add_at(base, flat_positions(base).gather(dim, index), terms))


def index_put(operator: Any, base: Tensor, indices: Any, values: Tensor, accumulate: bool = False, *_: Any) -> Tensor:
    positions = torch.ops.aten.index(flat_positions(base), indices)
    kept = base if accumulate else base.flatten().index_fill(0, positions.flatten(), 0).view(base.shape)
    return write_or_return(operator, base, add_at(kept, positions, values))


def masked_scatter(operator: Any, base: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    old, mask = torch.broadcast_tensors(base, mask)
    source_positions = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return write_or_return(operator, base, torch.where(mask, source.flatten()[source_positions].view(mask.shape), old))


def embedding_backward(
    operator: Any, gradient: Tensor, indices: Tensor, rows: int, padding: int, scale_by_frequency: bool
) -> Tensor:
    indices, terms = indices.flatten().long(), gradient.reshape(indices.numel(), -1)
    if scale_by_frequency:
        terms = terms / torch.bincount(indices)[indices].unsqueeze(1)
    table = gradient.new_zeros(rows, terms.shape[1])
    return add_at(table, flat_positions(table)[indices], terms * (indices != padding).unsqueeze(1))


def bag_weights(
    indices: Tensor, offsets: Tensor, mode: int, weights: Tensor | None, padding: int
) -> tuple[Tensor, Tensor]:
    """Return the bag of each index, and the index's weight in that bag. Mode 0 sums, and mode 1 averages."""
    if mode not in (0, 1):
        raise NotImplementedError
    bags = torch.searchsorted(offsets.long(), torch.arange(len(indices), device=indices.device), right=True) - 1
    factors = (indices != padding).double()
    if mode == 1:
        factors = factors / torch.bincount(bags, factors)[bags].clamp(min=1)
    return bags, (factors if weights is None else factors * weights).unsqueeze(1)


def embedding_bag(
    operator: Any,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor]:
    bags, factors = bag_weights(indices, offsets, mode, weights, padding)
    result = table.new_zeros(len(offsets) - include_last_offset, table.shape[1])
    return (add_at(result, flat_positions(result)[bags], table[indices.long()] * factors),)


def embedding_bag_backward(
    operator: Any,
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset_to_bag: Tensor,
    bag_size: Tensor,
    maximum_indices: Tensor,
    rows: int,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    bags, factors = bag_weights(indices, offsets, mode, weights, padding)
    terms = (gradient[bags] * factors).to(gradient.dtype)
    return embedding_backward(operator, terms, indices, rows, padding, scale_by_frequency)
