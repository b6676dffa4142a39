"""Describe the variables in the frames of a traceback. Call everything here inside `values.unobserved`."""

from __future__ import annotations

import inspect
import traceback
from types import FrameType

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gradsleuth.capture.core import module_inspection, statistics
from gradsleuth.capture.core.frames import Author, authors
from gradsleuth.capture.memory import heap
from gradsleuth.capture.memory.history import GraphHistory, address_of, node_of
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.crashes import Frame, Variable, VariableKind
from gradsleuth.facts.subjects import Site

MAX_USER_FRAMES = 8
MAX_OTHER_FRAMES = 2  # This many innermost frames are described even in a library, since they hold the operands.
MAX_OBJECTS = 2_000  # At most this many objects are walked from one frame's variables.
MAX_INTEGERS = 1 << 24  # At most this many elements of one tensor are read.

Stack = list[tuple[FrameType, int]]
"""Frames with their line numbers, innermost first."""


def traceback_frames(error: BaseException) -> Stack:
    """Return the error's frames down to the operator's call, without ours or those of a kernel written in Python."""
    found = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if type(first) is torch._ops.OpOverload:
            break
        if authors[code.co_filename] is not Author.GRADSLEUTH:
            found.append((frame, line))
    return found[::-1]


def user_lines(stack: Stack) -> list[Site]:
    sites = (Site(frame.f_code.co_filename, line) for frame, line in stack)
    return [site for site in sites if authors[site.file] is Author.USER]


class FrameDescriber:
    def __init__(self, registry: ParameterRegistry, history: GraphHistory, *, device_is_dead: bool) -> None:
        self._registry, self._history, self._device_is_dead = registry, history, device_is_dead
        self._known: dict[int, Variable | None] = {}
        self._buffers: set[int] = set()
        self._files: list[str] = []

    def frames(self, stack: Stack) -> list[Frame]:
        found: list[Frame] = []
        self._files = list(dict.fromkeys(site.file for site in user_lines(stack)))
        for depth, (frame, line) in enumerate(stack):
            code = frame.f_code
            by_user = authors[code.co_filename] is Author.USER
            if len(found) < MAX_USER_FRAMES + MAX_OTHER_FRAMES if by_user else depth < MAX_OTHER_FRAMES:
                found.append(Frame(Site(code.co_filename, line), code.co_name, by_user, self._in_frame(frame, by_user)))
        for variable in filter(None, map(self._known.get, self._buffers)):
            variable.is_buffer = True
        return found

    def _in_frame(self, frame: FrameType, by_user: bool) -> dict[str, Variable]:
        code, scope = frame.f_code, frame.f_globals
        names = dict(frame.f_locals) if by_user or code.co_flags & inspect.CO_OPTIMIZED else {}
        names |= {name: scope[name] for name in code.co_names if by_user and name in scope and name not in names}
        numbers = ((name, each) for name, each in names.items() if type(each) is int)
        found = {name: Variable(VariableKind.NUMBER, integers=(each,)) for name, each in numbers}
        roots = heap.roots_of(names, None)
        for each in (*roots, *heap.HeapWalk(MAX_OBJECTS, self._files).objects(roots)):
            if issubclass(type(each.thing), nn.Module):
                self._buffers.update(map(id, vars(each.thing).get("_buffers", {}).values()))
            if id(each.thing) not in self._known:
                self._known[id(each.thing)] = self._describe(each.thing)
            if (variable := self._known[id(each.thing)]) is not None:
                found.setdefault(each.path, variable)
        return found

    def _describe(self, thing: object) -> Variable | None:
        if issubclass(type(thing), DataLoader):
            return Variable(VariableKind.LOADER, id(thing), pinned=bool(vars(thing).get("pin_memory")))
        if issubclass(type(thing), nn.Module) and isinstance(thing, nn.Module):
            trainable = any(parameter.requires_grad for parameter in module_inspection.parameters(thing))
            return Variable(VariableKind.MODULE, id(thing), requires_grad=trainable)
        if not (issubclass(type(thing), Tensor) and isinstance(thing, Tensor)) or nn.parameter.is_lazy(thing):
            return None
        node, tracked, address = node_of(thing), self._registry.find(thing), address_of(thing)
        record = self._history.storages.get(address) if address is not None else None
        return Variable(
            VariableKind.TENSOR,
            id(thing),
            str(thing.device),
            () if thing.is_nested else tuple(thing.shape),
            thing.requires_grad,
            address,
            None if node is None else node._sequence_nr(),
            "" if node is None else type(node).__name__,
            None if tracked is None else tracked.parameter,
            None if record is None else record.site,
            integers=integers(thing) if thing.is_cpu or not self._device_is_dead else (),
        )


def integers(tensor: Tensor) -> tuple[int, ...]:
    """Return `Variable.integers`. The second value from each end is needed when the first is an `ignore_index`."""
    if tensor.dtype not in (torch.int64, torch.int32, torch.uint8) or not statistics.is_plain(tensor):
        return ()
    flat = tensor.reshape(-1)[:MAX_INTEGERS]
    low, high = map(int, torch.aminmax(flat))
    above, below = flat.where(flat > low, high).min(), flat.where(flat < high, low).max()
    return low, int(above), int(flat.cpu().median()), int(below), high
