"""Remember the state that a check may disturb, and restore it in the same objects."""

from __future__ import annotations

import dataclasses
import functools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.capture.core import internals, values

_ACCELERATORS = ("cuda", "xpu", "mtia")
_STATEFUL_TYPES = (nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, types.SimpleNamespace)
_internals: Any = torch._C


class StateSnapshot:
    """The state of the random generators and of the added objects. It can be restored any number of times."""

    def __init__(self, *roots: object, parameters: bool = True) -> None:
        self._parameters = parameters
        self._seen: dict[int, object] = {}
        self._storages: set[int] = set()
        self._undo: list[Callable[[], object]] = []
        self.tensors: list[Tensor] = []
        self._remember_generators()
        self.add(*roots)

    def add(self, *roots: object) -> None:
        """Remember these objects and what they hold. An object that was added before keeps its first state."""
        pending = list(roots)
        with values.unobserved():
            while pending:
                item = pending.pop()
                if not isinstance(item, str | int | float | None) and id(item) not in self._seen:
                    self._seen[id(item)] = item
                    pending += self._remember(item)

    def restore(self) -> None:
        with values.unobserved():
            for undo in self._undo:
                undo()

    def _on_restore(self, function: Callable[..., object], *args: object) -> None:
        self._undo.append(functools.partial(function, *args))

    def _remember(self, item: Any) -> list[object]:
        """Remember the state of `item`, and return the objects that it holds."""
        if isinstance(item, Tensor):
            return self._remember_tensor(item)
        if isinstance(item, dict):
            self._on_restore(_refill_mapping, item, list(item), list(item.values()))
            return list(item.values())
        if isinstance(item, list | set | deque):
            self._on_restore(_refill, item, list(item))
        if isinstance(item, list | set | deque | tuple):
            return list(item)
        if isinstance(item, internals.SCRIPTED):  # A scripted module keeps its tensors outside its `__dict__`.
            return [*item.parameters(), *item.buffers()]
        if isinstance(item, _STATEFUL_TYPES) or (dataclasses.is_dataclass(type(item)) and hasattr(item, "__dict__")):
            return [vars(item)]
        if isinstance(item, torch.Generator):
            self._on_restore(item.set_state, item.get_state())
        elif type(item) is random.Random:
            self._on_restore(item.setstate, item.getstate())
        return []

    def _remember_tensor(self, tensor: Tensor) -> list[object]:
        excluded = isinstance(tensor, nn.Parameter) and not self._parameters
        if excluded or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return []
        self.tensors.append(tensor)
        inner: list[object] = []
        if values.has_plain_storage(tensor):
            self._on_restore(_restore_data, tensor, tensor.data)
            storage = tensor.untyped_storage()
            if storage._cdata not in self._storages:
                self._storages.add(storage._cdata)
                content = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                self._on_restore(_restore_contents, content, content.to("cpu", copy=True))
        elif hasattr(tensor, "__tensor_flatten__"):  # It is a wrapper, such as the state of an 8-bit optimizer.
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor.layout is not torch.strided and not tensor.is_nested:
            self._on_restore(tensor.copy_, tensor.detach().clone())
        if not tensor.is_inference():  # A graph that waits for its backward pass compares versions.
            self._on_restore(_internals._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))
        if not tensor.is_leaf:
            return inner
        gradient = values.gradient_of(tensor)
        self._on_restore(_set_gradient, tensor, tensor.requires_grad, gradient)
        return [*inner, gradient, tensor._post_accumulate_grad_hooks]

    def _remember_generators(self) -> None:
        self._on_restore(torch.set_rng_state, torch.get_rng_state())
        self._on_restore(random.setstate, random.getstate())
        backends = (getattr(torch, name, None) for name in (*_ACCELERATORS, torch._C._get_privateuse1_backend_name()))
        for backend in (each for each in backends if each is not None and hasattr(each, "get_rng_state")):
            for index in range(backend.device_count() if backend.is_initialized() else 0):
                self._on_restore(backend.set_rng_state, backend.get_rng_state(index), index)
        if torch.backends.mps.is_available():
            self._on_restore(torch.mps.set_rng_state, torch.mps.get_rng_state())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            self._on_restore(numpy.set_state, numpy.get_state(legacy=False))


def _same(now: list[object], then: list[object]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _refill_mapping(mapping: dict[object, object], keys: list[object], items: list[object]) -> None:
    if not (_same(list(mapping), keys) and _same(list(mapping.values()), items)):
        mapping.clear()
        for key, item in zip(keys, items, strict=True):
            mapping[key] = item


def _refill(container: list[object] | set[object] | deque[object], items: list[object]) -> None:
    if not _same(list(container), items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    """Undo an assignment to `.data`, or a resize."""
    layouts = {(t.untyped_storage()._cdata, t.dtype, t.shape, t.stride(), t.storage_offset()) for t in (tensor, data)}
    if len(layouts) > 1:
        tensor.data = data


def _restore_contents(content: Tensor, saved: Tensor) -> None:
    """Restore the contents only if they changed, because the memory may be a read-only mapping of a file."""
    if not torch.equal(content.cpu(), saved):
        content.copy_(saved)


def _set_gradient(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    if not tensor.is_leaf and not tensor._is_view():
        tensor.detach_()  # An in-place operator has made a buffer a part of a graph.
    if tensor.is_leaf:
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        tensor.grad = gradient
