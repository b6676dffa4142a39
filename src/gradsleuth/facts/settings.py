"""The choices that a user makes for one run, and how they reach a child process."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

ENVIRONMENT_VARIABLE = "GRADSLEUTH_SETTINGS"
AUDITS = ("all", "compiled", "keep-data")
NEVER = "never"
LEVELS = ("error", "warning", NEVER)  # The values of `--fail-on` and `--stop-on`.
WATCHED_COPY = "gradsleuth.interventions.short_run"  # The `entry` of the first copy of `gradsleuth check`.
HANG_SECONDS = 120.0  # This is longer than most checkpoints take, and well below NCCL's timeout of ten minutes.


class Stall(NamedTuple):
    """What the watched copy of `gradsleuth check` has shown of a loss that does not fall."""

    updates: int
    is_whole: bool
    """These are all of the program's updates, since it was not cut short."""
    is_at_chance: bool
    """The loss is known to be no better than guessing. Otherwise it is only known to be flat."""
    seconds: float
    """The time that the trials may take."""


@dataclass(frozen=True)
class Settings:
    rules: tuple[str, ...]
    """The full names of the rules to run."""
    folder: str | None = None
    """The folder for the record. With None, the record is kept in memory."""
    steps: int | None = None
    """Stop the program after this many steps."""
    deep: bool = True
    """Whether any step may be recorded operator by operator. `deep_at` lists steps that must be."""
    deep_at: tuple[int, ...] = ()
    audit: tuple[str, ...] = ()
    """Any of `AUDITS`, each of which lets the kernel audit do more."""
    stop_on: str | None = None
    """End the training once a finding of this severity has stood for a dozen steps."""
    trace: bool = False
    """Whether to record the timeline of one step."""
    profile: bool = False
    """Whether to record every allocation of the first steps, and then stop the program."""
    budget: int | None = None
    """The bytes that a profiled step should fit into."""
    hang_after: float = HANG_SECONDS
    """The seconds that a rank may wait for the others before a hang is reported."""
    entry: str = "gradsleuth.watcher.process"
    """The module whose `start` is called in each process, once it has imported torch."""
    experiments: tuple[str, ...] = ()
    """The full names of the experiments that `gradsleuth check` is to perform."""
    experiment_steps: tuple[int, ...] = ()
    """The step from which the loop is traced for them, and the last step that it is known to reach."""
    cut_evaluations: bool = False
    """Whether a long evaluation is ended early on the way to that step."""
    stall: tuple[int, bool, bool, float] | None = None
    """The fields of a `Stall`, in the copy that looks for its cause."""
    batches: int = 0
    """How many training batches, and how many evaluation batches, `gradsleuth batch` is to show."""
    samples: int | None = None
    """How many samples of each it is to show. With None, that depends on their kind."""
    notes: str | None = None
    """The folder in which the copies leave their notes for the experiments on checkpoints."""

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise ValueError(f"the number of steps must be at least 1, not {self.steps}")
        if not 0 < self.hang_after < float("inf"):
            raise ValueError(f"--hang-after takes a number of seconds above 0, not {self.hang_after:g}")
        if any(step < 1 for step in self.deep_at):
            raise ValueError(f"steps are counted from 1, so --deep-at cannot take step {min(self.deep_at)}")
        if self.stop_on not in (None, *LEVELS[:2]):
            raise ValueError(f"a run can stop on 'error' or 'warning', not on '{self.stop_on}'")
        if self.deep_at and not self.deep:
            raise ValueError("deep steps are both asked for and switched off; leave out --deep-at or --no-deep")
        if unknown := [name for name in self.audit if name not in AUDITS]:
            raise ValueError(f"the audit can be 'all', 'compiled' or 'keep-data', not '{unknown[0]}'")
        if self.audit and not self.deep:
            raise ValueError(
                "the kernel audit needs deep steps, which are switched off; leave out --audit or --no-deep"
            )
        if self.audit and not any(rule.startswith("kernel/") for rule in self.rules):
            raise ValueError("--audit has no effect, because no rule of the kernel family is selected")

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> Settings:
        fields = json.loads(text)
        return cls(**fields | {name: tuple(each) for name, each in fields.items() if isinstance(each, list)})


def step_numbers(given: str | None) -> tuple[int, ...]:
    """Return the steps that a value of `--deep-at`, such as "100,200-203", stands for."""
    steps: list[int] = []
    for part in given.split(",") if given is not None else ():
        first, dash, last = (piece.strip() for piece in part.partition("-"))
        if not first.isdecimal() or (dash and not (last.isdecimal() and 0 <= int(last) - int(first) < 1000)):
            raise ValueError(f"--deep-at takes steps such as 100,200-203, at most 1000 in a range, not '{part}'")
        steps += range(int(first), int(last or first) + 1)
    return tuple(steps)
