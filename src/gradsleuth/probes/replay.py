"""Run a tape's forward pass again on altered inputs. No user code runs, and no user tensor is written.

The unaltered forward pass runs beside the altered ones, and must give exactly the loss that the real one gave.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradsleuth.capture.core import readings, statistics
from gradsleuth.capture.core.readings import Backlog, Readout
from gradsleuth.capture.tape.program import Instruction, Program
from gradsleuth.capture.tape.recorded_calls import Slot
from gradsleuth.facts.requests import Alteration, ChangedElements, Replay, Replayed, ReplayEffect
from gradsleuth.probes.executor import Executor, Memory, ReplayFailed, needed

# A change below this fraction of the largest element is rounding, such as subtracting a global maximum causes.
ROUNDING = 64 * torch.finfo(torch.float32).eps
_TAKES_ONLY_A_SHAPE = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")


@dataclass
class _Variant:
    """The forward pass with one alteration."""

    alteration: Alteration
    effect: ReplayEffect = field(default_factory=ReplayEffect)
    memory: Memory = field(default_factory=dict)
    """The storages in which this variant differs from the unaltered pass."""
    alive: bool = True
    differs: Readout[bool] | None = None
    """Whether the alteration has changed any value."""
    out_of_range: list[Tensor] = field(default_factory=list)
    """Flags on an accelerator, each of which is true where the CPU would have refused an index."""

    def read_effect(self) -> Readout[ReplayEffect]:
        def effect(differs: bool | None, *flags: Tensor) -> ReplayEffect:
            return ReplayEffect() if differs is False or any(flags) else self.effect

        return Readout(effect, self.differs, *self.out_of_range)


def run(program: Program, request: Replay) -> Replayed:
    if program.skip_reason:
        return Replayed(request, [], program.skip_reason)
    try:
        return Replayed(request, _Replayer(program, request).run())
    except ReplayFailed as error:
        return Replayed(request, [], str(error))
    except (RuntimeError, IndexError) as error:
        return Replayed(request, [], f"an operator could not be run again: {str(error).splitlines()[0]}")


class _Replayer(Executor):
    def __init__(self, program: Program, request: Replay) -> None:
        super().__init__(program)
        self._variants = [_Variant(alteration) for alteration in request.alterations]
        self._request = request
        self._waiting = list(self._variants)
        self._read_goal = False
        self._backlog = Backlog()

    def run(self) -> list[ReplayEffect]:
        loss, request = self._program.loss, self._request
        if loss is None or loss.extent is None:
            raise ReplayFailed("the loss cannot be read")
        instructions = needed(self._program.instructions, {loss.storage, request.goal.storage})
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
        effects = readings.together([variant.read_effect() for variant in self._variants])
        if statistics.extent(self._tensor(loss, {})) != loss.extent:
            raise ReplayFailed("running its operators again does not give the same loss")
        self._backlog.finish()
        return effects.get()

    def _advance_to(self, index: int) -> None:
        """Read the goal and apply the alterations that are due before the operator with this index."""
        request = self._request
        if index >= request.before and not self._read_goal:
            self._read_goal = True
            for variant in self._variants:
                if variant.alive and variant not in self._waiting:
                    pair = self._tensor(request.goal, {}), self._tensor(request.goal, variant.memory)
                    self._backlog.add(
                        _read_changes(*pair, request.feature_axis), functools.partial(setattr, variant.effect, "goal")
                    )
                variant.alive, variant.memory = False, {}
        for variant in [each for each in self._waiting if each.alive and index >= each.alteration.before]:
            self._waiting.remove(variant)
            self._copy_storage(variant.alteration.value, variant.memory)
            variant.differs = _alter(self._tensor(variant.alteration.value, variant.memory), variant.alteration)
            variant.alive = not variant.differs.is_ready or variant.differs.get()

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
                self._call(instruction, variant.memory, variant.out_of_range)
            except (ReplayFailed, RuntimeError, IndexError):
                variant.alive = False  # A shape depends on the data, as in expert routing.
        results = self._call(instruction, self._memory)
        for variant in touched:
            if uses_batch_statistics:
                self._normalise_as_before(instruction, results, variant)
            if variant.alteration.transient:
                variant.memory.pop(variant.alteration.value.storage, None)
            if variant.alive:
                self._trace(instruction, variant)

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
            note = functools.partial(variant.effect.trace.__setitem__, instruction.entry.index)
            self._backlog.add(_read_changes(*pair, None), note)


def _alter(tensor: Tensor, alteration: Alteration) -> Readout[bool]:
    """Give each place the values of the nearest place that differs from it, and read whether anything changed."""
    if 0 in tensor.stride() and not tensor.is_contiguous():
        return readings.known(False)
    original, changed = tensor.clone().movedim(alteration.axis, 0), []
    order = torch.arange(len(original), device=tensor.device)
    for row, index in alteration.places:
        choices = original if row is None else original[:, row]
        differs = (choices != choices[index]).reshape(len(choices), -1).any(1)
        # Earlier places come first. If none differs, whichever is chosen holds the same values.
        nearest = order.where(order > index, index - order).masked_fill(~differs, len(choices)).argmin(0, True)
        place = tensor.select(alteration.axis, index)
        (place if row is None else place[row]).copy_(choices.index_select(0, nearest)[0])
        changed.append(differs.any())
    return Readout(lambda *found: any(found), *changed)


def _read_changes(old: Tensor, new: Tensor, feature_axis: int | None) -> Readout[ChangedElements]:
    if not old.numel() or old.is_complex():
        return readings.known(ChangedElements(tuple(old.shape), (0,) * old.dim(), (0,) * old.dim(), 0.0, 0.0))
    tolerance = max(ROUNDING, 2 * torch.finfo(old.dtype).eps) if old.is_floating_point() else 0.0
    old, new = old.float(), new.float()
    change = (old - new).abs_().nan_to_num_(nan=0.0)
    # Large negative numbers are masks, and say nothing of the scale.
    changed = change > tolerance * old.abs().masked_fill_(~(old > -1e4), 0).nan_to_num_(posinf=0.0).max()
    marks = [changed.movedim(axis, 0).reshape(size, -1).any(1).byte() for axis, size in enumerate(old.shape)]
    peaks = None if feature_axis is None else (change * changed).amax(feature_axis).flatten()
    return Readout(functools.partial(_changed_elements, old.shape), changed.sum(), change.max(), peaks, *marks)


def _changed_elements(
    shape: torch.Size, count: Tensor, largest: Tensor, peaks: Tensor | None, *marks: Tensor
) -> ChangedElements:
    spans, starts = tuple(int(mark.sum()) for mark in marks), tuple(int(mark.argmax()) for mark in marks)
    found = ChangedElements(tuple(shape), spans, starts, int(count) / shape.numel(), float(largest))
    if peaks is not None:
        found.positions = {position: peak for position, peak in enumerate(peaks.tolist()) if peak}
    return found
