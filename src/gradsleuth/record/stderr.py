"""Write to stderr from inside the watched program, where it may be closed, or be a file on a full disk."""

import contextlib
import os
import sys

from gradsleuth.redaction import redact_report


def say(text: str) -> None:
    stream = sys.stderr
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = redact_report(text).encode(encoding, "backslashreplace")
    with contextlib.suppress(OSError, ValueError):  # There is no other place to report this failure.
        is_replaced = stream is not sys.__stderr__
        if is_replaced or stream.isatty():
            stream.write(data.decode(encoding))
            return
        # Bypass Python's buffer, because text that is stuck there at exit changes the exit status to 120.
        stream.flush()
        while data:
            data = data[os.write(stream.fileno(), data) :]
