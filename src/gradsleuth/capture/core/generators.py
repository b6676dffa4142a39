"""Read the states of random generators, without drawing from them or importing their libraries."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import statistics, values


def state_for(device: torch.device, generator: torch.Generator | None) -> Tensor | None:
    """Return the state of the generator that an operator on this device draws from, or None if it cannot be read."""
    if generator is not None:
        return generator.get_state()
    if device.type == "cpu":
        return torch.default_generator.get_state()
    read = getattr(getattr(torch, device.type, None), "get_rng_state", None)
    return None if read is None else read(device)


@contextlib.contextmanager
def restored(devices: Iterable[torch.device]) -> Iterator[Callable[[], bool]]:
    """Restore these devices' generators afterwards. Yield a function that returns whether any has been drawn from."""
    states = {device: state for device in devices if (state := state_for(device, None)) is not None}

    def moved() -> list[torch.device]:
        now = {device: state_for(device, None) for device in states}
        return [device for device, state in now.items() if state is not None and not torch.equal(state, states[device])]

    try:
        yield lambda: bool(moved())
    finally:
        for device in moved():
            if device.type == "cpu":
                torch.default_generator.set_state(states[device])
            else:
                getattr(torch, device.type).set_rng_state(states[device], device)


def global_generators() -> dict[str, Any]:
    """Return the global generators by library. NumPy's is included only if the program has imported it."""
    found = {"torch": torch.default_generator, "random": vars(random)["_inst"]}
    numpy = sys.modules.get("numpy.random.mtrand")
    return found if numpy is None else found | {"numpy": numpy._rand}


def digest(candidate: Any) -> int | None:
    """Return a hash of a generator's state, or None if `candidate` is not a generator of torch, NumPy or `random`."""
    kind = type(candidate)
    if kind is torch.Generator:
        with values.unobserved():
            return statistics.digest_of_state(candidate.get_state())
    if kind is random.Random:
        return hash(candidate.getstate()[1])
    if kind.__module__.startswith("numpy.random") and kind.__name__ in ("Generator", "RandomState"):
        state = candidate.get_state(legacy=False) if kind.__name__ == "RandomState" else candidate.bit_generator.state
        parts = state["state"].values()  # The hash of bytes would differ between processes that were not forked.
        return hash(tuple(tuple(part.tolist()) if hasattr(part, "tolist") else part for part in parts))
    return None
