"""A worker process of the sweep. It takes its options as JSON, and appends its progress to a JSON Lines file."""

from __future__ import annotations

import dataclasses
import importlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from gradsleuth.capture.core import internals
from gradsleuth.capture.tape import exactness
from gradsleuth.probes.kernels.host_tensors import dtype_name
from gradsleuth.probes.kernels.reproducers import Reproducer
from gradsleuth.probes.sweep import functions, optimizers
from gradsleuth.probes.sweep.cases import CaseRunner
from gradsleuth.probes.sweep.tensors import DTYPES


def main(options: dict[str, Any]) -> None:
    def log(kind: str, **fields: Any) -> None:
        with open(options["log"], "a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def log_suspect(operator: str, reproducer: Reproducer) -> None:
        log("suspect", operator=operator, text=reproducer.text)

    warnings.simplefilter("ignore")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an expected result, so dump no core.
    torch.set_num_threads(max(torch.get_num_threads() // options["shares"], 1))  # Idle threads would spin.
    missing = internals.missing_api("capture") or internals.missing_api("tape") or internals.missing_api("kernel audit")
    trouble = missing or _setup_error(options["device"], options["imports"])
    cases = {**functions.cases(), **optimizers.cases()}
    wanted = [word.lower() for word in options["only"]]
    cases = {name: case for name, case in cases.items() if not wanted or _function(name) in wanted}
    unknown = [word for word in wanted if not any(_function(name) == word for name in cases)]
    if trouble or unknown:
        log("trouble", message=trouble or f"the sweep has no function or optimizer called '{unknown[0]}'")
        return
    importlib.import_module("torch._dynamo")  # The audit uses PyTorch's decompositions only once this is imported.
    exactness.install()
    units = [(name, dtype) for name in cases for dtype in DTYPES]
    optimizer_classes = [kind for kind in optimizers.classes() if f"{kind.__name__}()" in cases]
    log("start", torch=torch.__version__, units=len(units), cases=len(cases), optimizers=len(optimizer_classes))
    device, folder = torch.device(options["device"]), Path(options["folder"])
    runner = CaseRunner(device, folder, lambda row: log("row", row=dataclasses.asdict(row)))
    # All cases of one function go to the same process, so that the calls that they share are audited only once.
    assigned = list(dict.fromkeys(map(_function, cases)))[options["share"] :: options["shares"]]
    for number, (name, dtype) in list(enumerate(units))[options["first"] :]:
        if _function(name) not in assigned:
            continue
        next_case = number + len(DTYPES) - DTYPES.index(dtype)
        log("begin", unit=number, next_case=next_case, case=name, dtype=dtype_name(dtype))
        runner.before_each = log_suspect if number == options["crashed"] else None
        runner.calls, runner.operators = 0, set()
        supported = runner.run(name, cases[name], dtype)
        log("done", taken=supported, calls=runner.calls, operators=sorted(runner.operators))
    log("end")


def _function(case: str) -> str:
    return case.partition("(")[0].lower()


def _setup_error(device: str, imports: list[str]) -> str:
    for name in imports:
        try:
            importlib.import_module(name)
        except ImportError as error:
            return f"cannot import {name}: {error}"
    try:
        kind = torch.device(device).type
    except RuntimeError:
        return f"PyTorch knows no device '{device}'; try cpu, cuda, cuda:1 or mps, or --import the backend that adds it"
    try:
        torch.ones(1).to(device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = "it holds no values" if kind == "meta" else str(error).partition("\n")[0].partition(". ")[0]
        return f"the device {device} is not available to torch {torch.__version__}: {reason}"
    return ""


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
