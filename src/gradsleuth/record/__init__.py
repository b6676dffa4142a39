"""Write and read the record of a run: append-only JSON Lines files, which docs/record.md describes.

The watched process imports the writers, so they use only the standard library. Only the readers import msgspec.
"""


class RecordError(Exception):
    """A record cannot be found or read. The message names the file and the cause."""
