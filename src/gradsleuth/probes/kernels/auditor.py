"""Audit the operator calls that a run makes while a tape is being recorded."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import definition, operator_definition, user_site
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape.function_calls import FunctionInvocation
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.kernels import AuditCoverage, CallContext, CallGroup, KernelFault, Symptom
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import Operator, Phase
from gradsleuth.probes.kernels.examiner import Examination, Fault
from gradsleuth.probes.kernels.extensions import ExtensionCall, Writes
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.operators import Traits

MAX_ITEMS = 8  # At most this many tensors of one foreach or fused call are checked at a time.
MAX_FAULTS = 16  # The audit stops after this many faulty operators. `gradsleuth backend` can list them all.


class AuditPolicy(Protocol):
    """Decides which calls are worth checking, and how much may be copied for them."""

    is_thrifty: bool  # No rule suspects a kernel, so a slice is enough to check a large call that is not risky.

    def wants(self, kind: Hashable, phase: Phase, *, risky: bool) -> bool: ...
    def max_elements(self, *, risky: bool) -> int: ...
    def spent(self, kinds: list[Hashable], phase: Phase, seconds: float, *, concluded: bool) -> None: ...


class Auditor:
    """Checks the calls that the policy selects, and publishes the faults that it finds."""

    def __init__(
        self,
        bus: EventBus,
        instrumentation: Instrumentation,
        registry: ParameterRegistry,
        policy: AuditPolicy,
        coverage: AuditCoverage,
        save_reproducer: Callable[[str, str], Path],
        boundary: ErrorBoundary,
    ) -> None:
        """`save_reproducer` takes an operator's name and a script, and returns the path of the saved file."""
        self.optimizer: Optimizer | None = None  # This is the optimizer that began an update most recently.
        self.checks_pytorch = self.reruns_extensions = self.may_rerun = self.may_keep_data = False
        self._bus, self._instrumentation, self._registry, self._boundary = bus, instrumentation, registry, boundary
        self._policy, self._coverage, self._save_reproducer = policy, coverage, save_reproducer
        self._faults: dict[tuple[str, Symptom | None], KernelFault] = {}
        self._writes = Writes()
        self._faulty_kinds: dict[Hashable, KernelFault] = {}

    def operator_called(self, entry: Operator | None, operator: Any, args: Any, kwargs: Any) -> Leave | None:
        """Start the check of a call, and return the callback that finishes it. `entry` is None once a tape is full."""
        leave = self._boundary.run(self._operator_called, operator, args, kwargs)
        return None if leave is None else functools.partial(self._boundary.run, leave)

    def function_called(self, call: FunctionInvocation) -> Leave | None:
        leave = self._boundary.run(self._function_called, call)
        return None if leave is None else functools.partial(self._boundary.run, leave)

    def _operator_called(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Leave | None:
        op_call = OpCall.of(operator, args, kwargs)
        recorder = self._instrumentation.recorder
        if op_call is None or recorder is None:
            return None
        if not op_call.traits.builtin:
            return self._extension_called(op_call, recorder, lambda: operator_definition(operator))
        if not self.checks_pytorch or len(self._faults) >= MAX_FAULTS:
            return None
        phase = _phase(recorder)
        chosen: dict[Hashable, OpCall] = {}
        for part in op_call.parts():
            kind = part.kind()
            self._count(part, kind, checked=False)
            if kind in self._faulty_kinds:
                self._attach_parameter(self._faulty_kinds[kind], part)
                continue
            is_candidate = kind not in chosen and len(chosen) < MAX_ITEMS and part.has_other_form()
            if is_candidate and self._policy.wants(kind, phase, risky=_is_risky(part)):
                chosen[kind] = part
        if not chosen:
            return None
        start = time.thread_time()  # This is a system call, so it waits until the call has been chosen.
        whole, builds_graph = op_call, torch.is_grad_enabled()
        if op_call.traits.listwise:
            op_call = op_call.only(tuple(item for part in chosen.values() for item in part.items or ()))
        with isolated():
            risky = any(map(_is_risky, chosen.values()))
            limit, thrifty = self._policy.max_elements(risky=risky), self._policy.is_thrifty and not risky
            examination = Examination(op_call, limit, thrifty=thrifty)
        copying = time.thread_time() - start

        def leave(returned: object) -> None:
            start = time.thread_time() - copying
            with isolated():
                fault = examination.conclude(returned, notes=True)
                fault = fault or (examination.differentiate() if builds_graph else None)
                # A slice has neither the length of the real sum nor its overlap.
                is_whole = examination.call is not None and not examination.call.shrunk
                for kind, part in chosen.items():
                    self._count(part, kind, checked=examination.concluded and is_whole)
            self._charge(list(chosen), phase, start, concluded=examination.concluded)
            if fault is not None and fault.mismatch.symptom is Symptom.IMPRECISE:
                self._record_fault(fault, recorder)  # The kind is checked again later, when its error may be gross.
            elif fault is not None:
                kind = list(chosen)[fault.item if op_call.traits.listwise else 0]
                self._faulty_kinds[kind] = found = self._record_fault(fault, recorder)
                for part in whole.parts():
                    if part.kind() == kind:
                        self._attach_parameter(found, part)

        return leave

    def _function_called(self, call: FunctionInvocation) -> Leave | None:
        recorder = self._instrumentation.recorder
        if recorder is None or not self._instrumentation.is_intercepting() or not values.is_real_run():
            return None
        traits = Traits(call.name, tuple(call.arguments), (), None, builtin=False)
        op_call = OpCall(call.rerun, traits, call.arguments, len(call.arguments), identity=call.method)
        with values.unobserved():
            if not op_call.is_plain():
                return None
            return self._extension_called(op_call, recorder, lambda: definition(call.method))

    def _extension_called(self, op_call: OpCall, recorder: Recorder, defined: Callable[[], Site | None]) -> Leave:
        kind, phase, start = op_call.kind(), _phase(recorder), time.thread_time()
        wanted = self._policy.wants(kind, phase, risky=True)
        writes = self._writes.watch(op_call, recorder, lambda: self._context(recorder, defined()))
        limit = self._policy.max_elements(risky=True)
        call = ExtensionCall(op_call, limit, rerun=self.reruns_extensions, may_rerun=self.may_rerun) if wanted else None
        copying = time.thread_time() - start

        def leave(returned: object) -> None:
            start, facts = time.thread_time() - copying, []
            if call is not None:
                facts = call.conclude(returned, lambda found: self._context(recorder, defined() or found))
                self._charge([kind], phase, start, concluded=call.concluded)
            self._coverage.note(CallGroup.EXTENSION, kind, checked=call is not None and call.copies is not None)
            for fact in (*facts, *writes(returned, call.copies if call is not None else None)):
                self._bus.publish(fact)

        return leave

    def _count(self, call: OpCall, kind: Hashable, *, checked: bool) -> None:
        if call.sums_in_half():
            self._coverage.note(CallGroup.HALF_SUM, kind, checked=checked)
        if call.overlaps():
            self._coverage.note(CallGroup.OVERLAP, kind, checked=checked)

    def _charge(self, kinds: list[Hashable], phase: Phase, start: float, *, concluded: bool) -> None:
        seconds, recorder = time.thread_time() - start, self._instrumentation.recorder
        self._policy.spent(kinds, phase, seconds, concluded=concluded)
        if recorder is not None and recorder.program is not None:
            recorder.program.exclude_time(seconds)

    def _record_fault(self, fault: Fault, recorder: Recorder) -> KernelFault:
        """Return the operator's fault, which is recorded once however many lines and shapes it fails on."""
        symptom = fault.mismatch.symptom
        # An overlap is the program's fault and imprecision is no fault, so neither needs a reproducer for PyTorch.
        is_of_pytorch = symptom not in (Symptom.SMEARED, Symptom.IMPRECISE)
        key = (fault.mismatch.operator, None if is_of_pytorch else symptom)
        if key not in self._faults:
            found = self._faults[key] = KernelFault(fault.mismatch, self._context(recorder), [])
            if is_of_pytorch:
                self._reproduce(fault, found)
            if found.context.phase is not Phase.OPTIMIZER or symptom is Symptom.IMPRECISE:
                self._bus.publish(found)
        return self._faults[key]

    def _reproduce(self, fault: Fault, found: KernelFault) -> None:
        with isolated():
            reproducer = fault.reproducer(True)
        if reproducer.own_values and not self.may_keep_data:
            found.no_reproducer_reason = (
                "generated values do not show the fault, so no reproducer was written; "
                f"--audit keep-data writes one that holds your data for {', '.join(reproducer.own_values)}"
            )
            return
        try:
            found.reproducer = str(self._save_reproducer(fault.mismatch.operator, reproducer.text))
            found.own_values = reproducer.own_values
        except OSError as error:
            found.no_reproducer_reason = f"no reproducer could be written: {error.strerror}"

    def _attach_parameter(self, fault: KernelFault, call: OpCall) -> None:
        """Add the parameter that an optimizer passes to a faulty call to the fault, and publish what is new."""
        if fault.context.phase is Phase.OPTIMIZER:
            owner = self._owner(call.tensors)
            if owner is not None and owner not in fault.parameters:
                fault.parameters.append(owner)
            elif fault.published:
                return
            fault.published = True
            self._bus.publish(fault)

    def _owner(self, tensors: list[Tensor]) -> Parameter | None:
        pointers = {tensor.data_ptr() for tensor in tensors}
        for tracked in list(self._registry.active):
            tensor = tracked.get()
            for each in (tensor, values.gradient_of(tensor)) if tensor is not None and tensor.is_leaf else ():
                if each is not None and values.has_plain_storage(each) and each.data_ptr() in pointers:
                    return tracked.parameter
        return None

    def _context(self, recorder: Recorder, defined_at: Site | None = None) -> CallContext:
        creators = {**self._instrumentation.earlier_creators, **recorder.creators}
        operators = list(recorder.operators)
        context = CallContext(_phase(recorder), user_site(), recorder.within, defined_at, operators, creators)
        node = values.running_node()
        creator = None if node is None else creators.get(node)
        if context.phase is Phase.OPTIMIZER and self.optimizer is not None and defined_at is None:
            context.built_at = self.optimizer.built_at
        elif creator is not None and recorder.within is None:
            context.site, context.layer = creator.call.site if creator.call else creator.site, creator.within
        return context


def _phase(recorder: Recorder) -> Phase:
    if values.running_node() is not None:
        return Phase.BACKWARD
    in_step = recorder.in_optimizer and recorder.within is None and not torch.is_grad_enabled()
    return Phase.OPTIMIZER if in_step else Phase.FORWARD


def _is_risky(call: OpCall) -> bool:
    return call.traits.listwise or call.is_unusual()
