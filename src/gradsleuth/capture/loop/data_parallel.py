"""Put the first replica of `nn.DataParallel` on the tape, as if it were the model itself.

The replicas still run side by side, each on its own thread. The tape is lent to the first one's thread while the
program's own thread waits for them, and the others run unobserved.
"""

from __future__ import annotations

import dataclasses
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import frames, module_inspection, patches, values
from gradsleuth.capture.core.identity import IdentityMap
from gradsleuth.capture.core.patches import FAILED, Leave, Patches, argument
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape import interceptor, replicas
from gradsleuth.capture.tape.program import MAX_BYTES
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.subjects import Site
from gradsleuth.facts.tape import ModelCall

UNSEEN = "the model runs in replicas that could not be recorded; run once on a single device"
MAX_DEPTH = 4  # Results are looked for in containers that are nested this deeply.

_FUNCTIONS = "torch.nn.parallel._functions"


@dataclass
class _Replication:
    """One call of `replicate` while a tape is open."""

    recorder: weakref.ref[Recorder]
    site: Site | None
    offset: int
    first: int
    """The `id` of the first replica."""


class DataParallel:
    def __init__(self, instrumentation: Instrumentation, registry: ParameterRegistry) -> None:
        self._instrumentation, self._registry = instrumentation, registry
        self._originals: IdentityMap[nn.Module, weakref.ref[nn.Module]] = IdentityMap()
        self._replications: IdentityMap[nn.Module, _Replication] = IdentityMap()
        self._gathering = Patches(instrumentation.tape_boundary)

    def install(self, patches: Patches) -> None:
        for name in ("torch.nn.parallel", "torch.nn.parallel.data_parallel"):
            patches.observe_function(sys.modules[name], "replicate", self._on_replicate)
        patches.on_undo(self._gathering.undo)

    def original_of(self, replica: nn.Module) -> nn.Module:
        link = self._originals.get(replica)
        return replica if link is None or (original := link()) is None else original

    def on_call(self, replica: nn.Module, inputs: object, observe: Callable[[], Leave | None]) -> Leave | None:
        """Handle a call of a replica or of one of its layers. `observe` handles it as a call of the original."""
        recorder, call = self._instrumentation.recorder, self._replications.get(replica)
        if recorder is None:
            return None
        if call is None or call.recorder() is not recorder:
            if self._originals.get(replica) is not None:
                return observe()
            if not values.in_backward():  # A checkpoint runs the layers of the other replicas again.
                recorder.skip_reason = UNSEEN
            return None
        if not self._instrumentation.tapes_another_thread:
            return observe()  # A batch of one sample has a single replica, which runs on the program's own thread.
        if id(replica) == call.first:
            return self._tape_first(recorder, call, inputs, observe)
        patches.bypassing.append(threading.get_ident())

        def leave(result: object) -> None:
            patches.bypassing.remove(threading.get_ident())
            _mark(recorder, result, call.offset, is_first=False)

        return leave

    def _tape_first(
        self, recorder: Recorder, call: _Replication, inputs: object, observe: Callable[[], Leave | None]
    ) -> Leave:
        whole = _wrapper_call(recorder)
        start, given = len(recorder.operators), module_inspection.tensors_of(inputs)
        described = [recorder.inspect(tensor) for tensor in given]
        frames.started_from[threading.get_ident()] = call.site
        replicas.set_offset(call.offset)
        give_back = self._instrumentation.lend_tape()
        inner = self._instrumentation.tape_boundary.run(observe)

        def leave(result: object) -> None:
            give_back()
            replicas.set_offset(0)
            del frames.started_from[threading.get_ident()]
            if inner is not None:
                inner(result)
            _mark(recorder, result, call.offset, is_first=True)
            if whole is not None and result is not FAILED and not recorder.stopped:
                with values.unobserved():
                    outputs = [recorder.describe(tensor) for tensor in module_inspection.tensors_of(result)]
                operators = range(start, len(recorder.operators))
                whole.replica = dataclasses.replace(whole, operators=operators, inputs=described, outputs=outputs)

        return leave

    def _on_replicate(self, args: list[Any], kwargs: dict[str, Any]) -> Leave:
        """The copying is hidden from every collector, since it would look like a model that is built on each step."""
        instrumentation, network = self._instrumentation, argument(args, kwargs, 0, "network")
        recorder = instrumentation.recorder if instrumentation.is_intercepting() else None
        resume = _step_aside()

        def leave(result: Any) -> None:
            resume()
            if recorder is not None and result is not FAILED and result:
                instrumentation.tape_boundary.run(self._note_replicas, recorder, network, result)

        return leave

    def _note_replicas(self, recorder: Recorder, network: nn.Module, copies: list[nn.Module]) -> None:
        call = _Replication(weakref.ref(recorder), frames.user_site(), replicas.new_offset(), id(copies[0]))
        for replica in copies:
            self._replications.set(replica, call)
        originals = dict(module_inspection.tree(network))
        for path, layer in module_inspection.tree(copies[0]):
            original = originals[path]
            self._originals.set(layer, weakref.ref(original))
            for name, copy in vars(layer).get("_former_parameters", {}).items():
                if copy is not (parameter := original._parameters[name]) and parameter is not None:
                    self._registry.alias(copy, self._registry.track(parameter))
        if not self._gathering:
            self._gathering.observe(sys.modules[_FUNCTIONS].Gather, "apply", self._on_gather)

    def _on_gather(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        recorder = self._instrumentation.recorder
        if recorder is None or not self._instrumentation.is_intercepting() or values.in_backward():
            return None
        resume = _step_aside()

        def leave(result: Any) -> None:
            try:
                if result is not FAILED:
                    _tape_gather(recorder, args[2:], args[1], result)
            finally:
                resume()

        return leave


def _step_aside() -> Callable[[], None]:
    """Hide this thread's calls and operators from us, and return the function that ends that."""
    stopped = interceptor.stop()
    patches.bypassing.append(threading.get_ident())

    def resume() -> None:
        patches.bypassing.remove(threading.get_ident())
        if stopped is not None:
            interceptor.start(stopped)

    return resume


def _wrapper_call(recorder: Recorder) -> ModelCall | None:
    """Return the running model call, if the wrapper is the outermost module."""
    within = recorder.within
    is_outermost = within is not None and within.parent is None and within.kind == "DataParallel"
    return recorder.model_calls[-1] if is_outermost and recorder.model_calls else None


def _mark(recorder: Recorder, result: object, offset: int, *, is_first: bool) -> None:
    with values.unobserved():
        results = module_inspection.tensors_of(result, MAX_DEPTH, most=replicas.MAX_NODES)
        if not replicas.mark(results, offset, is_first=is_first):
            recorder.skip_reason = UNSEEN


def _tape_gather(recorder: Recorder, parts: list[Tensor], axis: int, result: Tensor) -> None:
    """Record the gathering as a concatenation, in which every part comes from the first replica's operators."""
    name, arguments = ("cat", (axis,)) if parts[0].dim() else ("stack", ())
    moves = sum(each.nbytes for each in parts if each.device != result.device)
    if recorder.program is not None and moves > MAX_BYTES:
        recorder.program.give_up("the results of the other replicas are too large to copy")
    elif recorder.program is not None and moves:
        with values.unobserved():
            parts = [parts[0], *(each.to(result.device) for each in parts[1:])]
    with torch._C.DisableTorchFunction():
        leave = recorder.before(getattr(torch.ops.aten, name).default, (list(parts), *arguments), {}, inspected=False)
        if leave is None or recorder.stopped:
            return
        entry = recorder.operators[-1]
        leave(result)
    first, entry.gathers = entry.inputs[0], True
    for value in entry.inputs[1:]:
        value.source, value.writer, value.node = first.source, first.writer, first.node
        value.requires_grad, value.leaf, value.parameter = first.requires_grad, first.leaf, first.parameter
