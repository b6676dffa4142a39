"""Test gradsleuth on this machine's accelerator, and print a table that can be sent to us. `make test-gpu` runs this.

It uses the Python that starts it, with that Python's torch. It installs nothing and downloads nothing. The table has
versions and the device's model, and no path, host name or environment variable. The exit status is 1 if a part failed
or checked nothing. A part that runs out of time reports on what it has checked by then.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parent.parent
sys.path.insert(0, str(ROOT / "src"))

from gradsleuth.redaction import redact  # noqa: E402 - the checkout need not be installed

PROGRAM = [sys.executable, str(ROOT / "benchmarks" / "accelerator_parts.py")]
SECONDS = 540.0  # This leaves a minute of the ten for ending the parts.
START_SECONDS = 120.0  # Importing torch and opening the device may take this long on a cold network disk.
SHARES = {"benchmark": 2, "sweep": 3, "examples": 4, "exactness": 2}
"""The parts, in order, with their shares of the time. What one leaves over goes to those after it."""
NEEDS = ("torch", "numpy", "click", "rich", "jinja2", "msgspec", "plotly")
MAX_REMARKS = 30  # A part lists this many of its failures, so that the table fits into a message.
MAX_WIDTH = 200


class Part(NamedTuple):
    name: str
    result: str
    checked: str
    seconds: float
    remarks: list[str]


def start(command, seconds):
    """Run one part. Return the entries that it logged, and its error, which is None if it ran out of time."""
    paths = [str(ROOT / folder) for folder in ("src", "tools", "tests/support", "benchmarks")]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "log"), Path(folder, "output")
        log.touch()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TMPDIR": folder}
        with output.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            child = subprocess.Popen([*command, log], cwd=folder, env=environment, start_new_session=True, **streams)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:  # The part's own children would keep the device busy.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        entries = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        if not status:
            return entries, None if status is None else ""
        return entries, f"signal {-status}" if status < 0 else last_line(output.read_text(errors="replace"))


def last_line(text):
    """Return the line of a traceback that names the exception, or else the last line."""
    lines = [line for line in text.splitlines() if line.strip()] or ["it printed nothing"]
    return next((line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception)\b", line)), lines[-1])


def summarise(name, entries, error, seconds):
    total = next((entry["total"] for entry in reversed(entries) if "total" in entry), None)
    done = max((entry.get("done", 0) for entry in entries), default=0)
    problems = [f"{entry['item']}: {last_line(entry['problem'])}" for entry in entries if entry.get("problem")]
    if error:
        running = next((f" at {entry['item']}" for entry in reversed(entries) if "item" in entry), "")
        problems.insert(0, f"it ended{running}: {error}")
    result = "FAILED" if problems else "NOT RUN" if not done else "out of time" if error is None else "passed"
    remarks = problems + [entry["note"] for entry in entries if "note" in entry]
    if len(remarks) > MAX_REMARKS:
        remarks[MAX_REMARKS:] = [f"and {len(remarks) - MAX_REMARKS} more"]
    return Part(name, result, f"{done} of {total}" if total else "nothing", seconds, remarks)


def public(text):
    """Return `text` without secrets, and with only the last name of each path."""
    return re.sub(r"""(?<![\w.])(?:[A-Za-z]:|~)?(?:[/\\][^/\\"':,]+)+[/\\]""", ".../", redact(text))[:MAX_WIDTH]


def table(machine, parts):
    lines = [f"{name}: {public(value)}" for name, value in machine.items()]
    lines += ["", "| Part      | Result      | Checked      | Seconds |", "|---" * 4 + "|"]
    lines += [f"| {part.name:9} | {part.result:11} | {part.checked:12} | {part.seconds:7.0f} |" for part in parts]
    for part in parts:
        lines += ["", f"{part.name}:", *(f"- {public(remark)}" for remark in part.remarks)] if part.remarks else []
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="", help="such as cuda:1, cpu, or sim for the simulated device")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time for all parts together")
    parser.add_argument("--tiny", action="store_true", help="check very little in each part, to try this command")
    options = parser.parse_args()
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        if "torch" in missing:
            sys.exit("This Python has no torch. Name the one that you train with: make test-gpu PYTHON=...")
        sys.exit(f"This Python lacks some packages, none of which changes torch: pip install {' '.join(missing)}")
    deadline, size = time.monotonic() + options.seconds, "tiny" if options.tiny else "full"
    entries, error = start([*PROGRAM, "machine", options.device, size], START_SECONDS)
    if not entries:
        sys.exit(f"Nothing was tested. {public(error or 'The device did not answer.')}")
    device, parts = entries[0]["device"], []
    for number, (name, share) in enumerate(SHARES.items()):
        began = time.monotonic()
        seconds = max(deadline - began, 0) * share / sum([*SHARES.values()][number:])
        print(f"{name}: running on {device} for at most {seconds:.0f} s", file=sys.stderr, flush=True)
        parts.append(summarise(name, *start([*PROGRAM, name, device, size], seconds), time.monotonic() - began))
    print(table(entries[0], parts))
    return any(part.result in ("FAILED", "NOT RUN") for part in parts)


if __name__ == "__main__":
    sys.exit(main())
