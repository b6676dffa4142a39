"""Run a tape's forward pass again on altered inputs. No code of the user's runs, and nothing of theirs is written.

The unaltered pass runs beside the altered ones, and must give the very loss that the real one gave.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradsleuth.capture.core import statistics, values
from gradsleuth.capture.tape.program import InputSlot, Program, Step, span
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.requests import Alteration, ChangedElements, Replay, Replayed, ReplayEffect
from gradsleuth.facts.tape import Value

ROUNDING = 64 * torch.finfo(torch.float32).eps  # Of the largest element. Subtracting a global maximum leaves less.
_TAKES_ONLY_A_SHAPE = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")

Memory = dict[int | None, tuple[UntypedStorage, int]]
"""Each storage, with the byte of the original that it begins at."""


class _Unfaithful(Exception):
    """The replay has parted from the tape."""


@dataclass
class _Variant:
    alteration: Alteration
    effect: ReplayEffect = field(default_factory=ReplayEffect)
    memory: Memory = field(default_factory=dict)
    """Only the storages in which it differs from the unaltered pass."""
    alive: bool = True


def run(program: Program, request: Replay) -> Replayed:
    if program.skip_reason:
        return Replayed(request, [], program.skip_reason)
    replayer = _Replayer(program, request)
    try:
        replayer.run()
    except _Unfaithful as error:
        return Replayed(request, [], str(error))
    except (RuntimeError, IndexError) as error:
        return Replayed(request, [], f"an operator could not be run again: {str(error).splitlines()[0]}")
    return Replayed(request, [variant.effect for variant in replayer.variants])


class _Replayer:
    def __init__(self, program: Program, request: Replay) -> None:
        self.variants = [_Variant(alteration) for alteration in request.alterations]
        self._program, self._request = program, request
        self._memory: Memory = {}
        self._unaltered = list(self.variants)
        self._read_goal = False

    def run(self) -> None:
        loss, request = self._program.loss, self._request
        if loss is None or loss.extent is None:
            raise _Unfaithful("the loss cannot be read")
        steps = _needed(self._program.steps, {loss.storage, request.goal.storage})
        last_use = {v.storage: step.entry.index for step in steps for v in (*step.entry.inputs, *step.entry.outputs)}
        kept = {loss.storage, request.goal.storage, *(each.value.storage for each in request.alterations)}
        for step in steps:
            self._reach(step.entry.index)
            self._execute(step)
            for value in (*step.entry.inputs, *step.entry.outputs):
                if last_use[value.storage] == step.entry.index and value.storage not in kept:
                    for memory in (self._memory, *(variant.memory for variant in self.variants)):
                        memory.pop(value.storage, None)
        self._reach(request.before)
        if statistics.extent(self._tensor(loss, {})) != loss.extent:
            raise _Unfaithful("running its operators again does not give the same loss")

    def _reach(self, index: int) -> None:
        request = self._request
        if index >= request.before and not self._read_goal:
            self._read_goal = True
            for variant in self.variants:
                if variant.alive and variant not in self._unaltered:
                    pair = self._tensor(request.goal, {}), self._tensor(request.goal, variant.memory)
                    variant.effect.goal = _footprint(*pair, request.feature_axis)
                variant.alive, variant.memory = False, {}
        for variant in [each for each in self._unaltered if each.alive and index >= each.alteration.before]:
            self._unaltered.remove(variant)
            self._own(variant.alteration.value, variant.memory)
            variant.alive = _alter(self._tensor(variant.alteration.value, variant.memory), variant.alteration)

    def _execute(self, step: Step) -> None:
        entry = step.entry
        touched = [v for v in self.variants if v.alive and any(value.storage in v.memory for value in entry.inputs)]
        if entry.name.endswith(_TAKES_ONLY_A_SHAPE):
            touched = []  # Two results of `empty_like`, as in dropout, would differ by whatever was in their memory.
        if entry.is_view:
            for variant in touched:
                self._trace(step, variant)
            return
        pinned = "batch_norm" in entry.name and any(argument is True for argument in step.args)
        for variant in () if pinned else touched:  # First, since the unaltered pass may write over what they share.
            try:
                self._call(step, variant.memory)
            except (_Unfaithful, RuntimeError, IndexError):
                variant.alive = False  # A shape depends on the data, as in expert routing.
        results = self._call(step, self._memory)
        for variant in touched:
            if pinned:
                self._normalise_as_before(step, results, variant)
            if variant.alteration.transient:
                variant.memory.pop(variant.alteration.value.storage, None)
            if variant.alive:
                self._trace(step, variant)

    def _call(self, step: Step, memory: Memory) -> list[Tensor]:
        entry = step.entry
        for value in entry.inputs:
            # Batch normalisation writes its running statistics without declaring it.
            undeclared = "batch_norm" in entry.name and len(value.shape) == 1
            if value.storage in step.written or undeclared:
                self._own(value, memory)

        def fill(item: Any) -> Any:
            if isinstance(item, list):
                return [fill(each) for each in item]
            return self._tensor(entry.inputs[item.position], memory) if isinstance(item, InputSlot) else item

        args, kwargs = fill(step.args), {name: fill(item) for name, item in step.kwargs.items()}
        with _same_draws(step, args, kwargs):
            # Recurrent kernels round differently by mode. Nothing here requires a gradient, so no graph is built.
            values.set_grad_enabled(entry.grad_enabled)
            results = list(tensors_in(step.operator(*args, **kwargs)))
        for tensor, value in zip(results, entry.outputs, strict=False):
            if value.storage in step.written:
                continue
            if value is entry.outputs[0] and (tuple(tensor.shape), tensor.stride()) != (value.shape, value.strides):
                raise _Unfaithful(f"{entry.name} gave another shape")
            memory[value.storage] = (tensor.untyped_storage(), 0)
        return results

    def _normalise_as_before(self, step: Step, results: list[Tensor], variant: _Variant) -> None:
        """With the unaltered batch's statistics, since sharing those between samples is meant."""
        source, (output, _, scale) = step.entry.inputs[0], results[:3]
        if isinstance(step.args[1], InputSlot):
            scale = scale * self._tensor(step.entry.inputs[step.args[1].position], {})
        change = self._tensor(source, variant.memory) - self._tensor(source, {})
        altered = output.clone().add_(change * scale.view(-1, *[1] * (output.dim() - 2)))
        variant.memory[step.entry.outputs[0].storage] = (altered.untyped_storage(), 0)

    def _trace(self, step: Step, variant: _Variant) -> None:
        output = step.entry.outputs[0] if step.entry.outputs else None
        if self._request.trace and output is not None and output.storage in variant.memory:
            pair = self._tensor(output, {}), self._tensor(output, variant.memory)
            variant.effect.trace[step.entry.index] = _footprint(*pair, None)

    def _find(self, value: Value, memory: Memory) -> tuple[UntypedStorage, int]:
        found = memory.get(value.storage) or self._memory.get(value.storage)
        if found is not None:
            return found
        reach = span(value.offset, value.shape, value.strides, getattr(torch, value.dtype).itemsize)
        for given in self._program.given.get(value.storage, ()) if value.storage is not None else ():
            if (storage := given.covering(*reach)) is not None:
                return storage, given.start
        raise _Unfaithful("a tensor came from where the tape could not see")

    def _own(self, value: Value, memory: Memory) -> None:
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
            raise _Unfaithful("a tensor was resized")  # `set_` would grow the storage, which may be the user's.
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, value.shape, value.strides)


def _needed(steps: list[Step], storages: set[int | None]) -> list[Step]:
    found = []
    for step in reversed(steps):
        if not storages.isdisjoint([*step.written, *(value.storage for value in step.entry.outputs)]):
            storages = storages | {value.storage for value in step.entry.inputs}
            found.append(step)
    return found[::-1]


def _alter(tensor: Tensor, alteration: Alteration) -> bool:
    """Each place takes the values of the nearest other that differs from it. Returns whether any did."""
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


def _footprint(old: Tensor, new: Tensor, feature_axis: int | None) -> ChangedElements:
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
def _same_draws(step: Step, args: list[Any], kwargs: dict[str, Any]) -> Iterator[None]:
    """From a private generator. An accelerator's fused dropout takes none, so its own is borrowed and put back."""
    state, entry = step.generator_state, step.entry
    if torch.Tag.nondeterministic_seeded not in step.operator.tags:
        yield
        return
    device = torch.device(entry.outputs[0].device)
    names = [argument.name for argument in step.operator._schema.arguments]
    if state is None or (device.type == "cpu" and entry.draw is not None and "generator" not in names):
        raise _Unfaithful(f"the random draws of {entry.name} cannot be repeated")
    if "generator" in names:
        generator, position = torch.Generator(device).set_state(state), names.index("generator")
        if position < len(args):
            args[position] = generator
        else:
            kwargs["generator"] = generator
    if "generator" in names or entry.draw is None:
        yield
        return
    owner = getattr(torch, device.type)
    previous = owner.get_rng_state(device)
    owner.set_rng_state(state, device)
    try:
        yield
    finally:
        owner.set_rng_state(previous, device)
