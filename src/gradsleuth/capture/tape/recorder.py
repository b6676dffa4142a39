"""Write the operators of one deep step to a tape."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import generators, statistics, values
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.core.readings import Backlog
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import annotations as notes
from gradsleuth.capture.tape import device_names, replicas
from gradsleuth.capture.tape.custom_functions import CustomFunctions
from gradsleuth.capture.tape.custom_kernels import CustomKernels
from gradsleuth.capture.tape.program import Call, Program
from gradsleuth.capture.tape.recorded_calls import Slot
from gradsleuth.capture.tape.selections import Selections
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import CustomCall, FunctionCall, LayerCall, ModelCall, Operator, Phase, Storage, Value

MAX_OPERATORS = 30_000  # Recording this many operators takes a few seconds at most.
MAX_IDLE_OPERATORS = 2_000  # This many operators without building a graph mean evaluation or a rollout, not a step.
FIRST_VALUES = 4  # This many elements of a tensor built from Python numbers are enough to recognise their source.

_GRAPHLESS = frozenset({"detach", "_local_scalar_dense", "numpy", "tolist"})
_WITHOUT_READING = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "index", "index_select", "embedding")
_internals: Any = torch._C

Inspector = Callable[[Operator, Any, tuple[Any, ...], dict[str, Any]], Leave | None]
"""An inspector receives each operator's entry, overload and arguments. The function that it returns gets the result."""


@dataclass(slots=True)
class _Running:
    """An operator that has been called and has not returned."""

    entry: Operator
    call: Call
    targets: list[Tensor]
    """The tensors that the operator writes to. `written` holds their storages."""
    written: list[int]
    result_slots: list[Slot] | None
    generator_state: Tensor | None = None
    inspections: Sequence[Leave | None] = ()


class Recorder:
    def __init__(
        self, registry: ParameterRegistry, older_storages: dict[int, weakref.ref[Any]], inspectors: Sequence[Inspector]
    ) -> None:
        self.operators: list[Operator] = []
        self.storages: list[Storage] = []
        self.model_calls: list[ModelCall] = []
        self.creators: dict[int, Operator] = {}
        """The forward operator behind each graph node, by sequence number."""
        self.custom = CustomFunctions(self._note_custom_call)
        self.functions: list[FunctionCall] = []
        self.within: LayerCall | None = None
        self.program: Program | None = None
        self.max_operators = MAX_OPERATORS
        self.overflow_inspector: Callable[..., Leave | None] | None = None
        """An inspector that still receives operators, without entries, once the recorder has stopped recording."""
        self.in_optimizer = False
        self.disabled_at: Site | None = None
        self.compiled_at: list[Site | None] = []
        """This holds the line of the first call of compiled code, once there has been one."""
        self.overflowed = False
        self.skip_reason = ""
        """Why the tape lacks a part of the model, and so is not published."""
        self.older_storages = older_storages
        """The storages that existed before the previous tape or, after `close`, before this tape."""
        self.backlog = Backlog()
        """This fills in what is read from tensors on an accelerator. It must be finished before the tape is used."""
        self._registry, self._inspectors = registry, inspectors
        self._idle: int | None = 0
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._addresses: dict[int, int] = {}
        """The address of each live storage, by the id of its weak reference."""
        self._freed: list[weakref.ref[Any]] = []
        """The references to storages that have just been freed. A callback in Python could lose a Ctrl-C."""
        self._when_freed = self._freed.append
        self._sources: dict[int, tuple[int | None, int]] = {}
        self._writers: dict[int, int] = {}
        self._extents = notes.Extents(self.backlog)
        self._kernels = CustomKernels(self._extents.forget)
        self._indices = notes.Indices(self.backlog)
        self._selections = Selections(self.backlog)
        self._function: object = None

    @property
    def stopped(self) -> bool:
        """Whether recording has stopped, because there were too many operators or they built no graph."""
        return self.overflowed or (self._idle is not None and self._idle > MAX_IDLE_OPERATORS)

    def close(self) -> None:
        self.custom.leave()
        self.backlog.then(functools.partial(self._kernels.finish, self.operators))
        self._note_freed()
        live = list(self._live.items())
        found = ((key, link()) for key, (index, link) in live if self.storages[index].allocated_by is None)
        self.older_storages = {key: weakref.ref(storage) for key, storage in found if storage is not None}
        self._live.clear()
        self._addresses.clear()
        self.program = None

    def allocated(self) -> int:
        """Return the bytes that the recorded operators have allocated."""
        return sum(storage.size for storage in self.storages if storage.allocated_by is not None)

    def take_program(self, roots: list[Value]) -> Program | None:
        """Finish the program of the forward pass that has just ended, and hand it over."""
        program, self.program = self.program, None
        if program is not None:
            program.finish(roots, self.allocated())
        return program

    def before(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, inspected: bool = True
    ) -> Leave | None:
        if not values.is_real_run() or replicas.is_of_other_replica(_internals._current_autograd_node()):
            return None
        if self.stopped:
            return None if self.overflow_inspector is None else self.overflow_inspector(None, operator, args, kwargs)
        name, written = _signature(operator)
        if name is None:
            return None
        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        entry = self._begin(name, tensors)
        entry.numbers = tuple(float(a) for a in args if type(a) in (int, float))
        entry.is_view, seeded = notes.traits(operator)
        targets = [t for at, key in written for t in tensors_in(args[at] if at < len(args) else kwargs.get(key))]
        storages = [storage for tensor in targets if (storage := self._storage(tensor, None)) is not None]
        if name == "_local_scalar_dense":
            self.custom.note_escape()
        result_slots = self.custom.note_operator(operator, args, kwargs)
        running = _Running(entry, (operator, args, kwargs), targets, storages, result_slots)
        self._kernels.note_operator(entry, running.call, tensors, storages, self.operators)
        if entry.phase is not Phase.BACKWARD and not entry.is_view:
            self._measure_inputs(entry, tensors)
            running.generator_state = _generator_state(running.call) if seeded else None
        if entry.phase is Phase.FORWARD:
            self._indices.keep(entry, tensors, self.operators)
            self._selections.note(entry, args)
        if self.program is not None and entry.phase is Phase.FORWARD:
            self.program.note_inputs(tensors, entry.inputs, storages)
        for storage in storages:
            self._writers[storage] = entry.index
        running.inspections = [inspect(entry, operator, args, kwargs) for inspect in self._inspectors if inspected]
        return functools.partial(self._after, running)

    def inspect(self, tensor: Tensor, *, contents: bool = False) -> Value:
        """Return what `describe` does, with the tensor's extent and, if `contents` is set, its elements."""
        with values.unobserved():
            value = self.describe(tensor)
            self._kernels.note_read(tensor, value, self.operators)
            self._measure(tensor, value, Phase.FORWARD)
            if contents:
                notes.keep_contents(tensor, value, self.backlog)
        return value

    def note_escape(self, name: str, tensor: Tensor) -> None:
        """Record that a tensor's values leave PyTorch through a call that dispatches no operator."""
        if not self.stopped:
            with _internals.DisableTorchFunction():
                self._begin(name, [tensor])
            self.custom.note_escape()

    def describe(self, tensor: Tensor, allocated_by: int | None = None) -> Value:
        storage = self._storage(tensor, allocated_by)
        plain = storage is not None
        requires_grad = tensor.requires_grad
        # `is_leaf` rebuilds the node of a stale view, and no view is a leaf that gradsleuth tracks.
        leaf = not requires_grad or (not tensor._is_view() and tensor.is_leaf)
        value = Value(
            storage,
            tuple(tensor.shape) if plain or not (tensor.is_nested or torch.nn.parameter.is_lazy(tensor)) else (),
            tensor.stride() if plain else (),
            int(tensor.storage_offset()) if plain else 0,
            short_name(tensor.dtype),
            short_name(tensor.device),
            requires_grad,
            leaf,
        )
        if allocated_by is None and (sharded := self._registry.find_alias(tensor)) is not None:
            own = sharded.get()
            value.parameter, value.leaf = sharded.parameter, True
            value.requires_grad = requires_grad and (own is None or own.requires_grad)
        elif allocated_by is None:
            known = self._sources.get(tensor._cdata)
            value.source = known[1] if known is not None and known[0] == storage else None
            value.writer = self._writers.get(storage) if storage is not None else None
            if not leaf and value.source is None and plain:
                node: Any = (tensor if tensor._base is None else tensor._base).grad_fn
                value.node = None if node is None else replicas.number_of(node)
            tracked = self._registry.track(tensor) if requires_grad and leaf else self._registry.find(tensor)
            value.parameter = tracked.parameter if tracked is not None else None
        return value

    def _begin(self, name: str, tensors: list[Tensor]) -> Operator:
        frame = sys._getframe(1)
        node = _internals._current_autograd_node()
        grad_enabled = torch.is_grad_enabled()
        if not grad_enabled or self.custom.current is not None:
            self.custom.update_current(frame)
        phase = Phase.BACKWARD if node is not None else Phase.FORWARD
        if self.in_optimizer and not grad_enabled and self.within is None and node is None:
            phase = Phase.OPTIMIZER
        inputs = [self.describe(tensor) for tensor in tensors]
        module = self.within.name if self.within is not None else ""
        entry = Operator(len(self.operators), name, user_site(frame), module, phase, inputs, [], (), grad_enabled)
        entry.call, entry.within = self.custom.current, self.within
        if phase is Phase.FORWARD:
            self._link_function(entry, notes.functional_frame(frame))
        entry.disabled_at = None if grad_enabled else self.disabled_at
        builds_graph = entry.call is not None or (
            grad_enabled and name not in _GRAPHLESS and any(v.requires_grad for v in inputs)
        )
        if builds_graph:
            entry.sequence = entry.call.sequence if entry.call else replicas.latest_number()
            self.creators.setdefault(entry.sequence, entry)
        if node is not None:
            entry.sequence = replicas.number_of(node)
        if builds_graph or node is not None:
            self._idle = None
        elif self._idle is not None and phase is Phase.FORWARD:
            self._idle += 1
        if self._freed:
            self._note_freed()
        self.operators.append(entry)
        self.overflowed = len(self.operators) >= self.max_operators
        return entry

    def _note_custom_call(self, call: CustomCall, arguments: list[Tensor]) -> None:
        if not values.in_backward():
            described = [self.inspect(each, contents=each.dtype is torch.int64) for each in arguments]
            self._kernels.note_call(call, described, self.program)

    def _describe_if_known(self, tensor: Tensor) -> Value | None:
        self._note_freed()
        is_known = values.has_plain_storage(tensor) and tensor.untyped_storage()._cdata in self._live
        return self.describe(tensor) if is_known or isinstance(tensor, torch.nn.Parameter) else None

    def _link_function(self, entry: Operator, frame: FrameType | None) -> None:
        """Link an operator to the call of a loss or dropout function that is running in `frame`."""
        given = frame.f_locals if frame is not None else {}
        first, target = given.get("input", given.get("log_probs")), given.get("target", given.get("targets"))
        if frame is None or not isinstance(first, Tensor):
            self._function = None
            return
        identity = (id(frame), frame.f_code, id(first), id(target))
        if identity != self._function:
            self._function = identity
            options = {name: given[name] for name in notes.OPTIONS if type(given.get(name)) in (bool, int, float, str)}
            options["weighted"] = isinstance(given.get("weight"), Tensor)
            described = self.inspect(target, contents=True) if isinstance(target, Tensor) else None
            name, index = frame.f_code.co_name, entry.index
            self.functions.append(
                FunctionCall(name, entry.site, self.within, index, index, self.inspect(first), described, options)
            )
        entry.function = self.functions[-1]
        entry.function.last = entry.index

    def _measure_inputs(self, entry: Operator, tensors: list[Tensor]) -> None:
        if not entry.name.endswith(_WITHOUT_READING):
            for tensor, value in zip(tensors, entry.inputs, strict=True):
                self._measure(tensor, value, entry.phase)

    def _measure(self, tensor: Tensor, value: Value, phase: Phase) -> None:
        allocated_by = self.storages[value.storage].allocated_by if value.storage is not None else None
        outside = allocated_by is None or self.operators[allocated_by].name == "lift_fresh"
        self._extents.measure(tensor, value, phase, outside=outside and value.writer is None)

    def _after(self, running: _Running, result: Any) -> None:
        entry, results = running.entry, list(tensors_in(result))
        if running.result_slots is not None:
            self.custom.note_results(running.result_slots, results)
        outputs = results or (running.targets if entry.phase is Phase.OPTIMIZER else [])
        for tensor in outputs:
            value = self.describe(tensor, allocated_by=entry.index)
            entry.outputs.append(value)
            self._sources[tensor._cdata] = (value.storage, entry.index)
        for storage in running.written:
            self._extents.forget(storage)
        if entry.name == "_local_scalar_dense" and isinstance(result, float):
            entry.values = (result,)
        elif entry.phase is not Phase.BACKWARD and outputs and "empty" not in entry.name:
            self._measure_outputs(running, outputs)
        if self.program is not None and entry.phase is Phase.FORWARD:
            self.program.note_call(entry, running.call, running.written, running.generator_state, outputs)
        self._kernels.note_result(entry, self._describe_if_known, self.program)
        for leave in filter(None, running.inspections):
            leave(result)

    def _measure_outputs(self, running: _Running, outputs: list[Tensor]) -> None:
        entry, before = running.entry, running.generator_state
        if not entry.is_view:
            # Further outputs are workspaces and statistics, which need not be initialised.
            count = len(outputs) if entry.phase is Phase.OPTIMIZER else 1
            for tensor, value in zip(outputs[:count], entry.outputs, strict=False):
                self._extents.measure(tensor, value, entry.phase, outside=False)
        if entry.phase is Phase.FORWARD:
            _note_first_values(entry, outputs[0], self.backlog)
            notes.note_inactive_share(entry, outputs[0], self.backlog)
        after = _generator_state(running.call) if before is not None else None
        if before is not None and after is not None:
            with values.unobserved():
                entry.draw = None if torch.equal(before, after) else statistics.digest_of_state(before)

    def _storage(self, tensor: Tensor, allocated_by: int | None) -> int | None:
        if not values.has_plain_storage(tensor):
            return None
        if self._freed:
            self._note_freed()
        storage = tensor.untyped_storage()
        address = storage._cdata
        if (known := self._live.get(address)) is not None:
            return known[0]
        index, record = len(self.storages), Storage(storage.nbytes(), allocated_by)
        record.lasting = address in self.older_storages and self.older_storages[address]() is storage
        self.storages.append(record)
        link = weakref.ref(storage, self._when_freed)
        self._live[address], self._addresses[id(link)] = (index, link), address
        return index

    def _note_freed(self) -> None:
        while self._freed:
            if (address := self._addresses.pop(id(self._freed.pop()), None)) is not None:
                self.storages[self._live.pop(address)[0]].freed_before = len(self.operators)


def _note_first_values(entry: Operator, result: Tensor, backlog: Backlog) -> None:
    if entry.outputs[0].storage is not None and (result.numel() == 1 or entry.name == "lift_fresh"):
        with values.unobserved():
            part = values.readable(result) if result.is_floating_point() else None
            if part is not None and part.is_contiguous():
                first = statistics.read_contents(part.view(-1)[:FIRST_VALUES], FIRST_VALUES)
                backlog.add(first, functools.partial(setattr, entry, "values"))


def _generator_state(call: Call) -> Tensor | None:
    _, args, kwargs = call
    first = next(tensors_in(args), None)
    device = kwargs.get("device") or (first.device if first is not None else torch.device("cpu"))
    given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator))
    with values.unobserved():
        return generators.state_for(device, next(given, None))


def tensors_in(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, list | tuple):
        for item in nest:
            if isinstance(item, Tensor):
                yield item
            elif isinstance(item, list | tuple):
                yield from tensors_in(item)


@functools.lru_cache(maxsize=4096)
def _signature(operator: Any) -> tuple[str | None, tuple[tuple[int, str], ...]]:
    """Return an operator's name, or None if it computes nothing, and the arguments that it writes to."""
    schema = getattr(operator, "_schema", None)
    if schema is None:
        return str(operator.__name__), ()
    namespace, _, name = schema.name.partition("::")
    if namespace in ("profiler", "prim"):
        return None, ()
    arguments = enumerate(schema.arguments)
    written = tuple((at, arg.name) for at, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write)
    return (device_names.of_operator(name) if namespace == "aten" else f"{namespace}.{name}"), written


@functools.lru_cache(maxsize=256)
def short_name(dtype_or_device: object) -> str:
    return str(dtype_or_device).removeprefix("torch.")
