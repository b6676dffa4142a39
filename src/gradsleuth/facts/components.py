"""The components of capture that can be lost on their own, to an internal error or to a change in PyTorch."""

from __future__ import annotations

import enum


class Component(enum.Enum):
    """Each value is the name of the component's error boundary, which the record gives as `part`."""

    TAPE = "tape"
    KERNEL_AUDIT = "kernel audit"
    COMPILED_REGIONS = "compiled regions"
    SAVED_TENSORS = "saved tensors"
    SEEDS = "seeds"
    HEAP_SCAN = "memory"
    MEMORY_MONITOR = "memory gauge"
    HOOKS = "hooks"
    TIMING = "timing"
    CRASHES = "crashes"
    RANKS = "ranks"
    FSDP_WRAPPING = "FSDP wrapping"
    CLIPPING = "clipping"
    LOADERS = "loaders"
