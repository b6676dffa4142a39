"""Run one case in every dtype and layout, and audit each kind of call that it makes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.tape import interceptor
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.kernels import Factor, Layout
from gradsleuth.facts.sweep import Row
from gradsleuth.probes.kernels import reproducers
from gradsleuth.probes.kernels.examiner import Examination, Fault
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.sweep.functions import Case
from gradsleuth.probes.sweep.tensors import LAYOUTS, LayoutTarget, Tensors, laid_out
from gradsleuth.record import folders

MAX_ELEMENTS = 1 << 20  # No case comes near it.


class CaseRunner:
    def __init__(self, device: torch.device, folder: Path, tell: Callable[[Row], None]) -> None:
        self.calls = 0
        self.operators: set[str] = set()
        self.before_each: Callable[[str, reproducers.Reproducer], None] | None = None
        """Set to find the call that ends the process."""
        self._device, self._folder, self._tell = device, folder, tell
        self._seen: set[Hashable] = set()
        self._written: set[Hashable] = set()
        self._broken: set[Hashable] = set()
        """Calls that are wrong even when contiguous, so that their other layouts would show nothing."""
        self._case = ""
        self._errors: list[Exception] = []

    def run(self, name: str, case: Case, dtype: torch.dtype) -> bool:
        """Returns whether the device takes the case in this dtype."""
        plain = Tensors(self._device, dtype)
        if not self.attempt(name, case, plain, (Layout.CONTIGUOUS, *LAYOUTS)):
            return False
        # How a kernel reconciles different layouts does not depend on the dtype.
        mixtures = list(LayoutTarget) if plain.made > 1 and dtype is torch.float32 else [LayoutTarget.ALL]
        for layout, whom in itertools.product(LAYOUTS, mixtures):
            gradients = (Layout.CONTIGUOUS, layout) if whom is LayoutTarget.ALL else (Layout.CONTIGUOUS,)
            self.attempt(name, case, Tensors(self._device, dtype, layout, whom), gradients)
        return True

    def before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        sighting = OpCall.of(operator, args, kwargs)
        if sighting is None or not sighting.traits.ours or (kind := sighting.kind()) in self._seen:
            return None
        self._seen.add(kind)
        form = (self._case, operator, *(tensor.dtype for tensor in sighting.tensors))
        if form in self._broken:
            return None
        builds_graph = torch.is_grad_enabled() and not sighting.has_odd_layout()
        with isolated():
            examination = Examination(sighting, MAX_ELEMENTS)
            if self.before_each is not None and examination.call is not None:
                self.before_each(sighting.traits.name, reproducers.of_crash(examination.call))

        def leave(returned: object) -> None:
            with isolated():
                fault = examination.conclude(returned) or (examination.differentiate() if builds_graph else None)
                if fault is not None:
                    self._tell(self._row(fault))
                    if not sighting.has_odd_layout():
                        self._broken.add(form)
            if examination.concluded:
                self.calls += 1
                self.operators.add(sighting.traits.name)

        return leave

    def attempt(
        self, name: str, case: Case, tensors: Tensors, gradients: tuple[Layout, ...] = (Layout.CONTIGUOUS,)
    ) -> bool:
        """A loud refusal is no silent fault."""
        self._case = name
        try:
            with self._audited():
                results = [each for each in tensors_in(case(tensors)) if each.requires_grad and not each.is_leaf]
            for layout in gradients if results else ():
                seeds = [self._gradient(result, layout, tensors) for result in results]
                with self._audited():
                    torch.autograd.grad(results, tensors.leaves, seeds, retain_graph=True, allow_unused=True)
        except (RuntimeError, TypeError):
            return False
        finally:
            if self._errors:
                raise self._errors[0]
        return True

    def _gradient(self, result: Tensor, layout: Layout, tensors: Tensors) -> Tensor:
        return laid_out(torch.randn(result.shape, generator=tensors.generator).to(result.dtype), layout, result.device)

    @contextlib.contextmanager
    def _audited(self) -> Iterator[None]:
        """A fault of ours must not pass for the device's refusal, so it is raised again outside."""
        interceptor.start(
            interceptor.Interceptor(self, ErrorBoundary("sweep", lambda _, error: self._errors.append(error)))
        )
        try:
            yield
        finally:
            interceptor.stop()

    def _row(self, fault: Fault) -> Row:
        found = fault.mismatch
        first = next(iter(found.remedies), None)
        operands = first.operands if first is not None and first.factor is Factor.LAYOUT else ()
        row = Row(
            found.operator,
            found.symptom.value,
            None if first is None else first.factor.value,
            [found.dtype],
            [f"{operand.name} {operand.layout.value}" for operand in operands[:1]],
            [self._case],
            found.account,
            [trial.change for trial in found.remedies],
        )
        if row.key not in self._written:
            self._written.add(row.key)
            row.reproducer = str(folders.keep_reproducer(self._folder, found.operator, fault.reproducer(False).text))
        return row
