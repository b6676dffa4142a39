"""Note in the watched copy when the program saves, so that no further copy is started for one that never does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch

from gradsleuth.capture.core import saving
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.patches import Patches
from gradsleuth.facts.restarts import SavesSeen
from gradsleuth.record import notes

MAX_STEPS = 4


def install(patches: Patches, folder: Path, steps: Callable[[], int]) -> None:
    seen = SavesSeen()

    def on_save(_: object, path: str | None) -> None:
        if path is not None and steps() and steps() not in seen.steps and len(seen.steps) < MAX_STEPS:
            seen.steps.append(steps())
            notes.write(notes.own_file(folder, notes.SAVES_SEEN), seen)

    def on_backward(*_: object) -> None:
        if not seen.files:
            imported = (vars(each).get("__file__") for each in list(sys.modules.values()) if type(each) is type(sys))
            running = (frame.f_code.co_filename for frame in outward(sys._getframe()))
            files = dict.fromkeys((*running, *imported))
            seen.files = [file for file in files if type(file) is str and authors[file] is Author.USER] or [""]
            notes.write(notes.own_file(folder, notes.SAVES_SEEN), seen)

    saving.observe_saves(patches, on_save)
    patches.observe(torch.autograd, "_engine_run_backward", on_backward)
