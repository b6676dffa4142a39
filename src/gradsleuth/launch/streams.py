"""The standard input and the output of a copy of the program, which the user neither types into nor sees."""

import contextlib
import functools
import os
import re
import select
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from gradsleuth.redaction import redact, redact_exception, redact_report

MAX_OUTPUT_BYTES = 16_000  # This much of the end of a failed program's output is shown.
MAX_ERROR_LENGTH = 200  # This much of an exception's text fits into a sentence of the report.
MAX_INPUT_BYTES = 256 << 20  # This much of a pipe is kept. It may be endless, as the output of `yes` is.
INPUT_SECONDS = 1.0  # A pipe that stays silent for this long has ended. CI runners leave theirs open.

_ERROR = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception|StopIteration)(?::.*)?)$", re.MULTILINE)


@contextlib.contextmanager
def repeatable_input() -> Iterator[Callable[[], object]]:
    """Make our stdin a file that every copy can read, and yield a function that rewinds it.

    In place of a terminal the file is empty, so that no prompt waits unseen.
    """
    if sys.__stdin__ is None:
        yield lambda: None
        return
    with contextlib.ExitStack() as stack:
        original = os.dup(0)
        stack.callback(os.close, original)
        stack.callback(os.dup2, original, 0)
        if not stat.S_ISREG(mode := os.fstat(0).st_mode):
            is_pipe = os.name == "posix" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
            with tempfile.TemporaryFile() as kept:  # It has no name, so nothing is left if we are killed.
                while is_pipe and kept.tell() < MAX_INPUT_BYTES and kept.write(_read_pipe()):
                    pass
                kept.seek(0)
                os.dup2(kept.fileno(), 0)
        yield functools.partial(os.lseek, 0, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)


def _read_pipe() -> bytes:
    return os.read(0, 1 << 20) if select.select([0], [], [], INPUT_SECONDS)[0] else b""


def tail(output: IO[bytes]) -> str:
    """Return the last whole lines of the output, without secrets. The indented lines of a traceback are code."""
    # More is read than is shown, so that a secret which spans the cut is still recognised.
    output.seek(max(output.seek(0, os.SEEK_END) - 2 * MAX_OUTPUT_BYTES, 0))
    text = redact_report(output.read().decode(errors="replace"))
    lines = text[-MAX_OUTPUT_BYTES:].splitlines(keepends=True)[len(text) > MAX_OUTPUT_BYTES :]
    return "".join(
        redact(line, "source") if line.startswith("    ") and before.startswith('  File "') else redact(line)
        for before, line in zip(["", *lines], lines, strict=False)
    )


def last_error(output: str) -> str:
    """Return the last exception in the output. A launcher's own says only that a rank has failed."""
    errors = [each for each in _ERROR.findall(output) if "ChildFailedError" not in each]
    return redact_exception(errors[-1].strip())[:MAX_ERROR_LENGTH].replace("; ", ", ") if errors else ""
