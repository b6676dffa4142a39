"""Audit the operator calls that a run makes while a tape is being recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from gradsleuth.capture.control.bus import EventBus
from gradsleuth.capture.control.instrumentation import Instrumentation
from gradsleuth.capture.core import timer, values
from gradsleuth.capture.core.boundary import ErrorBoundary
from gradsleuth.capture.core.frames import definition, operator_definition, user_site
from gradsleuth.capture.core.isolation import isolated
from gradsleuth.capture.core.patches import Leave
from gradsleuth.capture.core.readings import Backlog
from gradsleuth.capture.model.registry import ParameterRegistry
from gradsleuth.capture.tape.function_calls import FunctionInvocation
from gradsleuth.capture.tape.recorder import Recorder
from gradsleuth.facts.kernels import AuditCoverage, CallContext, CallGroup, KernelFault, Symptom
from gradsleuth.facts.subjects import Optimizer, Parameter, Site
from gradsleuth.facts.tape import LayerCall, Operator, Phase
from gradsleuth.probes.kernels.calls import Results
from gradsleuth.probes.kernels.examiner import Examination, Fault
from gradsleuth.probes.kernels.extensions import ExtensionCall, Writes
from gradsleuth.probes.kernels.op_calls import OpCall
from gradsleuth.probes.kernels.operators import Traits

MAX_ITEMS = 8  # At most this many tensors of one foreach or fused call are checked at a time.
MAX_FAULTS = 16  # The audit stops after this many faulty operators. `gradsleuth backend` can list them all.
# Copies of about this many elements from each phase of a step may wait to be fetched. A later tape gets other calls.
MAX_WAITING_ELEMENTS = 1 << 21

_OPTIONS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})


class AuditPolicy(Protocol):
    """Decides which calls are worth checking, and how much may be copied for them."""

    is_thrifty: bool  # No rule suspects a kernel, so a slice is enough to check a large call that is not risky.
    is_thorough: bool  # Every call is checked, however often that waits for an accelerator.

    def wants(self, kind: Hashable, phase: Phase, *, risky: bool) -> bool: ...
    def max_elements(self, *, risky: bool) -> int: ...
    def spent(self, kinds: list[Hashable], phase: Phase, seconds: float, *, concluded: bool) -> None: ...


class _Moment(NamedTuple):
    """Where the program was when it made a call."""

    recorder: Recorder
    earlier_creators: dict[int, Operator]
    operators: int
    phase: Phase
    site: Site | None
    within: LayerCall | None
    node: int | None
    optimizer: Optimizer | None


@dataclass
class _Audit:
    """A call that has been copied, and has yet to be judged."""

    examination: Examination
    kinds: list[Hashable]
    groups: list[list[CallGroup]]
    """The groups that each of the kinds belongs to."""
    moment: _Moment
    builds_graph: bool
    seconds: float


class Auditor:
    """Checks the calls that the policy selects, and publishes the faults that it finds.

    A call on the CPU is judged as it returns. One on an accelerator is copied there, and judged by `judge_waiting`.
    """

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
        self.checks_pytorch = self.reruns_extensions = self.may_rerun = self.may_keep_data = self.is_copy = False
        self._bus, self._instrumentation, self._registry, self._boundary = bus, instrumentation, registry, boundary
        self._policy, self._coverage, self._save_reproducer = policy, coverage, save_reproducer
        self._faults: dict[tuple[str, Symptom | None], KernelFault] = {}
        self._writes = Writes()
        self._faulty_kinds: dict[Hashable, KernelFault] = {}
        self._backlog = Backlog()
        self._waiting: dict[Hashable, list[set[int]]] = {}
        """The kinds that wait to be judged, each with the addresses of the tensors of an optimizer's calls."""
        self._waiting_elements = dict.fromkeys(Phase, 0)
        self._passed_over: set[Hashable] = set()
        """The signatures of recent calls that were not wanted. Most calls of a step repeat an earlier one."""

    def judge_waiting(self) -> None:
        """Call this where the host has just waited for the device, so that the copies have already arrived."""
        self._passed_over.clear()
        if self._waiting:
            self._backlog.finish()
            self._waiting.clear()

    def operator_called(self, entry: Operator | None, operator: Any, args: Any, kwargs: Any) -> Leave | None:
        """Start the check of a call, and return the callback that finishes it. `entry` is None once a tape is full."""
        leave = self._boundary.run(self._operator_called, entry, operator, args, kwargs)
        return None if leave is None else functools.partial(self._boundary.run, leave)

    def function_called(self, call: FunctionInvocation) -> Leave | None:
        leave = self._boundary.run(self._function_called, call)
        return None if leave is None else functools.partial(self._boundary.run, leave)

    def _operator_called(
        self, entry: Operator | None, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Leave | None:
        if entry is not None and entry.is_view:
            return None
        signature = None if entry is None else _signature(entry, operator, args, kwargs)
        op_call = None if signature in self._passed_over else OpCall.of(operator, args, kwargs)
        recorder = self._instrumentation.recorder
        if op_call is None or recorder is None:
            return None
        if not op_call.traits.builtin:
            return self._extension_called(op_call, recorder, lambda: operator_definition(operator))
        if not self.checks_pytorch or len(self._faults) >= MAX_FAULTS:
            return None
        phase = _phase(recorder)
        chosen = self._choose(op_call, phase)
        if not chosen:
            if signature is not None and not (phase is Phase.OPTIMIZER and (self._faulty_kinds or self._waiting)):
                self._passed_over.add(signature)
            return None
        start = timer.now()  # This is a system call, so it waits until the call has been chosen.
        if op_call.traits.listwise:
            op_call = op_call.only(tuple(item for part in chosen.values() for item in part.items or ()))
        builds_graph, moment = torch.is_grad_enabled(), self._moment(recorder)
        with isolated():
            risky = any(map(_is_risky, chosen.values()))
            limit, thrifty = self._policy.max_elements(risky=risky), self._policy.is_thrifty and not risky
            examination = Examination(op_call, limit, thrifty=thrifty)
        groups = list(map(_groups, chosen.values()))
        return functools.partial(
            self._leave, _Audit(examination, list(chosen), groups, moment, builds_graph, timer.now() - start)
        )

    def _choose(self, op_call: OpCall, phase: Phase) -> dict[Hashable, OpCall]:
        """Return the parts of a call that are to be checked, by their kinds."""
        chosen: dict[Hashable, OpCall] = {}
        has_room = self._waiting_elements[phase] < MAX_WAITING_ELEMENTS
        for part in op_call.parts():
            kind = part.kind()
            for group in _groups(part):
                self._coverage.note(group, kind, checked=False)
            if kind in self._faulty_kinds:
                self._attach_parameter(self._faulty_kinds[kind], _addresses(part))
                continue
            is_candidate = kind not in self._waiting and len(chosen) < MAX_ITEMS and part.has_other_form()
            if is_candidate and self._policy.wants(kind, phase, risky=_is_risky(part)) and has_room:
                chosen[kind], self._waiting[kind] = part, []
            if phase is Phase.OPTIMIZER and kind in self._waiting:
                self._waiting[kind].append(_addresses(part))
        return chosen

    def _leave(self, audit: _Audit, returned: object) -> None:
        start = timer.now()
        with isolated():
            results = audit.examination.read_results(returned)
            if self._policy.is_thorough:
                results.get()
        audit.seconds += timer.now() - start
        self._exclude_time(audit.seconds)
        self._waiting_elements[audit.moment.phase] += audit.examination.elements
        self._backlog.add(results, functools.partial(self._judge, audit))

    def _judge(self, audit: _Audit, results: Results) -> None:
        start, examination = timer.now(), audit.examination
        self._waiting_elements[audit.moment.phase] -= examination.elements
        addresses = [self._waiting.pop(kind, []) for kind in audit.kinds]
        with isolated():
            fault = examination.judge(results, notes=True)
            fault = fault or (examination.differentiate() if audit.builds_graph else None)
            # A slice has neither the length of the real sum nor its overlap.
            checked = examination.concluded and examination.call is not None and not examination.call.shrunk
        for kind, groups in zip(audit.kinds, audit.groups, strict=True):
            for group in groups:
                self._coverage.note(group, kind, checked=checked)
        seconds = timer.now() - start
        self._policy.spent(audit.kinds, audit.moment.phase, audit.seconds + seconds, concluded=examination.concluded)
        self._exclude_time(seconds)
        if fault is not None and fault.mismatch.symptom is Symptom.IMPRECISE:
            self._record_fault(fault, audit.moment)  # The kind is checked again later, when its error may be gross.
        elif fault is not None:
            item = fault.item if len(audit.kinds) > 1 else 0
            self._faulty_kinds[audit.kinds[item]] = found = self._record_fault(fault, audit.moment)
            for each in addresses[item]:
                self._attach_parameter(found, each)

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
        kind, phase, start = op_call.kind(), _phase(recorder), timer.now()
        wanted = self._policy.wants(kind, phase, risky=True)
        writes = self._writes.watch(op_call, recorder, lambda: self._context(self._moment(recorder), defined()))
        limit = self._policy.max_elements(risky=True)
        options = {"rerun": self.reruns_extensions, "may_rerun": self.may_rerun, "is_copy": self.is_copy}
        call = ExtensionCall(op_call, limit, **options) if wanted else None
        copying = timer.now() - start

        def leave(returned: object) -> None:
            start, facts = timer.now() - copying, []
            if call is not None:
                facts = call.conclude(returned, lambda found: self._context(self._moment(recorder), defined() or found))
                self._policy.spent([kind], phase, seconds := timer.now() - start, concluded=call.concluded)
                self._exclude_time(seconds)
            self._coverage.note(CallGroup.EXTENSION, kind, checked=call is not None and call.copies is not None)
            for fact in (*facts, *writes(returned, call.copies if call is not None else None)):
                self._bus.publish(fact)

        return leave

    def _exclude_time(self, seconds: float) -> None:
        recorder = self._instrumentation.recorder
        if recorder is not None and recorder.program is not None:
            recorder.program.exclude_time(seconds)

    def _record_fault(self, fault: Fault, moment: _Moment) -> KernelFault:
        """Return the operator's fault, which is recorded once however many lines and shapes it fails on."""
        symptom = fault.mismatch.symptom
        # An overlap is the program's fault and imprecision is no fault, so neither needs a reproducer for PyTorch.
        is_of_pytorch = symptom not in (Symptom.SMEARED, Symptom.IMPRECISE)
        key = (fault.mismatch.operator, None if is_of_pytorch else symptom)
        if key not in self._faults:
            found = self._faults[key] = KernelFault(fault.mismatch, self._context(moment), [])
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

    def _attach_parameter(self, fault: KernelFault, addresses: set[int]) -> None:
        """Add the parameter that an optimizer passes to a faulty call to the fault, and publish what is new."""
        if fault.context.phase is Phase.OPTIMIZER:
            owner = self._owner(addresses)
            if owner is not None and owner not in fault.parameters:
                fault.parameters.append(owner)
            elif fault.published:
                return
            fault.published = True
            self._bus.publish(fault)

    def _owner(self, addresses: set[int]) -> Parameter | None:
        for tracked in list(self._registry.active):
            tensor = tracked.get()
            for each in (tensor, values.gradient_of(tensor)) if tensor is not None and tensor.is_leaf else ():
                if each is not None and values.has_plain_storage(each) and each.data_ptr() in addresses:
                    return tracked.parameter
        return None

    def _moment(self, recorder: Recorder) -> _Moment:
        earlier, count, node = self._instrumentation.earlier_creators, len(recorder.operators), values.running_node()
        return _Moment(recorder, earlier, count, _phase(recorder), user_site(), recorder.within, node, self.optimizer)

    def _context(self, moment: _Moment, defined_at: Site | None = None) -> CallContext:
        creators = {**moment.earlier_creators, **moment.recorder.creators}
        operators = moment.recorder.operators[: moment.operators]
        context = CallContext(moment.phase, moment.site, moment.within, defined_at, operators, creators)
        creator = None if moment.node is None else creators.get(moment.node)
        if context.phase is Phase.OPTIMIZER and moment.optimizer is not None and defined_at is None:
            context.built_at = moment.optimizer.built_at
        elif creator is not None and moment.within is None:
            context.site, context.layer = creator.call.site if creator.call else creator.site, creator.within
        return context


def _signature(entry: Operator, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Return a key that is equal only for calls of one kind. It is far quicker to make than the kind."""
    key: list[Any] = [id(operator), entry.phase, len({value.storage for value in entry.inputs}), *kwargs]
    for value in entry.inputs:
        key += value.shape, value.strides, value.offset, value.dtype, value.device
    for item in (*args, *kwargs.values()):
        for each in item if type(item) is list else (item,):
            key.append(each if type(each) in _OPTIONS else type(each))
    return tuple(key)


def _groups(call: OpCall) -> list[CallGroup]:
    return [CallGroup.HALF_SUM] * call.sums_in_half() + [CallGroup.OVERLAP] * call.overlaps()


def _addresses(call: OpCall) -> set[int]:
    return {tensor.data_ptr() for tensor in call.tensors}


def _phase(recorder: Recorder) -> Phase:
    if values.running_node() is not None:
        return Phase.BACKWARD
    in_step = recorder.in_optimizer and recorder.within is None and not torch.is_grad_enabled()
    return Phase.OPTIMIZER if in_step else Phase.FORWARD


def _is_risky(call: OpCall) -> bool:
    return call.traits.listwise or call.is_unusual()
