"""Recognise the calls for which an operator may correctly return any of several results."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradsleuth.facts.kernels import Layout
from gradsleuth.probes.kernels.calls import REFUSALS, CopiedCall, Results
from gradsleuth.probes.kernels.host_tensors import FLOATS, HostTensor


def is_undefined(call: CopiedCall) -> bool:
    """Return whether the call has racing writes, casts a value out of range, or normalises a single number."""
    written = (each for each in call.tensors if each.original.name in call.traits.written)
    if any(each.layout in (Layout.EXPANDED, Layout.OVERLAPPING) for each in written):
        return True
    try:
        return _casts_out_of_range(call) or _normalises_one_number(call) or _writes_twice(call)
    except REFUSALS:
        return True


def indices_to_values(call: CopiedCall, results: Results) -> Results:
    """Return the results with each index replaced by the value that it points at, so that ties do not matter."""
    source = next(iter(call.arguments.values()), None)
    if not call.traits.selects or not isinstance(source, HostTensor):
        return results
    values = source.values
    if not values.numel() or values.dtype is torch.bool:
        return {}
    dim = call.arguments.get("dim", None if call.traits.name.startswith("arg") else -1)
    if "pool" in call.traits.name:
        values, dim = values.flatten(-int(call.traits.name.partition("pool")[2][0])), -1
    elif dim is None or not values.ndim:
        values, dim = values.flatten(), 0
    indices = list(results)[-1:] if len(results) > 1 or call.traits.name.startswith("arg") else []
    found = {key: _values_at(values, dim, result) if key in indices else result for key, result in results.items()}
    if call.arguments.get("sorted") is False:
        return {address: each.sort(dim).values if each.ndim else each for address, each in found.items()}
    return found


def _values_at(values: Tensor, dim: int, indices: Tensor) -> Tensor:
    shape, size = list(values.shape), values.shape[dim]
    shape[dim] = -1
    flat = indices.reshape(shape)
    picked = values.gather(dim, flat.clamp(0, size - 1)).to(values.dtype if values.dtype in FLOATS else torch.float64)
    return picked.masked_fill((flat < 0) | (flat >= size), torch.nan).reshape(indices.shape)


def _casts_out_of_range(call: CopiedCall) -> bool:
    if call.traits.name not in ("copy_", "_to_copy"):
        return False
    source = call.tensors[-1].values
    dtype = call.tensors[0].values.dtype if call.traits.name == "copy_" else call.arguments.get("dtype")
    if dtype in (None, torch.bool, *FLOATS) or source.dtype not in FLOATS:
        return False
    limits, wide = torch.iinfo(dtype), source.double()
    return not bool(((wide >= limits.min) & (wide < limits.max)).all())


def _normalises_one_number(call: CopiedCall) -> bool:
    given = call.arguments
    if "normalized_shape" in given:
        return math.prod(given["normalized_shape"]) == 1
    return "HxW" in given and bool(given["C"] * given["HxW"] == given["group"])


def _writes_twice(call: CopiedCall) -> bool:
    name = call.traits.name.strip("_").removesuffix("_impl").removeprefix("unsafe_")
    given = call.arguments
    if name not in ("index_put", "scatter", "index_copy", "put") or given.get("accumulate") or "reduce" in given:
        return False
    if name == "index_put":
        shape = given["self"].values.shape
        indices = [None if each is None else each.values for each in given["indices"]]
        index = torch.ops.aten.index(torch.arange(shape.numel(), device="cpu").view(shape), indices)
        return bool(index.unique().numel() < index.numel())
    index = given["index"].values
    ordered = index.sort(given["dim"])[0].movedim(given["dim"], 0) if name == "scatter" else index.flatten().sort()[0]
    return "value" not in given and bool(ordered.ndim and (ordered[1:] == ordered[:-1]).any())
