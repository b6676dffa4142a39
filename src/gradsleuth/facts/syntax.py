"""Parse the user's source code without any effect on the program's warnings."""

import ast
import contextlib
import warnings
from typing import Any

_IGNORE = ("ignore", None, Warning, None, 0)


def parse(text: str) -> ast.Module:
    """Return the syntax tree. Warnings are suppressed, since Python already gave them when it compiled the file."""
    # `catch_warnings` would reset every module's memory of the warnings that it has shown.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE)
    try:
        return ast.parse(text)
    finally:
        with contextlib.suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(_IGNORE)
