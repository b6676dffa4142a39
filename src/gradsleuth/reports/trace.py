"""Render one step's timeline in Chrome's trace format, which Perfetto opens."""

import json
from typing import Any

from gradsleuth.record.state import Record


def render(record: Record) -> str:
    events: list[dict[str, Any]] = []
    timelines = [process.timeline for process in record.processes if process.timeline is not None]
    for number, timeline in enumerate(timelines, 1):
        name = f"step {timeline.step}" + (f" of process {number}" if len(timelines) > 1 else "")
        events.append({"ph": "M", "name": "process_name", "pid": number, "tid": 0, "args": {"name": name}})
        tracks = {track: at for at, track in enumerate(dict.fromkeys(span.track for span in timeline.spans), 1)}
        for track, at in tracks.items():
            events.append({"ph": "M", "name": "thread_name", "pid": number, "tid": at, "args": {"name": track}})
        for span in sorted(timeline.spans, key=lambda span: (span.start, -span.seconds)):
            # Both ends are rounded to whole nanoseconds, because rounding the duration makes neighbours overlap.
            start, end = round(span.start * 1e9), round((span.start + span.seconds) * 1e9)
            label = span.name if span.track == "modules" else span.name.replace("_", " ")
            times = {"ts": start / 1000, "dur": (end - start) / 1000}
            events.append({"ph": "X", "name": label, "pid": number, "tid": tracks[span.track], **times})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
