"""Read the trails of a finished, running or killed run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gradsleuth.facts.run_trace import RunTrace, StepReading
from gradsleuth.record import RecordError, lines, trace_entries
from gradsleuth.record.entries import Entry
from gradsleuth.record.shapes import check_rank, is_plain, whole
from gradsleuth.record.trace_entries import MAX_READINGS, TRAIL_FILES, TRAIL_FORMAT


def read_trails(folder: Path) -> tuple[list[RunTrace], list[str]]:
    """Those that hold any training, by rank and then by age. Also the lines that were passed over."""
    damage: list[str] = []
    trails = [_read(path, damage) for path in sorted(folder.glob(TRAIL_FILES))]
    trained = (trail for trail in trails if trail.readings or trail.weights or trail.updates)
    return sorted(trained, key=lambda trail: (trail.rank or 0, trail.time)), damage


def _read(path: Path, damage: list[str]) -> RunTrace:
    trail = RunTrace()
    parameters: list[Any] = []
    for number, line in enumerate(lines.read(path), 1):
        try:
            entry = lines.parse(line, path, TRAIL_FORMAT)
            parameters = entry.get("parameters", parameters)
            _apply(trail, entry, parameters)
        except lines.DAMAGE:
            if line.endswith(b"\n"):  # Otherwise it is still being written, or was cut by a kill.
                lines.note_damage(damage, path, number)
        if len(trail.readings) > MAX_READINGS:
            raise RecordError(f"{path} has over {MAX_READINGS:,} readings, which no trail has")
    return trail


def _apply(trail: RunTrace, entry: Entry, parameters: list[Any]) -> None:
    kind, step = entry["kind"], whole(entry.get("step", 0))
    if kind == "trail":
        trail.time, trail.rank = float(entry["time"]), check_rank(entry["rank"])
    elif kind == "conditions":
        if not all(map(is_plain, (*entry["environment"].values(), *entry["settings"].values()))):
            raise ValueError("a setting is no number or text")
        trail.environment |= entry["environment"]
        trail.settings |= {name: (step, value) for name, value in entry["settings"].items()}
        trail.generator = entry.get("generator", trail.generator)
    elif kind == "readings":
        columns = (trace_entries.unpack_column(entry[name]) for name in StepReading._fields)
        readings = [StepReading(*row) for row in zip(*columns, strict=True)]
        steps = range(step, step + len(readings) * (stride := whole(entry["stride"])), stride)
        trail.readings.update(zip(steps, readings, strict=True))
        trail.steps = max(trail.steps, steps[-1])
    elif kind == "weights":
        pairs = zip(parameters, entry["sketches"], strict=True)
        trail.weights[step] = [trace_entries.unpack_operand(p[0], p[1], p[2], None, sketch) for p, sketch in pairs]
    elif kind == "tape":
        trail.tapes[step] = trace_entries.unpack_operations(entry)
        trail.cut_tapes |= {step} if entry["cut"] else set()
    elif kind == "update":
        operations = trace_entries.unpack_operations(entry)
        trail.updates.setdefault(step, []).extend(operations)
    elif kind == "end":
        trail.steps, trail.ended = step, True
