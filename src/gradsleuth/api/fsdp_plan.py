"""What `fsdp_plan` returns. It needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FsdpPlan:
    """Units for `FullyShardedDataParallel`. `str()` gives them as a table, with what wrapping cannot separate."""

    policy: Any = field(repr=False)
    """To pass as `auto_wrap_policy`. It knows the very modules of the model that it was made for."""
    use_orig_params: bool
    """Whether some unit still holds both frozen and trainable parameters, so that FSDP needs this option."""
    units: dict[str, tuple[str, ...]]
    """The names of each unit's parameters, by the name of its module. The root is ""."""
    obstacles: tuple[str, ...]
    """In words, what no policy can separate. Empty if every unit is of one sort."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text
