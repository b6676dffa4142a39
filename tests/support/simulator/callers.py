"""Tell gradsleuth's own calls from the program's."""

import contextlib
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch

import gradsleuth
from gradsleuth.capture.core import frames

_OURS = os.path.dirname(gradsleuth.__file__) + os.sep
_PASS_CALLS_ON = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    "<gradsleuth",
    "<string>",
    os.path.join(_OURS, "capture", "tape", "exactness.py"),
)


class Call(NamedTuple):
    what: str
    line: str | None
    """The line of gradsleuth that made the call, such as "capture/core/values.py:12". It is None for the program."""


def pass_for_pytorch():
    """Keep gradsleuth from taking the simulator's lines for the user's."""
    frames.authors.update(dict.fromkeys(map(str, Path(__file__).parent.glob("*.py")), frames.Author.PLATFORM))


def our_line():
    frame = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PASS_CALLS_ON):
        frame = frame.f_back
    if frame is None or not frame.f_code.co_filename.startswith(_OURS):
        return None
    return f"{frame.f_code.co_filename.removeprefix(_OURS)}:{frame.f_lineno}"
