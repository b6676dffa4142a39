"""Notice a custom operator or Function changing a tensor that is not its to change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.values import running_node
from gradsleuth.capture.tape.recorder import Recorder, tensors_in
from gradsleuth.facts.kernels import CallContext, KernelOperand, UndeclaredWrite
from gradsleuth.probes.kernels import host_tensors
from gradsleuth.probes.kernels.calls import CopiedCall
from gradsleuth.probes.kernels.op_calls import OpCall

Conclude = Callable[[Any, CopiedCall | None], list[UndeclaredWrite]]
"""Takes the call's result and, if they were made, copies of its arguments from before."""


class Writes:
    def __init__(self) -> None:
        self._results: weakref.WeakKeyDictionary[Recorder, dict[str, tuple[weakref.ref[Any], int | None]]]
        self._results = weakref.WeakKeyDictionary()
        """On each tape, the storage that each extension last returned."""

    def watch(self, sighting: OpCall, recorder: Recorder, context: Callable[[], CallContext]) -> Conclude:
        name, node = sighting.traits.name, running_node()
        sequence = values.nodes_made() - 1 if node is None else node
        versions = [_version(tensor) for tensor in sighting.tensors]

        def conclude(returned: Any, copies: CopiedCall | None) -> list[UndeclaredWrite]:
            with isolated():
                results = [
                    tensor for tensor in tensors_in(returned) if host_tensors.can_copy(tensor) and tensor.numel()
                ]
                storages = [recorder.describe(tensor).storage for tensor in results]
                changed = [] if copies is None else _changed(sighting, copies, versions, in_backward=node is not None)
                found: list[tuple[KernelOperand, int | None, int | None]]
                found = [(operand, count, recorder.describe(tensor).storage) for tensor, operand, count in changed]
                if results and (earlier := self._reused(name, recorder, results[0], sighting)) not in (
                    None,
                    storages[0],
                ):
                    found.append((host_tensors.describe("its previous result", results[0]), None, earlier))
            after = len(recorder.operators)
            return [
                UndeclaredWrite(name, operand, count, storage, storage in storages, context(), after, sequence)
                for operand, count, storage in found
                if storage is not None
            ]

        return conclude

    def _reused(self, name: str, recorder: Recorder, result: Tensor, sighting: OpCall) -> int | None:
        """The storage of the previous result, if that is still alive and this one lies in the same memory."""
        results, memory = self._results.setdefault(recorder, {}), result.untyped_storage()
        link, index = results.get(name, (lambda: None, None))
        previous, results[name] = link(), (weakref.ref(memory), recorder.describe(result).storage)
        is_view = any(tensor.untyped_storage().data_ptr() == memory.data_ptr() for tensor in sighting.tensors)
        return index if previous is not None and previous.data_ptr() == memory.data_ptr() and not is_view else None


def _changed(
    sighting: OpCall, copies: CopiedCall, versions: list[int], *, in_backward: bool
) -> Iterator[tuple[Tensor, KernelOperand, int]]:
    """A Function may keep statistics in a buffer, or clamp a weight, and has no way to declare that."""
    is_operator = isinstance(sighting.operator, torch._ops.OpOverload)
    for tensor, copy, version in zip(sighting.tensors, copies.specimens, versions, strict=True):
        if in_backward:
            is_suspect = not copy.original.name.startswith("ctx.")
        else:
            is_activation = tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)
            is_suspect = (is_operator or is_activation) and _version(tensor) == version
        if is_suspect and copy.original.name not in sighting.traits.written:
            count = int((host_tensors.read(tensor).nan_to_num() != copy.values.nan_to_num()).sum())
            if count:
                yield tensor, copy.original, count


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
