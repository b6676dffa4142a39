"""Copy an operator call before it runs, and judge its result afterwards. Both the auditor and the sweep use this."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradsleuth.capture.core import readings
from gradsleuth.capture.core.readings import Readout
from gradsleuth.facts.kernels import KernelMismatch
from gradsleuth.probes.kernels import finite_differences, judge, reproducers
from gradsleuth.probes.kernels.calls import (
    REFUSALS,
    CopiedCall,
    Results,
    items_of,
    map_items,
    read_results,
    result_tensors,
)
from gradsleuth.probes.kernels.host_tensors import describe, stand_in
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.reproducers import Reproducer

THRIFT_DIVISOR = 4  # A thrifty examination divides the limit on elements by this, if the call can be shrunk.
AXIS_LENGTH = 67  # A long axis is shortened to this, which covers two vector blocks and a tail.
BATCH_SIZE = 2  # A batch is shortened to this many samples.

# Slicing can make an argument invalid and crash a kernel, so only these operators are shrunk.
_ANY_AXIS = re.compile(r"(add|b|badd|baddb)?mm|sum|mean|var|std|amax|amin|linalg_vector_norm|_foreach_norm|.*softmax.*")
_BATCH_AXIS = re.compile(
    r"convolution(_backward)?|native_batch_norm(_backward)?|native_layer_norm(_backward)?|.*pool\dd.*|.*_pad\dd.*|"
    r"upsample_.*\dd|.*attention_for_cpu.*"
)
_PER_SAMPLE = frozenset(
    {"self", "input", "grad_output", "grad_out", "indices", "mean", "rstd", "query", "key", "value", "out", "logsumexp"}
)


@dataclass(frozen=True)
class Fault:
    mismatch: KernelMismatch
    reproducer: Callable[[bool], Reproducer]
    """This builds the reproducer, which is as slow as the check. Its argument says if the values are the user's."""
    item: int = 0  # For a foreach or fused operator, this is the position of the faulty tensor in the lists.


class Examination:
    """The check of one call. Create it before the call and conclude it afterwards, all inside `isolated()`.

    To conclude it without waiting for an accelerator, call `read_results` after the call, and `judge` later.
    """

    def __init__(self, op_call: OpCall, max_elements: int, *, thrifty: bool = False) -> None:
        """Copy at most `max_elements` elements. With `thrifty`, shrink a large call even if it would fit."""
        elements = _elements(op_call)
        limit = max_elements // THRIFT_DIVISOR if thrifty else max_elements
        shrunk = _shrink(op_call, max_elements) if elements > limit else None
        self._op_call: OpCall | None = op_call if shrunk is None else shrunk
        self._copy: Readout[CopiedCall] | None = None
        if shrunk is not None:
            self._copy = shrunk.read(
                [describe(*pair) for pair in items_of(op_call.arguments) if isinstance(pair[1], Tensor)]
            )
        elif elements <= max_elements:
            self._copy = op_call.read()
        self._max_elements, self._is_shrunk, self._overlaps = max_elements, shrunk is not None, op_call.overlaps()
        # Another process may write to a tensor that is in shared memory.
        self._is_undisturbed = shrunk is None and not any(t.is_cpu and t.is_shared() for t in op_call.tensors)
        self._differentiable = [name for name, x in op_call.arguments.items() if getattr(x, "requires_grad", False)]
        self.elements = 0 if self._copy is None else _elements(shrunk or op_call)
        """The number of elements that have been copied."""
        self.concluded = False  # This becomes True once the result has been compared with a reference.

    @property
    def call(self) -> CopiedCall | None:
        return None if self._copy is None else self._copy.get()

    def conclude(self, returned: Any, *, notes: bool = False) -> Fault | None:
        return self.judge(self.read_results(returned).get(), notes=notes)

    def read_results(self, returned: Any) -> Readout[Results]:
        """Read what the call has computed, and let go of the program's tensors."""
        op_call, self._op_call = self._op_call, None
        if op_call is None or self._copy is None:
            return readings.known({})
        if self._is_shrunk:
            arguments = list(op_call.arguments.items())
            try:
                returned = op_call.operator(
                    *(x for _, x in arguments[: op_call.positional]), **dict(arguments[op_call.positional :])
                )
            except (*REFUSALS, MemoryError):
                return readings.known({})
        elif op_call.items is not None and isinstance(returned, list | tuple) and returned:
            returned = [returned[item] for item in op_call.items]
        size = sum(tensor.numel() for _, tensor in result_tensors(op_call.traits, op_call.arguments, returned))
        if size > self._max_elements and not self._is_shrunk:
            return readings.known({})
        self.elements += size
        results = read_results(op_call.traits, op_call.arguments, returned, fresh=self._is_shrunk)
        return Readout(lambda found, _: found, results, self._copy)

    def judge(self, results: Results, *, notes: bool = False) -> Fault | None:
        """Return the call's fault. With `notes`, a sum in half precision that is merely imprecise counts too."""
        if not results or (call := self.call) is None:
            return None
        if call.traits.random_fill:
            self.concluded, unwritten = True, judge.examine_random_fill(call, results)
            return None if unwritten is None else Fault(unwritten, lambda _: reproducers.for_random_fill(call))
        try:
            verdict = judge.examine(
                call, results, undisturbed=self._is_undisturbed, overlaps=self._overlaps, notes=notes
            )
        except judge.NoReference:
            return None
        self.concluded = True
        if verdict is None:
            return None
        reproducer = functools.partial(reproducers.for_verdict, verdict)
        return Fault(verdict.mismatch, reproducer, verdict.flaw.address.position or 0)

    def differentiate(self) -> Fault | None:
        """Check autograd's gradient of each argument that needs one."""
        call, wanted = self.call if self._differentiable else None, self._differentiable
        if call is not None and wanted and finite_differences.applies_to(call):
            for name in wanted:
                if (found := finite_differences.examine(call, name)) is not None:
                    return Fault(found, functools.partial(reproducers.for_gradient, call, name))
        return None


def _elements(op_call: OpCall) -> int:
    return sum(tensor.numel() for tensor in op_call.tensors)


def _shrink(op_call: OpCall, max_elements: int) -> OpCall | None:
    """Return the call on copies of slices, in the same layouts, or None if slicing is unsafe or leaves too much."""

    def sliced(length: int, name: str, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if any_axis:
            return item[tuple(slice(length) for _ in item.shape)]
        return item[:BATCH_SIZE] if name in _PER_SAMPLE or (name == "attn_mask" and item.ndim == 4) else item

    def copied(name: str, item: Any) -> Any:
        return stand_in(item, describe(name, next(wholes))) if isinstance(item, Tensor) else item

    traits, wholes = op_call.traits, iter(op_call.tensors)
    any_axis = traits.pointwise or _ANY_AXIS.fullmatch(traits.name)
    if not traits.builtin or not (any_axis or (_BATCH_AXIS.fullmatch(traits.name) and _is_batched(op_call))):
        return None
    for length in (AXIS_LENGTH, AXIS_LENGTH // 4):
        part = replace(op_call, arguments=map_items(functools.partial(sliced, length), op_call.arguments))
        if _elements(part) <= max_elements:
            return replace(part, arguments=map_items(copied, part.arguments))
    return None


def _is_batched(op_call: OpCall) -> bool:
    tensors = [item for name, item in op_call.arguments.items() if name in _PER_SAMPLE and isinstance(item, Tensor)]
    min_ndim = len(op_call.arguments["normalized_shape"]) + 1 if "layer_norm" in op_call.traits.name else 2
    return all(tensor.ndim >= min_ndim for tensor in tensors) and len({len(tensor) for tensor in tensors}) == 1
