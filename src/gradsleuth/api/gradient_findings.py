"""Build the findings of `check_gradients`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gradsleuth.capture.core.frames import definition
from gradsleuth.facts.findings import Evidence, Finding, Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.probes.gradcheck.differences import FiniteDifference
from gradsleuth.probes.gradcheck.directions import Direction
from gradsleuth.probes.gradcheck.functions import FunctionApplication
from gradsleuth.probes.gradcheck.repeatable_loss import ParameterCopy
from gradsleuth.probes.gradcheck.stops import Stop
from gradsleuth.probes.sandbox.sandbox import Sandbox
from gradsleuth.rules import reporting

_finding = functools.partial(reporting.finding, "gradient/finite-differences")
_IF_INTENDED = "nothing, if that is intended; otherwise "


class ParameterMismatch:
    """The parameter nearest the loss whose gradient differs from the finite difference."""

    def __init__(self, direction: Direction, copy: ParameterCopy, difference: FiniteDifference) -> None:
        self._sandbox, self._copy = direction.loss.sandbox, copy
        self._owner = self._sandbox.model.get_submodule(copy.name.rpartition(".")[0])
        error = difference.gap / max(
            abs(difference.measured), 0.0 if direction.aligned else direction.signal(copy), 1e-300
        )
        dtype = str(direction.loss.dtype).removeprefix("torch.")
        if not direction.signal(copy):
            self._effect = f"{copy.name} affects the loss, but gets no gradient"
        elif not difference.measured:
            self._effect = f"{copy.name} gets a gradient, but a small change to it does not affect the loss"
        else:
            self._effect = f"the gradient of {copy.name} is off by {error:.0%}"
        self._details = [
            f"a small change to it moves the loss by {difference.measured:.4g} in {dtype}, but its gradient predicts "
            f"{difference.predicted:.4g}",
            f"{self._sandbox.name_of(self._owner)} is the module nearest the loss whose gradient differs",
        ]
        self._evidence: Evidence = {"measured": difference.measured, "predicted": difference.predicted, "dtype": dtype}

    def by_function(self, call: FunctionApplication, difference: FiniteDifference) -> Finding:
        name, where = (
            call.function.__name__,
            f" in {self._sandbox.name_of(call.module)}" if call.module is not None else "",
        )
        ratio = difference.predicted / difference.measured if difference.measured else None
        size = (
            f"; in the tested direction, backward returns {ratio:.3g} times the true gradient"
            if ratio is not None
            else ""
        )
        fix = "correct the formula, and confirm it with torch.autograd.gradcheck in float64"
        return _finding(
            Severity.NOTE if call.technique else Severity.WARNING,
            f"{name}.backward{where} is not the derivative of its forward"
            + (f", as in {call.technique}" if call.technique else ""),
            at=call.backward_at or call.site,
            fix=_IF_INTENDED + fix if call.technique else fix,
            related=[(call.site, "it is applied here")],
            subjects=[self._copy.name],
            details=[self._effect + size, *self._details],
            evidence=self._evidence | {"function": name, "ratio": ratio},
        )

    def by_stop(self, stop: Stop) -> Finding:
        where = f" in {self._sandbox.name_of(stop.module)}" if stop.module is not None else ""
        return _finding(
            Severity.NOTE,
            f"{stop.what}{where} makes the gradient differ from the derivative of the loss",
            at=stop.site,
            fix=_IF_INTENDED + "let the gradient pass through this line unchanged",
            subjects=[self._copy.name],
            details=[
                self._effect,
                *self._details,
                "a stop-gradient or a straight-through estimator does so on purpose",
            ],
            evidence=self._evidence | {"cause": stop.what},
        )

    def unexplained(self, candidates: Sequence[Stop], *, certain: bool) -> Finding:
        """Report a mismatch of unknown cause. The `candidates` can change gradients, but could not be tested singly."""
        return _finding(
            Severity.WARNING if certain and not candidates else Severity.NOTE,
            self._effect + (f", and {candidates[0].what} can do that on purpose" if candidates else ""),
            at=candidates[0].site if candidates else definition(type(self._owner).forward) or self._sandbox.site,
            fix=(_IF_INTENDED if candidates else "")
            + "look between this module and the loss for a custom operator, a hook, or a write through .data",
            related=[(stop.site, f"{stop.what} can also change the gradient") for stop in candidates[1:]],
            subjects=[self._copy.name],
            details=self._details,
            evidence=self._evidence,
        )


def hooked(names: Sequence[str], error: float, at: Site | None) -> Finding:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return _finding(
        Severity.NOTE,
        f"a hook changes the gradient of {names[0]}{more}, so that it is not the derivative of the loss",
        at=at,
        fix=_IF_INTENDED + "let the hook return None",
        subjects=names,
        details=[f"the hook changes it by {error:.0%}"],
        evidence={"error": error},
    )


def no_graph(sandbox: Sandbox) -> Finding:
    return _finding(
        Severity.ERROR,
        "the loss does not require grad, so no parameter gets a gradient",
        at=sandbox.site,
        fix="compute it from the model's output without no_grad(), .detach(), .item() or argmax; "
        "check_overfit() names the line",
    )


def not_finite(sandbox: Sandbox, names: Sequence[str], value: float) -> Finding:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return _finding(
        Severity.WARNING,
        f"the loss is {value:.4g}, but the gradient of {names[-1]}{more} is not finite",
        at=sandbox.site,
        fix="look for a square root, logarithm, power or division at zero; torch.autograd.detect_anomaly() names it",
        subjects=names,
    )


def not_checked(sandbox: Sandbox, reason: str, fix: str, subjects: Sequence[str] = ()) -> Finding:
    message = f"the gradients could not be checked: {reason}"
    return _finding(Severity.NOTE, message, at=sandbox.site, fix=fix, subjects=subjects, evidence={"checked": False})
