"""Notice when code outside PyTorch reads a parameter's `.grad`.

A gradient that is read may be used in ways that we cannot see. A gradient that is read during a backward pass may not
have been written yet.
"""

from __future__ import annotations

import itertools
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.frames import Author, authors, outward
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.core.readings import Readout
from gradsleuth.capture.model.registry import ParameterRegistry, TrackedParameter
from gradsleuth.facts.measurements import EarlyRead
from gradsleuth.facts.subjects import Parameter, Site

_PROGRAM = (Author.USER, Author.PACKAGE)
_CUSTOM_BACKWARD = torch.autograd.function.__file__


class GradientReads:
    def __init__(self, registry: ParameterRegistry) -> None:
        self._registry = registry
        self._read: set[Parameter] = set()
        self._hook_registered = False
        self._written: set[TrackedParameter] | None = None
        self._early: dict[tuple[Site, TrackedParameter], Readout[list[float | None]]] = {}

    def install(self, patches: Patches) -> None:
        """Patch `grad` on `Parameter` only, because `__torch_function__` recognises `Tensor.grad` by identity."""
        plain: Any = torch._C.TensorBase.grad

        def get(tensor: Tensor) -> Tensor | None:
            frame = sys._getframe(1)
            if authors[frame.f_code.co_filename] in _PROGRAM:
                patches.boundary.run(self._on_read, tensor, frame)
            return values.gradient_of(tensor)

        patches.replace(torch.nn.Parameter, "grad", property(get, plain.__set__, plain.__delete__))
        patches.observe_method(Tensor, "register_hook", self._on_register_hook)

    def take_hook_registered(self) -> bool:
        """Return whether a gradient hook has been registered on a tensor since the previous call."""
        registered, self._hook_registered = self._hook_registered, False
        return registered

    def take(self, among: set[Parameter]) -> set[Parameter]:
        """Return those of these parameters whose `.grad` has been read, and forget those reads."""
        read = self._read & among
        self._read -= read
        return read

    def note_unseen(self) -> None:
        """Count every gradient as read, because code has run that we could not watch."""
        self._read.update(tracked.parameter for tracked in self._registry.active)

    def forget(self) -> None:
        self._read.clear()

    def begin_pass(self, written: set[TrackedParameter]) -> None:
        """Start to look for early reads. The caller adds each parameter to `written` as its gradient is stored."""
        self._written, self._early = written, {}

    def end_pass(self) -> list[EarlyRead]:
        """Return the reads that came before the backward pass wrote the gradient, and were not repeated afterwards."""
        written, early = self._written or set(), self._early
        self._written, self._early = None, {}
        reads = ((site, t, norms) for (site, t), norms in early.items() if t in written)
        return [EarlyRead(site, t.parameter, next(iter(norms.get()), None)) for site, t, norms in reads]

    def _on_register_hook(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._hook_registered |= not _is_for_fsdp(sys._getframe(1))

    def _on_read(self, tensor: Tensor, frame: FrameType) -> None:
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
                self._early[site, tracked] = values.read_norms([] if gradient is None else [gradient])


def _is_for_fsdp(frame: FrameType) -> bool:
    """Return whether FSDP is the caller. It hooks a unit's outputs only to know when to gather the unit."""
    inner = itertools.takewhile(lambda each: authors[each.f_code.co_filename] not in _PROGRAM, outward(frame))
    return any(each.f_globals.get("__name__", "").startswith("torch.distributed.fsdp") for each in inner)


def _in_hook(frame: FrameType) -> bool:
    """Return whether a backward hook is running. A custom backward does not count: it reads `.grad` to add to it."""
    return values.in_backward() and all(each.f_code.co_filename != _CUSTOM_BACKWARD for each in outward(frame))
