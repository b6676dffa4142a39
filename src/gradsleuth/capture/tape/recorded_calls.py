"""Record an operator call without its tensors, and run it again on other tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Slot:
    """A placeholder for a tensor. The code that records a call decides what the index refers to."""

    index: int


@dataclass(slots=True)
class RecordedCall:
    """An operator and its arguments, with a `Slot` in place of each tensor."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]

    def run(self, tensor_of: Callable[[Slot], Tensor]) -> Any:
        args, kwargs = _replace((self.args, self.kwargs), Slot, tensor_of)
        return self.operator(*args, **kwargs)


def record_call(operator: Any, args: Any, kwargs: dict[str, Any], slot_of: Callable[[Tensor], Slot]) -> RecordedCall:
    """Return the recorded form of a call. `slot_of` receives the tensors in the order of the arguments."""
    return RecordedCall(operator, *_replace((args, kwargs), Tensor, slot_of))


def _replace(item: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(item, list | tuple):
        return [_replace(each, kind, replacement) for each in item]
    if isinstance(item, dict):
        return {name: _replace(each, kind, replacement) for name, each in item.items()}
    return replacement(item) if isinstance(item, kind) else item
