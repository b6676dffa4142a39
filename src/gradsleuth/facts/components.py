"""The components of capture that an internal error, or a change in PyTorch, can disable one at a time."""

import enum


class Component(enum.Enum):
    """Each value is the name of the component's error boundary, which the record gives as `part`."""

    TAPE = "tape"
    KERNEL_AUDIT = "kernel audit"
    COMPILED_REGIONS = "compiled regions"
    SAVED_TENSORS = "saved tensors"
    SEEDS = "seeds"
    EVALUATIONS = "evaluations"
    HEAP_SCAN = "memory"
    MEMORY_MONITOR = "memory gauge"
    HOOKS = "hooks"
    TIMING = "timing"
    CRASHES = "crashes"
    RANKS = "ranks"
    EXCHANGE = "the exchange between ranks"
    FSDP_WRAPPING = "FSDP wrapping"
    CHECKPOINTS = "checkpoints"
    UNWRITTEN_TENSORS = "unwritten tensors"
    CLIPPING = "clipping"
    LOADERS = "loaders"
    TOKENS = "tokens"
