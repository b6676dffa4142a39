"""Run an evaluation's forward pass again on other inputs or weights. No user code runs, and no user tensor changes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradsleuth.capture.data.recorded_evaluation import ForwardPass
from gradsleuth.capture.tape.program import Instruction
from gradsleuth.facts.tape import Value
from gradsleuth.probes.executor import Executor, ReplayFailed, needed


class Forward(Executor):
    def __init__(self, recorded: ForwardPass) -> None:
        super().__init__(recorded.program)
        if recorded.output is None or recorded.program.skip_reason:
            raise ReplayFailed(recorded.program.skip_reason)
        self._recorded, self._output = recorded, recorded.output
        self._instructions = needed(recorded.program.instructions, {recorded.output.storage})
        entries = [instruction.entry for instruction in self._instructions]
        self._last_use = {value.storage: entry.index for entry in entries for value in (*entry.inputs, *entry.outputs)}
        self._last_use.pop(self._output.storage, None)

    def outputs(
        self, inputs: Sequence[Tensor], weights: Sequence[tuple[Value, Tensor]] = (), *, batch_statistics: bool = False
    ) -> Tensor:
        """Return the outputs for any number of samples. They are run in batches of the size that was recorded."""
        size, samples, found = self._output.shape[0], len(inputs[0]), []
        for start in range(0, samples, size):
            rows = torch.arange(start, start + size, device="cpu") % samples
            given = zip(self._recorded.inputs, (each[rows] for each in inputs), strict=True)
            found.append(self._run([*given, *weights], batch_statistics).to("cpu", torch.float32))
        return torch.cat(found)[:samples]

    def _run(self, given: list[tuple[Value, Tensor]], batch_statistics: bool) -> Tensor:
        self._memory = {}
        for value, tensor in given:
            if value.storage in self._last_use:
                self._overwrite(value, tensor)
        for instruction in self._instructions:
            entry = instruction.entry
            if batch_statistics and "batch_norm" in entry.name:
                self._use_batch_statistics(instruction)
            # Under `inference_mode`, an operator such as `reshape` arrives whole, and may copy.
            if not (entry.is_view and all(value.storage == entry.inputs[0].storage for value in entry.outputs)):
                self._execute(instruction)
            for value in (*entry.inputs, *entry.outputs):
                if self._last_use.get(value.storage) == entry.index:
                    self._memory.pop(value.storage, None)
        return self._tensor(self._output, {})

    def _execute(self, instruction: Instruction) -> None:
        """An operator that returns its input, as dropout does in eval mode, must leave that storage as it is."""
        entry = instruction.entry
        returns_input = bool(entry.inputs) and [value.storage for value in entry.outputs] == [entry.inputs[0].storage]
        if instruction.written or not returns_input:
            self._call(instruction, self._memory)

    def _overwrite(self, value: Value, tensor: Tensor) -> None:
        self._copy_storage(value, self._memory)
        self._tensor(value, {}).copy_(tensor)

    def _use_batch_statistics(self, instruction: Instruction) -> None:
        source, *others = instruction.entry.inputs
        if len(others) >= 2 and others[-1].parameter is None:
            table = self._tensor(source, {}).transpose(0, 1).flatten(1).float()
            self._overwrite(others[-2], table.mean(1))
            self._overwrite(others[-1], table.var(1, correction=0))
