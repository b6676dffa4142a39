"""Keep the memory usage in the record recent enough to explain a kill, and explain a failed allocation."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from gradsleuth.analysis.memory import occupancy, trend
from gradsleuth.capture.core import memory_usage, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.budget import Budget, Work
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.memory import live_tensors
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.capture.tape.storages import Storages, describe, plain
from gradsleuth.facts.base import on
from gradsleuth.facts.blocks import WEIGHT_KINDS, AllocationSite, Block
from gradsleuth.facts.loop import OptimizerBuilt
from gradsleuth.facts.memory.profile import Allocation, MemoryState, OutOfMemory
from gradsleuth.facts.series import MemoryLevel
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase, Tape
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors

READING_SECONDS = 0.25  # A reading takes about 15 µs, and is due this long after the one before.
READING_STEPS = 1.125  # A reading is also due when the count of steps has grown by this factor.
MAX_LEVELS = 12  # This many readings are kept for the trend.
PHASED_STEPS = 2  # Each change of phase is written in this many steps. The second is the first with optimizer state.
# The holders are listed again once the tensors seen on tapes have grown by both this factor and this many bytes.
RISE_FACTOR, MIN_RISE = 1.25, 32_000_000
MIN_RESIDENT_RISE = 160_000_000  # The same rule for resident bytes allows for the 100 MB of importing an optimizer.

BETWEEN_STEPS = "between steps"


class MemoryMonitor:
    def __init__(self, collectors: Collectors, storages: Storages, writer: Writer, boundary: ErrorBoundary) -> None:
        self._storages, self._writer, self._boundary = storages, writer, boundary
        self._clock, self._bus, hooks = collectors.clock, collectors.bus, collectors.hooks
        self._instrumentation, self._registry = collectors.instrumentation, collectors.registry
        self._limit = memory_usage.physical_limit()
        self.reset()
        hooks.inspectors.append(self._inspect)
        hooks.before_pass.append(self._before_pass)
        hooks.after_pass.append(self._after_pass)

    def reset(self) -> None:
        self._phase, self._device = "set-up", "cpu"
        self._levels: dict[int, int] = {}
        self._holders: tuple[Allocation, ...] = ()
        self._node_sites: dict[str, Site | None] = {}
        self._budget = Budget(Work.LISTING_TENSORS)
        self._due_step, self._due_time = 0.0, 0.0
        self._listed_step = self._listed_total = 0
        self._listed_level = memory_usage.resident() or 0
        self._in_operator = False
        """The latest operator on the tape has not returned."""

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        sites: dict[str, set[Site | None]] = defaultdict(set)
        for node in tape.nodes:
            sites[node.name].add(node.site)
        self._node_sites |= {name: each.pop() if len(each) == 1 else None for name, each in sites.items()}

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        if not self._clock.step and self._writer.process.memory is None:
            self._enter_phase(self._phase)

    def refresh(self) -> None:
        """Write the current memory usage. Call this when a backward pass has just returned."""
        self._phase = BETWEEN_STEPS
        self._write()

    def _write(self) -> None:
        if self._writer.folder is not None:
            self._writer.figures(self._state(self._phase))

    def out_of_memory(self, crash: BaseException | None) -> OutOfMemory | None:
        """Return a description of the crash if it is a failed allocation."""
        failure = memory_usage.failed_allocation(crash)
        if failure is None:
            return None
        device = "cpu" if failure.on_host else str(self._registry.training_device())
        self._list_holders(everything=True, device=device)
        state = dataclasses.replace(self._state(failure.phase or "program"), device=device)
        address_limit = memory_usage.address_limit() if failure.on_host else None
        return OutOfMemory(failure.site, failure.requested, address_limit, state)

    def _inspect(self, entry: Operator, *_: Any) -> Leave | None:
        if entry.is_view or not self._boundary.enabled:
            return None
        # Holders are listed between operators, when no other inspector holds copies of tensors.
        if self._storages.total > max(RISE_FACTOR * self._listed_total, self._listed_total + MIN_RISE):
            self._phase = entry.phase.name.lower()
            self._boundary.run(self._note_rise, False)
        self._storages.advance()
        self._in_operator = True
        if self._clock.step < PHASED_STEPS and entry.phase is not Phase.BACKWARD:
            phase = "optimizer" if entry.phase is Phase.OPTIMIZER else "forward" if entry.within else self._phase
            if phase != self._phase:
                self._boundary.run(self._enter_phase, phase)
        return functools.partial(self._boundary.run, self._note_allocations, entry)

    def _note_allocations(self, entry: Operator, result: Any) -> None:
        storages, self._in_operator = self._storages, False
        tape = self._instrumentation.recorder
        if tape is None or entry.index >= len(tape.operators) or tape.operators[entry.index] is not entry:
            return  # Another thread has closed its tape.
        if not any(v.storage is None or tape.storages[v.storage].allocated_by == entry.index for v in entry.outputs):
            return
        creator = tape.creators.get(entry.sequence or -1, entry) if entry.phase is Phase.BACKWARD else entry
        with values.unobserved():
            for tensor in plain(tensors_in(result)):
                if storages.find(tensor) is None:
                    block = storages.add(tensor)
                    block.operator, block.phase = entry.name, entry.phase
                    block.allocated_at = AllocationSite(creator.site)

    def _before_pass(self, site: Site | None, _: Sequence[Any]) -> None:
        if self._clock.step < PHASED_STEPS:
            self._boundary.run(self._enter_phase, "backward")

    def _after_pass(self) -> None:
        if self._clock.step >= self._due_step or time.monotonic() >= self._due_time:
            self._boundary.run(self._read)

    def _enter_phase(self, phase: str) -> None:
        self._phase, self._device = phase, str(self._registry.training_device())
        if self._has_risen() or (phase == "backward" and self._storages.total > MIN_RISE):
            self._note_rise(graphs=True)
        elif self._writer.folder is not None:
            if self._listed_total < MIN_RISE:
                self._list_holders(everything=False, device=self._device)
            self._write()

    def _read(self) -> None:
        step, self._phase = self._clock.step, BETWEEN_STEPS
        self._due_step, self._due_time = step * READING_STEPS, time.monotonic() + READING_SECONDS
        allocated = memory_usage.allocated(self._device)
        level = allocated or memory_usage.resident()
        if level is None:
            return
        self._bus.publish(MemoryLevel(step, self._device if allocated else None, level))
        self._levels[step] = level
        if len(self._levels) > MAX_LEVELS:  # Drop the reading whose neighbours are closest together.
            steps = list(self._levels)
            del self._levels[steps[min(range(2, len(steps) - 1), key=lambda at: steps[at + 1] - steps[at - 1])]]
        if self._has_risen():
            self._note_rise(graphs=True)
        elif step <= PHASED_STEPS:
            self._write()

    def _level(self) -> int | None:
        return memory_usage.allocated(self._device) or memory_usage.resident()

    def _has_risen(self) -> bool:
        return (self._level() or 0) > max(RISE_FACTOR * self._listed_level, self._listed_level + MIN_RESIDENT_RISE)

    def _note_rise(self, graphs: bool) -> None:
        self._listed_total = max(self._listed_total, self._storages.total)
        self._listed_level = max(self._listed_level, self._level() or 0)
        start = time.monotonic()
        if self._writer.folder is not None and self._budget.has_room():
            self._list_holders(everything=True, device=self._device, graphs=graphs)
            self._budget.charge(time.monotonic() - start)
        self._write()

    def _list_holders(self, *, everything: bool, device: str, graphs: bool = True) -> None:
        storages = self._storages
        taped = storages.alive() + (storages.just_freed if self._in_operator else [])
        blocks: dict[object, Block] = {block: block for block in taped}
        alike = Counter((block.shape, block.dtype, block.allocated_at, block.operator) for block in taped)
        # If a line left tensors behind on several deep steps, it is assumed to have done so on the other steps too.
        origins = {key[:2]: key[2:] for key, count in reversed(alike.most_common()) if count > 1}
        # If memory is growing, the graphs that pile up need not be those that the backward passes ran through.
        node_sites = {} if trend.describe(self._levels, "")[1] else self._node_sites
        with values.unobserved():
            if everything:
                found = live_tensors.all_tensors(self._registry, self, graphs=graphs)
            else:
                found = live_tensors.weights(self._registry)
            for item in found:
                key = storages.find(item.tensor) or item.tensor.untyped_storage()._cdata
                if key in blocks and (item.kind not in WEIGHT_KINDS or blocks[key].kind in WEIGHT_KINDS):
                    continue
                block = blocks[key] = describe(item.tensor, 0, item.kind)
                block.parameter = item.parameter
                guess = (AllocationSite(node_sites.get(item.node)), item.node)
                block.allocated_at, block.operator = origins.get((block.shape, block.dtype), guess)
        self._holders = occupancy.holders_by_line([block for block in blocks.values() if block.device == device])
        self._listed_step = self._step(self._phase)

    def _step(self, phase: str) -> int:
        return self._clock.step + (phase not in (BETWEEN_STEPS, "optimizer"))

    def _state(self, phase: str) -> MemoryState:
        allocated = memory_usage.allocated(self._device)
        words, per_step = trend.describe(self._levels, f"memory on {self._device}" if allocated else "resident memory")
        levels = {str(step): level for step, level in self._levels.items()}
        return MemoryState(
            self._step(phase),
            phase,
            self._device,
            memory_usage.resident(),
            self._limit,
            allocated,
            self._holders,
            self._listed_step,
            words,
            per_step,
            levels,
        )
