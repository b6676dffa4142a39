"""Perform the experiments of `gradsleuth check` on a small program, in this process."""

import contextlib
import sys
import types
import warnings

import torch
from programs import execute

from gradsleuth.experiments.runner import ExperimentRunner
from gradsleuth.facts.settings import Settings
from gradsleuth.record.writer import Writer
from gradsleuth.rules import catalogue


class Finished(BaseException):
    pass


def _finish():
    raise Finished


def checked(code, *, select=None, steps=(8, 24), stall=None):
    """Return the `findings` and the `coverage` of the experiments, for `alarms` and `status` in `programs`."""
    writer, tracer = Writer(None), sys.gettrace()
    runner = ExperimentRunner(
        Settings((), experiments=tuple(select or catalogue.step_experiments()), experiment_steps=steps, stall=stall),
        writer,
        _finish,
    )
    runner.install()
    try:
        with warnings.catch_warnings(), contextlib.suppress(Finished):
            warnings.simplefilter("ignore")
            execute(code)
    finally:
        runner.uninstall()
        sys.settrace(tracer)
        torch.set_autocast_enabled("cpu", False)
    process = writer.process
    assert not process.internal_errors, process.internal_errors[0].traceback
    return types.SimpleNamespace(findings=list(process.findings.values()), coverage=process.coverage)
