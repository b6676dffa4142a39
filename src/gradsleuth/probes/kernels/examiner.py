"""Copy a call before it runs, and judge it afterwards. A run and the sweep both go through here."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradsleuth.facts.kernels import KernelMismatch
from gradsleuth.probes.kernels import draws, judge, reproducers, shrinking, slopes
from gradsleuth.probes.kernels.calls import CopiedCall, Results, result_tensors
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.reproducers import Reproducer

THRIFT = 4


@dataclass(frozen=True)
class Fault:
    mismatch: KernelMismatch
    reproducer: Callable[[bool], Reproducer]
    """It costs as much again as the verdict, so it is made on demand. Tell it whether the values are private."""
    item: int = 0
    """Of the call's lists."""


class Examination:
    """Make one before the call, and conclude it after. Both only inside `isolated()`."""

    def __init__(self, sighting: OpCall, most: int, *, thrifty: bool = False) -> None:
        """`most` is the number of elements that may be copied. A `thrifty` one cuts down even a call that fits."""
        self._sighting, self._most = sighting, most
        given = (sighting.operator, sighting.traits, sighting.arguments, sighting.positional)
        elements = shrinking.elements(sighting.arguments)
        corner = shrinking.corner(*given, most) if elements > (most // THRIFT if thrifty else most) else None
        self.call = corner or (CopiedCall.of(*given) if elements <= most else None)
        self.concluded = False
        """The result was compared with a reference."""

    def conclude(self, returned: Any) -> Fault | None:
        results = self._results(returned)
        call = self.call
        if call is None or not results:
            return None
        if call.traits.random_fill:
            self.concluded, unwritten = True, draws.examine(call, results)
            return None if unwritten is None else Fault(unwritten, lambda _: reproducers.of_fill(call))
        overlaps = self._sighting.overlaps()
        undisturbed = not call.shrunk and (overlaps or len(call.devices) > 1) and self._sighting.is_private()
        try:
            verdict = judge.examine(call, results, undisturbed=undisturbed, overlaps=overlaps)
        except judge.NoReference:
            return None
        self.concluded = True
        if verdict is None:
            return None
        reproducer = functools.partial(reproducers.of_verdict, verdict)
        return Fault(verdict.mismatch, reproducer, verdict.flaw.address.position or 0)

    def differentiate(self) -> Fault | None:
        """Check autograd's gradient of each argument that needs one."""
        call = self.call
        wanted = [name for name, item in self._sighting.arguments.items() if getattr(item, "requires_grad", False)]
        if call is not None and wanted and slopes.applies_to(call):
            for name in wanted:
                if (found := slopes.examine(call, name)) is not None:
                    return Fault(found, functools.partial(reproducers.of_slope, call, name))
        return None

    def _results(self, returned: Any) -> Results | None:
        sighting = self._sighting
        if self.call is None or self.call.shrunk:
            return None if self.call is None else self.call.run()
        if sighting.items is not None and isinstance(returned, list | tuple) and returned:
            returned = [returned[item] for item in sighting.items]
        found = result_tensors(sighting.traits, sighting.arguments, returned)
        if sum(tensor.numel() for _, tensor in found) > self._most:
            return None
        return self.call.results(sighting.arguments, returned)
