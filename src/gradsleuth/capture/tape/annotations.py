"""Add to a tape's operators what only their tensors and frames can tell."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import statistics
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.facts.tape import Extent, Operator, Phase, Value

MAX_TOKENS = 1 << 16  # Kept of indices and class targets.
MAX_NUMBERS = 1 << 14  # Kept of floating-point inputs and targets.
LARGEST_IN_OPTIMIZER = 1 << 18  # Elements. An optimizer makes a dozen passes over each tensor.

_FUNCTIONAL = torch.nn.functional.__file__
_FOLLOWED = ("_loss", "cross_entropy", "_with_logits", "kl_div", "dropout", "dropout1d", "dropout2d", "dropout3d")
_ACTIVATIONS = frozenset({"relu", "tanh", "sigmoid"})
OPTIONS = ("reduction", "ignore_index", "log_target", "p", "training")


class Extents:
    """Measures each tensor once between writes to its storage."""

    def __init__(self) -> None:
        self._known: dict[int, dict[tuple[Any, ...], tuple[Extent | None, str]]] = {}

    def forget(self, storage: int) -> None:
        self._known.pop(storage, None)

    def measure(self, tensor: Tensor, value: Value, phase: Phase, *, outside: bool) -> None:
        if value.storage is None or (phase is Phase.OPTIMIZER and tensor.numel() > LARGEST_IN_OPTIMIZER):
            return
        known = self._known.setdefault(value.storage, {})
        axes = tuple(sorted(zip(value.strides, value.shape, strict=True)))
        key = (value.offset, value.dtype, _dense_size(axes) or axes)
        if key not in known or known[key][1]:  # Flaws are told by their indices.
            extent = statistics.extent(tensor)
            known[key] = extent, statistics.flaws(tensor) if outside and extent and not extent.finite else ""
        value.extent, value.flaws = known[key]


@functools.lru_cache(maxsize=4096)
def _dense_size(axes: tuple[tuple[int, int], ...]) -> int:
    """The elements of a view that has no gaps or repeats, and so holds what any other as large does. Otherwise 0."""
    size = 1
    for stride, length in axes:
        if length != 1 and stride != size:
            return 0
        size *= length
    return size


def keep_contents(tensor: Tensor, value: Value) -> None:
    if value.storage is not None and not tensor.requires_grad:
        value.contents = statistics.contents(tensor, MAX_NUMBERS if tensor.is_floating_point() else MAX_TOKENS)


def note_flatness(entry: Operator, output: Tensor) -> None:
    name = entry.name.rstrip("_")
    if name in _ACTIVATIONS and entry.sequence is not None and entry.outputs[0].extent is not None:
        entry.flat = statistics.flat_share(name, output)


def functional_frame(frame: FrameType | None) -> FrameType | None:
    """The outermost loss or dropout of `torch.nn.functional` between this frame and its caller outside PyTorch."""
    found = None
    while frame is not None and authors[frame.f_code.co_filename] in (Author.PLATFORM, Author.GRADSLEUTH):
        if frame.f_code.co_filename == _FUNCTIONAL and frame.f_code.co_name.endswith(_FOLLOWED):
            found = frame
        frame = frame.f_back
    return found


@functools.lru_cache(maxsize=4096)
def traits(operator: Any) -> tuple[bool, bool]:
    """Whether it only returns a view, and whether it may draw random numbers."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False, False
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or operator._opname == "_unsafe_view"
    return bool(is_view), torch.Tag.nondeterministic_seeded in operator.tags
