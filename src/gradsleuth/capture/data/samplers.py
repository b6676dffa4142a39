"""Read how a dataloader's samplers are set up, from their attributes alone."""

from __future__ import annotations

from typing import Any

from torch.utils import data

from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.data.origins import is_users, length, own_attributes
from gradsleuth.facts.data.ledger import SamplerSetup
from gradsleuth.facts.subjects import Site

MAX_NESTING = 4  # Samplers that are followed from the outermost batch sampler inwards.

STANDARD = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_RANK_COUNTS = ("num_replicas", "num_processes", "world_size")


def nested(index_sampler: object) -> list[Any]:
    """Return the sampler that gives a dataloader its indices, and then those that it wraps."""
    found = [index_sampler]
    while len(found) < MAX_NESTING:
        state = own_attributes(found[-1])
        inner = state.get("batch_sampler", state.get("sampler"))
        if inner is None:
            break
        found.append(inner)
    return found


def describe(index_sampler: object, size: int | None, built_at: IdentityMap[Any, Site | None]) -> SamplerSetup:
    """`size` is the length of the dataloader's dataset."""
    *outer, inner = samplers = nested(index_sampler)
    states = [own_attributes(each) for each in reversed(samplers)]
    counts = (next((state[name] for name in _RANK_COUNTS if type(state.get(name)) is int), 1) for state in states)
    divisions = tuple(count for count in counts if count > 1)
    given = next((states[0][name] for name in ("data_source", "dataset", "weights") if name in states[0]), None)
    built_for = length(given) if issubclass(type(inner), STANDARD) else None
    hand_written = any(is_users(type(each)) for each in samplers)
    goes_through = all(map(_passes_all_on, outer)) and _gives_every_index(inner, given, built_for, size)
    batch_sizes = [state.get("batch_size") for state in states if state.get("drop_last") is True]
    return SamplerSetup(
        type(inner).__name__,
        built_at.get(inner),
        # Whatever a sampler selects, no program means to divide that among the ranks twice.
        selects=len(divisions) < 2 and (hand_written or not goes_through),
        hand_written=hand_written,
        built_for=built_for,
        divisions=divisions,
        may_drop=max((each if type(each) is int else 1 for each in batch_sizes), default=0),
    )


def batches(index_sampler: object) -> int | None:
    """Return how many batches an epoch has, if PyTorch's own samplers can tell without running the user's code."""
    *outer, inner = nested(index_sampler)
    state = own_attributes(inner)
    known = type(inner) in (*STANDARD, data.SubsetRandomSampler, list, range)
    known &= all(type(each) is data.BatchSampler for each in outer)
    readable = all(length(state[name]) is not None for name in ("data_source", "indices") if name in state)
    return len(index_sampler) if known and readable else None  # type: ignore[arg-type]


def _iteration(sampler: object) -> Any:
    return getattr(type(sampler), "__iter__", None)


def _passes_all_on(batch_sampler: object) -> bool:
    """Accelerate's batch sampler passes each batch on to one of the ranks. Others may skip batches, as on a resume."""
    return _iteration(batch_sampler) is data.BatchSampler.__iter__ or "num_processes" in own_attributes(batch_sampler)


def _gives_every_index(sampler: object, given: object, built_for: int | None, size: int | None) -> bool:
    """Return whether the sampler is meant to reach the whole dataset. One that is given `range(n)` is not."""
    state, kind = own_attributes(sampler), type(sampler)
    if type(given) is range and given.start == 0:
        return False
    if kind is data.WeightedRandomSampler:  # It needs a weight for each sample, whichever of them it is to draw.
        return built_for is not None and size is not None and built_for < size
    if issubclass(kind, data.RandomSampler):
        return not state.get("replacement") and state.get("_num_samples") is None
    return _iteration(sampler) in (data.SequentialSampler.__iter__, data.DistributedSampler.__iter__)
