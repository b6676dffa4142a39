"""Run one case in every dtype and layout, and audit each kind of call that it makes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.tape import interceptor
from gradsleuth.capture.tape.recorder import tensors_in
from gradsleuth.facts.kernels import Layout
from gradsleuth.facts.sweep import Row
from gradsleuth.probes.kernels import reproducers
from gradsleuth.probes.kernels.examiner import Examination, Fault
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.sweep.functions import Case
from gradsleuth.probes.sweep.tensors import LAYOUTS, LayoutTarget, Tensors
from gradsleuth.record import folders

MAX_ELEMENTS = 1 << 20  # The audit may copy this many elements for one call, which is far more than any case has.


class CaseRunner:
    """Runs the sweep's cases under the audit, and passes a row to `on_row` for each fault."""

    def __init__(self, device: torch.device, folder: Path, on_row: Callable[[Row], None]) -> None:
        self.calls = 0
        self.operators: set[str] = set()
        self.before_each: Callable[[str, reproducers.Reproducer], None] | None = None
        """If set, this receives a reproducer before each call, so that a call that crashes can be identified."""
        self._device, self._folder, self._on_row = device, folder, on_row
        self._seen: set[Hashable] = set()
        self._reproduced: set[Hashable] = set()
        self._broken: set[Hashable] = set()
        """These calls are wrong even on contiguous tensors, so their other layouts would show nothing new."""
        self._case = ""
        self._errors: list[Exception] = []

    def run(self, name: str, case: Case, dtype: torch.dtype) -> bool:
        """Run the case in every layout. Return whether the device supports the case in this dtype."""
        plain = Tensors(self._device, dtype)
        if not self.attempt(name, case, plain, (Layout.CONTIGUOUS, *LAYOUTS)):
            return False
        # Mixed layouts are tried only in float32, because the way that a kernel handles them ignores the dtype.
        targets = list(LayoutTarget) if plain.made > 1 and dtype is torch.float32 else [LayoutTarget.ALL]
        for layout, target in itertools.product(LAYOUTS, targets):
            gradients = (Layout.CONTIGUOUS, layout) if target is LayoutTarget.ALL else (Layout.CONTIGUOUS,)
            self.attempt(name, case, Tensors(self._device, dtype, layout, target), gradients)
        return True

    def before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        op_call = OpCall.of(operator, args, kwargs)
        if op_call is None or not op_call.traits.builtin or (kind := op_call.kind()) in self._seen:
            return None
        self._seen.add(kind)
        form = (self._case, operator, *(tensor.dtype for tensor in op_call.tensors))
        if form in self._broken:
            return None
        builds_graph = torch.is_grad_enabled() and not op_call.has_odd_layout()
        with isolated():
            examination = Examination(op_call, MAX_ELEMENTS)
            if self.before_each is not None and examination.call is not None:
                self.before_each(op_call.traits.name, reproducers.for_crash(examination.call))

        def leave(returned: object) -> None:
            with isolated():
                fault = examination.conclude(returned) or (examination.differentiate() if builds_graph else None)
                if fault is not None:
                    self._on_row(self._row(fault))
                    if not op_call.has_odd_layout():
                        self._broken.add(form)
            if examination.concluded:
                self.calls += 1
                self.operators.add(op_call.traits.name)

        return leave

    def attempt(
        self, name: str, case: Case, tensors: Tensors, gradients: tuple[Layout, ...] = (Layout.CONTIGUOUS,)
    ) -> bool:
        """Run the case forward and backward. Return False if PyTorch raises, which does not count as a fault."""
        self._case = name
        try:
            with self._audited():
                results = [each for each in tensors_in(case(tensors)) if each.requires_grad and not each.is_leaf]
            for layout in gradients if results else ():
                grad_outputs = [tensors.gradient_for(result, layout) for result in results]
                with self._audited():
                    torch.autograd.grad(results, tensors.leaves, grad_outputs, retain_graph=True, allow_unused=True)
        except (RuntimeError, TypeError):
            return False
        finally:
            if self._errors:
                raise self._errors[0]
        return True

    @contextlib.contextmanager
    def _audited(self) -> Iterator[None]:
        """Audit the calls in the block. The audit's own errors are saved, so as not to look like the device's."""
        boundary = ErrorBoundary("sweep", lambda _, error: self._errors.append(error))
        interceptor.start(interceptor.Interceptor(self, boundary))
        try:
            yield
        finally:
            interceptor.stop()

    def _row(self, fault: Fault) -> Row:
        found = fault.mismatch
        first = next(iter(found.working_variants), None)
        factor = None if first is None else first.factor.value
        operands = first.operands[:1] if first is not None else ()  # Only a change of layout has operands.
        layouts = [f"{operand.name} {operand.layout.value}" for operand in operands]
        works = [variant.change for variant in found.working_variants]
        symptom, detail = found.symptom.value, found.description
        row = Row(found.operator, symptom, factor, [found.dtype], layouts, [self._case], detail, works)
        if row.key not in self._reproduced:
            self._reproduced.add(row.key)
            row.reproducer = str(folders.keep_reproducer(self._folder, found.operator, fault.reproducer(False).text))
        return row
