"""The results of `gradsleuth backend`, which sweeps a device's kernels for faults."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Row:
    """One operator that fails in one way."""

    operator: str
    problem: str
    """The value of a `Symptom`, or "crash" or "hang"."""
    trigger: str | None
    """The value of a `Factor`. It is None if no change that was tried made the result right."""
    dtypes: list[str]
    layouts: list[str]
    """The layouts that fail, such as "self transposed". It is empty unless the layout is the trigger."""
    cases: list[str]
    """The functions or optimizers that called the operator."""
    detail: str
    workarounds: list[str] = field(default_factory=list)
    reproducer: str | None = None

    def merge(self, other: Row) -> None:
        """Add the dtypes, layouts and cases of another row for the same failure."""
        for own, more in ((self.dtypes, other.dtypes), (self.layouts, other.layouts), (self.cases, other.cases)):
            own += [each for each in more if each not in own]

    @property
    def key(self) -> tuple[str, str | None]:
        return self.operator, self.problem if self.problem in ("crash", "hang") else self.trigger


@dataclass
class Sweep:
    device: str
    torch: str = ""
    cases: int = 0
    optimizers: int = 0
    """The number of optimizer classes that were tested, each in all of its implementations."""
    calls: int = 0
    """The number of operator calls that were compared with a reference."""
    operators: list[str] = field(default_factory=list)
    refused: dict[str, list[str]] = field(default_factory=dict)
    """For each case, the dtypes for which it raises. An error is not a silent fault."""
    rows: list[Row] = field(default_factory=list)
    seconds: float = 0.0

    def add(self, row: Row) -> None:
        known = next((each for each in self.rows if each.key == row.key), None)
        if known is None:
            self.rows.append(row)
        else:
            known.merge(row)
