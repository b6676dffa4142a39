"""Keep results bit-identical on deep steps.

While any dispatch mode is on, a few of PyTorch's formulas take another route, which rounds differently
or raises. The interceptor is suspended for each of them. `benchmarks/exactness.py` finds them.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import internals, recursion
from gradsleuth.capture.core.frames import hide_our_frames
from gradsleuth.capture.core.patches import Leave, Patches, disguise, never_compile
from gradsleuth.capture.tape import interceptor

_internals: Any = torch._C

PART = "exactness"
"""This part has its own error boundaries, because the interceptor stays on for a while after another is disabled."""

SENSITIVE_NODES = (
    "ProdBackward",
    "CumprodBackward",
    "MaskedFillBackward1",
    "MaskedSelectBackward",
    "MedianBackward0",
    "NanmedianBackward0",
    "MinBackward1",
    "MaxBackward1",
    "CompiledFunctionBackward",
)
"""The backward nodes whose names start like this run without the interceptor."""


_INSIDE_SENSITIVE_NODES = ("masked_scatter_", "masked_select", "cumprod")
"""The sensitive nodes call these kernels, which the spare key still shows to the observer."""

_suspended = threading.local()

_SENSITIVE_OPERATORS: dict[str, Callable[..., bool]] = {
    "matmul": lambda first, second: first.dim() == second.dim() == 3 and first.shape[0] != second.shape[0],
    **dict.fromkeys(("linalg_svdvals", "linalg_eigvals", "linalg_eigvalsh"), lambda *args, **kwargs: True),
}
"""Each function returns whether a call is affected. `matmul` is affected if it broadcasts a matrix over a batch."""


def install() -> None:
    internals.require("tape")
    _register()


@functools.cache
def _register() -> tuple[object, ...]:
    """Register kernels under the spare key. They are reached only while the interceptor is on.

    They stay for the life of the process, since another thread may still have the key on when watching ends.
    """
    interceptor.self_test()
    key = interceptor.SPARE_KEY_NAME
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, key)
    for name, is_sensitive in _SENSITIVE_OPERATORS.items():
        aten.impl(name, _kernel(getattr(torch.ops.aten, name).default, is_sensitive), key)
    for name in _INSIDE_SENSITIVE_NODES:
        aten.impl(name, _kernel(getattr(torch.ops.aten, name).default, _in_sensitive_node), key)
    # Higher-order operators, such as `torch.cond`, dispatch in Python and know no fallback.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(interceptor.SPARE_KEY)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(interceptor.SPARE_KEY)
    return everything, aten


def _kernel(operator: Any, is_sensitive: Callable[..., bool]) -> Callable[..., Any]:
    spare = _internals.DispatchKeySet(interceptor.SPARE_KEY)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        room = recursion.allowance()
        try:
            with _internals.DisableTorchFunction(), _internals._ExcludeDispatchKeyGuard(spare):
                if not is_sensitive(*args, **kwargs):
                    return operator._op(*args, **kwargs)
                with interceptor.suspended() as found:
                    mode = found or (_suspended.interceptor() if _in_sensitive_node() else None)
                    if mode is None or mode.observer is None:
                        return operator._op(*args, **kwargs)
                    leave = mode.boundary.run(mode.observer.before, operator, args, kwargs)
                    result = operator._op(*args, **kwargs)
                    if leave is not None:
                        mode.boundary.run(leave, result)
                    return result
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            if room is not None:
                room.end()

    disguise(kernel)
    never_compile(kernel.__code__, nor_its_callees=True)
    return kernel


def suspend_for_node(_: object) -> None:
    """Suspend the interceptor from a node's pre-hook. Autograd restores the thread's state after the node has run."""
    mode = interceptor.stop()
    if mode is not None:
        _suspended.interceptor = weakref.ref(mode)
        _internals._dispatch_tls_set_dispatch_key_included(interceptor.SPARE_KEY, True)


def _in_sensitive_node(*args: Any, **kwargs: Any) -> bool:
    """Return whether a sensitive node is running. Only there is the spare key on without the mode."""
    return hasattr(_suspended, "interceptor") and not _internals._len_torch_dispatch_stack()


def protect_constructors(patches: Patches) -> None:
    """Suspend the interceptor in `Subclass(data)`, which raises if its tensor has passed through a Python handler."""
    own = Patches(patches.boundary.sibling(PART))
    patches.on_undo(own.undo)

    def enter(args: list[Any], kwargs: dict[str, Any]) -> Leave | None:
        mode = interceptor.stop()
        return None if mode is None else lambda _: interceptor.start(mode)

    def protect(subclass: type) -> None:
        if subclass.__module__.partition(".")[0] != "torch":
            own.observe_method(subclass, "__new__", enter)

    def defined(subclass: type, /, **kwargs: Any) -> None:
        super(Tensor, subclass).__init_subclass__(**kwargs)  # type: ignore[misc]
        if not issubclass(subclass, torch.nn.Parameter):
            own.boundary.run(protect, subclass)

    for subclass in _subclasses(Tensor):
        protect(subclass)
    own.replace(Tensor, "__init_subclass__", classmethod(defined))


def methods_are_compared() -> bool:
    """Return whether a `__torch_function__` of the user's may recognise `Tensor`'s methods by identity."""
    own = (kind for kind in _subclasses(Tensor) if not kind.__module__.startswith("torch"))
    return _internals._len_torch_function_stack() > 0 or any("__torch_function__" in vars(kind) for kind in own)


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        if subclass is not torch.nn.Parameter:
            yield from _subclasses(subclass)  # Children come first, as they may inherit their parent's `__new__`.
            yield subclass
