"""Say when the program runs on a release of Python or PyTorch that is newer than any which we have tested."""

import re
import sys

NEWEST_PYTHON = (3, 14)
NEWEST_TORCH = (2, 16)


def untested() -> str:
    """Return words such as "torch 2.17.0", or "" if both releases lie in the range of `make test-matrix`."""
    torch = str(sys.modules["torch"].__version__)
    is_newer = tuple(map(int, re.findall(r"\d+", torch)[:2])) > NEWEST_TORCH
    names = [f"torch {torch}"] if is_newer else []
    names += ["Python {}.{}".format(*sys.version_info)] if sys.version_info[:2] > NEWEST_PYTHON else []
    return " and ".join(names)
