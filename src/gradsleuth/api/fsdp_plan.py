"""The result of `fsdp_plan`. This module does not import torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FsdpPlan:
    """A choice of units for `FullyShardedDataParallel`. `str()` gives a table, and what wrapping cannot separate."""

    policy: Any = field(repr=False)
    """The value to pass as `auto_wrap_policy`. It works only for the model object that it was made for."""
    use_orig_params: bool
    """Whether some unit still holds both frozen and trainable parameters, so that FSDP needs this option."""
    units: dict[str, tuple[str, ...]]
    """The names of each unit's parameters, by the name of its module. The root is ""."""
    obstacles: tuple[str, ...]
    """What no policy can separate, in words. It is empty if no unit mixes dtypes or values of `requires_grad`."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text
