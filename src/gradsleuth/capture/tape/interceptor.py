"""Show each operator to an observer, through a `TorchDispatchMode` that changes no result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from gradsleuth.capture.core import internals, recursion
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import hide_our_frames
from gradsleuth.capture.core.patches import Leave, Patches, disguise, never_compile

_internals: Any = torch._C
_Key = internals.find("torch._C.DispatchKey")

SPARE_KEY_NAME = "TESTING_ONLY_GenericMode"
SPARE_KEY: Any = None if internals.missing_api("tape") else _internals._parse_dispatch_key(SPARE_KEY_NAME)
"""This key lies above autograd, and is on while the mode is. With it, `exactness` sees operators undecomposed."""

_KEYS = {} if _Key is None else _Key.__members__
_LAZY_VALUE_KEYS = tuple(map(_KEYS.get, ("Conjugate", "Negative", "ZeroTensor")))
_AUTOCAST_KEYS = tuple(key for name, key in _KEYS.items() if name.startswith("Autocast"))


class Observer(Protocol):
    def before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None: ...


class Interceptor(internals.TorchDispatchMode):
    """The dispatch mode. It is pushed without `__enter__`, so PyTorch's Python flags never say that a mode is on."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer, boundary: ErrorBoundary) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.observer: Observer | None = observer
        self.boundary = boundary

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Returning True would import Dynamo. `never_compile` below has the same effect.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, room = kwargs or {}, recursion.allowance()
        try:
            with _internals.DisableTorchFunction():
                observer = self.observer
                leave = None if observer is None else self.boundary.run(observer.before, func, args, kwargs)
                with _as_without_a_mode(func):
                    # Calling `_op` equals calling the overload, with one frame fewer in the user's traceback.
                    result = (func._op if type(func) is torch._ops.OpOverload else func)(*args, **kwargs)
                if leave is not None:
                    self.boundary.run(leave, result)
                return result
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            if room is not None:
                room.end()


disguise(Interceptor.__torch_dispatch__)
never_compile(Interceptor.__torch_dispatch__.__code__, nor_its_callees=True)


def _as_without_a_mode(func: Any) -> Any:
    """Return a guard that restores the dispatch keys that kernels rely on, which are off in a mode's handler."""
    if not isinstance(func, torch._ops.OpOverload):
        return contextlib.nullcontext()
    keys: tuple[Any, ...] = _LAZY_VALUE_KEYS
    name = func.__name__
    if name.startswith("_foreach_"):
        keys += (_Key.ADInplaceOrView,)  # This key increments `_version`.
    elif getattr(func, "namespace", "aten") not in ("aten", "profiler", "prim"):
        with _internals._RestorePythonTLSSnapshot():
            excluded = _internals._dispatch_tls_local_exclude_set()
        keys += tuple(key for key in _AUTOCAST_KEYS if not excluded.has(key))
    excluded = _internals._dispatch_tls_local_exclude_set()
    for key in keys:
        excluded = excluded.remove(key)
    return _internals._ForceDispatchKeyGuard(_internals._dispatch_tls_local_include_set(), excluded)


def self_test() -> None:
    """Try the calls that run outside any error boundary, so a change in PyTorch fails here, not in user code."""
    spare = _internals.DispatchKeySet(SPARE_KEY)
    with _internals._ExcludeDispatchKeyGuard(spare), _as_without_a_mode(torch.ops.aten._foreach_add.List):
        pass


def is_profiled() -> bool:
    """Return whether PyTorch's profiler is on. It would count each intercepted operator twice."""
    return bool(_internals._autograd._profiler_enabled())


def is_bypassed() -> bool:
    """Return whether operators skip every mode right now, as they do during our own reads."""
    return bool(_internals._dispatch_tls_local_exclude_set().has(_Key.Python))


def can_start() -> bool:
    return not internals.missing_api("tape") and is_untraced() and not is_profiled()


def is_untraced() -> bool:
    """Return False while PyTorch traces or transforms the program, instead of running it."""
    infrastructure = _internals._TorchDispatchModeKey.__members__.values()
    return not (
        any(_internals._get_dispatch_mode(key) is not None for key in infrastructure)
        or _internals._are_functorch_transforms_active()
        or _internals._get_tracing_state()
    )


def start(interceptor: Interceptor) -> None:
    """Push the interceptor below the user's modes on this thread, because their `__exit__` pops the top mode."""
    _restack([interceptor, *_unstack()])


def stop() -> Interceptor | None:
    """Take the interceptor off this thread's stack of modes, and return it."""
    interceptor = current()
    if interceptor is not None:
        _restack([mode for mode in _unstack() if not isinstance(mode, Interceptor)])
    return interceptor


def current() -> Interceptor | None:
    return next((mode for mode in reversed(_modes()) if isinstance(mode, Interceptor)), None)


@contextlib.contextmanager
def suspended() -> Iterator[Interceptor | None]:
    interceptor = stop()
    try:
        yield interceptor
    finally:
        if interceptor is not None:
            start(interceptor)


def install(patches: Patches) -> None:
    """Repair the dispatch keys after `inference_mode`, whose exit ignores that the mode started or stopped inside."""
    if not internals.is_available("tape", patches.boundary):
        return
    if not hasattr(internals.TorchDispatchMode, "supports_higher_order_operators"):
        patches.observe(torch._ops.HigherOrderOperator, "dispatch", _admit_to_higher_order_operator)
    repair = Patches(patches.boundary.sibling("inference mode"))  # The repair must outlast a failure of capture.
    repair.observe(torch.inference_mode, "__exit__", lambda args, kwargs: leave)
    undone = False

    def leave(_: object) -> None:
        _match_keys_to_stack()
        if undone and not torch.is_inference_mode_enabled():
            repair.undo()

    def undo() -> None:
        nonlocal undone
        undone = True
        repair.boundary.run(leave, None)
        if not repair.boundary.enabled:
            repair.undo()

    patches.on_undo(undo)


def _admit_to_higher_order_operator(args: list[Any], _: dict[str, Any]) -> None:
    """On torch 2.8, an operator such as `torch.cond` raises under any mode for which it has no rule of its own."""
    operator = args[0]
    operator.python_key_table.setdefault(Interceptor, lambda mode, *a, **k: mode.__torch_dispatch__(operator, (), a, k))


def _modes() -> list[Any]:
    count = 0 if internals.missing_api("tape") else _internals._len_torch_dispatch_stack()
    return [_internals._get_dispatch_stack_at(index) for index in range(count)]


def _unstack() -> list[Any]:
    """Pop and return every mode except PyTorch's infrastructure modes, which have slots of their own."""
    count = sum(not hasattr(mode, "_mode_key") for mode in _modes())
    return [_internals._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


def _restack(modes: list[Any]) -> None:
    for mode in modes:
        _internals._push_on_torch_dispatch_stack(mode)
    _match_keys_to_stack()


def _match_keys_to_stack() -> None:
    any_mode = _internals._len_torch_dispatch_stack() > 0
    _internals._dispatch_tls_set_dispatch_key_included(_Key.Python, any_mode)
    _internals._dispatch_tls_set_dispatch_key_included(_Key.PythonTLSSnapshot, any_mode)
    _internals._dispatch_tls_set_dispatch_key_included(SPARE_KEY, current() is not None)
