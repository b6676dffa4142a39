"""Notice, on steps that are not traced, a model call that the traced steps did not have, such as an evaluation."""

from __future__ import annotations

from collections import Counter

from gradsleuth.facts.subjects import Site

MAX_LINES = 64  # The usual number of model calls is kept for at most this many lines.


class NewCallDetector:
    def __init__(self) -> None:
        self.usual: dict[Site | None, int] = {}
        """The most model calls that each line has made in one traced step."""
        self._calls: Counter[Site | None] = Counter()
        self._step = -1

    def learn(self, step: int, site: Site | None) -> None:
        calls = self._count(step, site)
        if site in self.usual or len(self.usual) < MAX_LINES:
            self.usual[site] = max(self.usual.get(site, 0), calls)

    def is_first_new_call(self, step: int, site: Site | None) -> bool:
        """Count a model call, and return whether it is this step's first beyond the line's usual number."""
        return self._count(step, site) == self.usual.get(site, 0) + 1

    def _count(self, step: int, site: Site | None) -> int:
        if step != self._step:
            self._step = step
            self._calls.clear()
        self._calls[site] += 1
        return self._calls[site]
