"""Read the run traces of a finished, running or killed run."""

from pathlib import Path
from typing import Any

from gradsleuth.facts.run_trace import RunTrace, StepReading, TracedScore
from gradsleuth.record import RecordError, lines, trace_entries
from gradsleuth.record.entries import Entry
from gradsleuth.record.trace_entries import MAX_READINGS, TRACE_FILES, TRACE_FORMAT, bounded_int, is_plain


def read_traces(folder: Path) -> tuple[list[RunTrace], list[str]]:
    """Return the run traces that hold any training, by rank and then by start time, and the places of damaged lines."""
    damage: list[str] = []
    traces = [_read(path, damage) for path in sorted(folder.glob(TRACE_FILES))]
    trained = (trace for trace in traces if trace.readings or trace.weights or trace.updates)
    return sorted(trained, key=lambda trace: (trace.rank or 0, trace.time)), damage


def _read(path: Path, damage: list[str]) -> RunTrace:
    trace = RunTrace()
    parameters: list[Any] = []
    for number, line in enumerate(lines.read(path), 1):
        try:
            entry = lines.parse(line, path, TRACE_FORMAT)
            parameters = entry.get("parameters", parameters)
            _apply(trace, entry, parameters)
        except lines.DAMAGE:
            if line.endswith(b"\n"):  # Otherwise it is still being written, or was cut by a kill.
                lines.note_damage(damage, path, number)
        if len(trace.readings) > MAX_READINGS:
            raise RecordError(f"{path} has over {MAX_READINGS:,} readings, so it is damaged")
    return trace


def _apply(trace: RunTrace, entry: Entry, parameters: list[Any]) -> None:
    kind, step = entry["kind"], bounded_int(entry.get("step", 0))
    if kind == "trail":
        trace.time, trace.rank = float(entry["time"]), lines.check_rank(entry["rank"])
    elif kind == "conditions":
        if not all(map(is_plain, (*entry["environment"].values(), *entry["settings"].values()))):
            raise ValueError("a setting is neither a number nor text")
        trace.environment |= entry["environment"]
        trace.settings |= {name: (step, value) for name, value in entry["settings"].items()}
        trace.generator = entry.get("generator", trace.generator)
    elif kind == "readings":
        columns = (trace_entries.unpack_column(entry[name]) for name in StepReading._fields)
        readings = [StepReading(*row) for row in zip(*columns, strict=True)]
        steps = range(step, step + len(readings) * (stride := bounded_int(entry["stride"])), stride)
        trace.readings.update(zip(steps, readings, strict=True))
        trace.steps = max(trace.steps, steps[-1])
    elif kind == "weights":
        pairs = zip(parameters, entry["sketches"], strict=True)
        trace.weights[step] = [trace_entries.unpack_operand(p[0], p[1], p[2], None, sketch) for p, sketch in pairs]
    elif kind == "tape":
        trace.tapes[step] = trace_entries.unpack_operations(entry)
        trace.truncated_tapes |= {step} if entry["cut"] else set()
    elif kind == "update":
        operations = trace_entries.unpack_operations(entry)
        trace.updates.setdefault(step, []).extend(operations)
    elif kind == "calls":
        trace.calls.append(trace_entries.unpack_calls(entry))
    elif kind == "score":
        name, value, samples = entry["score"][:3]
        trace.scores[step, bounded_int(entry["line"])] = TracedScore(str(name), float(value), bounded_int(samples))
    elif kind == "code":
        trace.code |= {str(row[0]): str(row[2]) for row in entry["places"]}
    elif kind == "end":
        trace.steps, trace.ended = step, True
