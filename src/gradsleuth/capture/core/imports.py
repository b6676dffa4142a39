"""Run a callback when the program imports a module, without importing it ourselves. This file must not need torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """Calls `before` and `after` around the execution of one module. `after` gets whether the import succeeded.

    The hook stays on `sys.meta_path` until then, because a call of `find_spec` need not lead to an import.
    """

    def __init__(self, name: str, after: Callable[[bool], None], before: Callable[[], None] | None = None) -> None:
        self._name, self._before, self._after = name, before, after
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        # The list is replaced, because the import system may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
                    self._intercept(spec.loader)
                return spec
        return None

    def _intercept(self, loader: Any) -> None:
        inner = vars(loader).get("exec_module")  # Another hook may be waiting for the same module.

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            if inner is not None:
                loader.exec_module = inner
            if self._before is not None:
                self._before()
            imported = False
            try:
                loader.exec_module(module)
                imported = True
                self.remove()
            finally:
                self._after(imported)

        loader.exec_module = exec_module
