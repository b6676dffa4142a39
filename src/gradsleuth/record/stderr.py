"""Speak from inside the watched program, whose stderr may be closed, or a file on a full disk."""

from __future__ import annotations

import contextlib
import os
import sys


def say(words: str) -> None:
    stream = sys.stderr
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = words.encode(encoding, "backslashreplace")
    with contextlib.suppress(OSError, ValueError):  # Nowhere is left to say so.
        is_replaced = stream is not sys.__stderr__
        if is_replaced or stream.isatty():
            stream.write(data.decode(encoding))
            return
        # Past Python's buffer: what is stuck there turns the exit status into 120.
        stream.flush()
        while data:
            data = data[os.write(stream.fileno(), data) :]
