"""A scratch layer takes the place of the user's files for whatever a confined command writes."""

import shutil
import sys
import tempfile
from pathlib import Path


class Layer:
    """Everything that the commands of one layer write, until it is closed. Writes to `kept` are real."""

    def __init__(self, kept: Path) -> None:
        self._kept, self._folder = kept.resolve(), tempfile.mkdtemp(prefix="gradsleuth-layer-")

    def confine(self, command: list[str]) -> list[str]:
        """Return a command that runs `command` on this layer."""
        keeper = str(Path(__file__).with_name("keeper.py"))
        return [sys.executable, "-I", "-S", keeper, self._folder, str(self._kept), *command]

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
