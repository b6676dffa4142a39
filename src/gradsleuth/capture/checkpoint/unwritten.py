"""Follow the parameters and buffers that are given memory and no values, until they are written or read.

A tensor is unwritten while it has the same storage, the same version counter and the same digest. A write through
`.data` leaves the counter alone and may store the zeros that were there anyway, so any use of it counts as a write.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from gradsleuth.capture.checkpoint import contents
from gradsleuth.capture.checkpoint.reads import tensors_read
from gradsleuth.capture.control.bus import BusStage, EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import module_inspection, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import Author, authors, outward, user_site
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, as_hook
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.facts.base import on
from gradsleuth.facts.checkpoints import AllocationChecked, EmptyAllocation, UnwrittenRead
from gradsleuth.facts.data.batches import Batch
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Operator

MAX_CALLS = 4  # The operators of this many model calls are examined for a read of an unwritten tensor.
MAX_PASSES = 2  # Tensors are followed for this many backward passes. A GAN has called both of its models by then.
MAX_ALLOCATIONS = 256  # At most this many calls are followed, since a program may build models without end.
MAX_STATEMENT_LINES = 6  # The statement that makes a parameter is looked for in this many lines.

_PROGRAM = (Author.USER, Author.PACKAGE)
_EMPTY = ("empty", "empty_like", "new_empty", "empty_strided")
_LEGACY = ("Tensor", "FloatTensor")  # These allocate if they are given sizes, and copy if they are given data.
_PLACEHOLDERS = "_move_missing_keys_from_meta_to_device"  # `from_pretrained` allocates what the files lack in this.


@dataclass(eq=False)
class _Unwritten:
    allocation: EmptyAllocation
    layer: weakref.ref[nn.Module]
    name: str
    version: int
    digest: Tensor | None

    def get(self) -> Tensor | None:
        layer = self.layer()
        return None if layer is None else layer._parameters.get(self.name, layer._buffers.get(self.name))


class UnwrittenTensors:
    def __init__(
        self,
        bus: EventBus,
        hooks: LoopHooks,
        instrumentation: Instrumentation,
        registry: ParameterRegistry,
        models: Models,
        show_operators: Callable[[], None],
        boundary: ErrorBoundary,
    ) -> None:
        self._bus, self._hooks, self._instrumentation, self._registry = bus, hooks, instrumentation, registry
        self._models, self._show_operators, self._boundary = models, show_operators, boundary
        self._unwritten: IdentityMap[torch.UntypedStorage, _Unwritten] = IdentityMap()
        self._allocations: dict[tuple[Site | None, str], EmptyAllocation] = {}
        self._reads: list[UnwrittenRead] = []
        self._patches = Patches(boundary)
        """These are in place only while tensors are followed."""
        self._calls = self._passes = self._count = 0
        self._has_inspected = False

    def install(self, patches: Patches) -> None:
        run = self._boundary.run

        def patch_transformers(module: ModuleType) -> None:
            if _PLACEHOLDERS in vars(module.PreTrainedModel):
                patches.observe(
                    module.PreTrainedModel, _PLACEHOLDERS, functools.partial(allocates, "from_pretrained()")
                )

        def allocates(call: str, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
            return run(self._before_allocation, call, args[0])

        patches.observe(nn.Module, "to_empty", functools.partial(allocates, "to_empty()"))
        patches.once_imported("transformers.modeling_utils", patch_transformers)
        registered = as_hook(functools.partial(run, self._on_parameter_registered), patches.boundary)
        patches.add_hook(module_hooks._global_parameter_registration_hooks, registered)
        patches.on_undo(self._patches.undo)
        self._bus.subscribe(BusStage.ANALYSIS, self, self._boundary)
        self._hooks.before_pass.append(lambda site, roots: run(self._before_pass) if self._allocations else None)
        self._hooks.inspectors.append(lambda *call: run(self._inspect, *call) if len(self._unwritten) else None)

    def finish(self) -> None:
        if self._allocations:
            self._boundary.run(self._stop, False)

    def _before_allocation(self, call: str, top: nn.Module) -> Leave:
        with values.unobserved():
            before = {(id(layer), name): _storage(tensor) for layer, name, tensor in _own_tensors(top)}
            links = {key: weakref.ref(storage) for key, storage in before.items() if storage is not None}

        def follow() -> None:
            with values.unobserved():
                own = ((layer, name, tensor, links.get((id(layer), name))) for layer, name, tensor in _own_tensors(top))
                new = [(layer, name, t) for layer, name, t, link in own if link is None or link() is not _storage(t)]
            self._follow(new, user_site(), call)

        return lambda result: None if result is FAILED else self._boundary.run(follow)

    def _on_parameter_registered(self, layer: nn.Module, name: str, tensor: Tensor | None) -> None:
        """Nothing tells the result of `torch.empty` from that of `torch.randn`, except the statement that makes it."""
        frame = next((each for each in outward(sys._getframe(1)) if authors[each.f_code.co_filename] in _PROGRAM), None)
        if tensor is None or frame is None or authors[frame.f_code.co_filename] is not Author.USER:
            return
        site = Site(frame.f_code.co_filename, frame.f_lineno)
        with values.unobserved():
            is_new = _storage(tensor) is not None and tensor._version == 0
            call = _allocating_call(_statement(site), tensor.dim()) if is_new else None
        if call is not None:
            self._follow([(layer, name, tensor)], site, call)

    def _follow(self, found: list[tuple[nn.Module, str, Tensor]], site: Site | None, call: str) -> None:
        with values.unobserved():
            found = [entry for entry in found if _storage(entry[2]) is not None]
            if not found or self._count >= MAX_ALLOCATIONS or not values.is_real_run():
                return
            self._count += (site, call) not in self._allocations
            self._add(found, self._allocations.setdefault((site, call), EmptyAllocation(site, call)))
        self._calls = self._passes = 0
        if not self._patches:
            self._patches.replace(nn.Parameter, "data", self._data_property())
            self._patches.observe(nn.Module, "_apply", self._on_apply)
            self._instrumentation.until_compiled.on_undo(lambda: self._boundary.run(self._stop, True))
            self._instrumentation.until_compiled.on_undo(self._patches.undo)
        if threading.current_thread() is threading.main_thread() and not self._instrumentation.switched_off:
            self._instrumentation.set_tracing(True)

    def _add(self, found: list[tuple[nn.Module, str, Tensor]], allocation: EmptyAllocation) -> None:
        for (layer, name, tensor), digest in zip(found, contents.digests([entry[2] for entry in found]), strict=True):
            entry = _Unwritten(allocation, weakref.ref(layer), name, tensor._version, digest)
            self._unwritten.set(tensor.untyped_storage(), entry)

    def _data_property(self) -> property:
        """This is for `Parameter` only, because `__torch_function__` recognises `Tensor.data` by identity."""
        plain: Any = torch._C.TensorBase.data

        def forget(tensor: Tensor) -> None:
            with values.unobserved():
                if (storage := _storage(tensor)) is not None:
                    self._unwritten.pop(storage)

        def get(tensor: Tensor) -> Any:
            self._boundary.run(forget, tensor)
            return plain.__get__(tensor)

        return property(get, plain.__set__, plain.__delete__)

    def _on_apply(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        """Moving or converting an unwritten tensor gives another that is just as unwritten."""
        layer = args[0]
        with values.unobserved():
            storages = (_storage(t) for t in (*layer._parameters.values(), *layer._buffers.values()) if t is not None)
            entries = self._still_unwritten([each for each in storages if each is not None])

        def leave(_: object) -> None:
            with values.unobserved():
                for entry in entries:
                    if (tensor := entry.get()) is not None and _storage(tensor) is not None:
                        self._add([(layer, entry.name, tensor)], entry.allocation)

        return leave if entries else None

    def _still_unwritten(self, storages: list[torch.UntypedStorage]) -> list[_Unwritten]:
        """Stop following those of these storages that have been written, and return the others' entries."""
        same = []
        for storage in storages:
            entry = self._unwritten.pop(storage)
            tensor = None if entry is None else entry.get()
            if entry and tensor is not None and _storage(tensor) is storage and tensor._version == entry.version:
                same.append((storage, entry, tensor))
        left = []
        for (storage, entry, _), digest in zip(same, contents.digests([each[2] for each in same]), strict=True):
            if not contents.has_changed(entry.digest, digest):
                left.append(self._unwritten.set(storage, entry))
        return left

    def _left(self) -> list[_Unwritten]:
        with values.unobserved():
            return self._still_unwritten([storage for storage, _ in self._unwritten.items()])

    @on(Batch)
    def on_batch(self, _: Batch) -> None:
        if self._allocations and self._calls < MAX_CALLS and self._left():
            self._calls += 1
            self._show_operators()
        elif self._allocations and not len(self._unwritten):
            self._patches.undo()

    def _inspect(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._has_inspected = True
        with values.unobserved():
            storages = (_storage(tensor) for tensor in tensors_read(entry, operator, args, kwargs))
            for storage in (each for each in storages if each is not None and self._unwritten.get(each)):
                for unwritten in self._still_unwritten([storage]):
                    self._unwritten.pop(storage)
                    self._note_read(unwritten, entry)

    def _note_read(self, unwritten: _Unwritten, entry: Operator) -> None:
        layer, name, tensor = unwritten.layer(), unwritten.name, unwritten.get()
        if layer is None or tensor is None:
            return
        parameter = self._registry.track(tensor).parameter if name in layer._parameters else None
        self._reads.append(
            UnwrittenRead(
                unwritten.allocation,
                f"{self._models.name_of(layer)}.{name}",
                parameter,
                name not in layer._non_persistent_buffers_set,
                getattr(sys.modules.get(type(layer).__module__), "__file__", None),
                parameter.made_at if parameter else module_inspection.assignment(layer, name),
                entry.site,
                entry.name,
            )
        )

    def _before_pass(self) -> None:
        self._passes += 1
        self._publish_reads()
        if self._passes >= MAX_PASSES or not self._left():
            self._stop(False)

    def _publish_reads(self) -> None:
        reads, self._reads = self._reads, []
        for read in reads:
            self._bus.publish(read)

    def _stop(self, is_compiled: bool) -> None:
        self._patches.undo()
        is_hidden = is_compiled or (self._calls > 0 and not self._has_inspected)
        unknown = {entry.allocation for entry in self._left()} if is_hidden else set()
        allocations, self._allocations, self._has_inspected = self._allocations, {}, False
        self._unwritten.clear()
        self._publish_reads()
        for allocation in allocations.values():
            self._bus.publish(AllocationChecked(allocation, allocation not in unknown))


def _own_tensors(top: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for _, layer in module_inspection.tree(top):
        own = (*layer._parameters.items(), *layer._buffers.items())
        yield from ((layer, name, tensor) for name, tensor in own if tensor is not None)


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """A tensor that was made in inference mode has no version counter."""
    is_followed = values.has_plain_storage(tensor) and tensor.numel() and not tensor.is_inference()
    return tensor.untyped_storage() if is_followed else None


@functools.lru_cache(maxsize=256)
def _statement(site: Site) -> ast.Module | None:
    """Return the statement that begins on a line, if it makes a `Parameter`. Parsing a backslash may warn."""
    text = ""
    for number in range(site.line, site.line + MAX_STATEMENT_LINES):
        text = (text + linecache.getline(site.file, number)).lstrip()
        if text.count("(") <= text.count(")"):
            break
    if "Parameter" not in text or "\\" in text or not any(name in text for name in (*_EMPTY, *_LEGACY)):
        return None
    try:
        return ast.parse(text)
    except SyntaxError:  # The line is a part of a longer statement.
        return None


def _allocating_call(statement: ast.Module | None, dimensions: int) -> str | None:
    """Return the name of the allocating function, if the statement's only `Parameter` is made straight from one."""
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)] if statement else []
    made = [call for call in calls if _function(call) == "Parameter"]
    inner = made[0].args[0] if len(made) == 1 and made[0].args else None
    if not isinstance(inner, ast.Call):
        return None
    # With one argument, only a number that is written out is known to be a size.
    sizes = inner.args if len(inner.args) > 1 else [each for each in inner.args if isinstance(each, ast.Constant)]
    is_empty = _function(inner) in _EMPTY or (_function(inner) in _LEGACY and len(sizes) == dimensions > 0)
    return f"torch.{_function(inner)}()" if is_empty else None


def _function(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)
