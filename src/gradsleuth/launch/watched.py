"""Start a program with gradsleuth attached: begin its record, set up its environment, and finish the record."""

import contextlib
import dataclasses
import errno
import json
import os
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from gradsleuth.confinement.layer import Layer
from gradsleuth.facts.settings import ENVIRONMENT_VARIABLE, Settings
from gradsleuth.launch import LaunchError, child, obstacles
from gradsleuth.record import folders, history, liveness, writer
from gradsleuth.record.entries import RUN_FILE, Entry
from gradsleuth.record.state import Record

_INJECT_FOLDER = Path(__file__).absolute().parent.parent / "inject"  # This holds our `sitecustomize`.
_INJECT_VARIABLE = "GRADSLEUTH_INJECT"  # `gradsleuth.pth` reads this, in case a launch script replaces PYTHONPATH.
_FULL_OR_READ_ONLY = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
_OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control", "/proc/vmstat")


class Finished(NamedTuple):
    """What only the parent process knows about a command that has ended."""

    status: int
    oom_kills: int | None
    run_entry: Entry
    """The first entry of the record, which is written again if the program has deleted it."""
    output: str = ""
    """The end of what a command printed, if it failed and its output was not shown."""


def stops_early(settings: Settings) -> bool:
    return bool(settings.steps or settings.stop_on or settings.profile)


def begin_record(
    out: Path, command: list[str], settings: Settings, all_rules: Collection[str], warn: Callable[[str], None]
) -> tuple[Path | None, str]:
    """Begin a record in a new folder under `out`, and return that folder, and why `out` was of no use if it was not.

    A full or read-only disk must not prevent training, so the record then goes to a temporary folder, with a warning.
    If that fails too, the folder is None, and the program is to run unwatched. Other failures raise LaunchError.
    """

    def begin(parent: Path) -> Path:
        folder = folders.create(parent)
        skipped = (rule for rule in all_rules if rule not in settings.rules)
        writer.begin_run(folder, command, settings.rules, skipped, settings.profile, liveness.this_process())
        history.begin(folder)
        return folder

    try:
        return begin(out), ""
    except OSError as error:
        problem = f"cannot keep the record in {out}: {error.strerror}"
        if error.errno not in _FULL_OR_READ_ONLY:
            raise LaunchError(f"{problem}; choose another --out") from error
    try:
        folder = begin(Path(tempfile.mkdtemp(prefix="gradsleuth-")))
    except OSError as error:
        if stops_early(settings):  # An unwatched program would not stop where the user asked.
            raise LaunchError(f"{problem}; choose another --out") from error
        folder = None
    warn(f"{problem}; " + ("the program runs unwatched" if folder is None else f"it goes to {folder}"))
    return folder, problem


def run(
    command: list[str],
    settings: Settings,
    folder: Path,
    poll: Callable[[], bool],
    output: int | None = None,
    layer: Layer | None = None,
) -> Finished:
    """Run the command with its record in `folder`, and on `layer` if given. `poll` and `output` go to `child.run`."""
    paths = [str(_INJECT_FOLDER), *filter(None, [os.environ.get("PYTHONPATH")])]
    encoded = dataclasses.replace(settings, folder=str(folder.absolute())).encode()
    ours = {"PYTHONPATH": os.pathsep.join(paths), _INJECT_VARIABLE: paths[0], ENVIRONMENT_VARIABLE: encoded}
    if layer is not None:
        command, ours = layer.confine(command), ours | layer.environment()
    run_entry, kills_before = json.loads((folder / RUN_FILE).read_bytes()), _oom_kills()
    heartbeat = liveness.Heartbeat(folder)

    def beat_and_poll() -> bool:
        heartbeat.beat()
        return poll()

    status = child.run(command, {**os.environ, **ours}, beat_and_poll, output, disposable=layer is not None)
    kills_after = _oom_kills()
    return Finished(
        status, None if kills_before is None or kills_after is None else kills_after - kills_before, run_entry
    )


def end_record(folder: Path, command: list[str], finished: Finished, seen: Record, warn: Callable[[str], None]) -> None:
    """Write how the command ended. `seen` is all that was read of the record, even from files that are now deleted."""
    more: dict[str, int | str] = {"process_files": len(seen.processes)}
    if not seen.saw_training and (obstacle := obstacles.find(command)):
        more["obstacle"] = obstacle
    try:
        if not (folder / RUN_FILE).exists():
            folders.restore(folder)
            writer.append(folder / RUN_FILE, finished.run_entry)
        writer.end_run(folder, finished.status, _peak_resident(), finished.oom_kills, **more)
    except OSError as error:
        warn(f"cannot finish the record in {folder}: {error.strerror}")


def _peak_resident() -> int | None:
    """Return the peak resident bytes of the largest child process that has been waited for, if they are known."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024) or None


def _oom_kills() -> int | None:
    """Return Linux's count of out-of-memory kills: for our container if there is one, or else for the machine."""
    for path in _OOM_COUNTERS:
        with contextlib.suppress(OSError, ValueError):
            for line in Path(path).read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return None
