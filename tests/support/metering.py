"""Run `gradsleuth memory` on small programs, in this process or in a child."""

import runpy
import warnings
from types import SimpleNamespace

from programs import ROOT, execute, python

accuracy = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "memory_accuracy.py")))

_COMMAND = "from gradsleuth.cli import main, memory; main.commands.add_command(memory.memory); main.main()"


def profiled(code, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return accuracy.profile(lambda: execute(code), **settings)


def device_profile(code, **settings):
    """Return the profile of the device that matters most."""
    return profiled(code, **settings).devices[0]


def kinds(found, moment):
    """Return the bytes of each kind of tensor at the named moment."""
    return next(each.kinds for each in found.moments if each.name == moment)


def remedies(found):
    return {remedy.kind: remedy for remedy in found.remedies}


def memory_command(folder, *arguments):
    return python(folder, "-c", _COMMAND, "memory", *arguments)
