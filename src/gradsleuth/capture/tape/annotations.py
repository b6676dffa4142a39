"""Add the details to a tape's operators that must be read from their tensors and stack frames."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import statistics
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.facts.tape import Extent, Operator, Phase, Value

MAX_TOKENS = 1 << 16  # Indices and class targets are kept up to this many elements.
MAX_NUMBERS = 1 << 14  # Floating-point inputs and targets are kept up to this many elements.
MAX_OPTIMIZER_ELEMENTS = 1 << 18  # Larger tensors are not measured in an optimizer, which uses each a dozen times.

_FUNCTIONAL = torch.nn.functional.__file__
_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_RECORDED_FUNCTIONS = (*_LOSSES, "dropout", "dropout1d", "dropout2d", "dropout3d")
_ACTIVATIONS = frozenset({"relu", "tanh", "sigmoid"})
OPTIONS = ("reduction", "ignore_index", "log_target", "p", "training")


class Extents:
    """A cache of extents, so that each tensor is measured once between writes to its storage."""

    def __init__(self) -> None:
        self._known: dict[int, dict[tuple[Any, ...], tuple[Extent | None, str]]] = {}

    def forget(self, storage: int) -> None:
        self._known.pop(storage, None)

    def measure(self, tensor: Tensor, value: Value, phase: Phase, *, outside: bool) -> None:
        if value.storage is None or (phase is Phase.OPTIMIZER and tensor.numel() > MAX_OPTIMIZER_ELEMENTS):
            return
        known = self._known.setdefault(value.storage, {})
        axes = tuple(sorted(zip(value.strides, value.shape, strict=True)))
        key = (value.offset, value.dtype, _dense_size(axes) or axes)
        if key not in known or known[key][1]:  # Flaws are described by index, so each view needs its own text.
            extent = statistics.extent(tensor)
            flaws = statistics.describe_non_finite(tensor) if outside and extent and not extent.finite else ""
            known[key] = (extent, flaws)
        value.extent, value.flaws = known[key]


@functools.lru_cache(maxsize=4096)
def _dense_size(axes: tuple[tuple[int, int], ...]) -> int:
    """Return the size of a view without gaps or repeats, or else 0. Such views of one size hold the same values."""
    size = 1
    for stride, length in axes:
        if length != 1 and stride != size:
            return 0
        size *= length
    return size


def keep_contents(tensor: Tensor, value: Value) -> None:
    if value.storage is not None and not tensor.requires_grad:
        value.contents = statistics.contents(tensor, MAX_NUMBERS if tensor.is_floating_point() else MAX_TOKENS)


def note_inactive_share(entry: Operator, output: Tensor) -> None:
    name = entry.name.rstrip("_")
    if name in _ACTIVATIONS and entry.sequence is not None and entry.outputs[0].extent is not None:
        entry.inactive_share = statistics.inactive_share(name, output)


def functional_frame(frame: FrameType | None) -> FrameType | None:
    """Return the outermost frame of a `torch.nn.functional` loss or dropout that lies below the code outside torch."""
    found = None
    while frame is not None and authors[frame.f_code.co_filename] in (Author.PLATFORM, Author.GRADSLEUTH):
        if frame.f_code.co_filename == _FUNCTIONAL and frame.f_code.co_name.endswith(_RECORDED_FUNCTIONS):
            found = frame
        frame = frame.f_back
    return found


@functools.lru_cache(maxsize=4096)
def traits(operator: Any) -> tuple[bool, bool]:
    """Return whether an operator only makes a view, and whether it may draw random numbers."""
    if not isinstance(operator, torch._ops.OpOverload):
        return False, False
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or operator._opname == "_unsafe_view"
    return bool(is_view), torch.Tag.nondeterministic_seeded in operator.tags
