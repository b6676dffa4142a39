"""One of the sweep's processes. It takes its orders as JSON, and appends its progress to a JSON Lines file."""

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


def main(orders: dict[str, Any]) -> None:
    def say(kind: str, **fields: Any) -> None:
        with open(orders["log"], "a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def suspect(operator: str, reproducer: Reproducer) -> None:
        say("suspect", operator=operator, text=reproducer.text)

    warnings.simplefilter("ignore")
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is expected, and is only a row.
    torch.set_num_threads(max(torch.get_num_threads() // orders["shares"], 1))  # Idle threads spin.
    lacking = internals.lacks("capture") or internals.lacks("tape") or internals.lacks("kernel audit")
    trouble = lacking or _trouble(orders["device"], orders["imports"])
    cases = {**functions.cases(), **optimizers.cases()}
    wanted = [word.lower() for word in orders["only"]]
    cases = {name: case for name, case in cases.items() if not wanted or _function(name) in wanted}
    unknown = [word for word in wanted if not any(_function(name) == word for name in cases)]
    if trouble or unknown:
        say("trouble", message=trouble or f"the sweep has no function or optimizer called '{unknown[0]}'")
        return
    importlib.import_module("torch._dynamo")  # Lets the audit use PyTorch's decompositions.
    exactness.install()
    units = [(name, dtype) for name in cases for dtype in DTYPES]
    stepped = [kind for kind in optimizers.classes() if f"{kind.__name__}()" in cases]
    say("start", torch=torch.__version__, units=len(units), cases=len(cases), optimizers=len(stepped))
    trial = CaseRunner(
        torch.device(orders["device"]), Path(orders["folder"]), lambda r: say("row", row=dataclasses.asdict(r))
    )
    # The forms of one function go to one process, which audits the calls that they share only once.
    ours = list(dict.fromkeys(map(_function, cases)))[orders["share"] :: orders["shares"]]
    for number, (name, dtype) in list(enumerate(units))[orders["first"] :]:
        if _function(name) not in ours:
            continue
        say(
            "begin",
            unit=number,
            next_case=number + len(DTYPES) - DTYPES.index(dtype),
            case=name,
            dtype=dtype_name(dtype),
        )
        trial.before_each = suspect if number == orders["crashed"] else None
        trial.calls, trial.operators = 0, set()
        taken = trial.run(name, cases[name], dtype)
        say("done", taken=taken, calls=trial.calls, operators=sorted(trial.operators))
    say("end")


def _function(case: str) -> str:
    return case.partition("(")[0].lower()


def _trouble(device: str, imports: list[str]) -> str:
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
