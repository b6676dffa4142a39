"""The loss ends no better than a constant guess, and no rule has found a cause.

Either the model never learned, or it learned and then fell back. This note says what gradsleuth could measure, and what
it has ruled out. Try `gradsleuth.check_overfit` next. The loss of guessing is known only for PyTorch's own unweighted
losses, and with any other loss the rule is listed as not checked.

Bad:

    for group in optimizer.param_groups:
        group["lr"] = 1e-5
    for x, y in batches * 2:
        train_on(x, y)

Good:

    for x, y in batches * 2:
        train_on(x, y)
"""

import statistics

from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.analysis.loop.progress import LEVEL, LossCurve
from gradsleuth.facts.data.batches import Task
from gradsleuth.facts.loop import Backward, End
from gradsleuth.facts.units import counted
from gradsleuth.rules import wording
from gradsleuth.rules.base import BoundedDict, FrameworkSetting, PlotKind, Rule, Severity, Site, on

CHECK_INTERVAL = 64  # The loss is first checked after this many steps, and then again at this interval.
MIN_STEPS = 48  # A run that ends at chance after fewer steps than this may just be starting.
COLLAPSED = 0.05  # Predictions are constant if their spread is below this: in logits, or relative to the targets'.
SMALL_STEP, LARGE_STEP = 1e-5, 3e-2  # These bound an update relative to its weights. Healthy ones are near 1e-3.
MAX_LAYERS = 6  # The finding lists at most this many layers.


class Stalled(Rule):
    name = "model/stalled"
    examines = "loss curve"
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    last_resort = True

    def start(self) -> None:
        self._ratios: dict[str, float] = {}
        self._passes: BoundedDict[Site | None, int] = BoundedDict(int)

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        layers = depth.profile(fact)
        self._ratios = {layer.parameter.name: layer.relative_step for layer in layers} or self._ratios

    @on(Backward, End)
    def on_backward_or_end(self, fact: Backward | End) -> None:
        if isinstance(fact, Backward):
            self._passes[fact.site] += 1
            if fact.step % CHECK_INTERVAL:
                return
        curves = self.run.progress.curves
        for site, curve in curves.items():
            # A later stage of training has the last word on a model.
            superseded = any(c.model is curve.model and c.first_step > curve.last_step for c in curves.values())
            if curve.latest and not superseded and not _obstacle(site, curve) and curve.at_chance:
                self._report(site, curve, curve.latest.spread)
            else:
                self.withdraw(site)

    def why_not_checked(self) -> str | None:
        curves = self.run.progress.curves
        busy = [site for site, passes in self._passes.items() if passes >= MIN_STEPS]
        for site in busy or list(self._passes)[-1:]:
            curve = curves.get(site)
            if curve is None or not curve.baseline > 0:
                return (
                    f"the loss of guessing is not known for the loss on {wording.line(site)}; "
                    "it is known for a single one of PyTorch's own losses, without weights, on varied targets"
                )
            if curve.recent >= LEVEL * curve.baseline and (obstacle := _obstacle(site, curve)):
                return obstacle
            if min(statistics.fmean(curve.tail), curve.recent) >= curve.baseline and not curve.at_chance:
                return f"the loss on {wording.line(site)} is falling, but is not yet below that of guessing"
        return None

    def why_passed(self) -> str | None:
        curve = max(self.run.progress.curves.values(), key=lambda each: each.last_step, default=None)
        return None if curve is None else wording.against_guessing(curve)

    def _report(self, site: Site | None, curve: LossCurve, spread: float) -> None:
        loss = statistics.median(curve.tail) if curve.fell_back else curve.recent
        baseline = wording.figure(curve.baseline)
        details = [f"the loss is {wording.figure(loss)}, where {wording.guess(curve)} gives {baseline}"]
        fix = "see whether the model can fit one small batch, with gradsleuth.check_overfit()"
        state = "is flat, and" if curve.stalled else "is still"
        if curve.fell_back:
            state = "has risen again, and is"
            details.append(f"the loss had been as low as {wording.figure(curve.best)}")
            fix = "find what changes when the loss rises: the learning rate, the data or the labels"
        if spread < COLLAPSED * (1.0 if curve.task is Task.CLASSES else curve.baseline**0.5):
            details.append(f"the predictions are almost constant: they vary by {wording.figure(spread)} in a batch")
        if self._ratios:
            listed = list(self._ratios.items())[:: len(self._ratios) // MAX_LAYERS + 1]
            details.append("update-to-weight ratio: " + ", ".join(f"{name} {ratio:.1e}" for name, ratio in listed))
            if max(self._ratios.values()) < SMALL_STEP and not curve.fell_back:
                fix = "raise the learning rate: healthy updates are about 1e-3 of the weights"
            elif min(self._ratios.values()) > LARGE_STEP:
                fix = "lower the learning rate: healthy updates are about 1e-3 of the weights"
        histories = self.run.histories
        details.append(
            "every rule that the summary counts as checked is ruled out; "
            f"{histories.with_gradient} of {histories.parameters} parameter tensors got gradients, "
            f"and {histories.moved} moved"
        )
        self.report(
            Severity.NOTE,
            f"after {self.run.step} steps the loss {state} no better than {wording.guess(curve)}",
            at=site,
            fix=fix,
            parameters=curve.model.parameters if curve.model is not None else (),
            details=details,
            evidence={"loss": loss, "baseline": curve.baseline, "spread": spread},
        )


def _obstacle(site: Site | None, curve: LossCurve) -> str | None:
    """Return why it would prove nothing if this loss were no better than guessing."""
    loss = f"the loss on {wording.line(site)} is no better than guessing"
    if not curve.baseline > 0:
        return "the targets do not vary"
    if curve.takes_turns:
        return f"{loss}, but it takes turns with another loss, and a discriminator's rightly stays there"
    if not curve.is_main:
        return f"one term of {loss}, and the other terms have no known baseline"
    if curve.steps < MIN_STEPS:
        return f"{loss} after {counted(curve.steps, 'step')}, which is too few to judge; train for longer"
    return None
