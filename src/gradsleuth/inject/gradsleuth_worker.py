"""A dataloader's worker that was not forked runs this file as it starts. See `capture/data/workers.py`.

The worker need not be able to import gradsleuth, so the package is loaded by its path.
"""

import importlib
import os
import runpy
import sys

if __name__ == "gradsleuth_worker":
    try:
        runpy.run_path(os.path.join(os.path.dirname(__file__), "sitecustomize.py"))["load_package"]()
        importlib.import_module("gradsleuth.capture.data.workers").start_in_new_python(globals()["REPORTS"])
    except FileNotFoundError:
        pass  # The program dropped its iterator before this worker had started, so nobody waits for a report.
    except Exception as error:  # noqa: BLE001 - the worker must run on, and its parent lists the rule as not checked
        print(f"gradsleuth: this worker is not examined: {type(error).__name__}: {error}", file=sys.stderr)
