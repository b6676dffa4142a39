"""Write the summary's lines on the time of a step and on the memory of a killed process, and shorten file names."""

import os
from collections.abc import Iterator

from gradsleuth.facts import units
from gradsleuth.facts.findings import Place
from gradsleuth.facts.memory.profile import MemoryState
from gradsleuth.facts.timing import Timing
from gradsleuth.record.state import SIGKILL, Record

MAX_KILLED = 2  # The last known memory is shown for at most this many killed processes.
MAX_HOLDERS = 3  # For each of those processes, this many of the lines that held the most memory are shown.
NOT_TIMED = "no step was timed: gradsleuth times only the steps that it does not inspect, so run more steps"

_CLOCK_NOTES = {"device": ", timed by the device's events", "host": ", as the host saw them; the device may lag"}


def short(place: Place, directory: str | None) -> str:
    """Return a place as "file:line". The path is relative to `directory`, if it lies under that directory."""
    file = place.file.removeprefix(directory.rstrip(os.sep) + os.sep) if directory else place.file
    return f"{file}:{place.line}"


def where(place: Place, directory: str | None) -> str:
    """Return the same as `short`, except that the path of an installed package's file starts at the package."""
    return short(Place(place.file.rpartition(f"-packages{os.sep}")[2], place.line), directory)


def time(timing: Timing | None) -> str:
    """Return the summary's line on how long a step takes, and on where that time goes."""
    if timing is None or not timing.seconds:
        return NOT_TIMED
    parts = ", ".join(f"{name.replace('_', ' ')} {each / timing.seconds:.0%}" for name, each in timing.parts.items())
    return f"a step takes {units.duration(timing.seconds)}: {parts} ({timing_basis(timing)})"


def timing_basis(timing: Timing) -> str:
    """Return how many steps were timed, and by which clock."""
    return f"the mean of {timing.steps:,} step{'s' * (timing.steps != 1)}{_CLOCK_NOTES.get(timing.clock, '')}"


def kill(record: Record, *, last_memory: bool = True) -> Iterator[str]:
    """Yield what is known about a SIGKILL: whether memory was its cause, and what the killed processes held."""
    if record.status != -SIGKILL and not record.killed:
        return
    if record.oom_kills:
        yield "the kernel's out-of-memory killer ended a process during this run, very likely this one"
    elif record.oom_kills == 0 and record.status == -SIGKILL:
        yield "the kernel counted no out-of-memory kill, so a job scheduler or a person probably sent SIGKILL"
    elif record.status == -SIGKILL:
        yield "SIGKILL comes from the kernel when memory runs out, but also from schedulers and people"
    known = sorted((p.memory for p in record.killed if p.memory is not None), key=lambda s: -(s.resident or 0))
    if record.peak_resident and record.status == -SIGKILL:
        limit = f", of a limit of {units.size(known[0].limit)}" if known and known[0].limit else ""
        yield f"the program's resident memory had reached {units.size(record.peak_resident)}{limit}"
    for state in known[:MAX_KILLED] if last_memory else ():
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
