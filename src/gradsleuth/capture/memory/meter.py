"""Record what each operator allocates, for `gradsleuth memory`. Unlike a tape, this reads no values and has no cap."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import internals, module_inspection, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import Author, authors, user_stack
from gradsleuth.capture.core.patches import Leave, Patches
from gradsleuth.capture.memory import layer_outputs, live_tensors
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import exactness, graph, interceptor
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.capture.tape.storages import Storages, plain
from gradsleuth.facts.blocks import (
    NEVER,
    REFUSED,
    WEIGHT_KINDS,
    AllocationSite,
    Block,
    LayerOutput,
    ModuleCall,
    TensorRole,
    WeightUse,
)
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import Phase

# Autocast runs the first of these groups of operators in half precision, and keeps the second in float32.
_HALF_PRECISION = ("addmm", "mm", "bmm", "baddbmm", "convolution", "_scaled_dot_product", "mkldnn_rnn", "_cudnn_rnn")
_FULL_PRECISION = ("softmax", "layer_norm", "group_norm", "loss", "exp", "log", "pow", "sum")
_SCATTERS = ("scatter", "scatter_add", "index_add", "index_put", "masked_scatter")
_internals: Any = torch._C

_Origin = tuple[str, Phase, AllocationSite, ModuleCall | None]
"""An operator's name, its phase, its line, and the module call that it is part of."""


class Meter:
    def __init__(
        self,
        hooks: LoopHooks,
        instrumentation: Instrumentation,
        registry: ParameterRegistry,
        models: Models,
        storages: Storages,
        boundary: ErrorBoundary,
        on_allocation: Callable[[Phase], None],
    ) -> None:
        """`on_allocation` is called after each operator that returned new memory."""
        self.calls: list[ModuleCall] = []
        self.uses: list[WeightUse] = []
        self.running = self.saw_compiled = False
        self.first_graph = 0
        """The tick at which a graph was first built. Everything before it is set-up."""
        self.retains_graph = False
        """The latest backward pass had `retain_graph`."""
        self.stepping = False
        """An optimizer's step is under way."""
        self._hooks, self._instrumentation, self._registry, self._models = hooks, instrumentation, registry, models
        self._storages, self._boundary = storages, boundary
        self._on_allocation = on_allocation
        self._interceptor = interceptor.Interceptor(self, boundary)
        self._thread = 0
        self._within: ModuleCall | None = None
        self._latest: _Origin = ("", Phase.FORWARD, AllocationSite(), None)
        self._node = (-1, 0)
        """The sequence number of the node that the backward pass is running, and the tick at which that node began."""
        self._creators: dict[int, tuple[AllocationSite, ModuleCall | None, layer_outputs.Sources]] = {}
        """The line, the module call and the sources of the inputs of each graph node, by sequence number."""

    def arm(self) -> None:
        """Make the meter start at the first call of a module that may build a graph."""
        self._hooks.on_compiled_call = self._on_compiled_call
        self._instrumentation.set_extra_patches(self._patch, self._boundary)

    def start(self) -> None:
        if not self.running:
            self.running, self._thread, self._storages.log = True, threading.get_ident(), []
            self.classify_blocks(new_role=TensorRole.OTHER)
        self.arm()

    def stop(self) -> None:
        self.running, self._hooks.on_compiled_call = False, None
        self._instrumentation.set_extra_patches(None, self._boundary)
        self._storages.log = None

    def classify_blocks(
        self, roots: Sequence[Any] | None = None, new_role: TensorRole = TensorRole.TEMPORARIES
    ) -> list[Block]:
        """Update the role of each block, and return the blocks that graphs hold. A new block gets `new_role`.

        With `roots`, only the weights and the graphs behind `roots` are searched. Otherwise the heap is, which is slow.
        """
        storages, saved = self._storages, []
        for block in storages.alive():
            block.attached = False
        with values.unobserved():
            if roots is None:
                tensors = live_tensors.all_tensors(self._registry, self)
            else:
                tensors = itertools.chain(live_tensors.weights(self._registry), live_tensors.saved(roots))
            for tensor, kind, parameter, _ in tensors:
                seen = storages.find(tensor)
                if seen is None and kind is TensorRole.OTHER and new_role is not kind and not tensor.requires_grad:
                    continue  # No operator of the program has touched this tensor, so it is one of our copies.
                block = seen or storages.add(tensor, new_role)
                if kind in WEIGHT_KINDS and block.kind is not TensorRole.PARAMETERS:
                    block.kind, block.parameter = kind, parameter or block.parameter
                elif kind is TensorRole.ACTIVATIONS and block.kind in (kind, TensorRole.TEMPORARIES):
                    block.kind, block.released = kind, NEVER
                    saved.append(block)
                block.attached |= kind is TensorRole.ACTIVATIONS or tensor.requires_grad
        return saved

    def note_failed_allocation(self, size: int, device: str) -> None:
        """Log the allocation that failed in the latest operator, since it is part of what the step needs."""
        block = Block(size, device, (size,), REFUSED, self._storages.tick)
        _label(block, self._latest)
        if self._storages.log is not None:
            self._storages.log.append(block)

    def forget_graph(self) -> None:
        self._creators.clear()

    def before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        if not values.is_real_run() or getattr(operator, "namespace", "") == "prim":  # These only read metadata.
            return None
        storages, node, grad_enabled = self._storages, _internals._current_autograd_node(), torch.is_grad_enabled()
        tick, call, name = storages.advance(), self._within, _name(operator)
        phase = Phase.FORWARD if node is None else Phase.BACKWARD
        if self.stepping and not grad_enabled and call is None and node is None:
            phase = Phase.OPTIMIZER
        if node is not None and node._sequence_nr() != self._node[0]:
            self._node = (node._sequence_nr(), tick)
        creator = self._creators.get(self._node[0]) if node is not None and call is None else None
        site, call, sources = creator or (_allocation_site(sys._getframe(1)), call, ())
        inputs, builds_graph, layer = [], False, None
        with _internals._DisableTorchDispatch():
            tensors = list(plain(tensors_in((args, tuple(kwargs.values())))))
            for tensor in tensors:
                block = storages.find(tensor)
                if block is None:  # A dataloader's worker, NumPy or compiled code made this tensor.
                    block = storages.add(tensor)
                    block.allocated_at, block.phase = site, phase
                inputs.append(block)
                builds_graph |= tensor.requires_grad
                if phase is Phase.FORWARD:
                    block.last_use = tick
                    if grad_enabled and tensor.requires_grad and _is_weight(block) and name.startswith(_HALF_PRECISION):
                        self.uses.append(WeightUse(tick, (id(block), int(tensor.storage_offset())), site, call))
            if phase is Phase.FORWARD or (phase is Phase.BACKWARD and grad_enabled):  # A checkpoint runs it again.
                sources = layer_outputs.sources_of(inputs)
                if name.startswith(_HALF_PRECISION):
                    layer = layer_outputs.note_product(tensors, [*map(_is_weight, inputs)], sources, call)
                sources = sources if layer is None else ()
        # Without interception, gradients are accumulated in place if nothing else holds the first one.
        accumulates = name == "add" and node is not None and not grad_enabled and len(inputs) == 2
        if accumulates and inputs[0].allocated < self._node[1] and not args[0]._is_view():
            storages.overwritten = inputs[0]
        # The backward pass of `gather`, and of indexing, would also write into its new zeros in place.
        if name in _SCATTERS and node is not None and inputs and "zeros" in inputs[0].operator:
            storages.overwritten = inputs[0]
        if builds_graph and grad_enabled and name != "detach":
            self.first_graph = self.first_graph or tick
            self._creators.setdefault(values.next_sequence_number() - 1, (site, call, sources))
        # If gradients are on inside a backward pass, a checkpoint is being recomputed or a second graph is being built.
        kind = TensorRole.ACTIVATIONS if node is not None and grad_enabled else TensorRole.TEMPORARIES
        self._latest = origin = (name, phase, site, call)
        return functools.partial(self._after, origin, kind, inputs, sources, layer, builds_graph and grad_enabled)

    def _after(
        self,
        origin: _Origin,
        kind: TensorRole,
        inputs: list[Block],
        sources: layer_outputs.Sources,
        layer: Callable[[torch.Tensor], LayerOutput] | None,
        builds_graph: bool,
        result: Any,
    ) -> None:
        storages, block = self._storages, None
        with _internals._DisableTorchDispatch():
            for tensor in plain(tensors_in(result)):
                if (known := storages.find(tensor)) is None:
                    known = block = storages.add(tensor, kind)
                    _label(block, origin)
                    block.from_weights = bool(inputs) and all(map(_is_weight, inputs))
                    block.autocast_lowers = block.dtype == "float32" and _autocast_lowers(block.operator, inputs)
                if layer is not None:
                    known.sources = (layer(tensor),)
                elif (known is block or origin[1] is Phase.FORWARD) and not _is_weight(known):
                    layer_outputs.pass_on(sources, known, tensor, builds_graph=builds_graph)
        if block is not None:
            self._on_allocation(block.phase)

    def _patch(self, patches: Patches) -> None:
        patches.observe(nn.Module, "_call_impl", self._on_module_call)
        if self.running and self._thread == threading.get_ident() and interceptor.is_untraced():
            exactness.install()
            exactness.protect_constructors(patches)
            patches.observe(torch.autograd, "_engine_run_backward", self._protect)
            interceptor.stop()
            interceptor.start(self._interceptor)
            patches.on_undo(interceptor.stop)

    def _protect(self, args: list[Any], _: dict[str, Any]) -> Leave:
        """Keep the nodes of a backward pass on the formulas that they use without interception."""
        if not values.in_backward():
            self.retains_graph = bool(args[2])
        hooks = graph.Graph(self._registry, self._boundary, None, {})
        with values.unobserved():
            hooks.protect(graph.walk(args[0]))
        return lambda _: hooks.release()

    def _on_compiled_call(self) -> None:
        self.saw_compiled = True
        if not self.running and torch.is_grad_enabled():
            self.start()

    def _on_module_call(self, args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        module, storages, parent = args[0], self._storages, self._within
        if not self.running and torch.is_grad_enabled() and values.is_real_run() and interceptor.is_untraced():
            self.start()
        recomputed, grad_enabled = values.in_backward(), torch.is_grad_enabled()
        if not self.running or not (recomputed or self._thread == threading.get_ident()):
            return None
        with values.unobserved():
            if parent is None:
                self._models.note_called(module)
            tensors = list(plain(module_inspection.tensors_of((args[1:], kwargs))))
            name = self._models.name_of(module)
            call = ModuleCall(name, type(module).__name__, parent, user_stack(), grad_enabled, storages.tick + 1)
            call.inputs = [block for block in map(storages.find, tensors) if block is not None]
            call.shape = next((tuple(tensor.shape) for tensor in tensors if tensor.dim()), ())
        call.time_first = vars(module).get("batch_first") is False and len(call.shape) == 3
        call.mixes_samples = isinstance(module, internals.BATCH_NORMS) and module_inspection.is_training(module)
        self._within = call
        if not recomputed:
            self.calls.append(call)

        def leave(result: object) -> None:
            self._within, call.end = parent, storages.tick
            with values.unobserved():
                for block in map(storages.find, plain(module_inspection.tensors_of(result))):
                    if block is not None and not recomputed:
                        block.last_use = storages.tick + 1

        return leave


def has_peers() -> bool:
    """Return whether other processes train in step with this one, and would hang if it stopped alone."""
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _label(block: Block, origin: _Origin) -> None:
    block.operator, block.phase, block.allocated_at, block.call = origin
    block.module = block.call.name if block.call is not None else ""


def _is_weight(block: Block) -> bool:
    return block.from_weights or block.kind in WEIGHT_KINDS


def _autocast_lowers(name: str, inputs: list[Block]) -> bool:
    """Return whether autocast would give this operator's result in half precision."""
    floats = [b.autocast_lowers for b in inputs if b.dtype == "float32" and len(b.shape) > 1 and not _is_weight(b)]
    inherits = bool(floats) and all(floats) and not any(part in name for part in _FULL_PRECISION)
    return name.startswith(_HALF_PRECISION) or inherits


@functools.lru_cache(maxsize=4096)
def _name(operator: Any) -> str:
    return str(operator.__name__).partition(".")[0]


def _allocation_site(frame: FrameType | None) -> AllocationSite:
    """Return the user's innermost line, and the innermost line of a library that it called."""
    inner, instruction = None, 0
    while frame is not None:
        file = frame.f_code.co_filename
        author = authors[file]
        if author is Author.USER:
            return AllocationSite(Site(file, frame.f_lineno), inner, instruction or frame.f_lasti)
        if author is Author.PACKAGE and inner is None:
            inner, instruction = Site(file, frame.f_lineno), frame.f_lasti
        frame = frame.f_back
    return AllocationSite(inner, None, instruction)
