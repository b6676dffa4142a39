"""Compute on copies from anywhere in the program, even inside an operator, with no effect on the program."""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradsleuth._imports import StandardImports
from gradsleuth.capture.core import internals, patches, values

_internals: Any = torch._C
_IGNORE = ("ignore", None, Warning, None, 0)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run plain eager PyTorch with gradients off. No mode, autocast, hook, warning or patch of ours takes part."""
    # `catch_warnings` would reset every module's memory of the warnings that it has shown.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE)
    try:
        with (
            patches.bypassed(),
            _internals._InferenceMode(False),
            _internals._ForceDispatchKeyGuard(*_default_dispatch_keys()),
            values.unobserved(),
            _without_saved_tensor_hooks(),
        ):
            yield
    finally:
        with contextlib.suppress(ValueError):  # Another thread has reset the filters.
            filters.remove(_IGNORE)


@functools.cache
def prepare_given_gradients() -> None:
    """Import what autograd needs once it is given a gradient, so that this runs no `secrets.py` of the user's."""
    with StandardImports():
        importlib.import_module("torch.fx.experimental.symbolic_shapes")


class _ObservingMode(internals.TorchDispatchMode):
    def __init__(self, observer: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._observer = observer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo would import it.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with isolated():
            self._observer(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def observed_by(observer: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Pass each operator and its arguments to `observer` before the operator runs. Use this inside `isolated`."""
    without_modes = torch.utils._python_dispatch._disable_current_modes()
    with _internals._ForceDispatchKeyGuard(*_default_dispatch_keys()), without_modes, _ObservingMode(observer):
        yield


@functools.cache
def _default_dispatch_keys() -> tuple[Any, Any]:
    """Return the sets of dispatch keys that a new thread includes and excludes."""
    keys = _internals.DispatchKey
    none = _internals.DispatchKeySet(keys.Undefined)
    return none.add(keys.BackendSelect).add(keys.ADInplaceOrView), none


def _without_saved_tensor_hooks() -> contextlib.AbstractContextManager[object]:
    if _internals._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
