"""The lines of a run's summary that tell of time, and of the memory of a process that was killed."""

from __future__ import annotations

import os
from collections.abc import Iterator

from gradsleuth.facts import units
from gradsleuth.facts.findings import Place
from gradsleuth.facts.memory_profile import MemoryState
from gradsleuth.facts.timing import Timing
from gradsleuth.record.state import SIGKILL, Record

MAX_KILLED = 2  # Processes whose memory is spelled out.
MAX_HOLDERS = 3


def short(file: str, directory: str | None) -> str:
    return file.removeprefix(directory.rstrip(os.sep) + os.sep) if directory else file


def where(place: Place, directory: str | None) -> str:
    """A package's file is named from the package on."""
    return f"{short(place.file.rpartition(f'-packages{os.sep}')[2], directory)}:{place.line}"


def time(timing: Timing | None) -> str:
    if timing is None or not timing.seconds:
        return "no step was timed: only steps after the measured ones are, so it takes a longer run"
    parts = ", ".join(f"{name.replace('_', ' ')} {each / timing.seconds:.0%}" for name, each in timing.parts.items())
    clock = {"device": ", by the device's events", "host": ", as the host saw them; the device may lag"}
    return (
        f"a step takes {units.duration(timing.seconds)}: {parts} (mean of {timing.steps}{clock.get(timing.clock, '')})"
    )


def kill(record: Record, *, states: bool = True) -> Iterator[str]:
    if record.status != -SIGKILL and not record.killed:
        return
    if record.oom_kills:
        yield "the kernel's out-of-memory killer ended a process during this run, very likely this one"
    elif record.oom_kills == 0 and record.status == -SIGKILL:
        yield "the kernel counted no out-of-memory kill, so a scheduler or a person is the likelier sender"
    elif record.status == -SIGKILL:
        yield "SIGKILL comes from the kernel when memory runs out, but also from schedulers and people"
    known = sorted((p.memory for p in record.killed if p.memory is not None), key=lambda s: -(s.resident or 0))
    if record.peak_resident and record.status == -SIGKILL:
        limit = f", of the {units.size(known[0].limit)} that it could have" if known and known[0].limit else ""
        yield f"its resident memory had reached {units.size(record.peak_resident)}{limit}"
    for state in known[:MAX_KILLED] if states else ():
        yield from _last_known(state, record.directory)


def _last_known(state: MemoryState, directory: str | None) -> Iterator[str]:
    figures = [(state.resident, "resident"), (state.allocated, f"on {state.device}")]
    held = ", ".join(f"{units.size(count)} {what}" for count, what in figures if count is not None)
    yield f"last known memory, {state.when}: {held or 'of unknown size'}"
    yield f"  {state.trend}"
    earlier = f" (at step {state.holders_step:,})" if state.holders_step != state.step else ""
    for holder in state.holders[:MAX_HOLDERS]:
        line = f" by {where(holder.place, directory)}" if holder.place is not None else ""
        yield f"  {units.size(holder.bytes)} held{line}{earlier}: {holder.what}"
