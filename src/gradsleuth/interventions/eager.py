"""Run compiled code in eager mode, and a model without its replicas, so that all of its operators can be seen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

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


def use_one_device(patches: Patches) -> None:
    """Make `nn.DataParallel` call its module itself, on the whole batch and on the program's own thread."""

    def on_forward(args: list[Any], _: dict[str, Any]) -> None:
        args[0].device_ids = args[0].device_ids[:1]

    patches.observe(torch.nn.DataParallel, "forward", on_forward)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with torch.compiler.set_stance("default"):
        yield
