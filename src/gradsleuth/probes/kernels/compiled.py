"""Compare what a compiled graph returns, and the gradients that it passes back, with the same graph run eagerly.

The compiled code runs only when the program calls it. The eager runs are on copies.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core import generators, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import user_site
from gradsleuth.capture.core.isolation import isolated, observed_by
from gradsleuth.capture.core.patches import FAILED, Leave
from gradsleuth.capture.tape import graph, interceptor
from gradsleuth.capture.tape.regions import Region
from gradsleuth.facts.base import Fact
from gradsleuth.facts.kernels import RegionCompared, RegionMismatch, Unaudited
from gradsleuth.probes import asserts
from gradsleuth.probes.kernels import host_tensors, operators
from gradsleuth.probes.kernels.calls import REFUSALS
from gradsleuth.probes.kernels.host_tensors import FLOATS, HOST
from gradsleuth.probes.kernels.references import MARGIN, NEGLIGIBLE

AUDITED_CALLS = 3  # Each graph is audited this often, since a layer that starts at zero hides a fault at first.
MIN_MISMATCHES = 2  # A single mismatch may be a tie that rounding has broken the other way.
TOLERANCE = 0.05  # A smaller error, as a fraction of the eager result's norm, passes. Fusion causes far less.
MAX_BYTES = 128 << 20  # This limits the size of a graph's tensors, all of which an eager backward pass keeps.

Compute = Callable[[list[Any]], Sequence[Any]]


class _CannotAudit(Exception):
    """The compiled region cannot be audited. The message gives the reason to the user."""


class RegionAudit:
    """Audits the first calls of one compiled region."""

    def __init__(
        self, region: Region, emit: Callable[[Fact], None], boundary: ErrorBoundary, *, may_rerun: bool
    ) -> None:
        self.region, self._emit, self.boundary, self._may_rerun = region, emit, boundary, may_rerun
        self._calls = 0
        self._mismatches: Counter[bool] = Counter()  # The key is True for gradients and False for outputs.

    def enter(self, args: list[Any], _: dict[str, Any]) -> Leave | None:
        if self._calls >= AUDITED_CALLS or not (values.is_real_run() and interceptor.can_start()):
            return None
        self._calls += 1
        with self._reporting_skips():
            self._check_auditable(args)
            return _CompiledCall(self, args).leave
        return None

    def compare(self, call: _CompiledCall, compute: Compute, found: dict[int, Tensor], *, gradients: bool) -> None:
        with self._reporting_skips():
            with isolated():
                worst = call.worst_result(compute, found)
            if self._calls == MIN_MISMATCHES and not gradients:
                self._emit(RegionCompared())
            if worst is None:
                return
            position, error, rounding = worst
            name, site = self.region.input(position) if gradients else ("", self.region.site_of_output(position))
            what = f"the gradient of {name}" if gradients else f"output {position + 1}"
            self._mismatches[gradients] += 1
            # Wrong gradients are not reported after a wrong output, which would explain them.
            if self._mismatches[gradients] == MIN_MISMATCHES and not (gradients and self._mismatches[False]):
                self._emit(RegionMismatch(site, call.site, self.region.backend, what, error, rounding))

    def _check_auditable(self, args: list[Any]) -> None:
        region = self.region
        if region.stateful_call:
            raise _CannotAudit(f"it calls {region.stateful_call}, which must not run twice")
        if region.foreign_call and not self._may_rerun:
            raise _CannotAudit(f"the check would run {region.foreign_call} again; pass --audit compiled to allow that")
        if region.size > MAX_BYTES and not self._may_rerun:
            raise _CannotAudit(f"its tensors exceed {MAX_BYTES >> 20} MB; pass --audit compiled to check it anyway")
        with values.unobserved():
            if not all(host_tensors.can_copy(a) if isinstance(a, Tensor) else isinstance(a, int | float) for a in args):
                raise _CannotAudit("its inputs cannot be copied")

    @contextlib.contextmanager
    def _reporting_skips(self) -> Iterator[None]:
        try:
            yield
        except _CannotAudit as skip_reason:
            self._calls, site = AUDITED_CALLS, self.region.site
            name = f"the compiled region at {Path(site.file).name}:{site.line}" if site else "a compiled region"
            self._emit(Unaudited(name, str(skip_reason), compiled=True))


class _CompiledCall:
    """One call of a compiled graph, tracked from just before its forward pass to the end of its backward pass."""

    def __init__(self, audit: RegionAudit, args: list[Any]) -> None:
        self.site = user_site()
        self._audit = audit
        self._grad_enabled = torch.is_grad_enabled()
        tensors = {at: each for at, each in enumerate(args) if isinstance(each, Tensor)}
        self._edges = {at: graph.edge_of(tensor) for at, tensor in tensors.items() if self._grad_enabled}
        with isolated():
            self._devices = {HOST, *(tensor.device for tensor in tensors.values())}
            self._aliased = len({tensor.untyped_storage().data_ptr() for tensor in tensors.values()}) < len(tensors)
            self._inputs = [each.detach().clone() if isinstance(each, Tensor) else each for each in args]
        kinds = {device.type for device in self._devices if torch.amp.is_autocast_available(device.type)}
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
        self._epsilon = max(
            operators.reduced_precision({device.type for device in self._devices}), audit.region.epsilon
        )
        self._grad_outputs: dict[int, Tensor] = {}

    def leave(self, returned: Any) -> None:
        edges, self._edges = self._edges, {}
        if returned is FAILED or not isinstance(returned, list | tuple):
            return
        with values.unobserved():
            outputs = {at: x for at, x in enumerate(returned) if isinstance(x, Tensor) and host_tensors.can_copy(x)}
        self._audit.compare(self, self._forward, outputs, gradients=False)
        ends = {at: edge for at, output in outputs.items() if (edge := graph.edge_of(output)) is not None}
        nodes = {node for node, _ in ends.values()}
        # Any other backward pass consists of ordinary operators, which are audited one by one.
        if len(nodes) == 1 and type(node := nodes.pop()).__name__ == "CompiledFunctionBackward" and graph.may_hook():
            onward = list(node.next_functions)
            starts = {at: onward.index(edge) for at, edge in edges.items() if edge and onward.count(edge) == 1}
            numbers = {number: at for at, (_, number) in ends.items()}
            node.register_prehook(functools.partial(self._audit.boundary.run, self._backward_begins, numbers))
            node.register_hook(functools.partial(self._audit.boundary.run, self._backward_ends, starts))

    def worst_result(self, compute: Compute, found: dict[int, Tensor]) -> tuple[int, float, float] | None:
        """Return the position, error and expected rounding of the worst result, or None if rounding explains all."""
        expected = self._run_eagerly(compute, 0)
        errors = {at: _error(result, expected[at]) for at, result in found.items()}
        if max(errors.values(), default=0) < TOLERANCE:
            return None
        jittered = [self._run_eagerly(compute, size) for size in (self._epsilon, -self._epsilon)]
        rounding = {at: max(self._epsilon, *(_error(each[at], expected[at]) for each in jittered)) for at in errors}
        wrong = [at for at, error in errors.items() if error > max(TOLERANCE, MARGIN * rounding[at])]
        at = max(wrong, key=errors.__getitem__, default=None)
        return None if at is None else (at, errors[at], rounding[at])

    def _backward_begins(self, numbers: dict[int, int], incoming: Sequence[Tensor | None]) -> None:
        with isolated():
            given = {at: incoming[number] for number, at in numbers.items()} if self._inputs else {}
            self._grad_outputs = {at: grad.detach().clone() for at, grad in given.items() if grad is not None}

    def _backward_ends(self, starts: dict[int, int], outgoing: Sequence[Tensor | None], _: object) -> None:
        found = {at: gradient for at, number in starts.items() if (gradient := outgoing[number]) is not None}
        if self._grad_outputs and found:
            self._audit.compare(self, functools.partial(self._backward, list(found)), found, gradients=True)
        self._inputs, self._grad_outputs = [], {}

    def _forward(self, inputs: list[Any]) -> list[Any]:
        with contextlib.ExitStack() as stack, torch.set_grad_enabled(self._grad_enabled):
            # A compiler drops some of the eager kernels' asserts, and jitter can push a probability above 1.
            if self._devices != {HOST} and not self._audit.region.foreign_call:
                stack.enter_context(observed_by(asserts.require_safe))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            outputs = self._audit.region.run_eagerly(inputs)
        if self._aliased and any(isinstance(each, Tensor) and each._version for each in inputs):
            raise _CannotAudit("it writes to inputs that share memory")
        return outputs

    def _backward(self, wanted: list[int], inputs: list[Any]) -> list[Any]:
        leaves = {at: inputs[at].requires_grad_() for at in wanted}
        outputs = self._forward(inputs)
        grad_outputs = {at: gradient for at, gradient in self._grad_outputs.items() if outputs[at].requires_grad}
        found = torch.autograd.grad(
            [outputs[at] for at in grad_outputs], [*leaves.values()], [*grad_outputs.values()], allow_unused=True
        )
        return [dict(zip(leaves, found, strict=True)).get(at) for at in range(len(inputs))]

    def _run_eagerly(self, compute: Compute, jitter: float) -> Sequence[Any]:
        generator = torch.Generator().manual_seed(0)

        def copy(item: Any) -> Any:
            if not isinstance(item, Tensor) or not (jitter and item.dtype in FLOATS):
                return item.clone() if isinstance(item, Tensor) else item
            signs = torch.randint(2, item.shape, generator=generator, device=HOST).to(item) * 2 - 1
            return item + item * (jitter * signs)

        with generators.restored(self._devices) as have_moved:
            try:
                results = compute([copy(item) for item in self._inputs])
            except (*REFUSALS, MemoryError) as error:
                raise _CannotAudit(f"its graph does not run eagerly: {type(error).__name__}") from error
            if have_moved():
                raise _CannotAudit("it draws random numbers, which differ between compiled and eager code")
        return results


def _error(got: Any, expected: Any) -> float:
    """Return the norm of the difference as a fraction of the norm of `expected`, or 0 if they are not comparable."""
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor)) or got.shape != expected.shape:
        return 0.0
    if expected.dtype not in FLOATS or not host_tensors.can_copy(got) or not host_tensors.can_copy(expected):
        return 0.0
    got, expected = host_tensors.read(got).double(), host_tensors.read(expected).double()
    finite = expected.isfinite()
    error = float((got - expected)[finite].norm()) / (float(expected[finite].norm()) + NEGLIGIBLE)
    return math.inf if math.isnan(error) else error
