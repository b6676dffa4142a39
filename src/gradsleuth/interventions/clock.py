"""Measure time so that a busy machine gets about the same checks as an idle one."""

import time

WALL_SHARE = 1 / 3  # Time spent waiting counts for this much.


class Clock:
    """Measures the processor time of the calling thread, or a share of the wall-clock time if that is more."""

    def __init__(self) -> None:
        self._wall, self._processor = time.monotonic(), time.thread_time()

    @property
    def seconds(self) -> float:
        return max(time.thread_time() - self._processor, WALL_SHARE * (time.monotonic() - self._wall))
