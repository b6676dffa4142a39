"""Ask the operating system about a command's memory after the command has ended, even if it was killed."""

import contextlib
import sys
from pathlib import Path

_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


def peak_resident() -> int | None:
    """Return the peak resident bytes of the largest child process that has been waited for, if they are known."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024) or None


def oom_kills() -> int | None:
    """Return Linux's count of out-of-memory kills: for our container if there is one, or else for the machine."""
    for path in _COUNTERS:
        with contextlib.suppress(OSError, ValueError):
            for line in Path(path).read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return None
