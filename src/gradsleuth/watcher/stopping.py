"""When the user has asked for the training to be ended early: by `--steps`, or by `--stop-on`."""

from __future__ import annotations

from collections.abc import Iterable

from gradsleuth.facts.findings import Finding, Severity
from gradsleuth.facts.settings import Settings

STANDING_STEPS = 12  # For which a finding must stand. Rules withdraw one that the following steps disprove.


class Stopping:
    def __init__(self, settings: Settings) -> None:
        self.cause: str | None = None
        """The rule whose finding has ended the training."""
        self._limit = settings.steps
        self._worst = None if settings.stop_on is None else Severity(settings.stop_on).rank
        self._begun = 0
        self._standing: dict[str, tuple[int, str]] = {}
        """For each finding that is severe enough, the step since which it stands, and its rule."""

    @property
    def is_counting(self) -> bool:
        return bool(self._standing)

    def note(self, findings: Iterable[Finding]) -> None:
        severe = (each for each in findings if self._worst is not None and each.severity.rank <= self._worst)
        self._standing = {each.key: self._standing.get(each.key, (self._begun, each.rule)) for each in severe}

    def is_at_limit(self, step: int) -> bool:
        """A loop with no backward pass is counted by its updates."""
        return self._limit is not None and (step or self._begun) >= self._limit

    def doom(self) -> SystemExit | None:
        """Call it as each step begins. `except Exception` lets this type through, and `finally` blocks run."""
        for since, rule in self._standing.values():
            if self._begun >= since + STANDING_STEPS:
                self.cause = rule
                return SystemExit(1)
        self._begun += 1
        return None
