"""On steps that are not followed, notice a model call that the followed ones did not have, as an evaluation's is."""

from __future__ import annotations

from collections import Counter

from gradsleuth.facts.subjects import Site

MAX_LINES = 64


class NewCallDetector:
    def __init__(self) -> None:
        self.usual: dict[Site | None, int] = {}
        """The most calls that each line has made in one step."""
        self._calls: Counter[Site | None] = Counter()
        self._step = -1

    def learn(self, step: int, site: Site | None) -> None:
        calls = self._count(step, site)
        if site in self.usual or len(self.usual) < MAX_LINES:
            self.usual[site] = max(self.usual.get(site, 0), calls)

    def is_first_stranger(self, step: int, site: Site | None) -> bool:
        """Of this line, in this step."""
        return self._count(step, site) == self.usual.get(site, 0) + 1

    def _count(self, step: int, site: Site | None) -> int:
        if step != self._step:
            self._step = step
            self._calls.clear()
        self._calls[site] += 1
        return self._calls[site]
