"""Keep dill from copying our wrappers. It cannot find PyTorch's optimizers by name, and so saves their code."""

from __future__ import annotations

import functools
import operator
import sys
from types import ModuleType
from typing import Any

from gradsleuth.capture.core.patches import Patches, unobserved_function


def install(patches: Patches) -> None:
    def patch(dill: ModuleType) -> None:
        if hasattr(dill, "Pickler") and not hasattr(dill.Pickler, "reducer_override"):
            patches.replace(dill.Pickler, "reducer_override", _reduce)

    patches.once_imported("dill", patch)


def _reduce(_: object, thing: Any) -> Any:
    original = unobserved_function(thing)
    if original is thing or _is_found_by_name(thing):
        return NotImplemented
    return operator.getitem, ([original], 0)


def _is_found_by_name(function: Any) -> bool:
    """Return whether dill saves only the function's name. It follows attributes, and never looks in `__main__`."""
    top, *names = f"{getattr(function, '__module__', None)}.{function.__qualname__}".split(".")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), names, sys.modules.get(top))
    return top != "__main__" and found is getattr(function, "__func__", function)
