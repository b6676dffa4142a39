"""Run small commands on a scratch layer, as `gradsleuth check` runs a copy of a program."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gradsleuth.inject


def variables(layer):
    inject = str(Path(gradsleuth.inject.__file__).parent)
    return {**os.environ, "PYTHONPATH": inject, "GRADSLEUTH_SETTINGS": "{}", **layer.environment()}


def run(layer, command, **options):
    done = subprocess.run(
        layer.confine(command), env=variables(layer), capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def shell(layer, code):
    return run(layer, ["bash", "-ec", code])


def python(layer, code):
    return run(layer, [sys.executable, "-c", textwrap.dedent(code)])


def snapshot(folder):
    """Return all that is known of each file in a folder. The time of the last change covers its attributes too."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_ctime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }
