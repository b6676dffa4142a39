"""Note how the program updates its weights, so that a trial can do the same from the same start."""

from __future__ import annotations

import functools
import inspect
import io
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsleuth.capture.core import internals
from gradsleuth.capture.core.frames import construction_site, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import Patches, argument, as_hook
from gradsleuth.facts.subjects import Site
from gradsleuth.probes.sandbox.snapshot import StateSnapshot

MAX_OPTIMIZERS = 4  # A program with more builds one for each step or each model, and only the latest are kept.
MAX_HELD_BYTES = 16 << 20  # Larger weights wait in a file, so that the trials need no more memory than the training.


class SavedWeights:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_HELD_BYTES)  # noqa: SIM115 - it lives as long as this object
        self._sizes: list[tuple[Tensor, int]] = []
        for tensor in tensors:
            torch.save(tensor.detach().to("cpu", copy=True), saved := io.BytesIO())
            self._sizes.append((tensor, self._file.write(saved.getbuffer())))

    @torch.no_grad()
    def restore(self) -> None:
        self._file.seek(0)
        for tensor, size in self._sizes:
            tensor.copy_(torch.load(io.BytesIO(self._file.read(size)), weights_only=True))


@dataclass(eq=False)
class SeenOptimizer:
    """An optimizer, with its state and its weights as they were before its first step."""

    optimizer: Optimizer
    built_at: Site | None
    built_rate: float
    """The highest learning rate that it was built with."""
    weights: SavedWeights
    state: StateSnapshot
    rates: list[list[float]] = field(default_factory=list)
    """The learning rate of each group, on each update."""

    @property
    def peak(self) -> float:
        return max(map(max, self.rates))


@dataclass(frozen=True)
class SeenClip:
    function: Callable[[list[nn.Parameter], float], object]
    limit: float
    site: Site | None


class UpdateLog:
    def __init__(self) -> None:
        self.optimizers: dict[int, SeenOptimizer] = {}
        self.clip: SeenClip | None = None
        self._built: IdentityMap[Optimizer, tuple[Site | None, float]] = IdentityMap()
        self._depth = 0

    def install(self, patches: Patches) -> None:
        internals.require("clipping")
        patches.observe_return(Optimizer, "__init__", lambda args, _: self._on_build(args[0]))
        patches.on_undo(register_optimizer_step_pre_hook(as_hook(self._before_step, patches.boundary)).remove)
        patches.on_undo(register_optimizer_step_post_hook(as_hook(self._after_step, patches.boundary)).remove)
        # Each public function is a `no_grad` closure around the real one, which no way of importing it can go past.
        for inner, public, limit in (
            (clip_grad._clip_grads_with_norm_, clip_grad.clip_grad_norm_, "max_norm"),
            (clip_grad.clip_grad_value_, clip_grad.clip_grad_value_, "clip_value"),
        ):
            (cell,) = (cell for cell in inner.__closure__ or () if inspect.isfunction(cell.cell_contents))
            patches.observe_cell(cell, functools.partial(self._on_clip, public, limit))

    def _on_build(self, optimizer: Optimizer) -> None:
        self._built.set(optimizer, (construction_site(optimizer), max(_rates(optimizer))))

    def _on_clip(self, function: Callable[..., object], name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        if (limit := float(argument(args, kwargs, 1, name))) < float(
            "inf"
        ):  # An infinite limit only measures the norm.
            self.clip = SeenClip(function, limit, user_site())

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._depth += 1
        if self._depth > 1:  # A wrapper, such as Lookahead, steps its inner optimizer itself.
            return
        if id(optimizer) not in self.optimizers:
            held = (each for group in optimizer.param_groups for each in group["params"])
            weights = SavedWeights(each for each in held if each.requires_grad and is_plain(each))
            state = StateSnapshot(optimizer, parameters=False)
            latest = list(self.optimizers.items())[1 - MAX_OPTIMIZERS :]
            self.optimizers = dict(latest) | {
                id(optimizer): SeenOptimizer(optimizer, *(self._built.get(optimizer) or (None, 0.0)), weights, state)
            }
        self.optimizers[id(optimizer)].rates.append(_rates(optimizer))

    def _after_step(self, *_: object) -> None:
        self._depth -= 1


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def is_plain(tensor: Tensor) -> bool:
    """Return whether a weight is an ordinary tensor, and is not sharded, quantised or yet to be built."""
    return type(tensor) in (Tensor, nn.Parameter)
