"""The results of the kernel audit, which checks the results of operators against references."""

import enum
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from gradsleuth.facts.base import Fact
from gradsleuth.facts.subjects import Parameter, Site
from gradsleuth.facts.tape import LayerCall, Operator, Phase

FAILED_ON_COPIES = "made the device fail when the audit ran it again on copies"


class Layout(str, enum.Enum):
    """How a tensor's elements lie in its storage."""

    CONTIGUOUS = "contiguous"
    OFFSET = "offset"
    """The tensor is contiguous, and begins inside its storage."""
    AMBIGUOUS = "ambiguously strided"
    """The tensor is contiguous, but its strides on axes of length 1 make kernels guess another memory format."""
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
    """The way in which an operator's result is wrong."""

    WRONG = "wrong"
    UNWRITTEN = "unwritten"
    """The destination keeps its old values."""
    SATURATED = "saturated"
    """A sum in half precision is off by a large part of its value, and is right in float32."""
    IMPRECISE = "imprecise"
    """The same with a smaller error, which is still more than the rounding of the inputs and the result explains."""
    SMEARED = "smeared"
    """The destination overlaps a source. The kernel is right on separate tensors."""
    SLOPE = "wrong gradient"
    """Autograd's gradient for the operator disagrees with a finite difference."""


class Factor(str, enum.Enum):
    """What a `KernelVariant` changes. If several changes fix the result, the first here is named as the cause."""

    LAYOUT = "layout"
    DTYPE = "dtype"
    DEVICE = "device"
    OPTION = "option"
    KERNEL = "kernel"
    """Other kernels compute the same result: unfused, tensor by tensor, or from simpler operators."""


@dataclass(frozen=True, slots=True)
class KernelVariant:
    """A repeat of a faulty call with one thing changed. `works` says whether its result was right."""

    factor: Factor
    change: str
    """The change in words, such as "in float32"."""
    works: bool
    operands: tuple[KernelOperand, ...] = ()
    """For a change of layout, the operands that were made contiguous."""


@dataclass(slots=True)
class KernelMismatch:
    """A call whose result is wrong by more than rounding, and is wrong again when it is repeated on copies."""

    operator: str
    dtype: str
    devices: tuple[str, ...]
    """The call's device, or both devices of a transfer."""
    result: str
    """The name of the result that is wrong."""
    symptom: Symptom
    wrong: int
    """How many of the `elements` are wrong. For a wrong gradient, both fields count random directions."""
    elements: int
    got: float
    expected: float
    """The reference's value at the element that is furthest off, where the kernel gave `got`."""
    reference: str
    """Where `expected` comes from, in words."""
    proved: bool
    """False if only a formula contradicts the kernel, the kernel may just be too imprecise for these values, or an
    extension seems to need the layout that it was given."""
    variants: list[KernelVariant] = field(default_factory=list)
    shrunk: bool = False
    """Whether the call was too large to copy, so that only a slice of it was run."""

    @property
    def description(self) -> str:
        """Return the mismatch in words, with its figures."""
        if self.symptom is Symptom.SLOPE:
            return (
                f"along {self.wrong} of {self.elements} random directions, the gradient of {self.result} is off: "
                f"along one of them it is {self.got:.4g}, where {self.reference} is {self.expected:.4g}"
            )
        verb = "keep their old values" if self.symptom is Symptom.UNWRITTEN else "are wrong"
        caveat = "; the call was too large to copy, so only a slice of it was checked" if self.shrunk else ""
        return (
            f"{self.wrong:,} of {self.elements:,} elements of {self.result} {verb}: one is {self.got:.4g}, "
            f"where {self.reference} gives {self.expected:.4g}{caveat}"
        )

    @property
    def working_variants(self) -> list[KernelVariant]:
        return [trial for trial in self.variants if trial.works]


@dataclass(slots=True)
class CallContext:
    """Where in the program a call was made."""

    phase: Phase
    site: Site | None
    """The call's line. In a backward pass, it is the line of the forward operator."""
    layer: LayerCall | None = None
    built_at: Site | None = None
    """The line that built the optimizer which made the call, or that defines the user's own operator."""
    operators: Sequence[Operator] = ()
    """The tape up to the call."""
    creators: Mapping[int, Operator] = field(default_factory=dict)
    """The forward operator behind each graph node, by the node's sequence number."""


@dataclass(slots=True)
class KernelFault(Fact):
    """Published when one of PyTorch's own operators gives a wrong result, and again as more parameters are affected."""

    mismatch: KernelMismatch
    context: CallContext
    parameters: list[Parameter]
    """The parameters that an optimizer updates through calls of this kind."""
    reproducer: str = ""
    """The path of a script that reproduces the fault."""
    own_values: tuple[str, ...] = ()
    """The arguments for which the reproducer holds the values of this run."""
    no_reproducer_reason: str = ""
    """Why no reproducer could be written."""
    published: bool = False
    """Whether the fault of an optimizer's call has been published before."""


@dataclass(slots=True)
class ExtensionFault(Fact):
    """Published when a custom operator or a custom `autograd.Function` gives a wrong result."""

    mismatch: KernelMismatch
    context: CallContext


@dataclass(slots=True)
class UndeclaredWrite(Fact):
    """Published when a custom operator or Function overwrites an input, or its previous result, unknown to PyTorch."""

    operator: str
    operand: KernelOperand
    changed: int | None
    """The number of elements that changed. It is None if the call returned the memory of its previous result."""
    storage: int
    """The overwritten storage, as an index into the tape's storages."""
    returned: bool
    """Whether the call's result lies in that storage."""
    context: CallContext
    after: int
    """The index of the tape's first operator after the call."""
    sequence: int
    """The sequence number of the call's graph node."""


@dataclass(slots=True)
class RegionMismatch(Fact):
    """Published when a compiled graph has repeatedly disagreed with the same graph run eagerly."""

    site: Site | None
    """The line that computes the wrong output, or that first uses the input whose gradient is wrong."""
    called_at: Site | None
    backend: str
    what: str
    """The wrong result in words, such as "output 1"."""
    error: float
    rounding: float
    """The error that rounding would explain. Like `error`, it is relative to the norm of the eager result."""


@dataclass(slots=True)
class RegionCompared(Fact):
    """Published when a compiled graph has been compared with eager mode often enough to show a mismatch."""


@dataclass(slots=True)
class Unaudited(Fact):
    """Published for custom code, or a `compiled` graph, that the audit should have checked and could not."""

    name: str
    reason: str
    compiled: bool = False


class CallGroup(enum.Enum):
    """The calls that only one rule judges. Each value names such a call in the report."""

    HALF_SUM = "sum in half precision"
    OVERLAP = "write to the storage of its own source"
    EXTENSION = "call of a custom operator or Function"


MAX_GROUP = 1024  # Kinds of call that are counted in one group.


@dataclass(slots=True)
class AuditCoverage:
    """Counts of the kinds of call. A kind is an operator with its dtypes, layouts, options and rough sizes."""

    seen: int = 0
    checked: int = 0
    skip_reason: str = ""
    groups: dict[CallGroup, dict[int, bool]] = field(default_factory=lambda: {group: {} for group in CallGroup})
    """For each group, whether each kind of call in it has been checked, by the kind's hash."""

    def note(self, group: CallGroup, kind: Hashable, *, checked: bool = False) -> None:
        kinds, key = self.groups[group], hash(kind)
        if key in kinds or len(kinds) < MAX_GROUP:
            kinds[key] = checked or kinds.get(key, False)
