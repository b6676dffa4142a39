"""Copy an operator call before it runs, and judge its result afterwards. Both the auditor and the sweep use this."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradsleuth.facts.kernels import KernelMismatch
from gradsleuth.probes.kernels import finite_differences, judge, reproducers
from gradsleuth.probes.kernels.calls import CopiedCall, Results, map_items, result_tensors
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
    """The check of one call. Create it before the call and conclude it afterwards, both inside `isolated()`."""

    def __init__(self, op_call: OpCall, max_elements: int, *, thrifty: bool = False) -> None:
        """Copy at most `max_elements` elements. With `thrifty`, shrink a large call even if it would fit."""
        self._op_call, self._max_elements = op_call, max_elements
        elements = _elements(op_call)
        limit = max_elements // THRIFT_DIVISOR if thrifty else max_elements
        shrunk = _shrink(op_call, max_elements) if elements > limit else None
        self.call = shrunk or (op_call.copied() if elements <= max_elements else None)
        self.concluded = False  # This becomes True once the result has been compared with a reference.

    def conclude(self, returned: Any, *, notes: bool = False) -> Fault | None:
        """Return the call's fault. With `notes`, a sum in half precision that is merely imprecise counts too."""
        call = self.call
        if call is None or not (results := call.run() if call.shrunk else self._results(call, returned)):
            return None
        if call.traits.random_fill:
            self.concluded, unwritten = True, judge.examine_random_fill(call, results)
            return None if unwritten is None else Fault(unwritten, lambda _: reproducers.for_random_fill(call))
        overlaps = self._op_call.overlaps()
        # Another process may write to a tensor that is in shared memory.
        is_undisturbed = not call.shrunk and not any(t.is_cpu and t.is_shared() for t in self._op_call.tensors)
        try:
            verdict = judge.examine(call, results, undisturbed=is_undisturbed, overlaps=overlaps, notes=notes)
        except judge.NoReference:
            return None
        self.concluded = True
        if verdict is None:
            return None
        reproducer = functools.partial(reproducers.for_verdict, verdict)
        return Fault(verdict.mismatch, reproducer, verdict.flaw.address.position or 0)

    def differentiate(self) -> Fault | None:
        """Check autograd's gradient of each argument that needs one."""
        call = self.call
        wanted = [name for name, item in self._op_call.arguments.items() if getattr(item, "requires_grad", False)]
        if call is not None and wanted and finite_differences.applies_to(call):
            for name in wanted:
                if (found := finite_differences.examine(call, name)) is not None:
                    return Fault(found, functools.partial(reproducers.for_gradient, call, name))
        return None

    def _results(self, call: CopiedCall, returned: Any) -> Results | None:
        op_call = self._op_call
        if op_call.items is not None and isinstance(returned, list | tuple) and returned:
            returned = [returned[item] for item in op_call.items]
        found = result_tensors(op_call.traits, op_call.arguments, returned)
        if sum(tensor.numel() for _, tensor in found) > self._max_elements:
            return None
        return call.results(op_call.arguments, returned)


def _elements(op_call: OpCall) -> int:
    return sum(tensor.numel() for tensor in op_call.tensors)


def _shrink(op_call: OpCall, max_elements: int) -> CopiedCall | None:
    """Copy a slice of each tensor in the same layout. Return None if slicing is unsafe or leaves too many elements."""

    def sliced(length: int, name: str, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if any_axis:
            return item[tuple(slice(length) for _ in item.shape)]
        return item[:BATCH_SIZE] if name in _PER_SAMPLE or (name == "attn_mask" and item.ndim == 4) else item

    traits, wholes = op_call.traits, iter(op_call.tensors)
    any_axis = traits.pointwise or _ANY_AXIS.fullmatch(traits.name)
    if not traits.builtin or not (any_axis or (_BATCH_AXIS.fullmatch(traits.name) and _is_batched(op_call))):
        return None
    for length in (AXIS_LENGTH, AXIS_LENGTH // 4):
        part = replace(op_call, arguments=map_items(functools.partial(sliced, length), op_call.arguments))
        if _elements(part) <= max_elements:
            return replace(part.copied().varied(lambda each: each.as_slice_of(next(wholes))), shrunk=True)
    return None


def _is_batched(op_call: OpCall) -> bool:
    tensors = [item for name, item in op_call.arguments.items() if name in _PER_SAMPLE and isinstance(item, Tensor)]
    min_ndim = len(op_call.arguments["normalized_shape"]) + 1 if "layer_norm" in op_call.traits.name else 2
    return all(tensor.ndim >= min_ndim for tensor in tensors) and len({len(tensor) for tensor in tensors}) == 1
