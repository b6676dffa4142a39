"""Copy an operator call before it runs, and judge its result afterwards. Both the auditor and the sweep use this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradsleuth.facts.kernels import KernelMismatch
from gradsleuth.probes.kernels import draws, finite_differences, judge, reproducers, shrinking
from gradsleuth.probes.kernels.calls import CopiedCall, Results, result_tensors
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.reproducers import Reproducer

THRIFT_DIVISOR = 4  # A thrifty examination divides the limit on elements by this, if the call can be shrunk.


@dataclass(frozen=True)
class Fault:
    mismatch: KernelMismatch
    reproducer: Callable[[bool], Reproducer]
    """This builds the reproducer, which is as slow as the check. Its argument says if the values are the user's."""
    item: int = 0  # For a foreach or fused operator, this is the position of the faulty tensor in the lists.


class Examination:
    """The check of one call. Create it before the call and conclude it afterwards, both inside `isolated()`."""

    def __init__(self, op_call: OpCall, max_elements: int, *, thrifty: bool = False) -> None:
        """Copy at most `max_elements` elements. With `thrifty`, shrink a large call even if it would fit."""
        self._op_call, self._max_elements = op_call, max_elements
        given = (op_call.operator, op_call.traits, op_call.arguments, op_call.positional)
        elements = shrinking.elements(op_call.arguments)
        limit = max_elements // THRIFT_DIVISOR if thrifty else max_elements
        shrunk = shrinking.shrink(*given, max_elements) if elements > limit else None
        self.call = shrunk or (CopiedCall.of(*given) if elements <= max_elements else None)
        self.concluded = False  # This becomes True once the result has been compared with a reference.

    def conclude(self, returned: Any) -> Fault | None:
        results = self._results(returned)
        call = self.call
        if call is None or not results:
            return None
        if call.traits.random_fill:
            self.concluded, unwritten = True, draws.examine(call, results)
            return None if unwritten is None else Fault(unwritten, lambda _: reproducers.for_random_fill(call))
        overlaps = self._op_call.overlaps()
        is_undisturbed = not call.shrunk and (overlaps or len(call.devices) > 1) and self._op_call.is_private()
        try:
            verdict = judge.examine(call, results, undisturbed=is_undisturbed, overlaps=overlaps)
        except judge.NoReference:
            return None
        self.concluded = True
        if verdict is None:
            return None
        reproducer = functools.partial(reproducers.for_verdict, verdict)
        return Fault(verdict.mismatch, reproducer, verdict.flaw.address.position or 0)

    def differentiate(self) -> Fault | None:
        """Check autograd's gradient of each argument that needs one."""
        call = self.call
        wanted = [name for name, item in self._op_call.arguments.items() if getattr(item, "requires_grad", False)]
        if call is not None and wanted and finite_differences.applies_to(call):
            for name in wanted:
                if (found := finite_differences.examine(call, name)) is not None:
                    return Fault(found, functools.partial(reproducers.for_gradient, call, name))
        return None

    def _results(self, returned: Any) -> Results | None:
        op_call = self._op_call
        if self.call is None or self.call.shrunk:
            return None if self.call is None else self.call.run()
        if op_call.items is not None and isinstance(returned, list | tuple) and returned:
            returned = [returned[item] for item in op_call.items]
        found = result_tensors(op_call.traits, op_call.arguments, returned)
        if sum(tensor.numel() for _, tensor in found) > self._max_elements:
            return None
        return self.call.results(op_call.arguments, returned)
