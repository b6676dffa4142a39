"""Say what gradsleuth cannot guarantee for a command on this machine, before the command starts."""

import contextlib
import os
import re
import shlex
import shutil

from gradsleuth.confinement import commands
from gradsleuth.confinement.layer import Scratch

MAX_SCRIPT_BYTES = 1 << 18  # A launch script is far shorter than this.
_SHELL = re.compile(r"(ba|da|z|k)?sh")


def of_machine(scratch: Scratch) -> str | None:
    if scratch.failure:
        return scratch.failure
    from gradsleuth.confinement import kernel  # This module can be imported only on Linux.

    if kernel.landlock_version() < kernel.MIN_LANDLOCK:
        return "writes will be redirected, but without Landlock (Linux 5.19) nothing refuses one that is missed"
    return None


def of_command(command: list[str]) -> str | None:
    """Look at the command and at its shell script. What they start in turn is refused when it is started."""
    scripts = [shlex.join(command)]
    if _SHELL.fullmatch(os.path.basename(command[0])):
        word = next((word for word in command[1:] if not word.startswith("-")), "")
        scripts.append(_read(word) or word)
    elif re.match(rf"#!.*\b{_SHELL.pattern}\b", text := _read(shutil.which(command[0]) or "")):
        scripts.append(text)
    if name := next(filter(None, map(commands.first_that_leaves, scripts)), None):
        return f"{name} starts its work where gradsleuth cannot keep it from changing your files and trackers"
    return None


def _read(path: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                return file.read(MAX_SCRIPT_BYTES)
    return ""
