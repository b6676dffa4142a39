"""Parse the program's text without a trace."""

from __future__ import annotations

import ast
import contextlib
import warnings
from typing import Any

_IGNORE = ("ignore", None, Warning, None, 0)


def parse(text: str) -> ast.Module:
    """With no warnings, since Python gave them when it compiled the file."""
    # After `catch_warnings`, the program would show again every warning that it has shown.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE)
    try:
        return ast.parse(text)
    finally:
        with contextlib.suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(_IGNORE)
