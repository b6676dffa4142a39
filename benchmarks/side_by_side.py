"""Run one workload under several tools at the same time on one core, so that all see the same noise. Linux only."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PROGRAM = Path(__file__).with_name("workloads.py")
# With its default thresholds, glibc returns and refetches pages at random, which swamps a difference of 1%.
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25), "OMP_NUM_THREADS": "1"}


@dataclass
class Result:
    start: float
    """The processor seconds that were used before the timed steps."""
    step: float
    """The processor seconds of one timed step."""
    peak: int
    levels: list[int]
    """The resident bytes after each tenth of the timed steps."""
    record: int
    """The bytes that the run left in the working folder."""
    errors: str


def run_together(workload: str, tools: Sequence[str], *numbers: int) -> dict[str, Result]:
    """Return each tool's result. The tool "gradsleuth" may be followed by its options.

    `numbers` are the number of untimed steps, the number of timed steps and, for some workloads, a size.
    """
    core = max(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in tools]
        children = []
        for (name, *options), folder in zip(map(str.split, tools), folders, strict=True):
            watcher = ["-m", "gradsleuth", "run", *options] if name == "gradsleuth" else []
            with folder.with_suffix(".err").open("w") as error_file:
                child = subprocess.Popen(
                    [sys.executable, *watcher, PROGRAM, workload, name, *map(str, numbers)],
                    cwd=folder,
                    env=os.environ | STEADY,
                    text=True,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=error_file,
                    preexec_fn=lambda: os.sched_setaffinity(0, {core}),
                )
            children.append(child)
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.close()
        outputs = [(child.stdout.read(), child.wait()) for child in children]
        results = {}
        for tool, folder, (output, status) in zip(tools, folders, outputs, strict=True):
            errors = folder.with_suffix(".err").read_text()
            if status:
                sys.exit(f"{workload} failed under {tool}:\n{errors[-2000:]}")
            record = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            results[tool] = Result(**json.loads(output), record=record, errors=errors)
    return results
