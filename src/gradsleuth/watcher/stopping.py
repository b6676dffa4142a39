"""Decide when to end the training early, as the user has asked with `--steps` or `--stop-on`."""

from __future__ import annotations

import math
from collections.abc import Iterable

from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.facts.settings import Settings

STANDING_STEPS = 12  # A finding must stand for this many steps, since rules withdraw one that later steps disprove.


class Stopping:
    def __init__(self, settings: Settings) -> None:
        self.cause: str | None = None
        """The rule whose finding has ended the training."""
        self._limit = settings.steps
        self._severity_rank = -math.inf if settings.stop_on is None else Severity(settings.stop_on).rank
        self._steps_begun = 0
        self._standing: dict[str, tuple[int, str]] = {}
        """For each finding that is severe enough, the step at which it appeared, and its rule."""

    @property
    def is_counting(self) -> bool:
        return bool(self._standing)

    def note(self, findings: Iterable[Finding]) -> None:
        severe = (each for each in findings if each.severity.rank <= self._severity_rank)
        self._standing = {each.key: self._standing.get(each.key, (self._steps_begun, each.rule)) for each in severe}

    def is_at_limit(self, step: int) -> bool:
        """Return whether `--steps` has been reached. A loop with no backward pass is counted by its updates."""
        return self._limit is not None and (step or self._steps_begun) >= self._limit

    def begin_step(self) -> SystemExit | None:
        """Count a step that is beginning, and return the exception to raise if a finding has stood for long enough.

        It is a `SystemExit`, because `except Exception` lets that through and `finally` blocks still run.
        """
        for since, rule in self._standing.values():
            if self._steps_begun >= since + STANDING_STEPS:
                self.cause = rule
                return SystemExit(1)
        self._steps_begun += 1
        return None
