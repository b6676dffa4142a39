"""Run recorded operators again, on copies of whatever they write to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradsleuth.capture.core import generators, values
from gradsleuth.capture.tape.program import Instruction, Program, span
from gradsleuth.capture.tape.recorded_calls import RecordedCall
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.tape import Value
from gradsleuth.probes import asserts

Memory = dict[int | None, tuple[UntypedStorage, int]]
"""For each storage of the tape, its contents and the offset in bytes at which they begin in the original."""


class ReplayFailed(Exception):
    """The replay has diverged from the tape."""


class Executor:
    """A storage is looked up in the `memory` that a method is given, then in `_memory`, and then in the program."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._memory: Memory = {}

    def _call(self, instruction: Instruction, memory: Memory, out_of_range: list[Tensor] | None = None) -> list[Tensor]:
        """On an accelerator a bad index is replaced, and does not raise. `out_of_range` gets flags that tell of it."""
        entry = instruction.entry

        def safely(*args: Any, **kwargs: Any) -> Any:
            safe, flags = asserts.made_safe(instruction.call.operator, args, kwargs)
            if out_of_range is not None:
                out_of_range.extend(flags)
            return instruction.call.operator(*safe, **kwargs)

        for value in entry.inputs:
            # Batch normalisation writes its running statistics without declaring it.
            undeclared = "batch_norm" in entry.name and len(value.shape) == 1
            if value.storage in instruction.written or undeclared:
                self._copy_storage(value, memory)
        with _same_draws(instruction) as call:
            # Recurrent kernels round differently by grad mode. No tensor here requires grad, so no graph is built.
            values.set_grad_enabled(entry.grad_enabled)
            returned = replace(call, operator=safely).run(lambda slot: self._tensor(entry.inputs[slot.index], memory))
        results = list(tensors_in(returned))
        for tensor, value in zip(results, entry.outputs, strict=False):
            if value.storage in instruction.written:
                continue
            if value is entry.outputs[0] and (tuple(tensor.shape), tensor.stride()) != (value.shape, value.strides):
                raise ReplayFailed(f"{entry.name} gave a different shape when it ran again")
            memory[value.storage] = (tensor.untyped_storage(), 0)
        return results

    def _find(self, value: Value, memory: Memory) -> tuple[UntypedStorage, int]:
        if found := memory.get(value.storage) or self._memory.get(value.storage):
            return found
        reach = span(value.offset, value.shape, value.strides, getattr(torch, value.dtype).itemsize)
        for given in self._program.given.get(value.storage, ()) if value.storage is not None else ():
            if (storage := given.covering(*reach)) is not None:
                return storage, given.start
        raise ReplayFailed("a tensor came from code that gradsleuth could not record")

    def _copy_storage(self, value: Value, memory: Memory) -> None:
        """Give `memory` a private copy of the value's storage, which an operator may then write to."""
        if value.storage not in memory and 0 not in value.shape:
            storage, start = self._find(value, memory)
            raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            memory[value.storage] = (raw.clone().untyped_storage(), start)

    def _tensor(self, value: Value, memory: Memory) -> Tensor:
        dtype = getattr(torch, value.dtype)
        if 0 in value.shape:
            return torch.empty(value.shape, dtype=dtype, device=value.device)
        storage, start = self._find(value, memory)
        offset = value.offset - start // dtype.itemsize
        if offset < 0 or span(offset, value.shape, value.strides, dtype.itemsize)[1] > storage.nbytes():
            raise ReplayFailed("a tensor was resized")  # `set_` would grow the storage, which may be the user's.
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, value.shape, value.strides)


def needed(instructions: list[Instruction], storages: set[int | None]) -> list[Instruction]:
    """Return the instructions that the contents of these storages depend on."""
    found = []
    for instruction in reversed(instructions):
        if not storages.isdisjoint([*instruction.written, *(value.storage for value in instruction.entry.outputs)]):
            storages = storages | {value.storage for value in instruction.entry.inputs}
            found.append(instruction)
    return found[::-1]


@contextlib.contextmanager
def _same_draws(instruction: Instruction) -> Iterator[RecordedCall]:
    """Yield the call, set up to repeat its random draws from a private generator.

    An accelerator's fused dropout takes no generator, so the device's own is borrowed and then restored.
    """
    state, entry, call = instruction.generator_state, instruction.entry, instruction.call
    if torch.Tag.nondeterministic_seeded not in call.operator.tags:
        yield call
        return
    device = torch.device(entry.outputs[0].device)
    names = [argument.name for argument in call.operator._schema.arguments]
    if state is None or (device.type == "cpu" and entry.draw is not None and "generator" not in names):
        raise ReplayFailed(f"the random draws of {entry.name} cannot be repeated")
    if "generator" in names:
        call = replace(call, args=list(call.args), kwargs=dict(call.kwargs))
        generator, position = torch.Generator(device).set_state(state), names.index("generator")
        if position < len(call.args):
            call.args[position] = generator
        else:
            call.kwargs["generator"] = generator
        yield call
    elif entry.draw is None:
        yield call
    else:
        with generators.restored([device]):
            getattr(torch, device.type).set_rng_state(state, device)
            yield call
