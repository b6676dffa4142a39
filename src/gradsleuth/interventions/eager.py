"""Run compiled code in eager mode, where every rule and experiment can see inside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Patches
from gradsleuth.facts.subjects import Site

compiled_at: list[Site | None] = []
"""The lines on which the program has called `torch.compile`."""


def install(patches: Patches) -> None:
    """The stance is set at the first call of `torch.compile`, since setting it imports Dynamo."""

    def on_compile(*_: object) -> None:
        if not compiled_at:
            torch.compiler.set_stance("force_eager")
            patches.on_undo(lambda: torch.compiler.set_stance("default"))
            patches.on_undo(compiled_at.clear)
        compiled_at.append(user_site())

    patches.observe_function(torch, "compile", on_compile)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with torch.compiler.set_stance("default"):
        yield
