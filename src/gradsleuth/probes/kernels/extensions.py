"""Audit custom operators and Functions. Their code is run again only if the real call had no side effects."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.patches import FAILED
from gradsleuth.capture.core.side_effects import SideEffects
from gradsleuth.capture.tape.function_calls import FunctionInvocation
from gradsleuth.facts.base import Fact
from gradsleuth.facts.kernels import CallContext, ExtensionFault, Unaudited
from gradsleuth.facts.subjects import Site
from gradsleuth.probes.kernels.calls import items_of
from gradsleuth.probes.kernels.examiner import Examination
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.operators import Traits


def as_op_call(call: FunctionInvocation) -> OpCall | None:
    traits = Traits(call.name, tuple(call.arguments), (), None, builtin=False)
    op_call = OpCall(call.rerun, traits, call.arguments, len(call.arguments), identity=call.method)
    return op_call if op_call.is_plain() else None


class ExtensionCall:
    """The check of one call of the user's own code. Create it just before the call, and conclude it just after."""

    def __init__(self, op_call: OpCall, max_elements: int, *, rerun: bool, may_rerun: bool) -> None:
        """With `may_rerun`, the user has agreed that their code may be run again despite its side effects."""
        self.concluded = False
        self._name, self._may_rerun = op_call.traits.name, may_rerun
        self._effects: SideEffects | None = None
        with isolated():
            self._rerun = rerun and op_call.has_odd_layout()
            self._examination = Examination(op_call, max_elements)
            self.copies = self._examination.call
            self._skip_reason = "its tensors are too large to copy" if self.copies is None else ""
            if _is_distributed():
                self._skip_reason = "it may communicate with other processes, so it is not run again"
            if self._rerun and not self._skip_reason:
                others = (item for _, item in items_of(op_call.arguments) if not isinstance(item, Tensor))
                self._effects = SideEffects(others, (tensor.device for tensor in op_call.tensors))
        if self._effects is not None:
            self._effects.begin()

    def conclude(self, returned: Any, context: Callable[[Site | None], CallContext]) -> list[Fact]:
        effect = self._effects.end() if self._effects is not None else ""
        self.concluded = not self._rerun
        if returned is FAILED or not self._rerun:
            return []
        if self._effects is None or (effect and not self._may_rerun):
            return [Unaudited(self._name, self._skip_reason or f"{effect}; pass --audit compiled to rerun it anyway")]
        with isolated():
            fault = self._examination.conclude(returned)
        self.concluded = self._examination.concluded
        if not self.concluded:
            return [Unaudited(self._name, "it does not run on contiguous copies")]
        return [] if fault is None else [ExtensionFault(fault.mismatch, context(self._effects.definition))]


def _is_distributed() -> bool:
    """Return whether other ranks may exist. Compiled code can hide a collective, and repeating it would hang them."""
    return "horovod" in sys.modules or (torch.distributed.is_available() and torch.distributed.is_initialized())
