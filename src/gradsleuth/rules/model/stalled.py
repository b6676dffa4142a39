"""The loss has stopped falling, is no better than a constant guess, and no rule has found a cause.

This note says what gradsleuth could measure, and what it has ruled out. Try `gradsleuth.check_overfit` next.

Bad:

    for group in optimizer.param_groups:
        group["lr"] = 1e-5
    for x, y in batches * 2:
        train_on(x, y)

Good:

    for x, y in batches * 2:
        train_on(x, y)
"""

from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.analysis.loop.progress import LossCurve
from gradsleuth.facts.batches import Task
from gradsleuth.facts.loop import Backward, End
from gradsleuth.rules import wording
from gradsleuth.rules.base import FrameworkSetting, PlotKind, Rule, Severity, Site, on

CHECK_INTERVAL = 64  # The loss is first checked after this many steps, and then again at this interval.
COLLAPSED = 0.05  # Predictions are constant if their spread is below this: in logits, or relative to the targets'.
SMALL_STEP, LARGE_STEP = 1e-5, 3e-2  # These bound an update relative to its weights. Healthy ones are near 1e-3.
MAX_LAYERS = 6  # The finding lists at most this many layers.


class Stalled(Rule):
    name = "model/stalled"
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    last_resort = True

    def start(self) -> None:
        self._ratios: dict[str, float] = {}

    @on(GradientsApplied)
    def on_gradients_applied(self, fact: GradientsApplied) -> None:
        layers = depth.profile(fact)
        self._ratios = {layer.parameter.name: layer.relative_step for layer in layers} or self._ratios

    @on(Backward, End)
    def on_backward_or_end(self, fact: Backward | End) -> None:
        if isinstance(fact, Backward) and fact.step % CHECK_INTERVAL:
            return
        curves = self.run.progress.curves
        for site, curve in curves.items():
            # A discriminator rightly stays at chance, so this must be the run's only loss.
            only = len(curves) == 1 and site == self.run.loss_site and curve.steps >= 0.9 * self.run.step
            if only and curve.steps >= CHECK_INTERVAL and curve.stalled and curve.latest and curve.latest.alone:
                self._report(site, curve, curve.latest.spread)
            else:
                self.withdraw(site)

    def why_not_checked(self) -> str | None:
        enough = any(curve.steps >= CHECK_INTERVAL for curve in self.run.progress.curves.values())
        return None if enough else f"needs {CHECK_INTERVAL} steps with one of PyTorch's own losses"

    def _report(self, site: Site | None, curve: LossCurve, spread: float) -> None:
        details = [wording.against_guessing(curve)]
        fix = "see whether the model can fit one small batch, with gradsleuth.check_overfit()"
        if spread < COLLAPSED * (1.0 if curve.task is Task.CLASSES else curve.baseline**0.5):
            details.append(f"the predictions are almost constant: they vary by {wording.figure(spread)} in a batch")
        if self._ratios:
            listed = list(self._ratios.items())[:: len(self._ratios) // MAX_LAYERS + 1]
            details.append("update-to-weight ratio: " + ", ".join(f"{name} {ratio:.1e}" for name, ratio in listed))
            if max(self._ratios.values()) < SMALL_STEP:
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
            f"after {self.run.step} steps the loss is flat, and no better than {wording.guess(curve)}",
            at=site,
            fix=fix,
            details=details,
            evidence={"loss": curve.recent, "baseline": curve.baseline, "spread": spread},
        )
