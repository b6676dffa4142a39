"""Read memory usage and limits from the system and the allocators, and recognise failed allocations."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import torch

from gradsleuth.capture.core.frames import Author, authors, causes
from gradsleuth.facts import units
from gradsleuth.facts.subjects import Site

if sys.platform != "win32":
    import resource

MAX_CAUSES = 8  # At most this many errors in a `raise ... from` chain are examined.

_OOM_TEXT = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|\w+:? out of memory")
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+ ?\w+)|Unable to allocate ([\d.]+ ?\w+)")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_PHASES = {
    "_engine_run_backward": "backward",
    "_call_impl": "forward",
    "_next_data": "data loading",
    "_apply": "set-up",
}
"""The phase of training that each of these PyTorch functions belongs to."""


class FailedAllocation(NamedTuple):
    site: Site | None
    phase: str
    requested: int | None
    on_host: bool


def resident() -> int | None:
    """Return the process's resident bytes, or their peak on a system that reports only the peak."""
    if sys.platform == "win32":
        return None
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * mmap.PAGESIZE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def physical_limit() -> int | None:
    """Return the bytes of the machine's memory, or the control group's limit if that is lower."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # The file holds "max" if there is no limit.
            limits.append(int(Path(path).read_bytes()))
    return min(limits, default=None)


def address_limit() -> int | None:
    if sys.platform == "win32":
        return None
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def allocated(device: str, *, peak: bool = False) -> int | None:
    """Return the bytes that the CUDA allocator counts on `device`. This does not synchronise."""
    if not device.startswith("cuda") or not torch.cuda.is_initialized():
        return None
    return torch.cuda.max_memory_allocated(device) if peak else torch.cuda.memory_allocated(device)


def failed_allocation(last: BaseException | None) -> FailedAllocation | None:
    """Return the failed allocation that this error reports, or that it was raised from."""
    for error in causes(last, MAX_CAUSES):
        # Only known types are converted to text, so that no `__str__` of the user's runs.
        text = str(error) if type(error).__module__.partition(".")[0] in ("builtins", "torch", "numpy") else ""
        match = _OOM_TEXT.search(text) if isinstance(error, RuntimeError) else None
        if match or isinstance(error, MemoryError | torch.OutOfMemoryError):
            request = _REQUEST.search(text)
            requested = units.parse_size(request[1] or request[2]) if request else None
            on_host = isinstance(error, MemoryError) or (match is not None and "out of" not in match[0])
            return FailedAllocation(*_locate(error), requested, on_host)
    return None


def _locate(error: BaseException) -> tuple[Site | None, str]:
    """Return the user's innermost line and the innermost phase. All that runs inside backward counts as backward."""
    site, phase = None, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        author = authors[code.co_filename]
        if author is Author.USER:
            site = Site(code.co_filename, line)
        elif author is Author.PLATFORM and phase != "backward":
            phase = "optimizer" if code.co_filename.startswith(_OPTIMIZERS) else _PHASES.get(code.co_name, phase)
    return site, phase
