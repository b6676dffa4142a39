"""What `check_gradients` says."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gradsleuth.capture.core.frames import definition
from gradsleuth.facts.findings import Evidence, Finding, Severity
from gradsleuth.facts.subjects import Site
from gradsleuth.probes.gradcheck.differences import Direction, LossChange
from gradsleuth.probes.gradcheck.functions import Imbalance
from gradsleuth.probes.gradcheck.replica import ParameterCopy
from gradsleuth.probes.gradcheck.stops import Stop
from gradsleuth.probes.sandbox.sandbox import Sandbox
from gradsleuth.rules import reporting

_finding = functools.partial(reporting.finding, "gradient/finite-differences")
_IF_MEANT = "nothing, if that is meant; otherwise "


class ParameterMismatch:
    """The parameter nearest the loss whose gradient differs from the finite difference."""

    def __init__(self, direction: Direction, copy: ParameterCopy, reading: LossChange) -> None:
        self._box, self._copy = direction.replica.box, copy
        self._owner = self._box.model.get_submodule(copy.name.rpartition(".")[0])
        error = reading.gap / max(abs(reading.measured), 0.0 if direction.aligned else direction.signal(copy), 1e-300)
        dtype = str(direction.replica.dtype).removeprefix("torch.")
        if not direction.signal(copy):
            effect = f"{copy.name} changes the loss, and gets no gradient"
        elif not reading.measured:
            effect = f"{copy.name} gets a gradient, and a small step in it does not change the loss"
        else:
            effect = f"the gradient of {copy.name} is off by {error:.0%}"
        self._effect = effect
        self._details = [
            f"a step in it changes the loss by {reading.measured:.4g} in {dtype}, and its gradient predicts "
            f"{reading.predicted:.4g}",
            f"{self._box.name_of(self._owner)} is the module nearest the loss whose gradient differs",
        ]
        self._evidence: Evidence = {"measured": reading.measured, "predicted": reading.predicted, "dtype": dtype}

    def by_function(self, imbalance: Imbalance) -> Finding:
        call = imbalance.call
        name, where = call.function.__name__, f" in {self._box.name_of(call.module)}" if call.module is not None else ""
        ratio = imbalance.claimed / imbalance.true if imbalance.true else None
        size = f"; along the step, it returns {ratio:.3g} times the true gradient" if ratio is not None else ""
        fix = "correct the formula, and confirm it with torch.autograd.gradcheck in float64"
        return _finding(
            Severity.NOTE if call.technique else Severity.WARNING,
            f"{name}.backward{where} is not the derivative of its forward"
            + (f", as in {call.technique}" if call.technique else ""),
            at=call.backward_at or call.site,
            fix=_IF_MEANT + fix if call.technique else fix,
            related=[(call.site, "it is applied here")],
            subjects=[self._copy.name],
            details=[self._effect + size, *self._details],
            evidence=self._evidence | {"function": name, "ratio": ratio},
        )

    def by_stop(self, stop: Stop) -> Finding:
        where = f" in {self._box.name_of(stop.module)}" if stop.module is not None else ""
        return _finding(
            Severity.NOTE,
            f"{stop.what}{where} makes the gradient differ from the derivative of the loss",
            at=stop.site,
            fix=_IF_MEANT + "let the gradient pass through this line unchanged",
            subjects=[self._copy.name],
            details=[
                self._effect,
                *self._details,
                "a stop-gradient or a straight-through estimator does so on purpose",
            ],
            evidence=self._evidence | {"cause": stop.what},
        )

    def unexplained(self, candidates: Sequence[Stop], *, certain: bool) -> Finding:
        """`candidates` change gradients on purpose, and could not be tested one by one."""
        return _finding(
            Severity.WARNING if certain and not candidates else Severity.NOTE,
            self._effect + (f", and {candidates[0].what} can do that on purpose" if candidates else ""),
            at=candidates[0].site if candidates else definition(type(self._owner).forward) or self._box.site,
            fix=(_IF_MEANT if candidates else "")
            + "look between this module and the loss for a custom operator, a hook, or a write through .data",
            related=[(stop.site, f"{stop.what} can too") for stop in candidates[1:]],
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
        fix=_IF_MEANT + "let the hook return None",
        subjects=names,
        details=[f"the hook changes it by {error:.0%}"],
        evidence={"error": error},
    )


def no_graph(box: Sandbox) -> Finding:
    return _finding(
        Severity.ERROR,
        "the loss has no gradient at all: it does not require grad",
        at=box.site,
        fix="compute it from the model's output without no_grad(), .detach(), .item() or argmax; "
        "check_overfit() names the line",
    )


def not_finite(box: Sandbox, names: Sequence[str], value: float) -> Finding:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return _finding(
        Severity.WARNING,
        f"the loss is {value:.4g}, and the gradient of {names[-1]}{more} is not finite",
        at=box.site,
        fix="look for a square root, logarithm, power or division at zero; torch.autograd.detect_anomaly() names it",
        subjects=names,
    )


def why_not_checked(box: Sandbox, reason: str, fix: str, subjects: Sequence[str] = ()) -> Finding:
    message = f"the gradients could not be checked: {reason}"
    return _finding(Severity.NOTE, message, at=box.site, fix=fix, subjects=subjects, evidence={"checked": False})
