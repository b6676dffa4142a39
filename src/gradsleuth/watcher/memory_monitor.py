"""Keep the record's account of memory recent enough to explain a kill, and explain a failed allocation."""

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
from gradsleuth.facts.memory_profile import Allocation, MemoryState, OutOfMemory
from gradsleuth.facts.series import MemoryLevel
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator, Phase, Tape
from gradsleuth.record.writer import Writer
from gradsleuth.watcher.collectors import Collectors

READING_SECONDS = 0.25  # Between readings, which take some 15 µs, once the steps are too quick to read each.
READING_STEPS = 1.125  # A reading is also due when the count of steps has grown by this factor.
MAX_LEVELS = 12  # Kept of the trend.
PHASED_STEPS = 2  # In which each change of phase is written. The second is the first with the optimizer's state.
RISE, LEAST_RISE = 1.25, 32_000_000  # In the bytes of taped tensors, for the holders to be listed again.
LEAST_RESIDENT_RISE = 160_000_000  # Likewise, in resident bytes. Importing an optimizer takes about 100 MB.

BETWEEN = "between steps"


class MemoryMonitor:
    def __init__(self, collectors: Collectors, storages: Storages, writer: Writer, boundary: ErrorBoundary) -> None:
        self._storages, self._writer, self._boundary = storages, writer, boundary
        self._clock, self._bus, self._hooks = collectors.clock, collectors.bus, collectors.hooks
        self._instrumentation, self._registry = collectors.instrumentation, collectors.registry
        self._limit = memory_usage.physical_limit()
        self.reset()
        self._hooks.inspectors.append(self._inspect)
        self._hooks.before_pass.append(self._pass_begins)
        self._hooks.after_pass.append(self._pass_ended)

    def reset(self) -> None:
        self._phase, self._device = "set-up", "cpu"
        self._levels: dict[int, int] = {}
        self._holders: tuple[Allocation, ...] = ()
        self._node_sites: dict[str, Site | None] = {}
        self._budget = Budget(Work.LISTING_TENSORS)
        self._due_step, self._due_time = 0.0, 0.0
        self._listed_step = self._listed_total = 0
        self._listed_level = memory_usage.resident() or 0
        self._pending = False
        """The latest taped operator has not returned."""

    @on(Tape)
    def on_tape(self, tape: Tape) -> None:
        sites: dict[str, set[Site | None]] = defaultdict(set)
        for node in tape.nodes:
            sites[node.name].add(node.site)
        self._node_sites |= {name: each.pop() if len(each) == 1 else None for name, each in sites.items()}

    @on(OptimizerBuilt)
    def on_optimizer_built(self, _: OptimizerBuilt) -> None:
        if not self._clock.step and self._writer.process.memory is None:
            self._enter(self._phase)

    def refresh(self) -> None:
        """As a backward pass returns."""
        self._phase = BETWEEN
        self._write()

    def _write(self) -> None:
        if self._writer.folder is not None:
            self._writer.figures(self._state(self._phase))

    def shortage(self, crash: BaseException | None) -> OutOfMemory | None:
        refusal = memory_usage.refusal(crash)
        if refusal is None:
            return None
        device = "cpu" if refusal.on_host else str(self._registry.training_device())
        self._list_holders(everything=True, device=device)
        state = dataclasses.replace(self._state(refusal.phase or "program"), device=device)
        return OutOfMemory(
            refusal.site, refusal.requested, memory_usage.address_limit() if refusal.on_host else None, state
        )

    def _inspect(self, entry: Operator, *_: Any) -> Leave | None:
        if entry.is_view or not self._boundary.enabled:
            return None
        # Between operators, when no other inspector holds copies of its own.
        if self._storages.total > max(RISE * self._listed_total, self._listed_total + LEAST_RISE):
            self._phase = entry.phase.name.lower()
            self._boundary.run(self._note_rise, False)
        self._storages.advance()
        self._pending = True
        if self._clock.step < PHASED_STEPS and entry.phase is not Phase.BACKWARD:
            phase = "optimizer" if entry.phase is Phase.OPTIMIZER else "forward" if entry.within else self._phase
            if phase != self._phase:
                self._boundary.run(self._enter, phase)
        return functools.partial(self._boundary.run, self._allocated, entry)

    def _allocated(self, entry: Operator, result: Any) -> None:
        storages, self._pending = self._storages, False
        tape = self._instrumentation.recorder
        if tape is None or entry.index >= len(tape.operators) or tape.operators[entry.index] is not entry:
            return  # Another thread has closed its tape.
        if not any(v.storage is None or tape.storages[v.storage].born == entry.index for v in entry.outputs):
            return
        twin = tape.creators.get(entry.sequence or -1, entry) if entry.phase is Phase.BACKWARD else entry
        with values.unobserved():
            for tensor in plain(tensors_in(result)):
                if storages.find(tensor) is None:
                    block = storages.add(tensor)
                    block.operator, block.phase, block.maker = entry.name, entry.phase, AllocationSite(twin.site)

    def _pass_begins(self, site: Site | None, _: Sequence[Any]) -> None:
        if self._clock.step < PHASED_STEPS:
            self._boundary.run(self._enter, "backward")

    def _pass_ended(self) -> None:
        if self._clock.step >= self._due_step or time.monotonic() >= self._due_time:
            self._boundary.run(self._read)

    def _enter(self, phase: str) -> None:
        self._phase, self._device = phase, str(self._registry.training_device())
        if self._has_risen() or (phase == "backward" and self._storages.total > LEAST_RISE):
            self._note_rise(graphs=True)
        elif self._writer.folder is not None:
            if self._listed_total < LEAST_RISE:
                self._list_holders(everything=False, device=self._device)
            self._write()

    def _read(self) -> None:
        step, self._phase = self._clock.step, BETWEEN
        self._due_step, self._due_time = step * READING_STEPS, time.monotonic() + READING_SECONDS
        allocated = memory_usage.allocated(self._device)
        level = allocated or memory_usage.resident()
        if level is None:
            return
        self._bus.publish(MemoryLevel(step, self._device if allocated else None, level))
        self._levels[step] = level
        if len(self._levels) > MAX_LEVELS:  # Drop the one whose neighbours are closest.
            steps = list(self._levels)
            del self._levels[steps[min(range(2, len(steps) - 1), key=lambda at: steps[at + 1] - steps[at - 1])]]
        if self._has_risen():
            self._note_rise(graphs=True)
        elif step <= PHASED_STEPS:
            self._write()

    def _level(self) -> int | None:
        return memory_usage.allocated(self._device) or memory_usage.resident()

    def _has_risen(self) -> bool:
        return (self._level() or 0) > max(RISE * self._listed_level, self._listed_level + LEAST_RESIDENT_RISE)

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
        taped = storages.alive() + (storages.just_freed if self._pending else [])
        blocks: dict[object, Block] = {block: block for block in taped}
        alike = Counter((block.shape, block.dtype, block.maker, block.operator) for block in taped)
        # What one line left behind on several taped steps, it has left behind on the others too.
        makers = {key[:2]: key[2:] for key, count in reversed(alike.most_common()) if count > 1}
        # The graphs that pile up need not be those that backward ran through.
        node_sites = {} if trend.describe(self._levels, "")[1] else self._node_sites
        with values.unobserved():
            for item in (
                live_tensors.everything(self._registry, self, graphs=graphs)
                if everything
                else live_tensors.weights(self._registry)
            ):
                key = storages.find(item.tensor) or item.tensor.untyped_storage()._cdata
                if key in blocks and (item.kind not in WEIGHT_KINDS or blocks[key].kind in WEIGHT_KINDS):
                    continue
                block = blocks[key] = describe(item.tensor, 0, item.kind)
                block.parameter = item.parameter
                guess = (AllocationSite(node_sites.get(item.node)), item.node)
                block.maker, block.operator = makers.get((block.shape, block.dtype), guess)
        self._holders = occupancy.lines([block for block in blocks.values() if block.device == device])
        self._listed_step = self._step(self._phase)

    def _step(self, phase: str) -> int:
        return self._clock.step + (phase not in (BETWEEN, "optimizer"))

    def _state(self, phase: str) -> MemoryState:
        allocated = memory_usage.allocated(self._device)
        words, each = trend.describe(self._levels, f"memory on {self._device}" if allocated else "resident memory")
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
            each,
            levels,
        )
