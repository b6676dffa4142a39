"""Start the copies of a program that `gradsleuth check` needs: one that is watched, and one for the experiments."""

import dataclasses
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradsleuth.confinement.layer import Scratch
from gradsleuth.facts.settings import Settings
from gradsleuth.launch import watched
from gradsleuth.record.reader import Reader
from gradsleuth.record.state import Record

WARM_UP_UPDATES = 4  # Experiments wait for this many updates, since a layer that starts at zero hides faults.
WARM_UP_STEPS = 8, 40  # That is at least and at most this many steps.
TRACED_STEPS = 4  # Steps that are needed after those, to find the step's statements and to keep its batches.
MAX_OUTPUT_BYTES = 16_000  # This much of the end of a failed program's output is shown.


@dataclass
class Copies:
    command: list[str]
    settings: Settings
    folder: Path
    reader: Reader
    time_limit: float
    show: Callable[[int, int, str], None]
    """This is given the work that is done, the work that there is, and what is being done."""
    scratch: Scratch
    refusal: str = ""
    """If a copy failed after the confinement had refused something, this says so in words."""
    _timed_out: bool = False

    def run(self) -> tuple[watched.Finished, str]:
        """Return how the watched copy ended, and why an experiment that has no status was not performed."""
        self.scratch.keep(self.folder)
        finished = self._start(entry="gradsleuth.interventions.short_run")
        steps = _experiment_steps(self.reader.read())
        if steps is None or not self.settings.experiments:
            return finished, "the program ran fewer than two backward passes"
        self._start(entry="gradsleuth.experiments.runner", experiment_steps=steps)
        running = next(filter(None, (each.running_experiment for each in self.reader.read().experimenters)), None)
        if self._timed_out:
            return finished, f"the time limit of {self.time_limit:g} s was reached; raise it with --time-limit"
        if running is not None:
            return finished, f"the copy of the program ended during {running}, perhaps for lack of memory"
        return finished, "no backward pass after a call of an nn.Module was repeated on one line"

    def _start(self, **changes: object) -> watched.Finished:
        settings = dataclasses.replace(self.settings, **changes)  # type: ignore[arg-type]
        deadline, self._timed_out = time.monotonic() + self.time_limit, False

        def poll() -> bool:
            self._show_progress(self.reader.read(), experimenting=bool(settings.experiment_steps))
            self._timed_out = time.monotonic() > deadline
            return self._timed_out

        with tempfile.TemporaryFile() as output:
            layer = self.scratch.new_layer()
            finished = watched.run(self.command, settings, self.folder, poll, output.fileno(), layer)
            if (finished.status or self._timed_out) and (refused := layer.refusals()):
                self.refusal = f"the copy may have failed only because gradsleuth held back {', and '.join(refused)}"
            output.seek(max(output.seek(0, 2) - MAX_OUTPUT_BYTES, 0))
            return finished._replace(output=output.read().decode(errors="replace") if finished.status else "")

    def _show_progress(self, record: Record, *, experimenting: bool) -> None:
        done = max((len(each.coverage) for each in record.experimenters), default=0)
        running = next((each.running_experiment for each in record.experimenters), "")
        steps = max((each.summary.steps for each in record.processes), default=0)
        doing = (running or "starting the program again") if experimenting else f"watching step {steps + 1}"
        self.show(experimenting + done, 1 + len(self.settings.experiments), doing)


def _experiment_steps(record: Record) -> tuple[int, int] | None:
    """Return the step from which the loop is to be traced, and the last step that the program is known to reach."""
    summary = min(
        (each.summary for each in record.trainers if each.summary.steps), key=lambda each: each.steps, default=None
    )
    if summary is None or summary.steps < 2:
        return None
    wanted = math.ceil(WARM_UP_UPDATES * summary.steps / max(summary.updates, 1)) if summary.updates else 0
    warm_up = min(max(wanted, WARM_UP_STEPS[0]), WARM_UP_STEPS[1])
    return max(min(warm_up, summary.steps - TRACED_STEPS), 1), summary.steps
