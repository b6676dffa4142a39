"""Run `check_gradients`: choose a precision, compare the gradients, and trace a mismatch to its cause."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.api import gradient_findings as report
from gradsleuth.capture.core.frames import definition
from gradsleuth.capture.tape import graph
from gradsleuth.facts.findings import Finding
from gradsleuth.probes.gradcheck.differences import FLOAT64_DEVICES, TOLERANCE, Agreement, FiniteDifference, Rounding
from gradsleuth.probes.gradcheck.directions import Direction
from gradsleuth.probes.gradcheck.functions import FunctionAudit
from gradsleuth.probes.gradcheck.repeatable_loss import JITTER, Gradients, ParameterCopy, RepeatableLoss, chunks
from gradsleuth.probes.gradcheck.stops import Stop
from gradsleuth.probes.sandbox.sandbox import Loss, Sandbox, eager, sandboxed
from gradsleuth.redaction import redact_exception
from gradsleuth.watcher import process

MAX_SUSPECTS = 8  # The check gives up after judging this many parameters singly. Each costs about ten forward passes.
MAX_STOPS = 3  # At most this many stop-gradients are reported, because each costs two bisections.
MAX_SCATTER = 1000  # Two evaluations may differ by this many epsilons, as when a GPU sums in another order.

_REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError)  # Code rejects a dtype or a value with these.


class _Refused(Exception):
    """The loss cannot be computed in this precision, or at this point."""


def check(model: nn.Module, loss: Loss) -> list[Finding]:
    with process.paused(), sandboxed(model, loss) as sandbox, eager():
        functions, findings = _run_unchanged(sandbox)
        if findings:
            return findings
        has_float64 = all(parameter.device.type in FLOAT64_DEVICES for parameter in model.parameters())
        dtypes = (torch.float64, torch.float32) if has_float64 else (torch.float32,)
        for dtype, jitter in itertools.product(dtypes, (JITTER, 0.0)):
            sandbox.snapshot.restore()
            try:
                return sorted(_attempt(sandbox, dtype, jitter, functions), key=lambda finding: finding.severity.rank)
            except _Refused as refusal:
                failure = redact_exception(str(refusal).splitlines()[0])
        sandbox.snapshot.restore()
        sandbox.evaluate()  # If the loss also fails in its own dtype, the user should see that error.
        reason = f"the model's dtype is too coarse, and a wider dtype fails with {failure}"
        return [report.not_checked(sandbox, reason, "check a float32 or float64 version of the model")]


def _run_unchanged(sandbox: Sandbox) -> tuple[list[Any], list[Finding]]:
    """Return the custom Functions in the graph, and any finding that leaves nothing to compare."""
    result = sandbox.explore()
    if not math.isfinite(value := result.item()):
        return [], [report.not_checked(sandbox, f"the loss is {value}", "make the loss finite on this batch first")]
    if not result.requires_grad:
        return [], [report.no_graph(sandbox)]
    classes = dict.fromkeys(filter(None, (getattr(node, "_forward_cls", None) for node in graph.walk([result]))))
    functions = [function for function in classes if "checkpoint" not in function.__name__.lower()]
    if len(functions) < len(classes):
        return functions, []  # Reentrant checkpointing refuses `autograd.grad`.
    trainable = {name: tensor for name, tensor in sandbox.model.named_parameters() if tensor.requires_grad}
    sandbox.clear_gradients()
    found = torch.autograd.grad(result, list(trainable.values()), retain_graph=sandbox.shares_graph, allow_unused=True)
    broken = [name for name, g in zip(trainable, found, strict=True) if g is not None and not _is_finite(g)]
    return functions, [report.not_finite(sandbox, broken, value)] if broken else []


def _attempt(sandbox: Sandbox, dtype: torch.dtype, jitter: float, functions: list[Any]) -> list[Finding]:
    try:
        loss = RepeatableLoss(sandbox, dtype, jitter)
    except (TypeError, torch.OutOfMemoryError) as error:  # The device lacks this dtype, or the memory for it.
        raise _Refused(f"{type(error).__name__}: {error}") from error
    with loss.installed():
        try:
            centre, gradients = loss.begin(), loss.gradients()
        except _REFUSALS as error:
            raise _Refused(f"{type(error).__name__}: {error}") from error
        if not (math.isfinite(centre) and all(map(_is_finite, gradients.values()))):
            raise _Refused("a loss or a gradient that is not finite")
        if loss.mode.used_16_bits:
            reason = "a part of the model computes in 16 bits, which is too coarse, and does not run in float64"
            return [report.not_checked(sandbox, reason, "check the model without autocast and casts to 16 bits")]
        again = loss.evaluate({})
        if not abs(again - centre) <= MAX_SCATTER * torch.finfo(dtype).eps * abs(centre):
            reason = f"the loss is not repeatable: it was {centre:.10g}, then {again:.10g}, from the same random state"
            return [report.not_checked(sandbox, reason, "use one fixed batch, and only the global random generators")]
        comparison = _Comparison(loss, centre, abs(again - centre), gradients, functions)
        findings = _hooks(loss, gradients)
        del gradients
        return findings + comparison.findings()


class _Comparison:
    """Compares the gradients along two directions, in one precision."""

    def __init__(
        self, loss: RepeatableLoss, centre: float, scatter: float, gradients: Gradients, functions: list[Any]
    ) -> None:
        self._loss, self._sandbox, self._scatter, self._functions = loss, loss.sandbox, scatter, functions
        self._rounding = rounding = Rounding(centre, torch.finfo(loss.dtype).eps)
        self._aligned, self._random = (Direction(loss, rounding, gradients, aligned=a) for a in (True, False))
        stops = list(loss.stops.values)
        # Holding the values changes the loss if the program writes through a tensor that it has detached.
        held = loss.evaluate({}, stops) if stops else centre
        loss.held = stops if abs(held - centre) <= MAX_SCATTER * rounding.epsilon * abs(centre) else ()

    def findings(self) -> list[Finding]:
        self._random.estimate_noise(self._scatter)
        doubtful: list[ParameterCopy] = []
        for direction in (self._aligned, self._random):
            for count, copy in enumerate(direction.suspects(self._loss.copies), 1):
                verdict, difference = direction.judge(copy)
                if verdict is Agreement.DIFFERS:
                    return self._blame(direction, copy, difference) + self._stops()
                if verdict is Agreement.AGREES_COARSELY:
                    return self.findings()
                if verdict is Agreement.UNCLEAR or count == MAX_SUSPECTS:
                    doubtful.append(copy)
                if count == MAX_SUSPECTS:
                    break
        return self._stops() + self._inconclusive(doubtful)

    def _blame(self, direction: Direction, copy: ParameterCopy, difference: FiniteDifference) -> list[Finding]:
        mismatch, loss = report.ParameterMismatch(direction, copy, difference), self._loss
        functions = [function for function in self._functions if function.__module__ != "torch.nn.modules._functions"]
        if functions:
            audit = FunctionAudit(loss, functions)
            found = audit.mismatches(direction, [copy])
            if all(call.technique for call, _ in found) and len(functions) > 1:
                found += audit.mismatches(direction, loss.copies)  # An intended mismatch may hide a faulty one.
            findings: dict[object, Finding] = {}
            for call, change in found:
                findings.setdefault(call.function, mismatch.by_function(call, change))
            if findings:
                return list(findings.values())
        candidates = [*loss.stops.surrogates, *(stop for stop in loss.stops.values if stop not in loss.held)]
        for module in self._sandbox.modules.values():
            for hook in (*module._backward_hooks.values(), *module._backward_pre_hooks.values()):
                candidates.append(Stop("a backward hook", definition(hook) or self._sandbox.site, module))
        certain = self._rounding.epsilon < torch.finfo(torch.float32).eps and difference.measured != 0
        return [mismatch.unexplained(candidates, certain=certain)]

    def _stops(self) -> list[Finding]:
        """Report the stop-gradients that matter: the loss changes differently once their values are not held."""
        direction, held, copies = self._random, self._loss.held, self._loss.copies
        stops = [stop for stop in held if not stop.in_torch][::-1]
        while_held = functools.cache(direction.measure)

        def matters(released: Sequence[Stop], group: Sequence[ParameterCopy]) -> bool:
            expected = while_held(tuple(group)).measured
            free = direction.measure(group, held=[stop for stop in held if stop not in released])
            return abs(free.measured - expected) > direction.allowed_gap(group)

        findings: list[Finding] = []
        while stops and len(findings) < MAX_STOPS and matters(stops, copies):
            released, group = stops, copies
            while (half := len(released) // 2) > 0:
                released = released[:half] if matters(released[:half], copies) else released[half:]
            while (half := len(group) // 2) > 0:
                group = group[:half] if matters(released, group[:half]) else group[half:]
            (stop,), (copy,) = released, group
            along = self._aligned if self._aligned.signal(copy) else direction
            difference = along.measure(group, held=[other for other in held if other != stop])
            findings.append(report.ParameterMismatch(along, copy, difference).by_stop(stop))
            stops = [other for other in stops if other.site != stop.site]
        return findings

    def _inconclusive(self, doubtful: list[ParameterCopy]) -> list[Finding]:
        """Return a note if the comparison found no mismatch, but could not have found one either."""
        live = [copy for copy in self._loss.copies if self._aligned.signal(copy)]
        names = [copy.name for copy in live if not self._aligned.resolves(copy)]
        coarse = self._rounding.epsilon >= torch.finfo(torch.float32).eps
        if doubtful:
            names = [copy.name for copy in doubtful]
            reason = f"the loss is too rough around {names[0]} for a finite difference to converge"
            fix = "try another batch, or check the smooth parts of the model alone"
        elif not live:
            reason = "every gradient is zero, and no small step changes the loss"
            fix = "use a batch on which the loss depends on this model's parameters"
        elif len(names) == len(live) or (coarse and 2 * len(names) > len(live)):
            reason = f"rounding of the loss hides the effect of {len(names)} of {len(live)} parameter tensors"
            fix = "leave constants out of the loss, and let it run in float64"
        else:
            return []
        return [report.not_checked(self._sandbox, reason, fix, names)]


def _hooks(loss: RepeatableLoss, gradients: Gradients) -> list[Finding]:
    """Report a hook on a parameter that changes its gradient. The copies have no hooks, so they are called here."""
    changed = []
    for copy in loss.copies:
        for hook in list((copy.original._backward_hooks or {}).values()):
            before = gradients[copy].to(copy.original.dtype)
            after = hook(given := before.clone())
            change = ((given if after is None else after.to_dense()) - before).norm()
            if (error := float(change / before.norm())) > TOLERANCE:
                changed.append((copy.name, error, definition(hook) or loss.sandbox.site))
    return [report.hooked(list(dict.fromkeys(name for name, _, _ in changed)), *changed[0][1:])] if changed else []


def _is_finite(gradient: Tensor) -> bool:
    return all(bool(chunk.isfinite().all()) for chunk in chunks(gradient.to_dense()))
