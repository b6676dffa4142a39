"""Find the cause of an error that has ended the program, from its frames and from the graph that is left."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.hooks import LoopHooks
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import DEAD_DEVICE, ErrorBoundary, device_fault
from gradsleuth.capture.core.frames import causes
from gradsleuth.capture.core.patches import Patches
from gradsleuth.capture.crash.lookups import Lookups
from gradsleuth.capture.crash.transfers import Transfers
from gradsleuth.capture.crash.variables import FrameDescriber, Stack, traceback_frames, user_lines
from gradsleuth.capture.loop.optimizers import Optimizers
from gradsleuth.capture.memory.history import GraphHistory, address_of
from gradsleuth.capture.model.models import Models
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import graph, saved_tensors
from gradsleuth.facts import crashes
from gradsleuth.facts.base import Fact
from gradsleuth.facts.crashes import Crash, FailedNode

MAX_NODES = 100_000
MAX_CAUSES = 4  # At most this many errors are examined in a chain that a framework made with `raise ... from`.

_WHOLE_VIEWS = ("TBackward", "Transpose", "Permute", "View", "ReshapeAlias", "Squeeze", "Unsqueeze")
_FREED = "backward through the graph a second time"
_CHANGED = "modified by an inplace operation"
_NO_GRAPH = r"of tensors does not require grad"
_MIXED = (
    r"on the same device|at the same device|is on (cpu|\w+:\d+), but expected|Placeholder storage has not been"
    r"|Input type \(torch\.(\w+\.)?(\w+)Tensor\) and weight type \(torch\.(\w+\.)?\3Tensor\)"
    r"|Input type \((MPS\w+\) and weight type \(torch|torch\.\w+\) and weight type \(MPS)"
)
_RANGE = r"index out of range in self|is out of bounds|Class values must be|Index \d+ of input takes value"


class Crashes:
    def __init__(
        self,
        bus: EventBus,
        hooks: LoopHooks,
        registry: ParameterRegistry,
        models: Models,
        optimizers: Optimizers,
        history: GraphHistory,
        boundary: ErrorBoundary,
    ) -> None:
        self._bus, self._hooks, self._registry, self._models = bus, hooks, registry, models
        self._optimizers, self._history, self._boundary = optimizers, history, boundary.sibling("crashes")
        self._lookups = Lookups(boundary)

    def install(self, patches: Patches) -> None:
        patches.on_undo(self._lookups.patches.undo)
        self._hooks.inspectors += [
            functools.partial(self._boundary.run, self._lookups.inspect),
            functools.partial(self._boundary.sibling("transfers").run, Transfers().inspect),
        ]

    def explain(self, error: BaseException) -> None:
        if (fact := self._boundary.run(self._examine, error)) is not None:
            self._bus.publish(fact)

    def _examine(self, last: BaseException) -> Fact | None:
        explainers: list[tuple[str, Callable[[Crash, Stack], Fact | None]]] = [
            (DEAD_DEVICE, self._out_of_range),
            (_FREED, self._freed_graph),
            (_CHANGED, self._changed_in_place),
            (_NO_GRAPH, self._no_graph),
            (_MIXED, self._mixed_devices),
            (_RANGE, self._out_of_range),
        ]
        for error in reversed(causes(last, MAX_CAUSES)):  # The original cause comes first.
            message = _message(error)
            explainer = next((explainer for pattern, explainer in explainers if re.search(pattern, message)), None)
            if explainer is not None:
                grad_enabled = torch.is_grad_enabled()
                with values.unobserved():
                    self._models.describe([tracked for _, tracked in self._registry.alive()])
                    stack = traceback_frames(error)
                    describer = FrameDescriber(self._registry, self._history, device_is_dead=kills_the_device(last))
                    crash = Crash(message, describer.frames(stack))
                    fact = explainer(crash, stack) or crashes.UnexplainedCrash(crash)
                if isinstance(fact, crashes.NoGraph):
                    fact.grad_enabled = grad_enabled
                return fact
        return None

    def _mixed_devices(self, crash: Crash, stack: Stack) -> Fact:
        owners = (frame.f_locals.get("self") for frame, _ in stack)
        optimizer = next((owner for owner in owners if isinstance(owner, torch.optim.Optimizer)), None)
        misplaced = [
            (tensor, name, entry)
            for tensor, state in (optimizer.state.items() if optimizer is not None else ())
            if isinstance(tensor, Tensor) and isinstance(state, dict)
            for name, entry in state.items()
            if isinstance(entry, Tensor) and name != "step" and entry.dim() and entry.device != tensor.device
        ]
        if not misplaced or optimizer is None:
            return crashes.MixedDevices(crash, self._models.moved_at)
        (tensor, name, entry), fact = misplaced[0], self._optimizers.track(optimizer).fact
        parameters = list(dict.fromkeys(self._registry.track(each).parameter for each, _, _ in misplaced))
        devices = str(entry.device), str(tensor.device)
        return crashes.StateLeftBehind(
            crash, fact.kind, parameters, name, *devices, self._models.moved_at, fact.built_at
        )

    def _freed_graph(self, crash: Crash, stack: Stack) -> Fact | None:
        """The engine runs later nodes first, so the node that raised is the latest one that an earlier pass freed."""
        nodes = _failed_graph(stack)
        passes = [each for each in reversed(self._history.passes) if not each.retained]
        for node in nodes:
            first_use = next((each for each in passes if each.went_through(node._sequence_nr())), None)
            refusal = saved_tensors.unpack_error(node) if first_use is not None else None
            if first_use is not None and refusal is not None and _FREED in refusal[0]:
                break
        else:
            return None
        older = {each._sequence_nr() for each in nodes if each._sequence_nr() <= first_use.root}
        edges = (edge for each in nodes if each._sequence_nr() not in older for edge in each.next_functions)
        entries = [
            (parent._sequence_nr(), type(parent).__name__, tuple(parent._input_metadata[output].shape))
            for parent, output in edges
            if parent is not None and parent._sequence_nr() in older
        ]
        return crashes.FreedGraph(crash, self._failed_node(node), first_use.site, not entries, older, entries)

    def _changed_in_place(self, crash: Crash, stack: Stack) -> Fact | None:
        for node in _failed_graph(stack):
            message, tensor = saved_tensors.unpack_error(node) or ("", None)
            if _CHANGED in message:
                break
        else:
            return None
        sizes = re.search(r"\[([\d, ]*)\]\]", message)
        shape = tuple(map(int, re.findall(r"\d+", sizes[1]))) if sizes else ()
        tensor = _changed_leaf(node, message, shape) if tensor is None else tensor
        address = None if tensor is None else address_of(tensor)
        owners = (t.parameter for each, t in self._registry.alive() if address and address_of(each) == address)
        write = None if address is None else self._history.writer_of(address)
        failed, sites = self._failed_node(node), self._history.taped_sites()
        return crashes.SavedTensorChanged(crash, failed, shape, address, next(owners, None), write, sites)

    def _no_graph(self, crash: Crash, stack: Stack) -> Fact:
        alive = [(tensor, tracked.parameter) for tensor, tracked in self._registry.alive()]
        held = [pair for pair in alive if pair[1].optimizers] or [pair for pair in alive if pair[1].declared]
        frozen = bool(held) and not any(tensor.requires_grad for tensor, _ in held)
        return crashes.NoGraph(crash, True, [parameter for _, parameter in held], frozen, self._history.taped_sites())

    def _out_of_range(self, crash: Crash, stack: Stack) -> Fact:
        lookups, on_device = self._lookups, DEAD_DEVICE in crash.message
        weights = [t.parameter for _, t in self._registry.alive() if len(t.parameter.shape) > 1]
        layers = {weight.shape[0]: weight for weight in sorted(weights, key=lambda weight: weight.serial)}
        seen = lookups.violation
        if seen is not None and seen[0].on_host and (on_device or seen[0].site != crash.site):
            seen = None  # The program caught the error from that earlier lookup.
        return crashes.OutOfRange(crash, on_device, seen, [*lookups.known.values()], layers, [*lookups.delivered])

    def _failed_node(self, node: Any) -> FailedNode:
        history = self._history
        site, step = history.site_of(node), history.step_of(node._sequence_nr())
        return FailedNode(type(node).__name__, step, site or history.likely_site_of(node), site is None)


def kills_the_device(error: BaseException | None) -> bool:
    """Return whether the error is a fault after which the device cannot be read."""
    return any(map(device_fault, causes(error, MAX_CAUSES)))


def fault_in(error: BaseException | None, step: int) -> crashes.DeviceFault | None:
    """Return the fault of the device that an error comes from, if it comes from one."""
    for cause in reversed(causes(error, MAX_CAUSES)):
        if kind := device_fault(cause):
            return crashes.DeviceFault(kind, step, next(iter(user_lines(traceback_frames(cause))), None))
    return None


def _message(error: BaseException) -> str:
    """Return the error's message without calling `__str__`, which may be the user's code."""
    known = isinstance(error, RuntimeError | IndexError)
    return " ".join(part for part in error.args if isinstance(part, str)) if known else ""


def _failed_graph(stack: Stack) -> list[Any]:
    """Return the nodes of the backward pass that failed, latest first."""
    roots = next((f.f_locals["t_outputs"] for f, _ in stack if f.f_code.co_name == "_engine_run_backward"), ())
    nodes = [node for node in graph.walk(roots, MAX_NODES) if type(node).__name__ != "AccumulateGrad"]
    return sorted(nodes, key=lambda node: -node._sequence_nr())


def _changed_leaf(node: Any, message: str, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Return the leaf that was modified in place, if exactly one has the size and the version that the error names.

    torch 2.9 does not expose a saved tensor that has changed. A view of a leaf shares the leaf's version.
    """
    version = re.search(r"is at version (\d+)", message)
    parents = [parent for parent, _ in node.next_functions if parent is not None]
    for parent in parents:
        if type(parent).__name__.startswith(_WHOLE_VIEWS):
            parents += [above for above, _ in parent.next_functions if above is not None]
    leaves = [parent.variable for parent in parents if type(parent).__name__ == "AccumulateGrad"]
    alike = [t for t in leaves if version and t._version == int(version[1]) and t.numel() == math.prod(shape)]
    return alike[0] if len(alike) == 1 else None
