"""Digests of tensors and of samples that are the same in every process, and need little memory at any size."""

from __future__ import annotations

import hashlib
import sys
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import generators, values

MAX_SAMPLES = 256  # Samples of one batch that get a digest.
MAX_COLUMNS = 1024  # Elements of one sample that go into its digest.


def of_text(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def sample(value: Any) -> Tensor | None:
    """Return a fixed choice of the elements of a tensor, of this rank's shard of one, or of a NumPy array."""
    if not isinstance(value, Tensor):
        if getattr(value, "dtype", None) is None or value.dtype.kind not in "fiub" or not value.size:
            return None
        chosen = sys.modules["numpy"].ravel(value.flat[:: max(value.size // values.SAMPLE_SIZE, 1)])
        return torch.from_numpy(chosen.astype("float64"))
    with values.unobserved():
        part = values.shard(value)
        if not values.has_plain_storage(part) or part.is_quantized or not part.numel():
            return None
        if part.is_floating_point():
            found = values.sample(part)
        else:
            flat = (torch.view_as_real(part) if part.is_complex() else part).reshape(-1)
            found = flat[:: max(len(flat) // values.SAMPLE_SIZE, 1) | 1].cpu()
        return None if found is None else found.double()


def of_sample(elements: Tensor | None) -> int:
    # Python's hash of integers, unlike that of text, is the same in every process.
    return 0 if elements is None else hash(tuple(elements.contiguous().view(torch.int64).tolist()))


def of_tensor(value: Any) -> int:
    return of_sample(sample(value))


def of_rows(tensors: list[Tensor]) -> tuple[int, ...]:
    """Return a digest of each sample of a model's first input."""
    with values.unobserved():
        first = next((each for each in tensors if each.ndim and each.numel() and values.has_plain_storage(each)), None)
        if first is None or first.is_complex() or first.is_quantized:
            return ()
        rows = first[:MAX_SAMPLES].reshape(min(len(first), MAX_SAMPLES), -1)
        rows = rows[:, :: max(rows.shape[1] // MAX_COLUMNS, 1)].float().cpu().contiguous().view(torch.int32).long()
        weights = torch.arange(1, rows.shape[1] + 1, device="cpu") * 0x2545F4914F6CDD1D | 1
        return tuple((rows * weights).sum(1).tolist())


def of_random_state() -> int:
    states = [torch.cuda.get_rng_state().tolist()] if torch.cuda.is_initialized() else []
    torch_state, python_state, *others = generators.global_generators().values()
    numpy_states = [(hash(tuple(state[1].tolist())), state[2]) for state in (each.get_state() for each in others)]
    return of_text(generators.digest(torch_state), generators.digest(python_state), numpy_states, states)
