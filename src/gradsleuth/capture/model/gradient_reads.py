"""Notice when code outside PyTorch reads a parameter's `.grad`.

A gradient that is read may be put to use in ways that we cannot follow, and one that is read inside
backward may not be there yet.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.measurements import EarlyRead
from gradsleuth.facts.subjects import Parameter, Site

_internals: Any = torch._C
_CUSTOM_BACKWARD = torch.autograd.function.__file__


class GradientReads:
    def __init__(self, registry: ParameterRegistry) -> None:
        self._registry = registry
        self._read: set[Parameter] = set()
        self._tapped = False
        self._written: set[TrackedParameter] | None = None
        self._early: dict[tuple[Site, TrackedParameter], float | None] = {}

    def install(self, patches: Patches) -> None:
        """On `Parameter` only: `__torch_function__` recognises `Tensor.grad` by identity."""
        plain = _internals.TensorBase.grad

        def get(tensor: Tensor) -> Tensor | None:
            frame = sys._getframe(1)
            if authors[frame.f_code.co_filename] in (Author.USER, Author.PACKAGE):
                patches.boundary.run(self._note, tensor, frame)
            return values.gradient_of(tensor)

        patches.replace(torch.nn.Parameter, "grad", property(get, plain.__set__, plain.__delete__))
        patches.observe(Tensor, "register_hook", self._tapping)

    def take_tap(self) -> bool:
        """Whether a tensor has been given a gradient hook since this was last asked."""
        tapped, self._tapped = self._tapped, False
        return tapped

    def take(self, among: set[Parameter]) -> set[Parameter]:
        """Those of `among` that have been read since they were last asked about."""
        read = self._read & among
        self._read -= read
        return read

    def note_unseen(self) -> None:
        """Code ran that we could not watch."""
        self._read.update(tracked.parameter for tracked in self._registry.active)

    def forget(self) -> None:
        self._read.clear()

    def begin_pass(self, written: set[TrackedParameter]) -> None:
        """`written` fills as the pass reaches each parameter."""
        self._written, self._early = written, {}

    def end_pass(self) -> list[EarlyRead]:
        written, early = self._written or set(), self._early
        self._written, self._early = None, {}
        return [EarlyRead(site, t.parameter, norm) for (site, t), norm in early.items() if t in written]

    def _tapping(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._tapped |= not _is_for_fsdp(sys._getframe(1))

    def _note(self, tensor: Tensor, frame: FrameType) -> None:
        tracked = self._registry.find(tensor)
        if tracked is None:
            return
        self._read.add(tracked.parameter)
        tracked.parameter.gradient_read = True
        if self._written is None or authors[frame.f_code.co_filename] is not Author.USER:
            return
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        if tracked in self._written:
            self._early = {key: norm for key, norm in self._early.items() if key[1] is not tracked}
        elif (site, tracked) not in self._early and _in_hook(frame):
            with values.unobserved():
                gradient = values.gradient_of(tensor)
                self._early[site, tracked] = None if gradient is None else values.norms([gradient])[0]


def _is_for_fsdp(frame: FrameType | None) -> bool:
    """It hooks each unit's outputs to know when to gather, and has no use for their gradients."""
    while frame is not None and authors[frame.f_code.co_filename] in (Author.PLATFORM, Author.GRADSLEUTH):
        if frame.f_globals.get("__name__", "").startswith("torch.distributed.fsdp"):
            return True
        frame = frame.f_back
    return False


def _in_hook(frame: FrameType | None) -> bool:
    """A custom backward that touches `.grad` is accumulating by hand, not probing."""
    while frame is not None:
        if frame.f_code.co_filename == _CUSTOM_BACKWARD:
            return False
        frame = frame.f_back
    return bool(_internals._current_graph_task_id() != -1)
