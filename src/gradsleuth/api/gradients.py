"""`check_gradients`: choose a precision, compare, and trace a difference to its cause."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsleuth.api import gradient_findings as say
from gradsleuth.capture.core.frames import definition
from gradsleuth.capture.tape import graph
from gradsleuth.facts.findings import Finding
from gradsleuth.probes.gradcheck.differences import WRONG, Agreement, Direction, LossChange
from gradsleuth.probes.gradcheck.functions import FunctionAudit, Imbalance
from gradsleuth.probes.gradcheck.replica import JITTER, ParameterCopy, RepeatableLoss, pieces
from gradsleuth.probes.gradcheck.stops import Stop
from gradsleuth.probes.sandbox.sandbox import Loss, Sandbox, eager, sandbox
from gradsleuth.watcher import process

MAX_SUSPECTS = 8  # Judged one by one and cleared, before the check gives up: each costs about ten passes.
MAX_STOPS = 3  # Reported. Each costs two bisections.
REPEATABLE = 1000  # Epsilons by which two runs may differ, as sums in another order on a GPU do.

_REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError)  # How code turns down a dtype or a value.


class _Refused(Exception):
    """The loss cannot be computed in this precision, or at this point."""


def check(model: nn.Module, loss: Loss) -> list[Finding]:
    with process.paused(), sandbox(model, loss) as box, eager():
        functions, findings = _run_as_it_is(box)
        if findings:
            return findings
        reasons = []
        for dtype, jitter in itertools.product((torch.float64, torch.float32), (JITTER, 0.0)):
            box.snapshot.restore()
            try:
                return sorted(_attempt(box, dtype, jitter, functions), key=lambda finding: finding.severity.rank)
            except _Refused as refusal:
                reasons.append(str(refusal))
        box.snapshot.restore()
        box.evaluate()  # If it fails as it is too, the error is the user's to see.
        reason = f"its dtype is too coarse, and in a wider one it fails with {reasons[-1]}"
        return [say.why_not_checked(box, reason, "check a float32 or float64 version of the model")]


def _run_as_it_is(box: Sandbox) -> tuple[list[Any], list[Finding]]:
    """Returns the custom Functions in the graph, and any finding that leaves nothing to compare."""
    result = box.explore()
    if not math.isfinite(value := result.item()):
        return [], [say.why_not_checked(box, f"the loss is {value}", "make the loss finite on this batch first")]
    if not result.requires_grad:
        return [], [say.no_graph(box)]
    kinds = dict.fromkeys(getattr(node, "_forward_cls", None) for node in graph.walk([result]))
    functions = [kind for kind in kinds if kind is not None and "checkpoint" not in kind.__name__.lower()]
    if len(functions) < len(kinds.keys() - {None}):
        return functions, []  # Reentrant checkpointing refuses `autograd.grad`.
    trainable = {name: tensor for name, tensor in box.model.named_parameters() if tensor.requires_grad}
    box.clear_gradients()
    found = torch.autograd.grad(result, list(trainable.values()), retain_graph=box.shares_graph, allow_unused=True)
    broken = [name for name, g in zip(trainable, found, strict=True) if g is not None and not _is_finite(g)]
    return functions, [say.not_finite(box, broken, value)] if broken else []


def _attempt(box: Sandbox, dtype: torch.dtype, jitter: float, functions: list[Any]) -> list[Finding]:
    try:
        replica = RepeatableLoss(box, dtype, jitter)
    except (TypeError, torch.OutOfMemoryError) as error:  # The device has no such dtype, or no room for it.
        raise _Refused(_first_line(error)) from error
    with replica.installed():
        try:
            centre, gradients = replica.begin(), replica.gradients()
        except _REFUSALS as error:
            raise _Refused(_first_line(error)) from error
        if not (math.isfinite(centre) and all(map(_is_finite, gradients.values()))):
            raise _Refused("a loss or a gradient that is not finite")
        if replica.mode.saw_halves:
            reason = "a part of it computes in 16 bits, which is too coarse, and it does not run in float64"
            return [say.why_not_checked(box, reason, "check it without autocast and casts to 16 bits")]
        again = replica.loss({})
        if not abs(again - centre) <= REPEATABLE * torch.finfo(dtype).eps * abs(centre):
            reason = f"the loss is not repeatable: it was {centre:.10g}, then {again:.10g}, from the same random state"
            return [say.why_not_checked(box, reason, "let it use one fixed batch, and no random generator of its own")]
        comparison = _Comparison(replica, centre, abs(again - centre), gradients, functions)
        findings = _hooks(replica, gradients)
        del gradients
        return findings + comparison.findings(torch.finfo(dtype).eps)


class _Comparison:
    def __init__(
        self,
        replica: RepeatableLoss,
        centre: float,
        scatter: float,
        gradients: dict[ParameterCopy, Tensor],
        functions: list[Any],
    ) -> None:
        self._replica, self._box, self._scatter, self._functions = replica, replica.box, scatter, functions
        self._aligned, self._random = (Direction(replica, centre, gradients, aligned=a) for a in (True, False))
        stops = list(replica.stops.values)
        # Holding changes the loss if the program writes through what it has detached.
        held = replica.loss({}, stops) if stops else centre
        replica.held = stops if abs(held - centre) <= REPEATABLE * self._random.epsilon * abs(centre) else ()

    def findings(self, epsilon: float) -> list[Finding]:
        noise = self._random.estimate_noise(epsilon, self._scatter)
        doubtful: list[ParameterCopy] = []
        for direction in (self._aligned, self._random):
            direction.epsilon, direction.noise = epsilon, noise
        for direction in (self._aligned, self._random):
            for count, copy in enumerate(direction.suspects(self._replica.copies), 1):
                verdict, reading = direction.judge(copy)
                if verdict is Agreement.DIFFERS:
                    return self._blame(direction, copy, reading) + self._stops()
                if verdict is Agreement.AGREES_COARSELY:
                    return self.findings(direction.epsilon)
                if verdict is Agreement.UNCLEAR or count == MAX_SUSPECTS:
                    doubtful.append(copy)
                if count == MAX_SUSPECTS:
                    break
        return self._stops() + self._doubts(doubtful)

    def _blame(self, direction: Direction, copy: ParameterCopy, reading: LossChange) -> list[Finding]:
        mismatch, replica = say.ParameterMismatch(direction, copy, reading), self._replica
        functions = [kind for kind in self._functions if kind.__module__ != "torch.nn.modules._functions"]
        imbalances: dict[object, Imbalance] = {}
        if functions:
            audit = FunctionAudit(replica, functions)
            found = audit.imbalances(direction, [copy])
            if all(imbalance.call.technique for imbalance in found) and len(functions) > 1:
                found += audit.imbalances(direction, replica.copies)  # A technique may have a fault behind it.
            for imbalance in found:
                imbalances.setdefault(imbalance.call.function, imbalance)
        if imbalances:
            return [mismatch.by_function(imbalance) for imbalance in imbalances.values()]
        candidates = [*replica.stops.surrogates, *(stop for stop in replica.stops.values if stop not in replica.held)]
        for module in self._box.modules.values():
            for hook in (*module._backward_hooks.values(), *module._backward_pre_hooks.values()):
                candidates.append(Stop("a backward hook", definition(hook) or self._box.site, module))
        certain = direction.epsilon < torch.finfo(torch.float32).eps and reading.measured != 0
        return [mismatch.unexplained(candidates, certain=certain)]

    def _stops(self) -> list[Finding]:
        """A stop matters if the loss changes otherwise when its value is let go."""
        direction, held, copies = self._random, self._replica.held, self._replica.copies
        stops = [stop for stop in held if not stop.in_torch][::-1]
        still: dict[tuple[ParameterCopy, ...], float] = {}

        def matters(released: Sequence[Stop], group: Sequence[ParameterCopy]) -> bool:
            if tuple(group) not in still:
                still[tuple(group)] = direction.read(group).measured
            free = direction.read(group, held=[stop for stop in held if stop not in released])
            return abs(free.measured - still[tuple(group)]) > direction.tolerance(group)

        findings: list[Finding] = []
        while stops and len(findings) < MAX_STOPS and matters(stops, copies):
            released, group = stops, copies
            while (half := len(released) // 2) > 0:
                released = released[:half] if matters(released[:half], copies) else released[half:]
            while (half := len(group) // 2) > 0:
                group = group[:half] if matters(released, group[:half]) else group[half:]
            (stop,), (copy,) = released, group
            along = self._aligned if self._aligned.signal(copy) else direction
            reading = along.read(group, held=[other for other in held if other != stop])
            findings.append(say.ParameterMismatch(along, copy, reading).by_stop(stop))
            stops = [other for other in stops if other.site != stop.site]
        return findings

    def _doubts(self, doubtful: list[ParameterCopy]) -> list[Finding]:
        box, copies = self._box, self._replica.copies
        if doubtful:
            reason = f"the loss is too rough around {doubtful[0].name} for a finite difference to settle"
            names = list(dict.fromkeys(copy.name for copy in doubtful))
            return [
                say.why_not_checked(
                    box, reason, "try another batch, or check the smooth parts of the model alone", names
                )
            ]
        live = [copy for copy in copies if self._aligned.signal(copy)]
        if not live:
            reason = "every gradient is zero, and no small step changes the loss"
            return [
                say.why_not_checked(box, reason, "use a batch on which the loss depends on this model's parameters")
            ]
        blurred = [copy.name for copy in live if not self._aligned.resolves(copy)]
        coarse = self._aligned.epsilon >= torch.finfo(torch.float32).eps
        if len(blurred) == len(live) or (coarse and 2 * len(blurred) > len(live)):
            reason = f"rounding of the loss hides the effect of {len(blurred)} of {len(live)} parameters"
            return [
                say.why_not_checked(box, reason, "leave constants out of the loss, and let it run in float64", blurred)
            ]
        return []


def _hooks(replica: RepeatableLoss, gradients: dict[ParameterCopy, Tensor]) -> list[Finding]:
    """The copies have no hooks, so those of the originals are tried here."""
    changed = []
    for copy in replica.copies:
        for hook in list((copy.original._backward_hooks or {}).values()):
            before = gradients[copy].to(copy.original.dtype)
            after = hook(given := before.clone())
            change = ((given if after is None else after.to_dense()) - before).norm()
            if (error := float(change / before.norm())) > WRONG:
                changed.append((copy.name, error, definition(hook) or replica.box.site))
    return [say.hooked(list(dict.fromkeys(name for name, _, _ in changed)), *changed[0][1:])] if changed else []


def _is_finite(gradient: Tensor) -> bool:
    return all(bool(piece.isfinite().all()) for piece in pieces(gradient.to_dense()))


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
