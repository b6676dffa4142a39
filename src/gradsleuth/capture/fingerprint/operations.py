"""Sketch the inputs and outputs of each operator on one tape."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsleuth.capture.core import values
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.fingerprint import sketches
from gradsleuth.capture.tape import annotations as tape_annotations
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.run_trace import Plain, TracedOperation, TracedTensor
from gradsleuth.facts.subjects import Parameter
from gradsleuth.facts.tape import Operator, Phase, Value

MIN_DATA_ELEMENTS = 8  # Fewer values can be worked out from a sketch, which has a checksum, a norm and a sum of them.
MAX_ELEMENTS = 1 << 28  # After this many, a tape that was not asked for by step has only its small tensors sketched.

_TAKES_ONLY_A_SHAPE = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_OVERWRITES = frozenset({"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"})
_IGNORED = frozenset({"_local_scalar_dense", "record_stream", "set_", "resize_", "is_pinned", "_pin_memory"})
_PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"})
_MAY_DROP_OUT = ("attention", "rnn", "lstm")

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Pending(NamedTuple):
    position: int
    target: Tensor | None
    """The tensor that the operator changes in place."""
    wanted: list[bool]
    """The mask with which a backward kernel is told which results to compute."""


class Operations:
    """Collects up to `limit` operations for the tape whose list of operators is `taped`."""

    def __init__(self, taped: list[Operator], limit: int | None) -> None:
        self.taped = taped
        self.truncated = False
        self._limit = limit
        self.sketcher = sketches.Sketcher()
        self._found: list[tuple[Operator, TracedOperation]] = []
        self._producers: dict[int | None, int] = {}
        """For each storage, the position of the operation that last wrote it."""
        self._named: list[tuple[TracedTensor, Parameter]] = []
        self._tiny: list[TracedTensor] = []
        """These have very few elements, as the labels of a small batch do, and the gradients that follow from them."""

    def before(self, entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        if entry.is_view or entry.name in _IGNORED or not isinstance(operator, torch._ops.OpOverload):
            return None
        self.truncated = self._limit is not None and len(self._found) >= self._limit
        if self.truncated:
            return None
        known = dict(zip(map(id, tensors_in((args, tuple(kwargs.values())))), entry.inputs, strict=False))
        with values.unobserved():
            pending = [self._begin(entry, operator, call, known) for call in _each_tensor(entry.name, args, kwargs)]
        return functools.partial(self._after, entry, pending, known)

    def finish(self, roots: list[Value], batch_sizes: Collection[int]) -> list[tuple[Operator, TracedOperation]]:
        """Fetch the sketches, mark the operations that produced the loss's `roots`, and return all operations.

        A tiny tensor with a row for each sample loses its sketch. If no model was called, any length may be a batch's.
        """
        for root in roots:
            if root.storage is not None and root.storage in self._producers:
                self._found[self._producers[root.storage]][1].root = True
        with values.unobserved():
            self.sketcher.fetch()
        for operand in self._tiny:
            if (operand.shape or (1,))[0] in (batch_sizes or operand.shape[:1]):
                operand.sketch = None
        for operand, parameter in self._named:
            operand.name = parameter.name or f"tensor{list(operand.shape)}"
        return self._found

    def _begin(self, entry: Operator, operator: Any, call: Call, known: dict[int, Value]) -> _Pending:
        name, (args, kwargs), (writes_first, outs) = entry.name, call, _written(operator)
        kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT and key not in outs}
        arguments = tuple(_plain((args, [kwargs[key] for key in sorted(kwargs)])))
        drops = any(type(each) is float and 0 < each < 1 for each in (*args, kwargs.get("dropout_p")))
        random = tape_annotations.traits(operator)[1] and (drops or not any(word in name for word in _MAY_DROP_OUT))
        target = args[0] if writes_first and isinstance(args[0], Tensor) else None
        ignores_first = name in _OVERWRITES or name.endswith(_TAKES_ONLY_A_SHAPE) or (random and target is not None)
        read = args[1:] if ignores_first else args
        tensors = tensors_in((read, tuple(kwargs.values()))) if _is_readable(name) else ()
        workspace = torch.uint8 if "rnn" in name else None
        inputs = [self._sketch(entry, tensor, known) for tensor in tensors if tensor.dtype is not workspace]
        in_place = target is not None and not ignores_first
        operation = TracedOperation(name, entry.phase, arguments, inputs, [], in_place, random)
        operation.differentiated = entry.sequence is not None
        self._found.append((entry, operation))
        is_mask = bool(args) and type(args[-1]) is list and all(type(each) is bool for each in args[-1])
        return _Pending(len(self._found) - 1, target, args[-1] if is_mask else [])

    def _after(self, entry: Operator, pending: list[_Pending], known: dict[int, Value], result: Any) -> None:
        known = dict(zip(map(id, tensors_in(result)), entry.outputs, strict=False)) | known
        results = result if entry.name.startswith("_foreach_") and result else [result] * len(pending)
        with values.unobserved():
            for (position, target, wanted), given in zip(pending, results, strict=False):
                # Further results of a forward operator are workspaces, which need not be initialised.
                several = entry.phase is Phase.BACKWARD and "backward" in entry.name
                returned = given if isinstance(given, tuple | list) else (given,)
                for index, tensor in enumerate(returned if target is None else (target,)):
                    if not isinstance(tensor, Tensor):
                        continue
                    if id(tensor) in known:
                        self._producers[known[id(tensor)].storage] = position
                    if _is_readable(entry.name) and (index == 0 or several) and wanted[index : index + 1] != [False]:
                        self._found[position][1].outputs.append(self._sketch(entry, tensor, known))

    def _sketch(self, entry: Operator, tensor: Tensor, known: dict[int, Value]) -> TracedTensor:
        value = known.get(id(tensor))
        parameter = value.parameter if value is not None else None
        parameter = parameter if parameter is not None and (parameter.declared or parameter.optimizers) else None
        in_optimizer = entry.phase is Phase.OPTIMIZER
        is_thrifty = in_optimizer or (self._limit is not None and self.sketcher.elements > MAX_ELEMENTS)
        largest = tape_annotations.MAX_OPTIMIZER_ELEMENTS if is_thrifty else sketches.LARGEST
        operand = self.sketcher.take(tensor, data=parameter is None and not in_optimizer, largest=largest)
        operand.origin = self._producers.get(value.storage) if value is not None and value.storage is not None else None
        is_given = operand.origin is None  # A scalar that the step computes is a loss or a statistic.
        if parameter is not None:
            self._named.append((operand, parameter))
        elif not in_optimizer and 0 < math.prod(operand.shape) < MIN_DATA_ELEMENTS and (operand.shape or is_given):
            self._tiny.append(operand)
        return operand


def _is_readable(name: str) -> bool:
    """An empty tensor holds arbitrary values, and a collective's tensors are still being written."""
    return "empty" not in name and "c10d" not in name


def _each_tensor(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call]:
    """Split a foreach or fused call into one call for each tensor."""
    if not name.startswith(("_foreach_", "_fused_")) or not args or not isinstance(args[0], list):
        return [(args, kwargs)]
    count = len(args[0])
    return [(tuple(a[k] if type(a) is list and len(a) == count else a for a in args), kwargs) for k in range(count)]


def _plain(nest: Any) -> Iterator[Plain]:
    if isinstance(nest, list | tuple):
        for item in nest:
            yield from _plain(item)
    elif type(nest) in (bool, int, float, str):
        yield nest
    elif isinstance(nest, torch.dtype | complex):
        yield str(nest).removeprefix("torch.")


@functools.lru_cache(maxsize=4096)
def _written(operator: Any) -> tuple[bool, frozenset[str]]:
    """Return whether the operator changes its first argument, and the names of its `out` arguments."""
    arguments = operator._schema.arguments
    first = arguments[0].alias_info if arguments and not arguments[0].kwarg_only else None
    return first is not None and first.is_write, frozenset(each.name for each in arguments if each.is_out)
