"""Keep enough of a tape's forward pass to run it again without the user's code."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import clock, values
from gradsleuth.facts.tape import Operator, Value

MAX_BYTES = 64 << 20  # Copied for one tape.
LARGEST_WHOLE = 4 << 20  # Of a larger storage, such as a dataset, only the part in use is copied.
MAX_RESULT_BYTES = 1 << 30  # Allocated by the forward pass. A replay holds a few copies of what is alive.
MAX_SECONDS = 1.5  # For the taped forward pass. A replay runs it a few times.


@dataclass(frozen=True, slots=True)
class InputSlot:
    """Stands for one of an operator's input tensors."""

    position: int


@dataclass(slots=True)
class Step:
    entry: Operator
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    written: list[int]
    """The storages that it changes."""
    generator_state: Tensor | None


@dataclass(slots=True)
class Given:
    """A storage whose contents the program did not compute."""

    start: int
    """The byte of the original that it begins at."""
    copy: torch.UntypedStorage | None = None
    original: weakref.ref[torch.UntypedStorage] | None = None
    """For a parameter. It is the user's own, and must be neither written to nor kept alive."""

    def covering(self, start: int, stop: int) -> torch.UntypedStorage | None:
        storage = self.copy if self.original is None else self.original()
        return (
            storage if storage is not None and self.start <= start and stop <= self.start + storage.nbytes() else None
        )


class Program:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.given: dict[int, list[Given]] = {}
        self.skip_reason = ""
        self.loss: Value | None = None
        self._made: set[int | None] = set()
        self._copied = self._allocated = 0
        self._started = clock.now()

    def note_inputs(self, tensors: list[Tensor], described: list[Value], written: list[int]) -> None:
        for tensor, value in zip(tensors, described, strict=True):
            if self.skip_reason:
                return
            if value.storage is None or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
                self.give_up("it works on sparse, sharded or other special tensors")
            elif value.storage not in self._made and tensor.numel():
                self._keep(tensor, value.storage, value.parameter is not None, value.storage in written)

    def note_step(self, step: Step, outputs: list[Tensor]) -> None:
        entry = step.entry
        skip_reason = self.skip_reason or _skip_reason(step)
        if skip_reason:
            self.give_up(skip_reason)
            return
        if entry.draw is not None and (not entry.inputs or entry.name.endswith("_like")):
            self.note_inputs(outputs, entry.outputs, [])  # Pure noise is kept, and not drawn again.
            return
        for value in entry.outputs:
            if value.storage not in self.given:
                self._made.add(value.storage)
        positions = iter(range(len(entry.inputs)))

        def mask(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return [mask(each) for each in item]
            return InputSlot(next(positions)) if isinstance(item, Tensor) else item

        step.args, step.kwargs = mask(step.args), {name: mask(item) for name, item in step.kwargs.items()}
        self.steps.append(step)

    def finish(self, roots: list[Value], allocated: int) -> None:
        self.loss = roots[0] if roots else None
        if allocated > MAX_RESULT_BYTES or clock.now() - self._started > MAX_SECONDS:
            self.give_up("its forward pass is too large to replay within the budget")

    def _keep(self, tensor: Tensor, index: int, is_parameter: bool, is_written: bool) -> None:
        storage, kept = tensor.untyped_storage(), self.given.setdefault(index, [])
        start, stop = span(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size())
        if any(given.covering(start, stop) is not None and not (given.original and is_written) for given in kept):
            return
        if is_parameter and not is_written:
            kept.append(Given(0, original=weakref.ref(storage)))
            return
        if is_written or storage.nbytes() <= LARGEST_WHOLE:
            start, stop = 0, storage.nbytes()
        start -= start % 64  # Vectorised kernels may round by alignment.
        self._copied += stop - start
        if self._copied > MAX_BYTES:
            self.give_up(f"its inputs exceed {MAX_BYTES >> 20} MB")
            return
        with values.unobserved():
            raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            kept.insert(0, Given(start, raw[start:stop].clone().untyped_storage()))

    def excuse(self, seconds: float) -> None:
        """Time that a replay will not take."""
        self._started += seconds

    def give_up(self, skip_reason: str) -> None:
        self.skip_reason = self.skip_reason or skip_reason
        self.steps, self.given = [], {}


def span(offset: Any, shape: Any, strides: Any, width: int) -> tuple[int, int]:
    """The bytes of its storage that a tensor reaches over."""
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return offset * width, (last + 1) * width


def _skip_reason(step: Step) -> str:
    entry = step.entry
    if getattr(step.operator, "namespace", "") != "aten":
        return f"it calls {entry.name}, which is not one of PyTorch's own operators"
    # These print warnings from C++, past any filter.
    if "index" in entry.name and any(value.dtype == "uint8" for value in entry.inputs[1:]):
        return "it indexes with a uint8 mask"
    if torch.is_deterministic_algorithms_warn_only_enabled():
        return "deterministic algorithms are set to warn"
    if entry.name in ("_cudnn_rnn", "miopen_rnn", "lstm") and any(0 < number < 1 for number in entry.numbers):
        return "its recurrent layers keep their dropout state in a buffer"
    return ""
