"""What the kernel audit finds."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import LayerCall, Operator, Phase


class Layout(str, enum.Enum):
    CONTIGUOUS = "contiguous"
    OFFSET = "offset"
    """Contiguous, and begins inside its storage."""
    AMBIGUOUS = "ambiguously strided"
    """Contiguous, with unusual strides along axes of length 1, from which kernels guess another format."""
    CHANNELS_LAST = "channels-last"
    TRANSPOSED = "transposed"
    SLICED = "sliced"
    EXPANDED = "expanded"
    OVERLAPPING = "overlapping"


@functools.lru_cache(maxsize=1024)
def layout_of(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Layout:
    axes = [(stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1]
    if 0 in shape:
        return Layout.CONTIGUOUS
    if any(not stride for stride, _ in axes):
        return Layout.EXPANDED
    reach, gaps = 1, False
    for stride, size in sorted(axes):
        if stride < reach:
            return Layout.OVERLAPPING
        gaps |= stride > reach
        reach += stride * (size - 1)
    if gaps:
        return Layout.SLICED
    if axes != sorted(axes, reverse=True):
        others = [stride for axis, stride in enumerate(strides) if axis != 1 and shape[axis] > 1]
        channels_last = len(shape) in (4, 5) and strides[1] == 1 and others == sorted(others, reverse=True)
        return Layout.CHANNELS_LAST if channels_last else Layout.TRANSPOSED
    if axes and tuple(strides) != contiguous_strides(shape):
        return Layout.AMBIGUOUS
    return Layout.OFFSET if offset else Layout.CONTIGUOUS


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


@dataclass(frozen=True, slots=True)
class KernelOperand:
    """A tensor argument as the program passed it."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: str
    device: str

    @property
    def layout(self) -> Layout:
        return layout_of(self.shape, self.strides, self.offset)


class Symptom(str, enum.Enum):
    WRONG = "wrong"
    UNWRITTEN = "unwritten"
    """The destination keeps its old values."""
    SATURATED = "saturated"
    """A sum in half precision has lost most of its value."""
    SMEARED = "smeared"
    """The destination overlaps a source. The kernel is right on separate tensors."""
    SLOPE = "wrong gradient"
    """Autograd's gradient for the operator is not its slope."""


class Factor(str, enum.Enum):
    """What a trial varies, in the order in which they are preferred as the trigger."""

    LAYOUT = "layout"
    DTYPE = "dtype"
    DEVICE = "device"
    OPTION = "option"
    KERNEL = "kernel"
    """The same sum by other kernels: unfused, tensor by tensor, or from simpler operators."""


@dataclass(frozen=True, slots=True)
class KernelVariant:
    """The call once more, with one thing changed."""

    factor: Factor
    change: str
    """Such as "in float32"."""
    works: bool
    operands: tuple[KernelOperand, ...] = ()
    """For a layout, those that were made contiguous."""


@dataclass(slots=True)
class KernelMismatch:
    """One call's result is wrong by more than rounding, and is so again on copies."""

    operator: str
    dtype: str
    devices: tuple[str, ...]
    """Two, for a transfer."""
    result: str
    symptom: Symptom
    wrong: int
    elements: int
    got: float
    expected: float
    """Both at the element that is furthest off."""
    reference: str
    """What `expected` comes from, in words."""
    proved: bool
    """False where only a formula contradicts the kernel, or it may just be too coarse for these values."""
    trials: list[KernelVariant] = field(default_factory=list)
    shrunk: bool = False
    """The call was too large to copy, so a corner of it was run."""

    @property
    def account(self) -> str:
        if self.symptom is Symptom.SLOPE:
            return (
                f"along {self.wrong} of {self.elements} random directions, the gradient of {self.result} is off: "
                f"one slope is {self.got:.4g}, where {self.reference} is {self.expected:.4g}"
            )
        verb = "keep their old values" if self.symptom is Symptom.UNWRITTEN else "are wrong"
        corner = "; the call was too large to copy, so this is a corner of it" if self.shrunk else ""
        return (
            f"{self.wrong:,} of {self.elements:,} elements of {self.result} {verb}: one is {self.got:.4g}, "
            f"where {self.reference} gives {self.expected:.4g}{corner}"
        )

    @property
    def remedies(self) -> list[KernelVariant]:
        return [trial for trial in self.trials if trial.works]


@dataclass(slots=True)
class CallContext:
    """Where in the program a call was made."""

    phase: Phase
    site: Site | None
    """In backward, the line of the forward operator."""
    layer: LayerCall | None = None
    built_at: Site | None = None
    """The optimizer that made the call, or the definition of the user's own operator."""
    operators: Sequence[Operator] = ()
    """The tape up to the call."""
    creators: Mapping[int, Operator] = field(default_factory=dict)


@dataclass(slots=True)
class KernelFault(Fact):
    """Of one of PyTorch's own operators."""

    mismatch: KernelMismatch
    context: CallContext
    parameters: list[Parameter]
    """Those that an optimizer updates through calls of this kind."""
    reproducer: str = ""
    """Its path."""
    own_values: tuple[str, ...] = ()
    """The arguments for which the reproducer holds the run's values."""
    trouble: str = ""
    """Why there is none."""
    is_told: bool = False


@dataclass(slots=True)
class ExtensionFault(Fact):
    """Of a custom operator or Function."""

    mismatch: KernelMismatch
    context: CallContext


@dataclass(slots=True)
class UndeclaredWrite(Fact):
    """A custom operator or Function changed an input or its previous result, and PyTorch was not told."""

    operator: str
    operand: KernelOperand
    changed: int | None
    """Elements. None where it returned the same memory again."""
    storage: int
    returned: bool
    """The call's result is that same storage."""
    context: CallContext
    after: int
    """The first operator of the tape after the call."""
    sequence: int
    """Of the call's graph node."""


@dataclass(slots=True)
class RegionMismatch(Fact):
    """A compiled graph against the same graph run eagerly."""

    site: Site | None
    """Where the result at fault is computed, or the input at fault is first used."""
    called_at: Site | None
    backend: str
    what: str
    error: float
    rounding: float
    """Both are relative to the norm of the eager result."""


@dataclass(slots=True)
class Unaudited(Fact):
    """Code that the audit had reason to check, and could not."""

    name: str
    reason: str
    compiled: bool = False


@dataclass(slots=True)
class AuditCoverage:
    """Counts kinds of call: an operator with its dtypes, layouts, options and rough sizes."""

    seen: int = 0
    checked: int = 0
    skip_reason: str = ""
