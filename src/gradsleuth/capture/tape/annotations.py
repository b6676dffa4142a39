"""Add the details to a tape's operators that must be read from their tensors and stack frames."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.capture.core.readings import Backlog, Readout
from gradsleuth.facts.tape import Extent, Operator, Phase, Value

MAX_TOKENS = 1 << 16  # Indices and class targets are kept up to this many elements.
MAX_NUMBERS = 1 << 14  # Floating-point inputs and targets are kept up to this many elements.
MAX_DIFFERENCES = 8  # The fixed operands of this many subtractions are kept on one tape.
MAX_LOCATED = 1 << 24  # On an accelerator, the non-finite elements of a larger input are not located.
MAX_OPTIMIZER_ELEMENTS = 1 << 18  # Larger tensors are not measured in an optimizer, which uses each a dozen times.

_FUNCTIONAL = torch.nn.functional.__file__
_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")
_RECORDED_FUNCTIONS = (*_LOSSES, "dropout", "dropout1d", "dropout2d", "dropout3d")
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_ACTIVATIONS = frozenset({"relu", "tanh", "sigmoid"})
OPTIONS = ("reduction", "ignore_index", "log_target", "p", "training")


class Extents:
    """A cache of extents, so that each tensor is measured once between writes to its storage."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._known: dict[int, dict[object, Readout[Any]]] = {}

    def forget(self, storage: int) -> None:
        self._known.pop(storage, None)

    def measure(self, tensor: Tensor, value: Value, phase: Phase, *, outside: bool) -> None:
        if value.storage is None or (phase is Phase.OPTIMIZER and tensor.numel() > MAX_OPTIMIZER_ELEMENTS):
            return
        known = self._known.setdefault(value.storage, {})
        key = (value.offset, value.dtype, _elements(value.strides, value.shape))
        if (extent := known.get(key)) is None:
            if not statistics.has_ordered_elements(tensor):
                return
            with values.unobserved():
                extent = known[key] = statistics.read_extent(tensor)
        if extent.is_ready:
            value.extent = extent.get()
        else:
            self._backlog.add(extent, functools.partial(setattr, value, "extent"))
        if outside and _may_be_flawed(tensor, value, phase, extent):
            view = (*key, value.strides, value.shape)  # Flaws are described by index, so each view needs its own text.
            with values.unobserved():
                flaws = known[view] = known.get(view) or statistics.read_non_finite(tensor)
            self._backlog.add(flaws, functools.partial(setattr, value, "flaws"))


def _may_be_flawed(tensor: Tensor, value: Value, phase: Phase, extent: Readout[Extent]) -> bool:
    """While its extent is still on the device, any tensor of data may turn out not to be finite."""
    if extent.is_ready:
        return not extent.get().finite
    is_data = phase is Phase.FORWARD and value.parameter is None and tensor.is_floating_point()
    return is_data and tensor.numel() <= MAX_LOCATED


@functools.lru_cache(maxsize=4096)
def _elements(strides: tuple[int, ...], shape: tuple[int, ...]) -> object:
    """Return a key that is equal for views of the same elements. For one without gaps or repeats, it is the size."""
    axes, size = tuple(sorted(zip(strides, shape, strict=True))), 1
    for stride, length in axes:
        if length != 1 and stride != size:
            return axes
        size *= length
    return size


def keep_contents(tensor: Tensor, value: Value, backlog: Backlog) -> None:
    if value.storage is not None and not tensor.requires_grad:
        contents = statistics.read_contents(tensor, MAX_NUMBERS if tensor.is_floating_point() else MAX_TOKENS)
        backlog.add(contents, functools.partial(setattr, value, "contents"))


class Indices:
    """Keeps the elements of the small tensors that are targets, or say which prediction has which target."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._reads_sequences = False
        self._differences = 0
        self._arguments: set[tuple[int, int | None]] = set()

    def keep(self, entry: Operator, tensors: list[Tensor], operators: list[Operator]) -> None:
        for position in self._wanted(entry, operators):
            with values.unobserved():
                keep_contents(tensors[position], entry.inputs[position], self._backlog)

    def _wanted(self, entry: Operator, operators: list[Operator]) -> list[int]:
        """Return the positions of the inputs to keep."""
        name, inputs = entry.name, entry.inputs
        if name == "embedding":
            self._reads_sequences |= len(inputs[1].shape) == 2
            return [1]
        if name == "sub" and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:  # This may be an error by hand.
            targets = [at for at in (0, 1) if inputs[1 - at].requires_grad and not inputs[at].requires_grad]
            self._differences += len(targets)
            return targets if self._differences <= MAX_DIFFERENCES else []
        if name in _ARITHMETIC and len(inputs) == 2:  # A row that is broadcast against a column may be a grid.
            pairs = ((at, inputs[at].shape, inputs[1 - at].shape) for at in (0, 1))
            return [at for at, row, column in pairs if len(row) == 1 and column == (*row, 1)]
        if not self._reads_sequences or not inputs:
            return []
        if entry.call is not None and not entry.call.checkpoint:  # A fused loss takes its targets as an argument.
            given = {
                (entry.call.sequence, value.storage): at
                for at, value in enumerate(inputs)
                if value.dtype == "int64" and (value.source is None or operators[value.source].call is not entry.call)
            }
            fresh = [at for key, at in given.items() if key not in self._arguments]
            self._arguments.update(given)
            return fresh
        picks = name == "gather" and inputs[1].shape and inputs[1].shape[int(entry.numbers[0])] == 1
        selects = picks or name in ("index", "index_select")
        return list(range(1, len(inputs))) if selects and "float" in inputs[0].dtype else []


def note_inactive_share(entry: Operator, output: Tensor, backlog: Backlog) -> None:
    name = entry.name.rstrip("_")
    if name in _ACTIVATIONS and entry.sequence is not None:
        with values.unobserved():
            share = statistics.read_inactive_share(name, output)
        backlog.add(share, functools.partial(setattr, entry, "inactive_share"))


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
