"""Notice the global random generators being seeded while training is under way."""

from __future__ import annotations

import functools
import math
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import generators, internals
from gradsleuth.capture.core.frames import user_site, user_stack
from gradsleuth.capture.core.imports import ImportHook
from gradsleuth.capture.core.patches import FAILED, Enter, Leave, Patches
from gradsleuth.capture.core.step_clock import StepClock
from gradsleuth.capture.data.modes import Modes
from gradsleuth.facts.data.batches import Batch, Reseeded
from gradsleuth.facts.subjects import Site

MAX_SEEDINGS = 6  # Steps that are examined for each line. Reading a generator's state takes as long as a small step.


@dataclass
class _Seeding:
    site: Site | None
    callers: tuple[Site, ...]
    seed: int
    evaluations: int
    every_step: bool
    state: int | None
    """The generator's digest just after the seeding or, once a backward pass has followed, at that pass."""
    published_state: int | None = None
    """The digest that is published, by which rules see that draws repeat. It is set at the first backward pass."""


class Seeds:
    def __init__(self, clock: StepClock, bus: EventBus, instrumentation: Instrumentation, modes: Modes) -> None:
        self._clock, self._bus, self._instrumentation, self._modes = clock, bus, instrumentation, modes
        self._pending: dict[str, _Seeding] = {}
        self._seen: dict[tuple[str, Site | None], tuple[int, int]] = {}
        """For each library and line, the number of steps on which it has seeded, and the latest such step."""

    def install(self, patches: Patches) -> None:
        self._clock.wake_ups.append(lambda: 0 if self._pending else math.inf)
        # TorchScript recognises `torch.manual_seed` by identity, so a function that it calls is patched instead.
        # Numba and Dynamo recognise the other two `seed` functions that way, so those patches are undone for them.
        if internals.is_available("seeds", patches.boundary):
            patches.observe(torch.random, "_seed_custom_device", self._observer("torch"))
        until_compiled = self._instrumentation.until_compiled
        patches.on_undo(until_compiled.undo)

        def observe(library: str, module: ModuleType) -> None:
            if "numba" not in sys.modules:
                until_compiled.observe_function(module, "seed", self._observer(library))

        patches.once_imported("random", functools.partial(observe, "random"))
        patches.once_imported("numpy.random", functools.partial(observe, "numpy"))
        patches.on_undo(ImportHook("numba", lambda _: None, before=until_compiled.undo).remove)

    def pass_begins(self, batch: Batch | None) -> None:
        for library, seeding in list(self._pending.items()):
            state = generators.digest(generators.global_generators()[library])
            drawn = state != seeding.state
            if seeding.published_state is None:
                seeding.published_state = seeding.state = state
                if not drawn or not self._training_drew(batch, library, seeding):
                    continue  # The next backward pass shows whether training itself draws.
                if not seeding.every_step and batch is not None and not (library == "torch" and _shuffles(batch)):
                    seeding.published_state = hash((state, batch.digest))  # Draws that change nothing do no harm.
            del self._pending[library]
            published = seeding.published_state or 0
            self._bus.publish(Reseeded(seeding.site, seeding.callers, library, seeding.seed, published, drawn))

    def _training_drew(self, batch: Batch | None, library: str, seeding: _Seeding) -> bool:
        """Return whether the draws were for training. Evaluations draw too, and every dataloader draws a torch seed."""
        if library == "torch" and batch is not None and batch.loader is not None and not seeding.every_step:
            return _shuffles(batch)
        return self._modes.evaluations == seeding.evaluations

    def _observer(self, library: str) -> Enter:
        def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            seed = next(iter((*args, *kwargs.values())), None)
            self._pending.pop(library, None)
            if type(seed) is not int or self._instrumentation.switched_off or not self._clock.on_training_thread():
                return None
            site = user_site()
            count, step = self._seen.get((library, site), (0, -2))
            if count >= MAX_SEEDINGS:
                return None
            self._seen[library, site] = (count + (step != self._clock.step), self._clock.step)

            def leave(result: object) -> None:
                if result is not FAILED and (library != "torch" or -(2**63) <= seed < 2**64):
                    # PyTorch seeds its CPU generator last, after the patched function has returned.
                    own = torch.Generator().manual_seed(seed) if library == "torch" else None
                    state = generators.digest(own or generators.global_generators()[library])
                    evaluations, every_step = self._modes.evaluations, step + 1 == self._clock.step
                    self._pending[library] = _Seeding(site, user_stack()[1:], seed, evaluations, every_step, state)
                    self._instrumentation.set_tracing(True)

            return leave

        return enter


def _shuffles(batch: Batch) -> bool:
    return batch.loader is not None and batch.loader.shuffles and not batch.loader.own_generator
