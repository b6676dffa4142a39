"""What a call should give, and how far rounding alone can take a result from that."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsleuth.probes.kernels import ambiguity, formulas, operators
from gradsleuth.probes.kernels.calls import Address, CopiedCall, Formula, Results
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST, HostTensor, dtype_name

MARGIN = 16  # Times the rounding that is expected. PyTorch's own operator samples need about 4.
SIGNIFICANT = 0.01  # Of the largest result, or change. Fast approximations and Winograd convolutions stay below it.
JITTER = 4  # Epsilons by which the inputs are moved: past any threshold that rounding could cross.
JITTERS = 2  # Directions, each taken both ways.
MIN_UNWRITTEN = 8  # Elements, and half of those that had to change.
FLIPPED = 0.05  # The share of coordinates that bfloat16 may round across a pixel's edge.
CANCELLED = 1e-12  # Of the inputs. It is zero but for float64's own rounding.
PIECE = 1 << 15  # Elements of the first, rough comparison at a time, so that its copies stay small.
NEGLIGIBLE = 1e-15  # Squares underflow in float32 not far below this.


@dataclass(frozen=True)
class Flaw:
    address: Address
    got: Tensor
    expected: Tensor
    """Both in float64."""
    wrong: Tensor
    scale: float
    """The largest magnitude expected or, in a destination, the largest change."""
    unwritten: bool

    @functools.cached_property
    def errors(self) -> Tensor:
        return (self.got - self.expected).abs().nan_to_num(math.inf, math.inf).masked_fill(~self.wrong, 0)

    @property
    def error(self) -> float:
        return float(self.errors.max())

    @property
    def worst(self) -> tuple[float, float]:
        position = self.errors.argmax()
        return float(self.got.flatten()[position]), float(self.expected.flatten()[position])


class Reference:
    def __init__(self, original: CopiedCall, call: CopiedCall, formula: Formula | None, results: Results) -> None:
        self.original, self.call, self.formula = original, call, formula
        self.results = ambiguity.settled(original, results)
        self._before = original.before()
        self._jittered: dict[str | None, list[Results]] = {}
        self._epsilon = torch.finfo(original.dtype).eps if original.dtype in FLOATS else 0.0
        if original.traits.multiplies and original.dtype is torch.float32:
            self._epsilon = max(self._epsilon, operators.reduced_precision({each.type for each in original.devices}))
        # Long sums are accumulated in float32 at least, and their error grows as the root of their length.
        terms = 1 if original.traits.pointwise else max((each.values.numel() for each in call.specimens), default=1)
        self._accumulation = min(self._epsilon, torch.finfo(torch.float32).eps) * math.sqrt(terms)

    @classmethod
    def of(cls, original: CopiedCall, *, exact: bool = False) -> Reference | None:
        """The most independent one that can be had. An `exact` result, such as a comparison's, keeps its dtype."""
        if not original.traits.ours:
            plain, results = original.contiguous(), original.contiguous().run()
            return None if results is None else cls(original, plain, None, results)
        plain = original.on_host().contiguous()
        formula = formulas.find(original.operator)
        wide = [] if exact else [plain.widened(torch.float64)]
        candidates = [(wide[0], formula)] if wide and formula is not None else []
        for call, how in [*candidates, *((call, None) for call in wide), (plain, None)]:
            if (results := call.run(how)) is not None:
                return cls(original, call, how, results)
        return None

    def __str__(self) -> str:
        if not self.original.traits.ours:
            return "the same code on contiguous copies"
        source = "the same operator" if self.formula is None else formulas.describe(self.formula)
        return f"{source} on contiguous {dtype_name(self.call.dtype)} copies on the CPU"

    def flaw(self, results: Results | None, *, finite_only: bool = False) -> Flaw | None:
        """The first result that is off by more than rounding."""
        for address, result in ambiguity.settled(self.original, results or {}).items():
            expected = self.results.get(address)
            comparable = expected is not None and expected.shape == result.shape and result.numel()
            if comparable and (flaw := self._compare(address, result, finite_only)) is not None:
                return flaw
        return None

    def distance(self, results: Results | None, flaw: Flaw) -> float:
        """How far other results are off where `flaw` is."""
        result = ambiguity.settled(self.original, results or {}).get(flaw.address)
        if result is None or result.shape != flaw.expected.shape:
            return math.inf
        return float((result.double() - flaw.expected)[flaw.wrong].abs().nan_to_num(math.inf, math.inf).max())

    def _compare(self, address: Address, result: Tensor, finite_only: bool) -> Flaw | None:
        if _plainly_agree(result, self.results[address], self._before.get(address)):
            return None
        got, expected = result.double(), self.results[address].double()
        if torch.equal(got, expected):
            return None
        before = self._before.get(address)
        before = before.double() if before is not None and before.shape == got.shape else None
        if result.dtype not in FLOATS:
            wrong = result != self.results[address]
            return Flaw(address, got, expected, wrong, 1.0, before is not None and torch.equal(got, before))
        limits = torch.finfo(result.dtype)
        sound = expected.abs() < limits.max / 2
        if finite_only:
            sound &= got.isfinite()
        expected, got = expected.masked_fill(~sound, 0), got.masked_fill(~sound, 0)
        errors = (got - expected).abs_().nan_to_num_(math.inf, math.inf)
        scale = largest = float(expected.abs().max())
        epsilon, least = max(self._epsilon, limits.eps), max(NEGLIGIBLE, limits.tiny / 4)
        floor = MARGIN * ((epsilon + self._accumulation) * largest + least)
        kept = None
        if before is not None:
            change = (expected - before).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(~sound, 0)
            scale, kept = min(largest, float(change.max())), (got == before) | (got.isnan() & before.isnan())
            due = change > epsilon * before.abs().nan_to_num_(0, 0, 0) + 4 * least
            stuck = due & kept
            if stuck.sum() >= max(MIN_UNWRITTEN, int(due.sum()) / 2):
                # Rounding in the other arguments must not account for the change that is missing.
                stuck &= change > self._movement(address, spare=address.argument) * JITTER
                if stuck.sum() >= max(MIN_UNWRITTEN, int(due.sum()) / 2):
                    return Flaw(address, got, expected, stuck, scale, unwritten=True)
        floor = max(floor, SIGNIFICANT * scale)
        if float(errors.max()) <= floor:
            return None
        if (
            largest <= CANCELLED * self._largest_input
        ):  # The result gives no scale, and may be zero whatever the inputs.
            floor = max(floor, SIGNIFICANT * self._largest_input)
        movement = self._movement(address)
        typical = float(movement.nan_to_num(0, 0).mean()) * (1 + self._accumulation / epsilon)
        wrong = errors > floor + MARGIN * (movement + typical)
        if int(wrong.sum()) <= FLIPPED * wrong.numel() * self.original.traits.steps:
            return None
        return Flaw(address, got, expected, wrong, scale, kept is not None and bool(kept[wrong].all()))

    @functools.cached_property
    def _largest_input(self) -> float:
        written = self.original.traits.written
        inputs = (each.values for each in self.call.specimens if each.original.name not in written)
        return max(
            (float(x.nan_to_num(0, 0, 0).abs().max()) for x in inputs if x.dtype in FLOATS and x.numel()), default=0
        )

    def _movement(self, address: Address, spare: str | None = None) -> Tensor:
        """How much each element moves when the inputs, but for `spare`, are rounded differently."""
        if spare not in self._jittered:
            self._jittered[spare] = self._jitter(spare)
        expected = self.results[address].double()
        movement = torch.zeros_like(expected)
        for results in self._jittered[spare]:
            moved = results.get(address)
            if moved is None or moved.shape != expected.shape:
                return movement.fill_(math.inf)
            movement = torch.maximum(movement, (moved.double() - expected).abs().nan_to_num(math.inf, math.inf))
        return movement / JITTER

    def _jitter(self, spare: str | None) -> list[Results]:
        found = []
        for direction in range(JITTERS):
            for size in (JITTER * self._epsilon, -JITTER * self._epsilon):
                call = self.call.varied(
                    functools.partial(_jittered, torch.Generator().manual_seed(direction), size, spare)
                )
                found.append(ambiguity.settled(call, call.run(self.formula) or {}))
        return found


def _plainly_agree(result: Tensor, expected: Tensor, before: Tensor | None) -> bool:
    """A quick test that nearly every call passes. Whatever passes it would pass the full one."""
    if result.dtype not in FLOATS or (before is not None and before.shape != result.shape):
        return False
    pieces = [each.reshape(-1).split(PIECE) for each in (result, expected, *([] if before is None else [before]))]
    error = largest = change = 0.0
    for got, wanted, *earlier in zip(*pieces, strict=True):
        wanted = wanted.double()
        sizes = [_magnitude(got - wanted), _magnitude(wanted), *(_magnitude(wanted - each) for each in earlier)]
        if not all(size < torch.finfo(result.dtype).max / 2 for size in sizes):
            return False
        if earlier and bool(((got == earlier[0]) & (wanted.to(got.dtype) != got)).any()):
            return False  # It may have been left unwritten.
        error, largest, change = max(error, sizes[0]), max(largest, sizes[1]), max(change, sizes[-1])
    return error <= SIGNIFICANT * min(largest, change)


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().max())


def _jittered(generator: torch.Generator, size: float, spare: str | None, specimen: HostTensor) -> HostTensor:
    values = specimen.values
    # A lone whole number is a count, such as an optimizer's step.
    if values.dtype not in FLOATS or specimen.original.name == spare or (not values.ndim and not values.frac()):
        return specimen
    signs = torch.randint(2, values.shape, generator=generator, device=HOST).double() * 2 - 1
    return specimen.holding((values * (1 + size * signs)).to(values.dtype))
