"""A random fill has no reference, but it must write to its destination."""

from __future__ import annotations

import torch

from gradsleuth.facts.kernels import Factor, KernelMismatch, KernelVariant, Layout, Symptom
from gradsleuth.probes.kernels.calls import CopiedCall, Results
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, dtype_name
from gradsleuth.probes.kernels.references import MIN_UNWRITTEN

MARK = -77.0  # Filled in beforehand. Every dtype holds it, and no draw is likely to give it.


def examine(call: CopiedCall, results: Results) -> KernelMismatch | None:
    (address, before), destination = next(iter(call.before().items())), call.specimens[0]
    odd = destination.layout not in (Layout.CONTIGUOUS, Layout.EXPANDED, Layout.OVERLAPPING)
    if not odd or before.dtype not in FLOATS or before.numel() < MIN_UNWRITTEN:
        return None
    if 2 * int(((results[address] == before) | results[address].isnan()).sum()) < before.numel():
        return None
    marked = call.replaced(self=destination.holding(torch.full_like(before, MARK)), generator=_generator(call))
    as_it_was, contiguous = marked.run(), marked.contiguous().run()
    if as_it_was is None or contiguous is None or (contiguous[address] == MARK).any():
        return None
    unwritten = as_it_was[address] == MARK
    if not unwritten.any():
        return None
    return KernelMismatch(
        call.traits.name,
        dtype_name(call.dtype),
        (str(destination.device),),
        str(address),
        Symptom.UNWRITTEN,
        int(unwritten.sum()),
        before.numel(),
        MARK,
        float(contiguous[address][unwritten][0]),
        "the same draw into a contiguous tensor",
        proved=True,
        trials=[KernelVariant(Factor.LAYOUT, "with self contiguous", True, (destination.original,))],
    )


def _generator(call: CopiedCall) -> torch.Generator:
    """Our own, so that the program's random stream stays as it is."""
    try:
        return torch.Generator(call.devices[0])
    except RuntimeError:  # A backend without generators of its own.
        return torch.Generator(HOST)
