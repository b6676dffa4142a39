"""Run `check_overfit`: train under a watcher, and explain why a batch is not fitted."""

from __future__ import annotations

import math

import torch
from torch import nn

from gradsleuth.facts.findings import Evidence, Finding, Severity
from gradsleuth.facts.settings import Settings
from gradsleuth.probes.overfit.trials import FitTrial, FitTrials
from gradsleuth.probes.sandbox.sandbox import Loss, Sandbox, sandboxed
from gradsleuth.record.state import Record
from gradsleuth.record.writer import Writer
from gradsleuth.rules import catalogue, reporting
from gradsleuth.watcher import process
from gradsleuth.watcher.watcher import Watcher

# The user's learning rate is multiplied by these factors. The search ends early where the loss diverges.
HIGHER = (1e1, 1e2, 1e3, 1e4, 1e5, 1e6)
LOWER = (1e-1, 1e-2, 1e-3, 1e-4)
FAR_TOO_LOW = 1e3  # Fine-tuning uses learning rates only about 100 times below those that fit a batch quickly.
ENOUGH_STEPS = 100  # In fewer steps than this, healthy models often do not fit the batch.
MAX_LAYERS = 6  # The finding lists the update ratios of this many layers.

_DATA_RULES = ("data/input-scale", "data/target-scale")  # Other data rules would flag the repeated batch.


def check(model: nn.Module, loss: Loss, optimizer: torch.optim.Optimizer, steps: int) -> list[Finding]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if not isinstance(steps, int) or isinstance(steps, bool):
        raise TypeError(f"steps must be an integer, not {type(steps).__name__}")
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    with process.paused(), sandboxed(model, loss, optimizer) as sandbox:
        sandbox.explore()
        trials, writer = FitTrials(sandbox, optimizer, steps), Writer(None)
        rules = tuple(filter(_applies, catalogue.rules()))
        trial = trials.run(1.0, Watcher(Settings(rules), writer))
        record = Record([writer.process])
        causes = [finding for finding in record.findings if finding.severity is not Severity.NOTE]
        if trial.fit.fitted:  # A floor above zero may itself be the fault.
            return [] if trial.fit.near_zero else [cause for cause in causes if cause.rule.startswith("loss/")]
        others = _other_rates(trials, trial) if trial.overshot or not causes else []
        if causes and not any(other.fit.fitted for other in others):
            return record.findings
        faults = [f"an internal error switched off {error.part}: {error.message}" for error in record.internal_errors]
        own = _explain(sandbox, trial, others, trials.update_ratios(), steps, faults)
        return sorted([own, *record.findings], key=lambda finding: finding.severity.rank)


def _applies(rule: str) -> bool:
    return rule in _DATA_RULES if rule.startswith("data/") else rule != "model/stalled"


def _other_rates(trials: FitTrials, trial: FitTrial) -> list[FitTrial]:
    """Return trials at other learning rates. If one of them fits the batch, it comes last."""
    if not trial.rate or not math.isfinite(trial.losses[0]) or trial.fit.constant_is_best or trial.fit.unbounded:
        return []
    others = []
    for factors in (LOWER,) if trial.overshot else (HIGHER, LOWER[:1] * (not trial.still_falling)):
        for factor in factors:
            others.append(trials.run(factor))
            if others[-1].fit.fitted:
                return others
            if others[-1].diverged if factor > 1 else others[-1].still_falling and not others[-1].overshot:
                break
    return others


def _explain(
    sandbox: Sandbox, trial: FitTrial, others: list[FitTrial], ratios: dict[str, float], steps: int, faults: list[str]
) -> Finding:
    fit, first, taken = trial.fit, trial.losses[0], len(trial.losses)
    better = next((other for other in others if other.fit.fitted), None)
    certain, cause, fix = _cause(trial, better)
    details = [f"the loss went from {first:.4g} to {fit.loss:.4g}"]
    if fit.constant is not None and fit.floor is not None and not fit.unbounded:
        details[0] += f"; a constant prediction gives {fit.constant:.4g}, and the best possible is {fit.floor:.4g}"
    if fit.spread is not None and math.isfinite(fit.spread):
        state = "collapsed to a constant" if fit.collapsed else "not collapsed"
        details.append(f"the predictions have {state}: they vary by {fit.spread:.2g} of their size over the batch")
    ordered = sorted(ratios.items(), key=lambda item: item[1])
    shown = ordered if len(ordered) <= MAX_LAYERS else ordered[: MAX_LAYERS // 2] + ordered[-MAX_LAYERS // 2 :]
    if shown:
        which = "" if shown is ordered else ", lowest and highest"
        listing = ", ".join(f"{layer} {ratio:.2g}" for layer, ratio in shown)
        details.append(f"update-to-weight ratio of the first step{which}: {listing}")
    if others:
        listing = ", ".join(f"{other.rate:.3g} ends at {other.fit.loss:.4g}" for other in others)
        details.append(f"at other learning rates: {listing}")
    evidence: Evidence = {
        "first_loss": first,
        "last_loss": fit.loss,
        "constant_loss": fit.constant,
        "floor": fit.floor,
        "collapsed": fit.collapsed,
        "rate": trial.rate,
        "fitting_rate": better.rate if better is not None else None,
    }
    return reporting.finding(
        "model/cannot-overfit",
        Severity.WARNING if certain and (steps >= ENOUGH_STEPS or trial.diverged) else Severity.NOTE,
        f"the model did not fit one batch in {taken} step{'' if taken == 1 else 's'}: {cause}",
        at=sandbox.site,
        fix=fix,
        step=taken,
        details=details + faults,
        evidence=evidence | {f"update_ratio:{layer}": ratio for layer, ratio in ratios.items()},
    )


def _cause(trial: FitTrial, better: FitTrial | None) -> tuple[bool, str, str]:
    """Return whether the failure is certainly a fault, its cause, and the fix."""
    fit = trial.fit
    if better is not None:
        fits = f"{better.rate:.3g} fits the batch in {len(better.losses)} steps"
        if better.rate < trial.rate:
            return True, f"the learning rate {trial.rate:.3g} is too high; {fits}", f"lower it to {better.rate:.3g}"
        if round(better.rate / trial.rate) >= FAR_TOO_LOW:
            return True, f"the learning rate {trial.rate:.3g} is too low; {fits}", f"raise it to {better.rate:.3g}"
        fix = "nothing, if such a low learning rate is intended, as in fine-tuning; otherwise raise it"
        return False, f"training is slow at the learning rate {trial.rate:.3g}; {fits}", fix
    if not math.isfinite(fit.loss):
        when = "from the start" if not math.isfinite(trial.losses[0]) else f"by step {len(trial.losses)}"
        fix = "look for NaN in the batch, and for a logarithm, root or division at 0"
        return True, f"the loss is {fit.loss} {when}", fix
    if not trial.rate and fit.loss == trial.losses[0]:
        return True, "the learning rate is 0", "give the optimizer a learning rate above 0"
    if fit.constant_is_best:
        fix = "give the predictions and the targets the same shape, and use a batch whose targets differ"
        return False, "no predictions give a lower loss than the same one for every sample", fix
    if fit.collapsed:
        fix = "check that the inputs differ and reach the output, and look for dead or saturated units"
        return True, "it predicts the same for every sample", fix
    if fit.unbounded:
        fix = "nothing, if that is intended, as for a critic; otherwise check the sign of the loss"
        return False, "the loss has no lower bound", fix
    if trial.diverged:
        return True, f"the loss rises to {fit.loss:.4g}", "check the sign of the update, and run check_gradients()"
    if trial.still_falling:
        return False, "the loss is still falling", "allow more steps, or use a smaller batch"
    fix = "check the last activation against the loss and the range of the targets, or use a smaller batch"
    if fit.floor is None:
        cause = f"the loss levels off at {fit.loss:.4g}, and its lowest possible value is unknown"
        return False, cause, f"nothing, if the loss cannot go lower; otherwise {fix}"
    return True, f"the loss levels off at {fit.loss:.4g}", fix
