"""The loss has stopped falling, no better than a constant guess, and no rule has found a cause.

This note says what can be measured, and what has been ruled out. `gradsleuth.check_overfit` is the next thing to try.

Bad:

    for group in optimizer.param_groups:
        group["lr"] = 1e-5
    for x, y in batches * 2:
        train_on(x, y)

Good:

    for x, y in batches * 2:
        train_on(x, y)
"""

from __future__ import annotations

from gradsleuth.analysis.loop import depth
from gradsleuth.analysis.loop.ledger import GradientsApplied
from gradsleuth.analysis.loop.progress import LossCurve
from gradsleuth.facts.base import on
from gradsleuth.facts.batches import Task
from gradsleuth.facts.findings import PlotKind, Severity
from gradsleuth.facts.loop import Backward, End
from gradsleuth.facts.subjects import Site
from gradsleuth.rules import wording
from gradsleuth.rules.base import Rule
from gradsleuth.rules.framework_locations import FrameworkSetting

STEPS = 64  # Before the first verdict, and between verdicts.
COLLAPSED = 0.05  # The predictions' spread, as a share of the targets', or in logits.
SMALL_STEP, LARGE_STEP = 1e-5, 3e-2  # Of a layer's weights. Healthy updates are near 1e-3.
MAX_LAYERS = 6  # That are listed.


class Stalled(Rule):
    name = "model/stalled"
    plots = (PlotKind.LOSS,)
    framework_settings = (FrameworkSetting.LEARNING_RATE,)
    last_resort = True

    def start(self) -> None:
        self._ratios: dict[str, float] = {}

    @on(GradientsApplied)
    def spent(self, fact: GradientsApplied) -> None:
        layers = depth.profile(fact)
        self._ratios = {layer.parameter.name: layer.relative_step for layer in layers} or self._ratios

    @on(Backward, End)
    def look(self, fact: Backward | End) -> None:
        if isinstance(fact, Backward) and fact.step % STEPS:
            return
        courses = self.run.progress.courses
        for site, course in courses.items():
            # A discriminator rightly stays at chance, so all of the run's backward passes must be this one's.
            only = len(courses) == 1 and site == self.run.loss_site and course.steps >= 0.9 * self.run.step
            if only and course.steps >= STEPS and course.stalled and course.latest is not None and course.latest.alone:
                self._report(site, course, course.latest.spread)
            else:
                self.withdraw(site)

    def why_not_checked(self) -> str | None:
        enough = any(course.steps >= STEPS for course in self.run.progress.courses.values())
        return None if enough else f"needs {STEPS} steps with one of PyTorch's own losses"

    def _report(self, site: Site | None, course: LossCurve, spread: float) -> None:
        details = [wording.against_guessing(course)]
        fix = "see whether the model can fit one small batch, with gradsleuth.check_overfit()"
        if spread < COLLAPSED * (1.0 if course.task is Task.CLASSES else course.baseline**0.5):
            details.append(f"the predictions are all but constant: they vary by {wording.figure(spread)} in a batch")
        if self._ratios:
            listed = list(self._ratios.items())[:: len(self._ratios) // MAX_LAYERS + 1]
            details.append("update-to-weight ratio: " + ", ".join(f"{name} {ratio:.1e}" for name, ratio in listed))
            if max(self._ratios.values()) < SMALL_STEP:
                fix = "raise the learning rate: healthy updates are about 1e-3 of the weights"
            elif min(self._ratios.values()) > LARGE_STEP:
                fix = "lower the learning rate: healthy updates are about 1e-3 of the weights"
        histories = self.run.histories
        details.append(
            "ruled out: every rule that the summary counts as checked; "
            f"parameters with gradients: {histories.with_gradient} of {histories.parameters}, moving: {histories.moved}"
        )
        self.report(
            Severity.NOTE,
            f"after {self.run.step} steps the loss is flat, and no better than {wording.guess(course)}",
            at=site,
            fix=fix,
            details=details,
            evidence={"loss": course.recent, "baseline": course.baseline, "spread": spread},
        )
