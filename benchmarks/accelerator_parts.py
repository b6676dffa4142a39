"""The parts of `make test-gpu`. `accelerator.py` runs each in a process of its own, and ends it when its time is up.

python benchmarks/accelerator_parts.py PART DEVICE tiny|full LOG

A part yields entries as it goes, which are appended to LOG. They may have the `total` of items, the number that are
`done`, the current `item`, its `problem`, and a `note`.
"""

import importlib
import importlib.util
import json
import platform
import random
import sys
import time
import types
import unittest
import warnings
from pathlib import Path

import torch

import gradsleuth

EXAMPLES_AT_ONCE = 24  # Each group opens the device again, which takes seconds. A part that is ended loses one group.
WORKLOADS = ("mlp", "cnn", "lstm")
STEPS = 700, 400  # The untimed and the timed steps. Model calls are traced for up to 640, which counts as fixed cost.
ANOMALY_STEPS = 20, 40  # `detect_anomaly` has no fixed cost, and is slow.


def machine(name, tiny):
    if not name and not torch.accelerator.is_available():
        sys.exit(f"torch {torch.__version__} finds no accelerator here. To try this on the CPU, add DEVICE=cpu.")
    device = torch.ones(1, device=name or torch.accelerator.current_accelerator()).add(1).device
    backend = torch.get_device_module(device)
    model = backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type
    yield {
        "gradsleuth": gradsleuth.__version__,
        "torch": f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}, HIP {torch.version.hip or 'none'}",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "device": name or device.type,
        "model": "simulated" if name == "sim" else f"{model}, one of {backend.device_count()}",
    }


def examples(device, tiny):
    import device_examples

    # The faults of the device family cannot happen on the CPU alone.
    chosen = [each for each in device_examples.examples() if device != "cpu" or not each.name.startswith("device/")]
    chosen = shuffled(chosen)[: 2 if tiny else None]
    yield {"total": len(chosen)}
    for first in range(0, len(chosen), EXAMPLES_AT_ONCE):
        group = chosen[first : first + EXAMPLES_AT_ONCE]
        for example, result in device_examples.results(device, group).items():
            yield {"item": str(example), "problem": result.problem} if result.problem else {}
        yield {"done": first + len(group), "item": f"one of the examples after number {first + len(group)}"}


def exactness(device, tiny):
    if importlib.util.find_spec("expecttest") is None:  # PyTorch's samples import it, only for a base class.
        sys.modules["expecttest"] = module = types.ModuleType("expecttest")
        module.TestCase = unittest.TestCase
    from exactness import cases, compare

    chosen, skipped = shuffled(cases(torch.device(device)))[: 2 if tiny else None], 0
    yield {"total": len(chosen)}
    for number, (op, dtype) in enumerate(chosen, 1):
        item = {"item": f"{op.full_name} in {dtype}"}
        yield item
        samples, problem = compare(op, dtype, torch.device(device))
        torch.ones(1, device=device).cpu()  # After a failed assert, all later operators would seem to be unsupported.
        skipped += not samples
        yield item | {"done": number - skipped, "problem": problem}
    if skipped:
        yield {"note": f"{skipped} could not be compared: they have no samples here, or differ between unwatched runs"}


def sweep(device, tiny):
    """A mismatch is a fault of PyTorch's kernels, and finding it is no failure of gradsleuth's."""
    from gradsleuth.cli import sweeping

    imports, only = ["simulator"] * (device == "sim"), ["tanh"] * tiny
    found = sweeping.run(device, imports, only, Path.cwd(), lambda *_: None)
    yield {"total": found.cases, "done": found.cases if found.calls else 0}
    yield {"note": f"{found.calls} calls were compared, and PyTorch's kernels have {len(found.rows)} mismatches"}
    yield from ({"note": f"{row.operator}: {row.problem} in {', '.join(row.dtypes)}"} for row in found.rows)


def benchmark(device, tiny):
    """Time is read from the wall clock, once the device has caught up."""
    chosen, steps, few = (WORKLOADS[:1], (2, 2), (2, 2)) if tiny else (WORKLOADS, STEPS, ANOMALY_STEPS)
    yield {"total": len(chosen)}
    for number, name in enumerate(chosen, 1):
        yield {"item": name}
        timed(name, device, few)  # The first calls of a kernel are slow.
        plain_start, plain = timed(name, device, steps)
        with gradsleuth.watch(quiet=True) as run:
            start, watched = timed(name, device, steps)
        with torch.autograd.detect_anomaly():
            _, anomaly = timed(name, device, few)
        note = f"{name}: a plain step takes {plain * 1000:.2f} ms; gradsleuth {watched / plain:.2f} times that, after "
        note += f"{start - plain_start:.1f} s more at the start; detect_anomaly {anomaly / plain:.2f} times"
        problem = "; ".join(error.message for error in run.internal_errors)
        yield {"item": name, "done": number, "note": note, "problem": problem}


def timed(name, device, steps):
    """Return the seconds of all untimed steps, and of one timed step."""
    torch.manual_seed(0)
    with torch.device(device):
        model, loss_of = getattr(importlib.import_module("workloads"), name)(0)
    optimizer, times = torch.optim.AdamW(model.parameters(), lr=1e-4), [time.perf_counter()]
    for count in steps:
        for step in range(count):
            optimizer.zero_grad()
            loss_of(step).backward()
            optimizer.step()
        next(model.parameters()).detach().cpu()
        times.append(time.perf_counter())
    return times[1] - times[0], (times[2] - times[1]) / steps[1]


def shuffled(items):
    """Return the items in a fixed, mixed order, so that a part which runs out of time has tried some of each kind."""
    return random.Random(0).sample(items, len(items))


def main(part, device, size, log):
    warnings.simplefilter("ignore")
    if device == "sim":
        importlib.import_module("simulator")
    for entry in globals()[part](device, size == "tiny"):
        with open(log, "a") as file:
            file.write(json.dumps(entry) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
