"""How much of the run's time each kind of work may take. All of the limits are in the one table here."""

from __future__ import annotations

import enum

from gradsleuth.capture.core import timer


class Work(enum.Enum):
    SAMPLING = enum.auto()
    """Measuring and taping steps, for whatever reason."""
    FIRST_UPDATES = enum.auto()
    """Measuring until the first updates have been seen, which may go on after `SAMPLING` is used up."""
    EARLY_RECHECKS = enum.auto()
    """Scheduled samples early in the run of a quick model, which has not yet run for long enough to pay for them."""
    RECHECKS = enum.auto()
    """All other scheduled samples."""
    LOGGED_FIGURES = enum.auto()
    """Measuring an update so that a framework's callback can log its figures."""
    CALL_TRACING = enum.auto()
    EVALUATION_TRACING = enum.auto()
    """Tracing one evaluation. The limit is enough for a few hundred batches."""
    EVALUATION_SAMPLES = enum.auto()
    """Copying the inputs, outputs and labels of evaluations, and comparing them with those of training."""
    EVALUATION_REPLAYS = enum.auto()
    """Replaying an evaluation that scores badly, to find out why."""
    KERNEL_AUDIT = enum.auto()
    """Auditing new kinds of operator call. Forward, backward and the optimizer each have such a budget."""
    REPEAT_AUDIT = enum.auto()
    """Auditing calls that have passed before, because warm-up and zero initialisation hide faults."""
    HEAP_SCANS = enum.auto()
    LISTING_TENSORS = enum.auto()
    """Listing the live tensors as memory rises, so that the record can explain a kill."""


LIMITS: dict[Work, tuple[float, float]] = {
    Work.SAMPLING: (2.5, 0.008),
    Work.FIRST_UPDATES: (0.0, 0.25),
    Work.EARLY_RECHECKS: (0.15, 0.008),
    Work.RECHECKS: (0.0, 0.008),
    Work.LOGGED_FIGURES: (0.15, 0.003),
    Work.CALL_TRACING: (0.4, 0.003),
    Work.EVALUATION_TRACING: (0.03, 0.0),
    Work.EVALUATION_SAMPLES: (0.025, 0.001),
    Work.EVALUATION_REPLAYS: (1.0, 0.001),
    Work.KERNEL_AUDIT: (0.25, 0.002),
    Work.REPEAT_AUDIT: (0.15, 0.002),
    Work.HEAP_SCANS: (0.8, 0.001),
    Work.LISTING_TENSORS: (0.5, 0.002),
}
"""The fixed seconds, and the share of the run's time. They are chosen to add up to a few seconds and then under 2%."""


class Budget:
    """A fixed number of seconds, plus a share of the time that has passed since the budget was made."""

    def __init__(self, work: Work) -> None:
        self.spent = 0.0
        self._fixed_seconds, self._share = LIMITS[work]
        self._age = timer.Age()

    def charge(self, seconds: float) -> None:
        self.spent += seconds

    def has_room(self, fixed_factor: float = 1.0) -> bool:
        """Return whether any time is left, with the fixed seconds multiplied by `fixed_factor`."""
        return self.spent < fixed_factor * self._fixed_seconds + self._share * self._age()

    def try_charge(self, seconds: float) -> bool:
        """Charge `seconds` in advance if they fit, and return whether they did."""
        fits = self.spent + seconds <= self._fixed_seconds + self._share * self._age()
        if fits:
            self.spent += seconds
        return fits
