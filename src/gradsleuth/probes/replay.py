"""Run a tape's forward pass again on altered inputs. No user code runs, and no user tensor is written.

The unaltered forward pass runs beside the altered ones, and must give exactly the loss that the real one gave.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, UntypedStorage

from gradsleuth.capture.core import generators, statistics, values
from gradsleuth.capture.tape.program import Instruction, Program, span
from gradsleuth.capture.tape.recorded_calls import RecordedCall, Slot
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.requests import Alteration, ChangedElements, Replay, Replayed, ReplayEffect
from gradsleuth.facts.tape import Value

# A change below this fraction of the largest element is rounding, such as subtracting a global maximum causes.
ROUNDING = 64 * torch.finfo(torch.float32).eps
_TAKES_ONLY_A_SHAPE = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")

Memory = dict[int | None, tuple[UntypedStorage, int]]
"""For each storage of the tape, its contents and the offset in bytes at which they begin in the original."""


class _ReplayFailed(Exception):
    """The replay has diverged from the tape."""


@dataclass
class _Variant:
    """The forward pass with one alteration."""

    alteration: Alteration
    effect: ReplayEffect = field(default_factory=ReplayEffect)
    memory: Memory = field(default_factory=dict)
    """The storages in which this variant differs from the unaltered pass."""
    alive: bool = True


def run(program: Program, request: Replay) -> Replayed:
    if program.skip_reason:
        return Replayed(request, [], program.skip_reason)
    try:
        return Replayed(request, _Replayer(program, request).run())
    except _ReplayFailed as error:
        return Replayed(request, [], str(error))
    except (RuntimeError, IndexError) as error:
        return Replayed(request, [], f"an operator could not be run again: {str(error).splitlines()[0]}")


class _Replayer:
    def __init__(self, program: Program, request: Replay) -> None:
        self._variants = [_Variant(alteration) for alteration in request.alterations]
        self._program, self._request = program, request
        self._memory: Memory = {}
        self._waiting = list(self._variants)
        self._read_goal = False

    def run(self) -> list[ReplayEffect]:
        loss, request = self._program.loss, self._request
        if loss is None or loss.extent is None:
            raise _ReplayFailed("the loss cannot be read")
        instructions = _needed(self._program.instructions, {loss.storage, request.goal.storage})
        entries = [instruction.entry for instruction in instructions]
        last_use = {value.storage: entry.index for entry in entries for value in (*entry.inputs, *entry.outputs)}
        kept = {loss.storage, request.goal.storage, *(each.value.storage for each in request.alterations)}
        for instruction in instructions:
            self._advance_to(instruction.entry.index)
            self._execute(instruction)
            for value in (*instruction.entry.inputs, *instruction.entry.outputs):
                if last_use[value.storage] == instruction.entry.index and value.storage not in kept:
                    for memory in (self._memory, *(variant.memory for variant in self._variants)):
                        memory.pop(value.storage, None)
        self._advance_to(request.before)
        if statistics.extent(self._tensor(loss, {})) != loss.extent:
            raise _ReplayFailed("running its operators again does not give the same loss")
        return [variant.effect for variant in self._variants]

    def _advance_to(self, index: int) -> None:
        """Read the goal and apply the alterations that are due before the operator with this index."""
        request = self._request
        if index >= request.before and not self._read_goal:
            self._read_goal = True
            for variant in self._variants:
                if variant.alive and variant not in self._waiting:
                    pair = self._tensor(request.goal, {}), self._tensor(request.goal, variant.memory)
                    variant.effect.goal = _changed_elements(*pair, request.feature_axis)
                variant.alive, variant.memory = False, {}
        for variant in [each for each in self._waiting if each.alive and index >= each.alteration.before]:
            self._waiting.remove(variant)
            self._copy_storage(variant.alteration.value, variant.memory)
            variant.alive = _alter(self._tensor(variant.alteration.value, variant.memory), variant.alteration)

    def _execute(self, instruction: Instruction) -> None:
        entry = instruction.entry
        touched = [v for v in self._variants if v.alive and any(value.storage in v.memory for value in entry.inputs)]
        if entry.name.endswith(_TAKES_ONLY_A_SHAPE):
            touched = []  # Two results of `empty_like`, as in dropout, would differ by whatever was in their memory.
        if entry.is_view:
            for variant in touched:
                self._trace(instruction, variant)
            return
        uses_batch_statistics = "batch_norm" in entry.name and any(each is True for each in instruction.call.args)
        # The unaltered pass runs last, as it may overwrite shared inputs.
        for variant in () if uses_batch_statistics else touched:
            try:
                self._call(instruction, variant.memory)
            except (_ReplayFailed, RuntimeError, IndexError):
                variant.alive = False  # A shape depends on the data, as in expert routing.
        results = self._call(instruction, self._memory)
        for variant in touched:
            if uses_batch_statistics:
                self._normalise_as_before(instruction, results, variant)
            if variant.alteration.transient:
                variant.memory.pop(variant.alteration.value.storage, None)
            if variant.alive:
                self._trace(instruction, variant)

    def _call(self, instruction: Instruction, memory: Memory) -> list[Tensor]:
        entry = instruction.entry
        for value in entry.inputs:
            # Batch normalisation writes its running statistics without declaring it.
            undeclared = "batch_norm" in entry.name and len(value.shape) == 1
            if value.storage in instruction.written or undeclared:
                self._copy_storage(value, memory)
        with _same_draws(instruction) as call:
            # Recurrent kernels round differently by grad mode. No tensor here requires grad, so no graph is built.
            values.set_grad_enabled(entry.grad_enabled)
            results = list(tensors_in(call.run(lambda slot: self._tensor(entry.inputs[slot.index], memory))))
        for tensor, value in zip(results, entry.outputs, strict=False):
            if value.storage in instruction.written:
                continue
            if value is entry.outputs[0] and (tuple(tensor.shape), tensor.stride()) != (value.shape, value.strides):
                raise _ReplayFailed(f"{entry.name} gave a different shape when it ran again")
            memory[value.storage] = (tensor.untyped_storage(), 0)
        return results

    def _normalise_as_before(self, instruction: Instruction, results: list[Tensor], variant: _Variant) -> None:
        """Normalise with the unaltered batch's statistics, because samples are meant to share those."""
        source, (output, _, scale) = instruction.entry.inputs[0], results[:3]
        if isinstance(weight := instruction.call.args[1], Slot):
            scale = scale * self._tensor(instruction.entry.inputs[weight.index], {})
        change = self._tensor(source, variant.memory) - self._tensor(source, {})
        altered = output.clone().add_(change * scale.view(-1, *[1] * (output.dim() - 2)))
        variant.memory[instruction.entry.outputs[0].storage] = (altered.untyped_storage(), 0)

    def _trace(self, instruction: Instruction, variant: _Variant) -> None:
        output = instruction.entry.outputs[0] if instruction.entry.outputs else None
        if self._request.trace and output is not None and output.storage in variant.memory:
            pair = self._tensor(output, {}), self._tensor(output, variant.memory)
            variant.effect.trace[instruction.entry.index] = _changed_elements(*pair, None)

    def _find(self, value: Value, memory: Memory) -> tuple[UntypedStorage, int]:
        if found := memory.get(value.storage) or self._memory.get(value.storage):
            return found
        reach = span(value.offset, value.shape, value.strides, getattr(torch, value.dtype).itemsize)
        for given in self._program.given.get(value.storage, ()) if value.storage is not None else ():
            if (storage := given.covering(*reach)) is not None:
                return storage, given.start
        raise _ReplayFailed("a tensor came from code that gradsleuth could not record")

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
            raise _ReplayFailed("a tensor was resized")  # `set_` would grow the storage, which may be the user's.
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, value.shape, value.strides)


def _needed(instructions: list[Instruction], storages: set[int | None]) -> list[Instruction]:
    """Return the instructions that the contents of these storages depend on."""
    found = []
    for instruction in reversed(instructions):
        if not storages.isdisjoint([*instruction.written, *(value.storage for value in instruction.entry.outputs)]):
            storages = storages | {value.storage for value in instruction.entry.inputs}
            found.append(instruction)
    return found[::-1]


def _alter(tensor: Tensor, alteration: Alteration) -> bool:
    """Give each place the values of the nearest place that differs from it. Return whether anything changed."""
    if 0 in tensor.stride() and not tensor.is_contiguous():
        return False
    original, changed = tensor.clone().movedim(alteration.axis, 0), False
    for row, index in alteration.places:
        choices = original if row is None else original[:, row]
        others = (choices[other] for other in (*range(index - 1, -1, -1), *range(index + 1, len(choices))))
        other = next((each for each in others if not torch.equal(each, choices[index])), None)
        if other is not None:
            place = tensor.select(alteration.axis, index)
            (place if row is None else place[row]).copy_(other)
            changed = True
    return changed


def _changed_elements(old: Tensor, new: Tensor, feature_axis: int | None) -> ChangedElements:
    if not old.numel() or old.is_complex():
        return ChangedElements(tuple(old.shape), (0,) * old.dim(), (0,) * old.dim(), 0.0, 0.0)
    tolerance = max(ROUNDING, 2 * torch.finfo(old.dtype).eps) if old.is_floating_point() else 0.0
    old, new = old.float(), new.float()
    change = (old - new).abs_().nan_to_num_(nan=0.0)
    # Large negative numbers are masks, and say nothing of the scale.
    changed = change > tolerance * float(old.abs().masked_fill_(~(old > -1e4), 0).nan_to_num_(posinf=0.0).max())
    marks = [changed.movedim(axis, 0).reshape(size, -1).any(1).byte() for axis, size in enumerate(old.shape)]
    spans, starts = tuple(int(mark.sum()) for mark in marks), tuple(int(mark.argmax()) for mark in marks)
    found = ChangedElements(tuple(old.shape), spans, starts, int(changed.sum()) / old.numel(), float(change.max()))
    if feature_axis is not None:
        peaks = (change * changed).amax(feature_axis).flatten().tolist()
        found.positions = {position: peak for position, peak in enumerate(peaks) if peak}
    return found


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
        raise _ReplayFailed(f"the random draws of {entry.name} cannot be repeated")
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
