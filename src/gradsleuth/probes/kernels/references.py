"""Compute what a call should return, and how far rounding alone can move a result away from that."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradsleuth.probes.kernels import ambiguity, formulas, operators
from gradsleuth.probes.kernels.calls import CopiedCall, Formula, ResultKey, Results
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, HostTensor, dtype_name

MARGIN = 16  # An error must be this many times the expected rounding. PyTorch's own operator samples need about 4.
NOTE_MARGIN = 4  # The same for a note about a sum in half precision.
# An error must exceed this fraction of the largest result, or of the largest in-place change. Fast approximations and
# Winograd convolutions stay below it.
MIN_ERROR = 0.01
JITTER_EPSILONS = 4  # Inputs are moved by this many epsilons, which passes any threshold that rounding could.
JITTER_DIRECTIONS = 2  # Inputs are moved both ways along this many random directions.
MIN_UNWRITTEN = 8  # A write is lost if this many elements, and half of those that had to change, did not change.
MAX_FLIPPED = 0.05  # bfloat16 may round this fraction of the coordinates across a pixel's edge.
CANCELLED = 1e-12  # A result below this fraction of the inputs is zero, apart from float64's own rounding.
CHUNK_SIZE = 1 << 15  # The quick comparison takes this many elements at a time, to keep its copies small.
NEGLIGIBLE = 1e-15  # Squares underflow in float32 not far below this.


@dataclass(frozen=True)
class Flaw:
    """The elements of one result that differ from the reference by more than rounding."""

    address: ResultKey
    got: Tensor
    expected: Tensor  # Both `got` and `expected` are in float64.
    wrong: Tensor  # This mask marks the wrong elements.
    scale: float  # This is the largest expected magnitude or, for a destination, the largest expected change.
    unwritten: bool

    @functools.cached_property
    def errors(self) -> Tensor:
        return (self.got - self.expected).abs().nan_to_num(math.inf, math.inf).masked_fill(~self.wrong, 0)

    @property
    def share(self) -> float:
        """The largest error as a fraction of `scale`."""
        return float(self.errors.max()) / max(self.scale, NEGLIGIBLE)

    @property
    def worst(self) -> tuple[float, float]:
        position = self.errors.argmax()
        return float(self.got.flatten()[position]), float(self.expected.flatten()[position])


class Reference:
    """The expected results of the `original` call, computed by running `call` or applying `formula` to it."""

    def __init__(self, original: CopiedCall, call: CopiedCall, formula: Formula | None, results: Results) -> None:
        self.original, self.call, self.formula = original, call, formula
        self.results = ambiguity.indices_to_values(original, results)
        self._before = original.before()
        self._jittered: dict[str | None, list[Results]] = {}
        self._epsilon = torch.finfo(original.dtype).eps if original.dtype in FLOATS else 0.0
        if original.traits.multiplies and original.dtype is torch.float32:
            self._epsilon = max(self._epsilon, operators.reduced_precision({each.type for each in original.devices}))
        # Long sums are accumulated in at least float32, and their error grows with the square root of their length.
        terms = 1 if original.traits.pointwise else max((each.values.numel() for each in call.tensors), default=1)
        self._accumulation = min(self._epsilon, torch.finfo(torch.float32).eps) * math.sqrt(terms)

    @classmethod
    def of(cls, original: CopiedCall, *, exact: bool = False) -> Reference | None:
        """Return the most independent reference that runs. With `exact`, as for a comparison, dtypes are kept."""
        plain = (original.on_host() if original.traits.builtin else original).contiguous()
        candidates: list[tuple[CopiedCall, Formula | None]] = []
        if original.traits.builtin and not exact:
            wide, formula = plain.widened(torch.float64), formulas.find(original.operator)
            candidates = [(wide, formula), (wide, None)] if formula is not None else [(wide, None)]
        for call, how in [*candidates, (plain, None)]:
            if (results := call.run(how)) is not None:
                return cls(original, call, how, results)
        return None

    def __str__(self) -> str:
        if not self.original.traits.builtin:
            return "the same code on contiguous copies"
        source = "the same operator" if self.formula is None else formulas.describe(self.formula)
        return f"{source} on contiguous {dtype_name(self.call.dtype)} copies on the CPU"

    def flaw(self, results: Results | None, *, finite_only: bool = False, margin: float = MARGIN) -> Flaw | None:
        """Return the error of a result that is off by more than rounding, or None if there is none."""
        flaws = self._flaws(results or {}, finite_only, margin)
        if self.original.sums_in_half:  # A slight error in a weight's gradient must not hide a gross one in the bias's.
            return max(flaws, key=lambda flaw: flaw.share, default=None)
        return next(flaws, None)

    def is_fixed(self, flaw: Flaw, results: Results | None) -> bool:
        """Return whether `results` are right, and much closer to the reference at the elements that `flaw` marks."""
        if results is None or self.flaw(results) is not None:
            return False
        result = ambiguity.indices_to_values(self.original, results).get(flaw.address)
        distance = math.inf
        if result is not None and result.shape == flaw.expected.shape:
            distance = float(replace(flaw, got=result.double()).errors.max())
        return distance * (2 if flaw.unwritten else MARGIN) <= float(flaw.errors.max())

    def _flaws(self, results: Results, finite_only: bool, margin: float) -> Iterator[Flaw]:
        for address, result in ambiguity.indices_to_values(self.original, results).items():
            expected = self.results.get(address)
            comparable = expected is not None and expected.shape == result.shape and result.numel()
            if comparable and (flaw := self._compare(address, result, finite_only, margin)) is not None:
                yield flaw

    def _compare(self, address: ResultKey, result: Tensor, finite_only: bool, margin: float) -> Flaw | None:
        before = self._before.get(address)
        if _clearly_agree(result, self.results[address], before):
            return None
        got, expected = result.double(), self.results[address].double()
        if torch.equal(got, expected):
            return None
        before = before.double() if before is not None and before.shape == got.shape else None
        if result.dtype not in FLOATS:
            wrong = result != self.results[address]
            return Flaw(address, got, expected, wrong, 1.0, before is not None and torch.equal(got, before))
        limits = torch.finfo(result.dtype)
        comparable = expected.abs() < limits.max / 2
        if finite_only:
            comparable &= got.isfinite()
        expected, got = expected.masked_fill(~comparable, 0), got.masked_fill(~comparable, 0)
        errors = (got - expected).abs_().nan_to_num_(math.inf, math.inf)
        scale = largest = float(expected.abs().max())
        epsilon, least = max(self._epsilon, limits.eps), max(NEGLIGIBLE, limits.tiny / 4)
        floor = margin * ((epsilon + self._accumulation) * largest + least)
        unchanged = None
        if before is not None:
            change = (expected - before).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(~comparable, 0)
            scale, unchanged = min(largest, float(change.max())), (got == before) | (got.isnan() & before.isnan())
            must_change = change > epsilon * before.abs().nan_to_num_(0, 0, 0) + 4 * least
            unwritten = must_change & unchanged
            if unwritten.sum() >= max(MIN_UNWRITTEN, int(must_change.sum()) / 2):
                # Leave out the elements whose missing change could come from rounding in the other arguments.
                unwritten &= change > self._sensitivity(address, fixed=address.argument) * JITTER_EPSILONS
                if unwritten.sum() >= max(MIN_UNWRITTEN, int(must_change.sum()) / 2):
                    return Flaw(address, got, expected, unwritten, scale, unwritten=True)
        floor = max(floor, MIN_ERROR * scale)
        if float(errors.max()) <= floor:
            return None
        if largest <= CANCELLED * self._largest_input:  # The result is zero, so the inputs must give the scale.
            floor = max(floor, MIN_ERROR * self._largest_input)
        movement = self._sensitivity(address)
        typical = float(movement.nan_to_num(0, 0).mean()) * (1 + self._accumulation / epsilon)
        wrong = errors > floor + margin * (movement + typical)
        if int(wrong.sum()) <= MAX_FLIPPED * wrong.numel() * self.original.traits.rounds_coordinates:
            return None
        return Flaw(address, got, expected, wrong, scale, unchanged is not None and bool(unchanged[wrong].all()))

    @functools.cached_property
    def _largest_input(self) -> float:
        written = self.original.traits.written
        inputs = (each.values for each in self.call.tensors if each.original.name not in written)
        return max((_magnitude(x.nan_to_num(0, 0, 0)) for x in inputs if x.dtype in FLOATS and x.numel()), default=0)

    def _sensitivity(self, address: ResultKey, fixed: str | None = None) -> Tensor:
        """Return how far each element moves when all inputs except the `fixed` one are rounded differently."""
        if fixed not in self._jittered:
            self._jittered[fixed] = list(self._jitter(fixed))
        expected = self.results[address].double()
        movement = torch.zeros_like(expected)
        for results in self._jittered[fixed]:
            moved = results.get(address)
            if moved is None or moved.shape != expected.shape:
                return movement.fill_(math.inf)
            movement = torch.maximum(movement, (moved.double() - expected).abs().nan_to_num(math.inf, math.inf))
        return movement / JITTER_EPSILONS

    def _jitter(self, fixed: str | None) -> Iterator[Results]:
        for direction in range(JITTER_DIRECTIONS):
            for size in (JITTER_EPSILONS * self._epsilon, -JITTER_EPSILONS * self._epsilon):
                generator = torch.Generator().manual_seed(direction)
                call = self.call.varied(functools.partial(_jittered, generator, size, fixed))
                yield ambiguity.indices_to_values(call, call.run(self.formula) or {})


def _clearly_agree(result: Tensor, expected: Tensor, before: Tensor | None) -> bool:
    """Return True if the result passes a quick test, as nearly all do. It would then pass the full test too."""
    if result.dtype not in FLOATS or (before is not None and before.shape != result.shape):
        return False
    chunks = [each.reshape(-1).split(CHUNK_SIZE) for each in (result, expected, *([] if before is None else [before]))]
    error = largest = change = 0.0
    for got, wanted, *earlier in zip(*chunks, strict=True):
        wanted = wanted.double()
        sizes = [_magnitude(got - wanted), _magnitude(wanted), *(_magnitude(wanted - each) for each in earlier)]
        if not all(size < torch.finfo(result.dtype).max / 2 for size in sizes):
            return False
        if earlier and bool(((got == earlier[0]) & (wanted.to(got.dtype) != got)).any()):
            return False  # The destination may have been left unwritten.
        error, largest, change = max(error, sizes[0]), max(largest, sizes[1]), max(change, sizes[-1])
    return error <= MIN_ERROR * min(largest, change)


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().max())


def _jittered(generator: torch.Generator, size: float, fixed: str | None, tensor: HostTensor) -> HostTensor:
    values = tensor.values
    # A scalar that is a whole number is a count, such as an optimizer's step, and must stay exact.
    if values.dtype not in FLOATS or tensor.original.name == fixed or (not values.ndim and not values.frac()):
        return tensor
    signs = torch.randint(2, values.shape, generator=generator, device=HOST).double() * 2 - 1
    return tensor.with_values((values * (1 + size * signs)).to(values.dtype))
