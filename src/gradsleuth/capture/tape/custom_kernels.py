"""Find the results on a tape that a kernel wrote through a pointer, as Triton's and a C++ extension's do.

Such a kernel dispatches no operator. The tape shows only the operator that gave it memory, such as `empty` or `zeros`,
and that entry is turned into one for the kernel. Its inputs are the tensors that the code around it was given.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.object_inspection import local_variables
from gradsleuth.capture.tape.program import Program
from gradsleuth.facts.tape import EMPTY, KERNEL, CustomCall, Operator, Phase, Value

MAX_INPUTS = 16  # A kernel takes fewer tensors than this.
NOT_REPLAYED = "it uses a tensor that no operator of PyTorch's wrote, such as the result of a custom kernel"

BLANKS = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
BUFFERS = BLANKS | {
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full", "clone")
}
"""The operators from which a program gets memory for a kernel's result."""

_SHAPE_ONLY = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_UPDATES = frozenset({"add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addmm_"})
_COPIES = ("clone", "_to_copy")
_AROUND_MODES = ("_compile.py", "eval_frame.py")  # PyTorch wraps the handler of a mode in functions from these files.


@dataclass(slots=True)
class _Buffer:
    """A storage that a kernel may write to before an operator next reads it."""

    maker: Operator | None
    before: Value | None
    """What the storage held, or None if nothing has written to it."""
    inputs: list[Value]
    program: Program | None


class CustomKernels:
    def __init__(self, forget_extents: Callable[[int], None]) -> None:
        self._forget_extents = forget_extents
        self._buffers: dict[int | None, _Buffer] = {}
        self._reads: list[tuple[_Buffer, Value]] = []
        self._arguments: dict[CustomCall | None, list[Value]] = {}

    def note_call(self, call: CustomCall, arguments: list[Value], program: Program | None) -> None:
        """Note the tensor arguments of a custom Function, which a kernel may read or overwrite."""
        self._arguments[call] = arguments
        for value in arguments:
            self._follow(value, _Buffer(None, value, arguments, program))

    def note_operator(
        self,
        entry: Operator,
        call: tuple[Any, Any, Any],
        tensors: list[Tensor],
        written: list[int],
        tape: list[Operator],
    ) -> None:
        """Note what an operator reads and writes, before its inputs are measured."""
        tensors = tensors if entry.phase is Phase.FORWARD else []
        read = (
            {id(each) for each in operands(entry.name, *call)}
            if tensors and self._buffers and not entry.is_view
            else ()
        )
        # A collective writes to its arguments without declaring it, and so does batch normalisation.
        hides_writes = "." in entry.name
        for tensor, value in zip(tensors, entry.inputs, strict=False):
            buffer = self._buffers.get(value.storage)
            is_copy = buffer is not None and buffer.before is None and entry.name in _COPIES
            if hides_writes or ("batch_norm" in entry.name and len(value.shape) == 1):
                self._buffers.pop(value.storage, None)
            elif buffer is None or (id(tensor) in read and not is_copy):
                self.note_read(tensor, value, tape)
        for storage in written:
            self._buffers.pop(storage, None)

    def note_read(self, tensor: Tensor, value: Value, tape: list[Operator]) -> None:
        """Note that a tensor's values are used, before they are measured."""
        if (buffer := self._buffers.pop(value.storage, None)) is not None:
            self._reads.append((buffer, value))
            if buffer.before is None:
                self._mark(buffer)
        if value.requires_grad and value.source is not None and value.writer is None and _is_marked_dirty(tensor):
            maker = tape[value.source]
            if maker.call is None and maker.name != KERNEL and not maker.gathers and value.storage is not None:
                self._forget_extents(value.storage)
                self._reads.append((dirty := _Buffer(maker, None, [], None), value))
                self._mark(dirty)

    def note_result(self, entry: Operator, describe: Callable[[Tensor], Value | None], program: Program | None) -> None:
        """Follow an operator's result if a kernel may write to it next."""
        if entry.phase is not Phase.FORWARD or not entry.outputs:
            return
        result, arguments = entry.outputs[0], self._arguments.get(entry.call)
        source = self._buffers.get(entry.inputs[0].storage) if entry.inputs else None
        before = None if entry.name in BLANKS else result
        if source is not None and source.before is None and entry.name in _COPIES:
            self._follow(result, source)
        elif arguments is not None and entry.is_view:
            if source is not None and (source.maker is None or source.maker.is_view):
                source.maker = entry
        elif arguments is not None:
            for value in entry.inputs:
                if value.storage not in self._buffers:
                    self._follow(value, _Buffer(None, value, arguments, program))
            self._follow(result, _Buffer(entry, before, arguments, program))
        elif entry.name in BUFFERS and (tensors := tensors_of_caller()) is not None:
            inputs = list(itertools.islice(filter(None, map(describe, tensors)), MAX_INPUTS))
            self._follow(result, _Buffer(entry, before, inputs, program))

    def finish(self, tape: list[Operator]) -> None:
        """Find the buffers whose values had changed when they were read. All extents must be known by now."""
        for buffer, value in self._reads:
            if buffer.before is None or _has_changed(buffer.before, value):
                self._mark(buffer)
                if buffer.maker is not None:
                    buffer.maker.outputs[0].extent = value.extent
                for each in buffer.inputs:
                    results = tape[each.source].outputs if each.source is not None and each.extent is None else ()
                    each.extent = next((r.extent for r in results if r.storage == each.storage), each.extent)
        self._buffers, self._reads = {}, []

    def _follow(self, value: Value, buffer: _Buffer) -> None:
        if value.storage is not None and 0 not in value.shape:
            self._buffers[value.storage] = buffer
            self._forget_extents(value.storage)

    def _mark(self, buffer: _Buffer) -> None:
        maker = buffer.maker
        if buffer.program is not None:
            buffer.program.give_up(NOT_REPLAYED)
        if maker is None or maker.name == KERNEL or (maker.name == EMPTY and maker.inputs):
            return
        own = maker.inputs
        if maker.name.endswith(_SHAPE_ONLY):
            own, maker.sequence = [], None if maker.call is None else maker.call.sequence
        maker.name, maker.inputs = EMPTY if maker.name in BLANKS else KERNEL, [*own, *buffer.inputs]
        maker.is_view, maker.values, maker.numbers, maker.inactive_share = False, (), (), None
        for value in buffer.inputs:  # One kernel may pass its result to the next.
            earlier = self._buffers.get(value.storage)
            if earlier is not None and earlier.before is None:
                self._mark(self._buffers.pop(value.storage))


def operands(name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors whose values an operator uses, and not those that it only overwrites or takes a shape from."""
    if name.endswith(_SHAPE_ONLY) or not hasattr(operator, "_schema"):
        return []
    updates = name in _UPDATES and [each for each in args if type(each) in (int, float)] != [0]
    found = []
    for position, formal in enumerate(operator._schema.arguments):
        given: Any = args[position] if position < len(args) else kwargs.get(formal.name)
        is_written = formal.alias_info is not None and formal.alias_info.is_write
        if position == 0 and kwargs.get("beta") == 0:
            continue  # `addmm` and its like then ignore their first argument.
        if updates or not is_written:
            found += [each for each in (given if type(given) in (list, tuple) else [given]) if isinstance(each, Tensor)]
    return found


def tensors_of_caller() -> list[Tensor] | None:
    """Return the tensors in the variables of the function that has called an operator, or None if that is PyTorch's."""
    stack = (each for each in outward(sys._getframe(1)) if not _is_of_a_mode(each.f_code))
    caller = next((each for each in stack if authors[each.f_code.co_filename] is not Author.GRADSLEUTH), None)
    if caller is None or authors[caller.f_code.co_filename] is Author.PLATFORM:
        return None
    return [each for each in local_variables(caller).values() if issubclass(type(each), Tensor)]


def _is_of_a_mode(code: CodeType) -> bool:
    return code.co_name in ("__torch_function__", "__torch_dispatch__") or code.co_filename.endswith(_AROUND_MODES)


def _is_marked_dirty(tensor: Tensor) -> bool:
    """Return whether a custom Function has declared that it changed this tensor in place."""
    if tensor.is_inference() or not (tensor._version and values.has_plain_storage(tensor)) or tensor._is_view():
        return False
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def _has_changed(before: Value, after: Value) -> bool:
    old, new = before.extent, after.extent
    if old is None or new is None or old.has_nan or before.dtype != after.dtype:
        return False
    if (before.offset, before.shape, before.strides) == (after.offset, after.shape, after.strides):
        return new != old
    # `after` is another view, which can be compared only if `before` covers it.
    covers = before.offset <= after.offset and _end(after) <= _end(before) == before.offset + _size(before)
    return covers and (new != old if _size(after) == _size(before) else not old.low <= new.low <= new.high <= old.high)


def _end(value: Value) -> int:
    return value.offset + 1 + sum((size - 1) * step for size, step in zip(value.shape, value.strides, strict=True))


def _size(value: Value) -> int:
    """Return the number of distinct elements, which leaves out the repeats of an expanded axis."""
    return math.prod(size for size, step in zip(value.shape, value.strides, strict=True) if step)
