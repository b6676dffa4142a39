"""Check that a random fill, such as `normal_()`, writes to its destination. Its values have no reference."""

from __future__ import annotations

import torch

from gradsleuth.facts.kernels import Factor, KernelMismatch, KernelVariant, Layout, Symptom
from gradsleuth.probes.kernels.calls import CopiedCall, Results
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, dtype_name
from gradsleuth.probes.kernels.references import MIN_UNWRITTEN

SENTINEL = -77.0  # The destination is filled with this first. Every dtype holds it, and a draw is unlikely to.


def examine(call: CopiedCall, results: Results) -> KernelMismatch | None:
    (address, before), destination = next(iter(call.before().items())), call.tensors[0]
    odd = destination.layout not in (Layout.CONTIGUOUS, Layout.EXPANDED, Layout.OVERLAPPING)
    if not odd or before.dtype not in FLOATS or before.numel() < MIN_UNWRITTEN:
        return None
    if 2 * int(((results[address] == before) | results[address].isnan()).sum()) < before.numel():
        return None
    marked = call.replaced(self=destination.with_values(torch.full_like(before, SENTINEL)), generator=_generator(call))
    strided, contiguous = marked.run(), marked.contiguous().run()
    if strided is None or contiguous is None or (contiguous[address] == SENTINEL).any():
        return None
    unwritten = strided[address] == SENTINEL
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
        SENTINEL,
        float(contiguous[address][unwritten][0]),
        "the same draw into a contiguous tensor",
        proved=True,
        variants=[KernelVariant(Factor.LAYOUT, "with self contiguous", True, (destination.original,))],
    )


def _generator(call: CopiedCall) -> torch.Generator:
    """Return a private generator, so that the program's random stream is not disturbed."""
    try:
        return torch.Generator(call.devices[0])
    except RuntimeError:  # The backend has no generators of its own.
        return torch.Generator(HOST)
