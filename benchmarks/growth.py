"""Measure how gradsleuth's cost grows with a run's steps, a model's tensors and a step's operators.

python benchmarks/growth.py [steps] [tensors] [operators]
"""

from __future__ import annotations

import sys

from side_by_side import run_together

TOOLS = ("plain", "gradsleuth")
STEPS = 200_000
SIZES = {"tensors": (1_000, 10_000), "operators": (50_000, 500_000)}
UNTIMED, TIMED = 20, 10


def steps() -> None:
    plain, watched = run_together("tiny", TOOLS, 0, STEPS).values()
    extra = [f"{(own - other) / 1e6:.1f}" for own, other in zip(watched.levels, plain.levels, strict=True)]
    print(f"extra resident MB after each tenth of {STEPS:,} steps: {', '.join(extra)}")
    print(f"the record takes {watched.record / 1e6:.1f} MB")


def sizes(workload: str) -> None:
    for size in SIZES[workload]:
        plain, watched = run_together(workload, TOOLS, UNTIMED, TIMED, size).values()
        seconds = watched.start - plain.start + TIMED * (watched.step - plain.step)
        print(
            f"{size:,} {workload}: {UNTIMED + TIMED} steps of {plain.step:.2f} s take {seconds:.1f} s more,",
            f"{(watched.peak - plain.peak) / 1e6:.0f} MB more at the peak,",
            f"and a record of {watched.record / 1e6:.1f} MB",
        )
        print("".join(line for line in watched.errors.splitlines(True) if "sampled" in line), end="", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("steps", *SIZES):
        if name == "steps":
            steps()
        elif name in SIZES:
            sizes(name)
        else:
            sys.exit(f"no benchmark is called {name}\n{__doc__}")
