"""Keep enough of a tape's forward pass to run it again without the user's code."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import timer, values
from gradsleuth.capture.tape.recorded_calls import RecordedCall, Slot, record_call
from gradsleuth.facts.tape import Operator, Value

MAX_BYTES = 64 << 20  # At most this many bytes of inputs are copied for one tape.
MAX_WHOLE_BYTES = 4 << 20  # Of a larger storage, such as a dataset, only the part in use is copied.
MAX_RESULT_BYTES = 1 << 30  # The forward pass may allocate this much. A replay holds a few copies of what is alive.
MAX_SECONDS = 1.5  # The taped forward pass may take this long. A replay runs it a few times.

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""An operator's overload, its arguments and its keywords."""


@dataclass(slots=True)
class Instruction:
    """One operator of a program. The index of each slot in `call` is a position in `entry.inputs`."""

    entry: Operator
    call: RecordedCall
    written: list[int]
    """The storages that the operator writes to."""
    generator_state: Tensor | None


@dataclass(slots=True)
class InputStorage:
    """A storage whose contents the program did not compute."""

    start: int
    """The offset in bytes at which the copy begins in the original storage."""
    copy: torch.UntypedStorage | None = None
    original: weakref.ref[torch.UntypedStorage] | None = None
    """A parameter's storage, which is not copied. It is the user's, and must be neither written to nor kept alive."""

    def covering(self, start: int, stop: int) -> torch.UntypedStorage | None:
        storage = self.copy if self.original is None else self.original()
        covers = storage is not None and self.start <= start and stop <= self.start + storage.nbytes()
        return storage if covers else None


class Program:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.given: dict[int, list[InputStorage]] = {}
        self.skip_reason = ""
        self.loss: Value | None = None
        self._computed: set[int | None] = set()
        self._copied = 0
        self._started = timer.now()

    def note_inputs(self, tensors: list[Tensor], described: list[Value], written: list[int]) -> None:
        for tensor, value in zip(tensors, described, strict=True):
            if self.skip_reason:
                return
            if value.storage is None or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
                self.give_up("it uses sparse, sharded or other special tensors")
            elif value.storage not in self._computed and tensor.numel():
                self._keep(tensor, value.storage, value.parameter is not None, value.storage in written)

    def note_call(
        self, entry: Operator, call: Call, written: list[int], generator_state: Tensor | None, outputs: list[Tensor]
    ) -> None:
        """Add an operator that has returned."""
        if skip_reason := self.skip_reason or _skip_reason(entry, call[0]):
            self.give_up(skip_reason)
            return
        if entry.draw is not None and (not entry.inputs or entry.name.endswith("_like")):
            self.note_inputs(outputs, entry.outputs, [])  # Pure noise is copied, so it need not be drawn again.
            return
        self._computed.update(value.storage for value in entry.outputs if value.storage not in self.given)
        positions = itertools.count()
        recorded = record_call(*call, lambda _: Slot(next(positions)))
        self.instructions.append(Instruction(entry, recorded, written, generator_state))

    def finish(self, roots: list[Value], allocated: int) -> None:
        self.loss = roots[0] if roots else None
        if allocated > MAX_RESULT_BYTES or timer.now() - self._started > MAX_SECONDS:
            self.give_up("it takes too much time or memory")

    def _keep(self, tensor: Tensor, index: int, is_parameter: bool, is_written: bool) -> None:
        storage, kept = tensor.untyped_storage(), self.given.setdefault(index, [])
        start, stop = span(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.element_size())
        if any(given.covering(start, stop) is not None and not (given.original and is_written) for given in kept):
            return
        if is_parameter and not is_written:
            kept.append(InputStorage(0, original=weakref.ref(storage)))
            return
        if is_written or storage.nbytes() <= MAX_WHOLE_BYTES:
            start, stop = 0, storage.nbytes()
        start -= start % 64  # The rounding of a vectorised kernel can depend on alignment.
        self._copied += stop - start
        if self._copied > MAX_BYTES:
            self.give_up(f"its inputs exceed {MAX_BYTES >> 20} MB")
            return
        with values.unobserved():
            raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            kept.insert(0, InputStorage(start, raw[start:stop].clone().untyped_storage()))

    def exclude_time(self, seconds: float) -> None:
        """Leave these seconds out of the time of the forward pass, because a replay will not spend them."""
        self._started += seconds

    def give_up(self, skip_reason: str) -> None:
        self.skip_reason = self.skip_reason or skip_reason
        self.instructions, self.given = [], {}


def span(offset: Any, shape: Any, strides: Any, width: int) -> tuple[int, int]:
    """Return the start and the end, in bytes, of the part of its storage that a tensor covers."""
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return offset * width, (last + 1) * width


def _skip_reason(entry: Operator, operator: Any) -> str:
    if getattr(operator, "namespace", "") != "aten":
        return f"it calls {entry.name}, which is not one of PyTorch's own operators"
    # In the next two cases a replay would print warnings from C++, which no filter can suppress.
    if "index" in entry.name and any(value.dtype == "uint8" for value in entry.inputs[1:]):
        return "it indexes with a uint8 mask"
    if torch.is_deterministic_algorithms_warn_only_enabled():
        return "deterministic algorithms are set to warn"
    if entry.name in ("_cudnn_rnn", "lstm") and any(0 < number < 1 for number in entry.numbers):
        return "its recurrent layers keep their dropout state in a buffer"
    return ""
