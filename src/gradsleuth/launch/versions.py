"""Start confined copies of versions of a program. A version's files take the place of the working tree's."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from gradsleuth.confinement.layer import Layer, Scratch
from gradsleuth.facts.comparison import SCHEDULE_NOTES, CopySchedule, Started
from gradsleuth.facts.settings import Settings
from gradsleuth.launch import LaunchError, obstacles, revision
from gradsleuth.launch.copies import Copies, Ended
from gradsleuth.record import folders, notes, writer
from gradsleuth.record.reader import Reader

ENTRY = "gradsleuth.interventions.versions.scheduled"
SPARE_STEPS = 64  # If the first version ends by itself, another is stopped after twice its steps and this many more.


@dataclass
class Versions:
    command: list[str]
    time_limit: float
    wait: float
    """The seconds for which an evaluation is awaited, once epochs are cut short."""
    show: Callable[[int, int, str], None]
    scratch: Scratch
    rewind_input: Callable[[], object]
    starts: int = 0
    _plan: CopySchedule | None = None
    _layer: Layer | None = None

    def start(
        self,
        files: Iterable[tuple[str, bytes | None, int]],
        title: str,
        *,
        leads: bool = False,
        renamed: Mapping[str, str] | None = None,
        deep_at: tuple[int, ...] = (),
    ) -> Started:
        """Run one version. If it `leads`, later ones follow its schedule. `renamed` replaces the command's files."""
        shared = self.scratch.shared_folder()
        command = [(renamed or {}).get(os.path.realpath(word), word) for word in self.command]
        folder = folders.create(shared)
        writer.begin_run(folder, self.command, (), ())
        notes.write(shared / notes.PLAN_FILE, CopySchedule(self.wait) if leads or self._plan is None else self._plan)
        settings, reader = Settings((), deep_at=deep_at, entry=ENTRY, notes=str(shared)), Reader(folder)
        self.starts += 1

        def show(_: int, __: int, doing: str) -> None:
            self.show(self.starts - 1, max(self.starts, 2), f"{title}: {doing}")

        ended = self._run(Copies(command, settings, folder, reader, self.time_limit, show, self.scratch), files)
        if ended.signal:
            raise KeyboardInterrupt
        record, schedule = reader.read(), _schedule(shared)
        writer.end_run(folder, ended.finished.status, None, None)
        steps = max((each.summary.steps for each in record.processes), default=0)
        if leads:
            stop_at = schedule.stop_at or (steps if ended.reason else 2 * steps + SPARE_STEPS)
            self._plan = dataclasses.replace(schedule, stop_at=stop_at)
        error = ended.error if ended.finished.status and not (record.changes.stopped or ended.reason) else ""
        own_errors = (f"gradsleuth had an internal error ({each.message})" for each in record.internal_errors)
        remark = ended.reason or ("" if steps or error else next(own_errors, obstacles.find(command) or ""))
        cut_steps = {int(key.split()[0]) for key, batches in schedule.evaluations.items() if batches}
        return Started(
            folder,
            ended.finished.output,
            error,
            remark,
            record.changes.stopped,
            record.changes.epochs_cut_after,
            cut_steps,
        )

    def _run(self, copy: Copies, files: Iterable[tuple[str, bytes | None, int]]) -> Ended:
        layer = self.scratch.new_layer()
        layer.variables["PYTHONHASHSEED"] = "0"  # The order of a set of strings may number classes or words.
        for path, content, mode in files:
            try:
                if content != revision.read(path):
                    layer.put(path, content, mode)
            except OSError as error:
                raise LaunchError(f"cannot put {path} in the scratch space: {error.strerror}") from error
        if self._layer is not None:  # It has passed on its caches, and may hold large checkpoints.
            self._layer.delete()
        self._layer = layer
        return copy.watch_on(layer, self.rewind_input)


def _schedule(folder: Path) -> CopySchedule:
    """Return the schedule of the first process that has trained."""
    found = notes.read_all(folder, SCHEDULE_NOTES, CopySchedule).values()
    return max(found, key=lambda each: (each.stop_at or 0, bool(each.draws)), default=CopySchedule())
