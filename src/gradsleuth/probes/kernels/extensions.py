"""Audit custom operators and Functions. Their code is run again only if the real call had no side effects."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth._weak import WeakKeyDictionary
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.patches import FAILED
from gradsleuth.capture.core.side_effects import SideEffects
from gradsleuth.capture.tape import replicas
from gradsleuth.capture.tape.recorder import Recorder, tensors_in
from gradsleuth.facts.base import Fact
from gradsleuth.facts.kernels import (
    FAILED_ON_COPIES,
    CallContext,
    ExtensionFault,
    KernelOperand,
    Unaudited,
    UndeclaredWrite,
)
from gradsleuth.facts.subjects import Site
from gradsleuth.probes import asserts
from gradsleuth.probes.kernels import host_tensors
from gradsleuth.probes.kernels.calls import CopiedCall, items_of
from gradsleuth.probes.kernels.examiner import Examination
from gradsleuth.probes.kernels.op_calls import OpCall

Conclude = Callable[[Any, CopiedCall | None], list[UndeclaredWrite]]
"""This callback takes the call's result and, if there are any, copies of its arguments from before the call."""


class ExtensionCall:
    """The check of one call of the user's own code. Create it just before the call, and conclude it just after."""

    def __init__(self, op_call: OpCall, max_elements: int, *, rerun: bool, may_rerun: bool, is_copy: bool) -> None:
        """With `may_rerun`, the user has agreed that their code may be run again despite its side effects.

        With `is_copy`, the program is a disposable copy, so a kernel that fails on an accelerator costs nothing.
        """
        self.concluded = False
        self._name, self._may_rerun = op_call.traits.name, may_rerun
        self._effects: SideEffects | None = None
        with isolated():
            self._rerun = rerun and op_call.has_odd_layout()
            self._examination = Examination(op_call, max_elements)
            self.copies = self._examination.call
            self._skip_reason = "its tensors are too large to copy" if self.copies is None else ""
            self._accelerators = {tensor.device for tensor in op_call.tensors if not tensor.is_cpu}
            if self._accelerators and not (is_copy or may_rerun):
                self._skip_reason = "running it again could make the device fail, so only `gradsleuth check` does"
            # Compiled code can hide a collective, and repeating one would hang the other ranks.
            if "horovod" in sys.modules or (torch.distributed.is_available() and torch.distributed.is_initialized()):
                self._skip_reason = "it may communicate with other processes, so it is not run again"
            if self._rerun and not self._skip_reason:
                others = (item for _, item in items_of(op_call.arguments) if not isinstance(item, Tensor))
                self._effects = SideEffects(others, (tensor.device for tensor in op_call.tensors))
        if self._effects is not None:
            self._effects.begin()

    def conclude(self, returned: Any, context: Callable[[Site | None], CallContext]) -> list[Fact]:
        effect = self._effects.end() if self._effects is not None else ""
        self.concluded = not self._rerun
        if returned is FAILED or not self._rerun:
            return []
        if self._effects is None or (effect and not self._may_rerun):
            return [Unaudited(self._name, self._skip_reason or f"{effect}; pass --audit compiled to rerun it anyway")]
        with isolated():
            if asserts.failure(self._accelerators):  # The program's own call has caused that.
                return []
            try:
                fault = self._examination.conclude(returned)
            finally:
                if asserts.failure(self._accelerators):
                    raise asserts.UnsafeCall(f"{self._name} {FAILED_ON_COPIES}")
        self.concluded = self._examination.concluded
        if not self.concluded:
            return [Unaudited(self._name, "it does not run on contiguous copies")]
        return [] if fault is None else [ExtensionFault(fault.mismatch, context(self._effects.definition))]


class Writes:
    """Detects a custom operator or Function that changes a tensor without declaring the write to PyTorch."""

    def __init__(self) -> None:
        self._results: WeakKeyDictionary[Recorder, dict[str, tuple[weakref.ref[Any], int | None]]]
        self._results = WeakKeyDictionary()
        """For each tape, this holds the storage that each extension returned last, and that storage's index."""

    def watch(self, op_call: OpCall, recorder: Recorder, context: Callable[[], CallContext]) -> Conclude:
        name, node = op_call.traits.name, torch._C._current_autograd_node()
        sequence = replicas.latest_number() if node is None else replicas.number_of(node)
        versions = [_version(tensor) for tensor in op_call.tensors]

        def conclude(returned: Any, copies: CopiedCall | None) -> list[UndeclaredWrite]:
            with isolated():
                results = [each for each in tensors_in(returned) if host_tensors.can_copy(each) and each.numel()]
                storages = [recorder.describe(tensor).storage for tensor in results]
                changed = [] if copies is None else _changed(op_call, copies, versions, in_backward=node is not None)
                found = [(operand, count, recorder.describe(tensor).storage) for tensor, operand, count in changed]
                earlier = self._reused(name, recorder, results[0], op_call) if results else None
                if earlier is not None and earlier != storages[0]:
                    found.append((host_tensors.describe("its previous result", results[0]), None, earlier))
            after = len(recorder.operators)
            return [
                UndeclaredWrite(name, operand, count, storage, storage in storages, context(), after, sequence)
                for operand, count, storage in found
                if storage is not None
            ]

        return conclude

    def _reused(self, name: str, recorder: Recorder, result: Tensor, op_call: OpCall) -> int | None:
        """Return the storage index of the previous result, if that is still alive and `result` uses its memory."""
        results, memory = self._results.setdefault(recorder, {}), result.untyped_storage()
        reference, index = results.get(name, (lambda: None, None))
        previous, results[name] = reference(), (weakref.ref(memory), recorder.describe(result).storage)
        is_view = any(tensor.untyped_storage().data_ptr() == memory.data_ptr() for tensor in op_call.tensors)
        return index if previous is not None and previous.data_ptr() == memory.data_ptr() and not is_view else None


def _changed(
    op_call: OpCall, copies: CopiedCall, versions: list[int], *, in_backward: bool
) -> Iterator[tuple[Tensor, KernelOperand, int | None]]:
    """Yield each argument that the call changed without declaring it, with the number of changed elements.

    A Function's buffers and weights are exempt: it may keep statistics or clamp a weight, and cannot declare that.
    """
    is_operator = isinstance(op_call.operator, torch._ops.OpOverload)
    for tensor, copy, version in zip(op_call.tensors, copies.tensors, versions, strict=True):
        if in_backward:
            is_suspect = not copy.original.name.startswith("ctx.")
        else:
            is_activation = tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter)
            is_suspect = (is_operator or is_activation) and _version(tensor) == version
        if is_suspect and copy.original.name not in op_call.traits.written:
            count = int((host_tensors.read(tensor).nan_to_num() != copy.values.nan_to_num()).sum())
            if count:
                yield tensor, copy.original, count


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
