"""Give each random draw a seed of its own, so that two versions of a program get the same weights and batches.

The seed follows from the step, the function and the shape. It therefore does not depend on the order in which layers
are built, on other draws, or on the value of the program's seed. The program still chooses the distribution, and still
gets the same numbers again if it sets the same seed again.
"""

from __future__ import annotations

import collections
import functools
import importlib
import linecache
import random
import sys
import threading
import zlib
from collections.abc import Sized
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from gradsleuth.capture.core import frames, generators, internals, values
from gradsleuth.capture.core.imports import ImportHook
from gradsleuth.capture.core.patches import Leave, Patches

MAX_DRAWS = 20_000  # The lines of this many draws before the first step are noted.

_METHODS = ("uniform_", "normal_", "random_", "bernoulli_")
_FUNCTIONS = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial")

Draws = dict[str, list[str]]
"""For each function and shape, a hash of the line and of its callers for each draw before the first step."""


class SeededDraws:
    def __init__(self, earlier: Draws) -> None:
        """`earlier` holds the draws of the other version, of which each is repeated by the same line if possible."""
        self.draws: Draws = {}
        self._unclaimed = {kind: dict(enumerate(lines)) for kind, lines in earlier.items()}
        self._counts: collections.Counter[str] = collections.Counter()
        self._seeds: dict[str, dict[int, int]] = {"torch": {}, "random": {}, "numpy": {}, "generator": {}}
        self._seed = dict.fromkeys(self._seeds, 0)
        self._steps = dict.fromkeys(self._seeds, 0)
        """For each library, the steps since it was seeded."""
        self._has_stepped, self._dataset = False, 0

    def install(self, patches: Patches) -> None:
        devices = importlib.import_module("torch.utils._device")
        internals.require("draws")
        devices._device_constructors()  # `with torch.device(...)` caches the functions that it knows by identity.
        for name in _METHODS:
            patches.observe(Tensor, name, functools.partial(self._on_draw, name))
        for name in _FUNCTIONS:
            patches.observe_function(torch, name, functools.partial(self._on_draw, name))
        patches.observe_function(torch, "manual_seed", functools.partial(self._on_seed, "torch"))
        for name in (*_FUNCTIONS, "manual_seed"):  # TorchScript recognises them by identity too.
            internals.find("torch.jit._builtins._register_builtin")(getattr(torch, name), f"aten::{name}")
        patches.observe(DataLoader, "__iter__", self._on_epoch)
        others = Patches(patches.boundary)  # Numba recognises these functions by identity.
        patches.on_undo(others.undo)
        patches.on_undo(ImportHook("numba", lambda _: None, before=others.undo).remove)

        def observe_numpy(module: ModuleType) -> None:
            module.seed(0)
            others.observe_function(module, "seed", functools.partial(self._on_seed, "numpy"))
            others.observe_function(module, "default_rng", self._on_generator)

        torch.random.manual_seed(0)
        random.seed(0)
        others.observe_function(random, "seed", functools.partial(self._on_seed, "random"))
        patches.once_imported("numpy.random", observe_numpy)

    def step_ends(self) -> None:
        """Seed the global generators anew, for the draws that are not seeded one by one, such as dropout's."""
        self._has_stepped = True
        self._counts.clear()
        for library, generator in generators.global_generators().items():
            self._steps[library] += 1
            seed = _hash(self._seed[library], self._steps[library])
            for seeder in (
                [each.manual_seed for each in _torch_generators()] if library == "torch" else [generator.seed]
            ):
                seeder(seed)

    def _on_seed(self, library: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Replace the program's first seed by 0, its second by 1, and so on. A worker's seed has been drawn."""
        if get_worker_info() is not None or len(args) + len(kwargs) > 1:
            return
        given, seeds = next(iter((*args, *kwargs.values())), None), self._seeds[library]
        if given is None or hasattr(given, "__index__"):
            self._seed[library] = seeds.setdefault(-1 - len(seeds) if given is None else int(given), len(seeds))
            self._steps[library], args[:] = 0, [self._seed[library]]
            kwargs.clear()
            if library == "torch":
                self._counts.clear()

    def _on_generator(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        given = next(iter((*args, *kwargs.values())), None)
        if given is None or type(given) is int:
            self._on_seed("generator", args, kwargs)

    def _on_epoch(self, args: list[Any], _: dict[str, Any]) -> None:
        dataset = args[0].dataset
        self._dataset = len(dataset) if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) else 0

    def _on_draw(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        is_main = threading.current_thread() is threading.main_thread() and get_worker_info() is None
        if not is_main or kwargs.get("generator") is not None or values.in_backward() or _is_in_forward():
            return None
        with values.unobserved():
            given = args[:1] if args and isinstance(args[0], Tensor) else [*args, kwargs.get("size")]
            sizes = [tuple(each.shape) if isinstance(each, Tensor) else each for each in given]
            shape = [
                n for each in sizes for n in (each if isinstance(each, tuple | list) else [each]) if type(n) is int
            ]
            states = [(each, each.get_state()) for each in _torch_generators()]
        # A dataloader and its sampler each draw a seed, and are told apart from those of another dataset.
        owner = (self._dataset, _caller()) if name == "random_" else None
        kind = str((self._seed["torch"], name, shape, owner, torch.is_grad_enabled() or name in _METHODS))
        seed = _hash(kind, self._steps["torch"], self._number(kind))
        for generator, _ in states:
            generator.manual_seed(seed)

        def restore(_: object) -> None:
            with values.unobserved():
                for generator, state in states:
                    generator.set_state(state)

        return restore

    def _number(self, kind: str) -> int:
        """Return the number of this draw among those of its kind, as the other version has counted them."""
        count = self._counts[kind]
        self._counts[kind] += 1
        if self._has_stepped or count >= MAX_DRAWS:
            return count
        lines = [linecache.getline(*site).strip() for site in frames.user_stack()]
        line, own = f"{_hash(lines[:1])} {_hash(lines)}", self.draws.setdefault(kind, [])
        if count < len(own):  # The program has set the same seed again.
            return count
        own.append(line)
        free = self._unclaimed.get(kind, {})
        same = (n for start in (line, f"{_hash(lines[:1])} ", "") for n, each in free.items() if each.startswith(start))
        number = next(same, count)
        free.pop(number, None)
        return number


def _torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _is_in_forward() -> bool:
    """Activation checkpointing repeats a forward pass from a saved state of the generator, which must then decide."""
    names = (frame.f_code.co_name for frame in frames.outward(sys._getframe(1)))
    return any(name in ("_call_impl", "checkpoint") for name in names)


def _caller() -> str:
    codes = (frame.f_code for frame in frames.outward(sys._getframe(1)))
    return next(code.co_name for code in codes if frames.authors[code.co_filename] is not frames.Author.GRADSLEUTH)


def _hash(*parts: object) -> int:
    return zlib.crc32(str(parts).encode())
