"""Find where a forward pass stops gradients, and hold the stopped values constant.

A backward pass treats those values as constants, so finite differences match it only while they are held.
"""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gradsleuth.capture.core.frames import Author, authors, user_site
from gradsleuth.capture.core.values import in_backward
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.subjects import Site

_ESCAPES = {"item": ".item()", "tolist": ".tolist()", "__float__": "float()"}
_SPELLINGS = {"detach": ".detach()", "data": ".data", "grad": "autograd.grad() without create_graph=True", **_ESCAPES}
_STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "argmax", "argmin", "bucketize"})
_internals: Any = torch._C


@dataclass(frozen=True)
class Stop:
    """A line that changes gradients on purpose, or by accident."""

    what: str
    site: Site | None
    module: nn.Module | None
    in_torch: bool = False
    """Whether the line belongs to one of PyTorch's layers, such as the power iteration of spectral norm."""


class Stops:
    """Records the stops of one forward pass, and substitutes their recorded values in later passes."""

    def __init__(self) -> None:
        self.values: dict[Stop, list[Any]] = {}
        """The results of each stop in the recorded forward pass, call by call."""
        self.surrogates: dict[Stop, None] = {}
        """The hooks and operators that replace one gradient with another."""
        self.step_functions = 0
        """The number of calls so far to step functions such as `round`."""
        self._recording = False
        self._held: Collection[Stop] = ()
        self._calls: Counter[Stop] = Counter()

    def begin(self, *, record: bool = False, held: Collection[Stop] = ()) -> None:
        self._recording, self._held = record, held
        self._calls.clear()

    def on_call(self, name: str, tensors: list[Tensor], keywords: dict[str, Any], result: Any) -> Any:
        """Return the result that a torch function should give, which is the recorded one for a held stop."""
        self.step_functions += name.rstrip("_") in _STEP_FUNCTIONS
        if not (self._recording or self._held) or in_backward() or _in_custom_forward():
            return result
        if _internals._are_functorch_transforms_active() or not any(tensor.requires_grad for tensor in tensors):
            return result
        if self._recording and (name == "register_hook" or "fake_quant" in name or keywords.get("hard")):
            self.surrogates[_stop_at_caller(f"{name}()")] = None
        if not _is_stopped(name, result):
            return result
        what = _SPELLINGS.get(name, f"{name}()" if torch.is_grad_enabled() else "running without gradients")
        stop = _stop_at_caller(what)
        if self._recording:
            self.values.setdefault(stop, []).append(_copy(result))
        elif stop in self._held and self._calls[stop] < len(self.values[stop]):
            held = self.values[stop][self._calls[stop]]
            self._calls[stop] += 1
            if [t.shape for t in tensors_in(held)] == [t.shape for t in tensors_in(result)]:
                return _copy(held)
        return result


def running_module() -> nn.Module | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == "_call_impl")
    return next((frame.f_locals["self"] for frame in frames if "self" in frame.f_code.co_varnames), None)


def _stop_at_caller(what: str) -> Stop:
    frame = sys._getframe(1)
    while frame.f_back is not None and authors[frame.f_code.co_filename] is Author.GRADSLEUTH:
        frame = frame.f_back
    in_torch = str(frame.f_globals.get("__name__")).startswith("torch.nn.utils.")
    return Stop(what, user_site(frame), running_module(), in_torch)


def _in_custom_forward() -> bool:
    """Detect a custom Function's forward, which turns forward-mode gradients off. `no_grad` leaves them on."""
    return not _internals._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _is_stopped(name: str, result: object) -> bool:
    if name in _ESCAPES:
        return True
    if name.endswith("_like") or name.startswith("new_"):  # These functions use only the shape of their input.
        return False
    outputs = [tensor for tensor in tensors_in(result) if tensor.is_floating_point() or tensor.is_complex()]
    # A view that is taken under `no_grad` claims to require a gradient, but passes none back.
    return bool(outputs) and not any(t.requires_grad and (t.grad_fn or not t._is_view()) for t in outputs)


def _copy(result: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), result)
