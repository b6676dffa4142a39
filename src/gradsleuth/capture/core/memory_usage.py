"""Ask the system and the allocators about memory, and recognise their refusals."""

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

from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.facts import units
from gradsleuth.facts.subjects import Site

MAX_CAUSES = 8  # Errors raised from one another.

_REFUSALS = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|\w+:? out of memory")
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+ ?\w+)|Unable to allocate ([\d.]+ ?\w+)")
_GROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_PHASES = {
    "_engine_run_backward": "backward",
    "_call_impl": "forward",
    "_next_data": "data loading",
    "_apply": "set-up",
}
"""By the name of a function of PyTorch's."""


class FailedAllocation(NamedTuple):
    site: Site | None
    phase: str
    requested: int | None
    on_host: bool


def resident() -> int | None:
    """Where the system tells only the peak, it is that."""
    if sys.platform == "win32":
        return None
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * mmap.PAGESIZE
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def physical_limit() -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    for path in _GROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
            limits.append(int(Path(path).read_bytes()))
    return min(limits, default=None)


def address_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def allocated(device: str, *, peak: bool = False) -> int | None:
    """By the allocator's own count, which needs no sync."""
    if not device.startswith("cuda") or not torch.cuda.is_initialized():
        return None
    return torch.cuda.max_memory_allocated(device) if peak else torch.cuda.memory_allocated(device)


def refusal(error: BaseException | None) -> FailedAllocation | None:
    """The failed allocation that this error is, or was raised from."""
    for _ in range(MAX_CAUSES):
        if error is None:
            break
        # A user's own `__str__` is not ours to run.
        text = str(error) if type(error).__module__.partition(".")[0] in ("builtins", "torch", "numpy") else ""
        said = _REFUSALS.search(text) if isinstance(error, RuntimeError) else None
        if said or isinstance(error, MemoryError | torch.OutOfMemoryError):
            request = _REQUEST.search(text)
            requested = units.parse_size(request[1] or request[2]) if request else None
            on_host = isinstance(error, MemoryError) or (said is not None and "out of" not in said[0])
            return FailedAllocation(*_whereabouts(error), requested, on_host)
        error = error.__cause__
    return None


def _whereabouts(error: BaseException) -> tuple[Site | None, str]:
    """The innermost line of the user's, and the innermost phase. A forward pass inside backward is backward's."""
    site, phase = None, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        author = authors[code.co_filename]
        if author is Author.USER:
            site = Site(code.co_filename, line)
        elif author is Author.PLATFORM and phase != "backward":
            phase = "optimizer" if code.co_filename.startswith(_OPTIMIZERS) else _PHASES.get(code.co_name, phase)
    return site, phase
