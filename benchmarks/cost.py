"""Measure what watching costs, compared with plain PyTorch, `detect_anomaly`, torcheck and trainscope.

python benchmarks/cost.py [--rounds N] [mlp] [cnn] [lstm] [gpt2]

The steady ratio is a tool's processor time over the timed steps, divided by plain PyTorch's. The fixed cost is the
extra time before those steps, less what the steady ratio accounts for. torcheck tests that every parameter changes and
stays finite. trainscope records every step with its default settings, as its quick start does. gpt2 is downloaded from
the Hugging Face hub, and its five runs need about 3 GB of memory each.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import sys

from side_by_side import run_together

STEPS = {"mlp": (700, 6000), "cnn": (700, 300), "lstm": (700, 300), "gpt2": (20, 10)}
"""The numbers of untimed and timed steps. Model calls are traced for up to 640 steps, which counts as fixed cost."""
TOOLS = ("gradsleuth", "detect_anomaly", "torcheck", "trainscope")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(STEPS)}")
    parser.add_argument("--rounds", type=int, default=1, help="repeat each workload this often, and print the medians")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(STEPS):
        parser.error(f"no workload is called {unknown.pop()}")
    for peer in ("torcheck", "trainscope"):
        if importlib.util.find_spec(peer) is None:
            sys.exit(f"{peer} is not installed: run `make bench`")
    print("| Model | Plain step, peak | Tool | Steady ratio | Fixed cost | Peak memory |\n" + "|---" * 6 + "|")
    for workload in options.workloads or STEPS:
        untimed, timed = STEPS[workload]
        rounds = [run_together(workload, ("plain", *TOOLS), untimed, timed) for _ in range(options.rounds)]
        step, peak = (statistics.median(getattr(each["plain"], name) for each in rounds) for name in ("step", "peak"))
        heading = f"{workload} | {step * 1000:,.1f} ms, {peak / 1e6:,.0f} MB"
        for tool in TOOLS:
            pairs = [(each[tool], each["plain"]) for each in rounds]
            ratios = sorted(own.step / plain.step for own, plain in pairs)
            fixed = statistics.median(
                own.start - plain.start - untimed * (own.step - plain.step) for own, plain in pairs
            )
            memory = statistics.median(own.peak / plain.peak for own, plain in pairs)
            spread = f" ({ratios[0]:.2f} to {ratios[-1]:.2f})" if len(ratios) > 1 else ""
            row = f"| {heading} | {tool} | {statistics.median(ratios):.2f}{spread} | {fixed:.1f} s | {memory:.2f} |"
            print(row, flush=True)
            heading = "|"


if __name__ == "__main__":
    main()
